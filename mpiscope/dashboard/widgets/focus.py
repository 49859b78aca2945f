"""The ranks and lines that the user has chosen, and the buttons that choose and mark them."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec
import polars as pl
from markupsafe import Markup

from mpiscope._errors import Error
from mpiscope._wording import consecutive_ranges, place_text, ranks_text
from mpiscope.analysis.diagnosis import title
from mpiscope.analysis.finding import Finding, Site
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.timeline import at_lines
from mpiscope.dashboard.widgets.markup import Content, muted, tag

_MOST_LINES = 32
_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
# Ranks may also be typed as the page words them: ranks 0, 2 and 4 to 7.
_THROUGH = re.compile(r"\s*(?:[-\u2013]|\.\.|to)\s*")
_BETWEEN = re.compile(r"[,;]|\band\b|\branks?(?=\s*[0-9])")


class Pick(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one click chooses. A part that is None stays as it was."""

    # As a user types them: 0 2 4-7.
    ranks: str | None = None
    lines: tuple[Site, ...] | None = None
    finding: str | None = None
    # The view to open.
    view: str | None = None


@dataclass(frozen=True)
class Focus:
    """What is chosen on a page. Its methods draw ranks and lines, marked if they are chosen."""

    ranks: tuple[int, ...] = ()
    lines: tuple[Site, ...] = ()
    # The title of the finding that the ranks and lines came from.
    finding: str | None = None
    # False in a static view, where a click would do nothing.
    clickable: bool = False
    # What to call the run's files that share a name.
    file_names: Mapping[str, str] = field(default_factory=dict)
    # True in a report, where a line can be a link into the Source view on the same page.
    in_report: bool = False

    def with_pick(self, pick: Pick, rank_count: int) -> "Focus":
        """The focus after a click. A click on what is already chosen clears it."""
        ranks = self.ranks if pick.ranks is None else parse_ranks(pick.ranks, rank_count)
        lines = self.lines if pick.lines is None else pick.lines[:_MOST_LINES]
        is_new = (ranks, lines) != (self.ranks, self.lines)
        if is_new or pick.view is not None or pick.finding not in (None, self.finding):
            return replace(self, ranks=ranks, lines=lines, finding=pick.finding)
        ranks, lines = ranks if pick.ranks is None else (), lines if pick.lines is None else ()
        return replace(self, ranks=ranks, lines=lines, finding=None)

    @property
    def ranks_text(self) -> str:
        """The chosen ranks in words, or "all ranks"."""
        return ranks_text(self.ranks) if self.ranks else "all ranks"

    def rank(self, rank: int, label: Content = None) -> Markup:
        label = rank if label is None else label
        return self._button(Pick(str(rank)), rank in self.ranks, label, name=f"rank {rank}")

    def mention(self, rank: int) -> Markup:
        """Like `rank`, but choosing it does not highlight the table row that it stands in."""
        return tag("span", self.rank(rank, f"rank {rank}"), cls="aside")

    def group(self, ranks: Iterable[int], label: Content) -> Markup:
        members = tuple(sorted(ranks))
        chosen = bool(self.ranks) and set(self.ranks).issuperset(members)
        return self._button(Pick(format_ranks(members)), chosen, label)

    def place_text(self, file: str | None, line: int | None) -> str:
        return place_text(file, line, self.file_names)

    def place(self, file: str | None, line: int | None, opens: str | None = None) -> Markup:
        """A click chooses the line, and `opens` the view of that name."""
        where = tag("span", self._keeping_line(file, line), cls="muted place", title=file)
        if not file:
            return where
        site = Site(file, line)
        if opens is not None and self.in_report:
            return tag("a", where, href=f"#{anchor(site) if line else opens}")
        return self._button(Pick(lines=(site,), view=opens), site in self.lines, where)

    def line_number(self, site: Site) -> Markup:
        return self._button(Pick(lines=(site,)), site in self.lines, site.line)

    def site(self, file: str | None, line: int | None, code: str | None) -> Markup:
        """A call site with its code, cut to the width at hand."""
        return tag("div", self.place(file, line), " ", tag("code", code, title=code), cls="site")

    def finding_button(self, finding: Finding, label: Markup) -> Markup:
        """Choosing a finding chooses its lines, and the ranks that cause it."""
        ranks = tuple(sorted(finding.culprits or finding.ranks))
        lines = finding.sites[:_MOST_LINES]
        chosen = (self.ranks, self.lines, self.finding) == (ranks, lines, title(finding))
        return self._button(Pick(format_ranks(ranks), lines, title(finding)), chosen, label)

    def first_rows(self, table: pl.DataFrame, count: int) -> pl.DataFrame:
        """The first `count` rows of a table with `file` and `line`, and those of chosen lines."""
        if not self.lines or table.height <= count:
            return table.head(count)
        return table.filter((pl.int_range(pl.len()) < count) | at_lines(self.lines)).head(2 * count)

    def missing_lines(self, table: pl.DataFrame, why: str) -> Markup:
        """A note that names the chosen lines which a table lacks, if there are any."""
        shown = table["file", "line"].rows()
        absent = [self.place_text(*line) for line in self.lines if line not in shown]
        return muted(f"Not here: {'; '.join(absent)}. {why}", "p") if absent else Markup()

    def chips(self) -> Markup:
        """A chip each for the chosen finding, ranks and lines. A click on one clears it."""
        parts: dict[Markup, Pick] = {}
        if self.finding is not None:
            parts[tag("span", self.finding)] = Pick("", ())
        if self.ranks:
            parts[tag("span", ranks_text(self.ranks))] = Pick(ranks="")
        if self.lines[1:]:
            parts[tag("span", f"{len(self.lines)} lines")] = Pick(lines=())
        elif self.lines:
            parts[self._keeping_line(*self.lines[0])] = Pick(lines=())
        if not self.clickable:
            return Markup().join(
                tag("span", label.striptags(), cls="chip accent") for label in parts
            )
        return Markup().join(
            tag("button", label, cls="chip chosen", title=f"Clear {label.striptags()}",
                aria_label=f"Clear {label.striptags()}", **self.on_click(pick))
            for label, pick in parts.items()
        )  # fmt: skip

    def on_click(self, pick: Pick) -> dict[str, str]:
        """The attributes of an element whose click makes `pick`."""
        attributes = {"data_action": "pick", "data_pick": msgspec.json.encode(pick).decode()}
        return attributes if self.clickable else {}

    def _keeping_line(self, file: str | None, line: int | None) -> Markup:
        """A place whose file is in an element of its own, so that CSS cuts only that."""
        name = self.place_text(file, None)
        return tag("span", name) + self.place_text(file, line).removeprefix(name)

    def _button(self, pick: Pick, chosen: bool, label: Content, name: str | None = None) -> Markup:
        if not self.clickable:
            return tag("span", label, cls="pick on" if chosen else "pick")
        return tag(
            "button", label, cls="pick on" if chosen else "pick", aria_label=name,
            aria_pressed=str(chosen).lower(), **self.on_click(pick),
        )  # fmt: skip


def anchor(site: Site) -> str:
    """The id of a line in the Source view."""
    return f"line-{zlib.crc32(ascii(site.file).encode()):x}-{site.line}"


def format_ranks(ranks: Iterable[int]) -> str:
    return " ".join(
        str(low) if low == high else f"{low}-{high}" for low, high in consecutive_ranges(ranks)
    )


def parse_ranks(text: str, rank_count: int) -> tuple[int, ...]:
    ranks: set[int] = set()
    for word in set(_THROUGH.sub("-", _BETWEEN.sub(" ", text.lower())).split()):
        if (run := _RUN.fullmatch(word)) is None:
            raise Error(f"Ranks are numbers such as 0 2, 4-7 or 4 to 7, not “{text}”.")
        low, high = sorted((int(run[1]), int(run[2] or run[1])))
        if high >= rank_count:
            has = f"It has {ranks_text(range(rank_count))}." if rank_count else "It has none yet."
            raise Error(f"The run has no rank {high}. {has}")
        ranks.update(range(low, high + 1))
    return tuple(sorted(ranks))


def of_all_ranks(selection: Selection) -> Selection:
    return replace(selection, ranks=None)
