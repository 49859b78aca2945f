"""Time, calls and bytes by line of code."""

from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope.analysis import hotspots
from mpiscope.analysis.answer import Answer
from mpiscope.analysis.selection import Selection
from mpiscope.analysis.wording import bytes_text, count_text, place_text
from mpiscope.dashboard import controls, markup, palette, units
from mpiscope.dashboard.markup import muted, tag
from mpiscope.dashboard.view import Card, Host, View
from mpiscope.recording.reader import Snapshot

_MOST_SITES = 60
_ORDERS = {"By time": "total_ns", "By calls": "calls", "By bytes": "bytes"}
_COLUMNS = {
    "Call and line": "rest",
    "Time, all ranks": "meter",
    "Calls": "number",
    "Bytes": "number",
    "Least to most, by rank": "spread",
}


class CallSites(View[Answer]):
    name = "call_sites"
    title = "Call sites"
    reading = (
        "The lines that cost the most come first, and a wide spread means that "
        "some ranks wait there much longer than others."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._order = controls.choice(_ORDERS, "total_ns")
        self.refresh_on(self._order)
        self._card = Card("Calls that have returned, by line", controls=[self._order])
        self.cards = [self._card]

    def settings(self) -> str:
        return str(self._order.value)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: str) -> Answer:
        sites = hotspots.by_site(snapshot, selection)
        order = [-pl.col(settings), "file", "line", "function"]
        return Answer(sites.table.sort(order, nulls_last=True), sites.gaps)

    def draw(self, result: Answer) -> None:
        sites = result.table
        if sites.is_empty():
            self._card.say("No MPI call has returned in this part of the run.")
            return
        rows = map(_cells, sites.head(_MOST_SITES).iter_rows(named=True))
        rest = markup.left_out(sites.height, _MOST_SITES, "call sites; profile() has them all")
        self._card.show(markup.table(_COLUMNS, rows, rest))


def _cells(site: dict[str, Any]) -> list[markup.Content]:
    color = palette.family_color(site["family"])
    timed = site["total_ns"] is not None
    where = tag("span", place_text(site["file"], site["line"]), cls="muted", title=site["file"])
    sizes = f"sent {site['sent_bytes']:,} B, received {site['received_bytes']:,} B"
    return [
        tag("div", markup.function(site["function"], site["family"]), " ", where, cls="site")
        + tag("div", tag("code", site["code"], title=site["code"]), cls="site"),
        markup.bar(site["share"], color, units.duration(site["total_ns"]))
        if timed
        else muted("counted, not timed"),
        f"{site['calls']:,}",
        tag("span", bytes_text(site["bytes"]), title=sizes) if site["bytes"] else None,
        _spread(site, color) if timed else None,
    ]


def _spread(site: dict[str, Any], color: str) -> Markup:
    """The range of time among ranks, on a track from zero to the most."""
    least, most = site["least_ns"], site["most_ns"]
    if site["ranks"] == 1:
        return muted(f"rank {site['most_rank']} only")
    left = least / most if most else 0
    line = tag("i", style=f"right:0;width:{1 - left:.1%};background:{color}")
    words = f"{units.duration(least)} to {units.duration(most)} (rank {site['most_rank']})"
    mean = f"mean {units.duration(site['mean_ns'])} over {count_text(site['ranks'], 'rank')}"
    return tag("div", tag("div", line, cls="track"), muted(words), title=mean)
