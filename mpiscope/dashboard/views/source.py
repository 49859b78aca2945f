"""The user's own files and cells, with the time and the faults of each line beside it."""

from dataclasses import dataclass

import polars as pl
from markupsafe import Markup

from mpiscope._wording import count_text
from mpiscope.analysis.checks.rules import find_faults
from mpiscope.analysis.compute import line_times
from mpiscope.analysis.compute.hotspots import FEW_SAMPLES
from mpiscope.analysis.diagnosis import title
from mpiscope.analysis.finding import Finding, Site
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.query.sources import source_text
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import inputs, markup, palette, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus, anchor
from mpiscope.dashboard.widgets.markup import join, muted, tag
from mpiscope.dashboard.widgets.spread import spread
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

# With a file to show below them, and without.
_FEW_LINES, _MANY_LINES = 5, 20
_MOST_FILES, _MOST_STATIC_FILES = 100, _FEW_LINES
# A longer file is cut down to the lines around its costliest ones.
_LONGEST_WHOLE, _LONGEST_STATIC_WHOLE = 400, 60
_MOST_MARKED, _AROUND = 60, 4
_PARTS = {
    "compute_ns": ("compute", palette.COMPUTE),
    "mpi_ns": ("MPI", palette.MPI),
    "wait_ns": ("waiting", palette.WAITING),
}
_TIME_COLUMNS = {"Mean rank": "meter", "Least to most, by rank": "spread"}

# The file that was chosen, the chosen lines, and whether the view is static.
Settings = tuple[str | None, tuple[Site, ...], bool]


@dataclass(frozen=True)
class Listing:
    file: str
    # The lines to show, by number, and how many the file has. Without its text that is None.
    text: dict[int, str]
    length: int | None
    times: pl.DataFrame
    note: str
    faults: list[Finding]


@dataclass(frozen=True)
class SourceData:
    lines: pl.DataFrame
    # Those with a fault, and then those with time, the costliest first.
    files: list[str]
    listings: list[Listing]
    gaps: tuple[str, ...]


class SourceView(View[SourceData]):
    name = "source"
    title = "Source"
    help_text = (
        "Each bar is a line's time, split into computing, MPI and waiting, "
        "and a wide spread means that it is uneven among the ranks."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._file: str | None = None
        self._followed: tuple[Site, ...] = ()
        self._menu = inputs.Menu("File", {}, self._on_file_choice, width=260)
        self._costliest = Card("Costliest lines")
        self._listing = Card("Your code", inputs=[self._menu.layout])
        self.cards = [self._costliest, self._listing]

    def _on_file_choice(self) -> None:
        self._file = self._menu.value
        self.page.refresh()

    def settings(self) -> Settings:
        if self.focus.lines != self._followed:
            self._followed = self.focus.lines
            self._file = self._followed[0].file if self._followed else self._file
        return self._file, self.focus.lines, self.page.static

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Settings) -> SourceData:
        chosen, _, static = settings
        rows, gaps = line_times.placed_times(snapshot, selection)
        lines = line_times.costliest(rows)
        kept = snapshot.table("sources")["file"].unique(maintain_order=True).to_list()
        faults = find_faults(snapshot)
        faulty = [site.file for each in faults for site in each.sites if site.line]
        timed = list(dict.fromkeys([*faulty, *lines.drop_nulls("line")["file"]]))
        # A library's line is named only where none of the user's led there.
        files = [file for file in dict.fromkeys([*timed, *kept]) if file in kept or not kept]
        files = files[:_MOST_FILES]
        if chosen in (*timed, *kept) and chosen not in files:
            files.append(chosen)
        shown = [file for file in files if file == chosen] or files[:1]
        if static:
            shown = [file for file in files if file in timed][:_MOST_STATIC_FILES]
        listings = [_listing(snapshot, rows, file, settings) for file in shown]
        return SourceData(lines, files, listings, gaps)

    def draw(self, result: SourceData) -> None:
        focus = self.focus
        self._costliest.set_title(f"Costliest lines, on {focus.ranks_text}")
        most = _FEW_LINES if any(each.length for each in result.listings) else _MANY_LINES
        lines = result.lines.head(most).to_dicts()
        rows = ([_place(row, focus), *_time_cells(row, lines[0], focus)] for row in lines)
        self._costliest.show(
            markup.table({"Line": "rest"} | _TIME_COLUMNS, rows) if lines else "",
            if_empty="No line is known to have taken time in this part of the run.",
        )
        shown = result.listings[0].file if result.listings else None
        self._menu.show({focus.place_text(file, None): file for file in result.files}, shown)
        self._menu.layout.visible = shown is not None
        keys = dict(_PARTS.values()) | {"pale: in the functions that it calls": palette.TRACK}
        listings = join(_table(each, focus, named=self.page.static) for each in result.listings)
        self._listing.show(
            listings and markup.legend(keys) + listings,
            if_empty="No line of your own code is known. Compiled code has lines only with -g.",
        )


