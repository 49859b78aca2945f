"""Lost time, by line and by the rank that caused it."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from mpiscope._wording import ranks_text
from mpiscope.analysis.advice.compute_time import suspension_caveat
from mpiscope.analysis.advice.cores import oversubscription
from mpiscope.analysis.query import clipping, clocks
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.analysis.waits import wait_times
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import markup, palette, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus, of_all_ranks
from mpiscope.dashboard.widgets.markup import tag
from mpiscope.recording.snapshot import Snapshot

_MOST_LINES = 30
_MOST_RANKS = 8
_MEANINGS = {
    "late_sender": "The receive began before its message was sent.",
    "late_receiver": "The send was blocked until its receive was posted.",
    "wait_at_collective": "The collective could not finish until another of its ranks came.",
    "late_root": "The broadcast or scatter was entered before its root came.",
    "early_root": "The root of a reduce or gather came before the others.",
    "no_progress": "Both sides were posted, but the peer stayed outside MPI.",
}
_LINE_COLUMNS = {
    "Line": "rest stacked",
    "Call": "index",
    "Kind": "index",
    "Lost, summed": "meter",
    "Waiting": "ranges",
    "Chief cause": "word",
}


@dataclass(frozen=True)
class WaitsData:
    lines: pl.DataFrame
    causes: pl.DataFrame
    kinds: pl.DataFrame
    in_flight_ns: int
    caveats: tuple[str, ...]
    gaps: tuple[str, ...]


class WaitsView(View[WaitsData]):
    name = "waits"
    title = "Waits"
    help_text = (
        "A wait is time that a rank spent in MPI, or polling, only because another rank was late."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._causes = Card("By the rank that caused it", width_px=340)
        self._kinds = Card("By kind", width_px=440)
        self._lines = Card("By line")
        self.cards = [self._causes, self._kinds, self._lines]

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: None) -> WaitsData:
        waits = wait_times.waits_for_view(snapshot, of_all_ranks(selection))
        table = waits.table.filter(selection.has_rank() | selection.has_rank("caused_by"))

        def by(column: str) -> pl.DataFrame:
            sums = table.group_by(column).agg(pl.sum("wait_ns"))
            return sums.sort("wait_ns", column, descending=[True, False])

        oversubscribed = (finding.message for finding in oversubscription(snapshot))
        suspended = suspension_caveat(snapshot)
        caveats = tuple(filter(None, (clocks.caveat(snapshot), suspended, *oversubscribed)))
        in_flight_ns = clipping.in_flight_ns(snapshot, BoundSelection(snapshot, selection))
        return WaitsData(
            wait_times.by_method(table),
            by("caused_by"),
            by("kind"),
            in_flight_ns,
            caveats,
            waits.gaps,
        )

    def draw(self, result: WaitsData) -> None:
        focus = self.focus
        self._lines.set_title(
            f"By line: waits of and for {focus.ranks_text}" if focus.ranks else "By line"
        )
        self._causes.layout.visible = self._kinds.layout.visible = not result.lines.is_empty()
        caveats = markup.join(markup.muted(caveat, "p") for caveat in result.caveats)
        if result.lines.is_empty():
            why = "No call that has returned in this part of the run waited for a rank."
            if result.gaps:
                why = "No wait was found, but some may have been left out."
            why += " Starting and ending MPI are not counted."
            if result.in_flight_ns:
                spent = units.duration(result.in_flight_ns)
                why += f" Calls not yet returned add up to {spent} in it: see Diagnosis."
            self._lines.show_empty(why, above=caveats)
            return
        total_ns = result.lines.select(pl.sum("wait_ns")).item()

        def bar(wait_ns: int) -> markup.Content:
            return markup.bar(wait_ns / total_ns, palette.MPI, units.duration(wait_ns))

        def cause(row: dict[str, Any]) -> list[markup.Content]:
            return [focus.rank(row["caused_by"], f"rank {row['caused_by']}"), bar(row["wait_ns"])]

        columns = {"Cause": "index", "Lost by others": ""}
        self._causes.show(markup.head_table(columns, result.causes, cause, _MOST_RANKS, "ranks"))
        kinds = [
            [_kind(kind), bar(ns), markup.muted(_MEANINGS[kind])]
            for kind, ns in result.kinds.rows()
        ]
        self._kinds.show(
            markup.table({"Kind": "index", "Lost": "meter", "Meaning": "prose"}, kinds)
        )
        shown = focus.first_rows(result.lines, _MOST_LINES)
        lines = [_cells(line, bar(line["wait_ns"]), focus) for line in shown.to_dicts()]
        rest = markup.left_out(result.lines.height, shown.height, "lines; waits() has them all")
        missed = focus.missing_lines(shown, "No call that returned from there had waited.")
        self._lines.show(missed + markup.table(_LINE_COLUMNS, lines, rest) + caveats)


def _kind(kind: str) -> markup.Content:
    return tag("span", kind.replace("_", " "), title=_MEANINGS[kind])


def _cells(line: dict[str, Any], bar: markup.Content, focus: Focus) -> list[markup.Content]:
    return [
        focus.site(line["file"], line["line"], line["code"]),
        markup.function(line["call"], line["family"]),
        markup.join(tag("div", _kind(kind)) for kind in line["kinds"]),
        bar,
        tag("span", units.few_ranks(line["ranks"]), title=ranks_text(line["ranks"])),
        focus.mention(line["caused_by"]) + f" ({units.percent(line['share'])})",
    ]
