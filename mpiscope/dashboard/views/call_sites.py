"""Time, calls and bytes by line of code."""

from typing import Any

import polars as pl

from mpiscope._wording import bytes_text
from mpiscope.analysis.query import QueryResult, profiles
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import inputs, markup, palette, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import muted, tag
from mpiscope.dashboard.widgets.spread import spread
from mpiscope.recording.snapshot import Snapshot

_MOST_SITES = 60
_SORT_COLUMNS = {"By time": "total_ns", "By calls": "calls", "By bytes": "bytes"}
_COLUMNS = {
    "Call and line": "rest",
    "Time, summed": "meter",
    "MPI calls": "number",
    "Bytes": "number",
    "Least to most, by rank": "spread",
}


class CallSitesView(View[QueryResult]):
    name = "call_sites"
    title = "Call sites"
    help_text = (
        "The costliest lines come first, and a wide spread means that "
        "some ranks wait there much longer than others."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._sort_by = inputs.RadioButtons("Order", _SORT_COLUMNS, page.refresh)
        self._card = Card("By line", inputs=[self._sort_by.layout])
        self.cards = [self._card]

    def settings(self) -> str:
        return str(self._sort_by.value)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: str) -> QueryResult:
        sites = profiles.by_site(snapshot, selection)
        order = [-pl.col(settings), "file", "line", "call"]
        return QueryResult(sites.table.sort(order, nulls_last=True), sites.gaps)

    def draw(self, result: QueryResult) -> None:
        sites, focus = result.table, self.focus
        self._card.set_title(f"Calls that have returned, on {focus.ranks_text}")
        if sites.is_empty():
            self._card.show_empty("No MPI call has returned in this part of the run.")
            return
        shown = focus.first_rows(sites, _MOST_SITES)
        rows = (_cells(site, focus) for site in shown.to_dicts())
        rest = markup.left_out(sites.height, shown.height, "call sites; profile() has them all")
        missed = focus.missing_lines(shown, "No call from there has returned.")
        self._card.show(missed + markup.table(_COLUMNS, rows, rest))


def _cells(site: dict[str, Any], focus: Focus) -> list[markup.Content]:
    color = palette.family_color(site["family"])
    timed = site["total_ns"] is not None
    where = focus.place(site["file"], site["line"])
    sizes = f"sent {site['sent_bytes']:,} B, received {site['received_bytes']:,} B"
    return [
        tag("div", markup.function(site["call"], site["family"]), " ", where, cls="site")
        + tag("div", tag("code", site["code"], title=site["code"]), cls="site"),
        markup.bar(site["share"], color, units.duration(site["total_ns"]))
        if timed
        else muted("counted, not timed"),
        tag("span", f"{site['calls']:,}", title=", ".join(filter(None, site["functions"]))),
        tag("span", bytes_text(site["bytes"]), title=sizes) if site["bytes"] else None,
        spread(site, color, focus) if timed and len(focus.ranks) != 1 else None,
    ]
