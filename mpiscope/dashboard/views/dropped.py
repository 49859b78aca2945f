"""What was lost: how much, where and when."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from mpiscope.analysis.query import activity, losses, tables
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.plots.boxes import LossBoxes
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import markup, units
from mpiscope.dashboard.widgets.card import Card, screen_height
from mpiscope.dashboard.widgets.focus import of_all_ranks
from mpiscope.recording.snapshot import Snapshot

_CALL_COUNTS = {
    "made": "calls made",
    "kept": "kept",
    "filtered": "only counted",
    "dropped": "dropped",
    "in_flight": "in flight",
}
# By stage: the source of a loss, its reason and its remedy.
_CAUSES = {
    "ring": (
        "a rank's ring",
        "Calls came faster than they were read.",
        "Raise MPISCOPE_RING_RECORDS, or the cvar mpiscope_min_call_ns to keep only longer calls.",
    ),
    "transport": (
        "a node's relay",
        "The hub was out of reach or behind.",
        "Check the link to it, and its load.",
    ),
    "rate": (
        "a node's relay",
        "The job made too many calls a second, so only some nodes were streamed.",
        "Totals are exact. For single calls, filter to the ranks that were streamed.",
    ),
    "disk": (
        "the recording",
        "The recording reached its budget, or the disk is full.",
        "Raise budget, or make room.",
    ),
}
# The losses that mean that one of the probe's tables was full.
_LIMITS = ("sites", "totals", "threads", "requests", "channels")


@dataclass(frozen=True)
class DroppedData:
    call_counts: dict[str, int]
    causes: pl.DataFrame
    events: pl.DataFrame
    drops: pl.DataFrame
    span_ns: tuple[int, int]
    ranks: int
    whole_run: bool
    gaps: tuple[str, ...]


class DroppedView(View[DroppedData]):
    name = "dropped"
    title = "Dropped"
    help_text = (
        "mpiscope drops records rather than slow the program, and counts them: "
        "a dropped call is missing from the timeline, but not from the totals."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        plot = figures.time_plot("rank")
        figures.use_integer_ticks(plot.yaxis)
        self._loss_boxes = LossBoxes(plot)
        self._call_counts = Card("Every call")
        self._causes = Card("Where")
        self._times = Card("When", plot, height=screen_height(200, 420, 540))
        self.cards = [self._call_counts, self._causes, self._times]

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: None) -> DroppedData:
        drops = losses.in_selection(snapshot, selection)
        return DroppedData(
            tables.ranks(snapshot, selection)
            .table.select(pl.sum(*_CALL_COUNTS))
            .row(0, named=True),
            losses.by_cause(drops.table.filter(pl.col("stage") != "event")),
            losses.event_causes(snapshot, selection),
            drops.table,
            activity.span(snapshot, selection),
            activity.rank_count(snapshot),
            of_all_ranks(selection) == EVERYTHING,
            drops.gaps,
        )

    def draw(self, result: DroppedData) -> None:
        call_counts = {
            label: f"{result.call_counts[name]:,}" for name, label in _CALL_COUNTS.items()
        }
        self._call_counts.set_title(f"Every call of the whole run, on {self.focus.ranks_text}")
        self._call_counts.show(markup.tiles(call_counts))
        if result.causes.is_empty() and result.events.is_empty():
            where = f" on {self.focus.ranks_text}" if self.focus.ranks else ""
            within = "" if result.whole_run else " within the filter"
            self._causes.show_empty(f"Nothing has been dropped{where}{within}.")
            self._times.show_empty("A loss would show here, and as a hatched gap in the Timeline.")
            return
        columns = {
            "Stage": "index prose", "What": "index prose", "Count": "number prose",
            "Ranks": "prose", "From, until": "number prose", "Reason": "prose",
            "Remedy": "prose muted",
        }  # fmt: skip
        note = "" if result.whole_run else "A loss that touches the filter is counted in full."
        rows = [
            *map(_cause_cells, result.causes.to_dicts()),
            *map(_event_cause_cells, result.events.to_dicts()),
        ]
        self._causes.show(markup.table(columns, rows, note))
        self._loss_boxes.draw(result.drops, result.span_ns, result.ranks)
        plot = self._times.figure
        figures.set_range(plot.x_range, result.span_ns[0] / 1e9, result.span_ns[1] / 1e9)
        figures.set_rank_rows(plot, range(result.ranks))
        self._times.show()


def _cells(
    stage: str, loss: dict[str, Any], source: str, reason: markup.Content, remedy: str
) -> list[markup.Content]:
    return [
        stage,
        markup.join([loss["name"], " ", markup.muted(f"from {source}", "div")]),
        f"{loss['count']:,}",
        units.rank_list(loss["ranks"]),
        markup.join(
            [units.timestamp(loss["start_ns"]), markup.tag("div", units.timestamp(loss["end_ns"]))]
        ),
        reason,
        remedy,
    ]


def _cause_cells(loss: dict[str, Any]) -> list[markup.Content]:
    name = loss["name"]
    source, reason, remedy = _CAUSES.get(loss["stage"], ("an unknown stage", "", ""))
    if name == "processes":
        source, reason = "a node's relay", "They belong to a second MPI job, or lacked memory."
        remedy = "Launch them in the first job."
    elif name == "paths":
        source = "the probe's tables"
        reason = "These calls have only a line: their paths were too deep, too many or unreadable."
        remedy = "Call MPI outside deep recursion, and compile with unwind tables."
    elif name in _LIMITS:
        source, reason = "the probe's tables", f"A rank passed the limit on {name}."
        remedy = (
            f"Use fewer {'lines and regions' if name in ('sites', 'totals') else name} in a rank."
        )
    elif name == "notes" and loss["stage"] == "ring":
        source = "a rank's notes"
        reason = "Regions, samples or events came faster than they were read."
        remedy = "Mark fewer, longer regions, or subscribe to fewer events."
    return _cells(loss["stage"], loss, source, reason, remedy)


def _event_cause_cells(loss: dict[str, Any]) -> list[markup.Content]:
    if loss["reason"] == "buffer":
        fast = "They came faster than mpiscope fetches them."
        return _cells(
            "event", loss, loss["origin"], fast, "Subscribe for a shorter part of the run."
        )
    level = loss["demanded"]
    reported = markup.chip("reported to the tool", "good")
    if loss["unreported"] > 0:
        reported = markup.chip(f"{loss['unreported']:,} not reported to the tool", "bad")
    reason = markup.join([f"No callback was at {level} or above. ", reported])
    remedy = f"Register a callback at {level}"
    if level != "ASYNC_SIGNAL_SAFE":
        remedy += f', or subscribe with safety="{level.lower()}"'
    return _cells("event", loss, loss["origin"], reason, f"{remedy}.")
