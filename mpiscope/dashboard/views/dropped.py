"""What was lost: how much, where and when."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from mpiscope.analysis import activity, losses, tables
from mpiscope.analysis.selection import EVERYTHING, Selection
from mpiscope.dashboard import markup, palette, plots, units
from mpiscope.dashboard.view import Card, Host, View, screen_height
from mpiscope.recording.reader import Snapshot

_STRETCHES = 400
_ACCOUNT = {
    "made": "calls made",
    "kept": "kept",
    "filtered": "only counted",
    "dropped": "dropped",
    "in_flight": "in flight",
}
_REMEDIES = {
    "ring": "Calls came faster than they were read. Raise MPISCOPE_RING_RECORDS.",
    "transport": "The hub was out of reach or behind. Check the link to it, and its load.",
    "disk": "The recording reached its budget, or the disk is full. Raise budget, or make room.",
    "event": "No callback was safe enough where the event arose. Subscribe at a higher safety.",
}
_LIMITS = ("sites", "totals", "threads", "requests", "channels")


@dataclass(frozen=True)
class Losses:
    account: dict[str, int]
    causes: pl.DataFrame
    stretches: pl.DataFrame
    span_ns: tuple[int, int]
    ranks: int
    whole_run: bool
    gaps: tuple[str, ...]


class Dropped(View[Losses]):
    name = "dropped"
    title = "Dropped"
    reading = (
        "mpiscope drops records rather than slow the program, and counts them: "
        "a dropped call is missing from the timeline, but not from the totals."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._stretches = plots.source("left", "right", "top", "bottom", "name", "count")
        plot = plots.time_plot("rank")
        plots.count_ranks(plot.yaxis)
        boxes = plot.quad(
            left="left", right="right", top="top", bottom="bottom", source=self._stretches,
            color=palette.LOSS, fill_alpha=0.25, hatch_pattern="/", hatch_color=palette.LOSS,
        )  # fmt: skip
        plots.add_hover(plot, boxes, {"lost": "@count{0,0} @name", "from": "@left{0.000} s"})
        self._account = Card("Every call of the whole run, accounted for")
        self._causes = Card("Where")
        self._times = Card("When", plot, height=screen_height(200, 420, 540))
        self.cards = [self._account, self._causes, self._times]

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: None) -> Losses:
        drops = losses.touching(snapshot, selection)
        start_ns, end_ns = activity.span(snapshot, selection)
        return Losses(
            tables.ranks(snapshot).table.select(pl.sum(*_ACCOUNT)).row(0, named=True),
            losses.by_cause(drops.table),
            losses.stretches(drops.table, (end_ns - start_ns) / _STRETCHES),
            (start_ns, end_ns),
            activity.rank_count(snapshot),
            selection == EVERYTHING,
            drops.gaps,
        )

    def draw(self, result: Losses) -> None:
        account = {label: f"{result.account[name]:,}" for name, label in _ACCOUNT.items()}
        self._account.show(markup.tiles(account))
        if result.causes.is_empty():
            self._causes.say(
                "Nothing has been dropped." if result.whole_run else "No loss touches the filter."
            )
            self._times.say("A loss would show here, and as a hatched gap in the Timeline.")
            return
        columns = {
            "Stage": "index", "What": "index", "Count": "number", "Ranks": "prose",
            "From": "number", "Until": "number", "Why, and what to do": "prose muted",
        }  # fmt: skip
        note = "" if result.whole_run else "A loss that touches the filter is counted in full."
        self._causes.show(markup.table(columns, map(_cause, result.causes.to_dicts()), note))
        rank = pl.col("rank")
        boxes = result.stretches.select(
            "name", "count", left=pl.col("start_ns") / 1e9, right=pl.col("end_ns") / 1e9,
            top=(rank - 0.35).fill_null(-0.5), bottom=(rank + 0.35).fill_null(result.ranks - 0.5),
        )  # fmt: skip
        self._stretches.data = plots.columns(boxes)
        plot = self._times.figure
        plots.set_range(plot.x_range, result.span_ns[0] / 1e9, result.span_ns[1] / 1e9)
        plots.set_range(plot.y_range, result.ranks - 0.5, -0.5)
        self._times.show()


def _cause(cause: dict[str, Any]) -> list[markup.Content]:
    remedy = _REMEDIES.get(cause["stage"])
    if cause["name"] in _LIMITS:
        remedy = f"A rank passed the probe's limit on {cause['name']}, so some detail is missing."
    elif cause["name"] == "notes" and cause["stage"] == "ring":
        remedy = "Regions or samples came faster than they were read. Mark fewer, longer regions."
    return [
        cause["stage"],
        cause["name"],
        f"{cause['count']:,}",
        units.rank_list(cause["ranks"]),
        units.instant(cause["start_ns"]),
        units.instant(cause["end_ns"]),
        remedy,
    ]