def _listing(snapshot: Snapshot, rows: pl.DataFrame, file: str, settings: Settings) -> Listing:
    _, chosen, static = settings
    times = line_times.in_file(snapshot, rows, file)
    faults = [each for each in find_faults(snapshot) if file in (site.file for site in each.sites)]
    pointed_at = [*chosen, *(site for each in faults for site in each.sites)]
    whole, gaps = source_text(snapshot, file, times)
    if not whole:
        quoted = {
            line: code or "" for line, code in times.head(_LONGEST_WHOLE)["line", "code"].rows()
        }
        quoted = {n: "" for each in faults for f, n in each.sites if f == file and n} | quoted
        return Listing(file, dict(sorted(quoted.items())), None, times, " ".join(gaps), faults)
    numbers = set(range(1, len(whole) + 1))
    note = ""
    if len(whole) > (_LONGEST_STATIC_WHOLE if static else _LONGEST_WHOLE):
        marked = [*times["line"].head(_MOST_MARKED), *(n for f, n in pointed_at if f == file and n)]
        numbers &= {near for n in marked or [1] for near in range(n - _AROUND, n + _AROUND + 1)}
        note = markup.left_out(len(whole), len(numbers), "lines, around the costliest")
    return Listing(
        file, {n: whole[n - 1] for n in sorted(numbers)}, len(whole), times, note, faults
    )


def _table(listing: Listing, focus: Focus, named: bool) -> Markup:
    times = {row["line"]: row for row in listing.times.to_dicts()}
    longest = next(iter(times.values()), {})
    rows: list[list[markup.Content]] = []
    last = 0
    for number, text in listing.text.items():
        if number > last + 1:
            rows.append(
                [None, muted(f"\u22ef {count_text(number - last - 1, 'line')}"), None, None]
            )
        line, row, last = Site(listing.file, number), times.get(number), number
        revealed = f"{listing.file}:{number}" if focus.lines[:1] == (line,) else None
        code = tag("code", text.expandtabs(), title=text.strip() if row else None)
        rows.append(
            [
                tag("span", focus.line_number(line), id=anchor(line), data_reveal=revealed),
                code + (_inside(row) if row else Markup()) + _faults_at(line, listing, focus),
                *(_time_cells(row, longest, focus) if row else (None, None)),
            ]
        )
    heading = tag("h3", focus.place_text(listing.file, None), title=listing.file) if named else None
    table = markup.table({"Line": "index", "Code": "rest"} | _TIME_COLUMNS, rows, listing.note)
    return tag("div", heading, table, cls="listing")


def _faults_at(line: Site, listing: Listing, focus: Focus) -> Markup:
    """A fault's words stand under the first of its lines in a file, and only its name elsewhere."""
    notes = []
    for finding in (each for each in listing.faults if line in each.sites):
        words = finding.message.partition("\n")[0]
        is_first = line == next(site for site in finding.sites if site.file == line.file)
        name = markup.chip(title(finding), markup.finding_tone(finding))
        button = focus.finding_button(finding, name)
        notes.append(tag("p", button, " ", words if is_first else None, title=words, cls="fault"))
    return join(notes)


def _place(row: Row, focus: Focus) -> Markup:
    code = tag("code", row["code"] or row["function"], title=row["code"] or row["function"])
    place = focus.place(row["file"], row["line"], opens="source" if row["line"] else None)
    return tag("div", place, " ", tag("span", code, _inside(row)), cls="site")


def _inside(row: Row) -> Markup:
    """What took most of a line's time, unless its code says so."""
    name = row["inside"]
    if not name or name.rpartition(".")[2].removeprefix("MPI_") in (row["code"] or ""):
        return Markup()
    return tag("span", f"\u2192 {name}", cls="muted inside", title=f"Mostly inside {name}")


def _time_cells(row: Row, longest: Row, focus: Focus) -> list[markup.Content]:
    parts = {color: row[name] / longest["time_ns"] for name, (_, color) in _PARTS.items()}
    words = [f"{label} {units.duration(row[n])}" for n, (label, _) in _PARTS.items() if row[n]]
    if row["samples"]:
        words.append(f"from {count_text(row['samples'], 'sample')}")
    few = row["samples"] < FEW_SAMPLES and row["compute_ns"] * 2 > row["time_ns"]
    label = tag(
        "span", "\u2248 " * few, units.duration(row["time_ns"]), cls="muted" if few else None
    )
    bar = markup.stacked_bar(parts, label)
    pale = row["own_ns"] * 2 < row["time_ns"]
    alone = len(focus.ranks) == 1
    return [
        tag("span", bar, title=", ".join(words), cls="pale" if pale else None),
        None if alone else spread(row | {"mean_ns": row["time_ns"]}, palette.NEUTRAL, focus),
    ]
