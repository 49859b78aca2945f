"""MPI_T: pvars over time, cvars to search and write, and events."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import ranks_text
from mpiscope.analysis.mpit import readings
from mpiscope.analysis.mpit.readings import CvarFilter, Pvar
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.view import Card, Host, View
from mpiscope.dashboard.views import cvar_cards, pvar_cards
from mpiscope.dashboard.widgets import markup
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.recording.snapshot import Snapshot

Settings = tuple[CvarFilter, Pvar | None]


@dataclass(frozen=True)
class Readings:
    pvars: pvar_cards.Plotted
    cvars: cvar_cards.Listed
    events: pl.DataFrame
    gaps: tuple[str, ...]


class Variables(View[Readings]):
    name = "variables"
    title = "Variables"
    reading = (
        "Performance variables (pvars) are the counters of the library and of tools, "
        "and control variables (cvars) their settings."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._pvars = pvar_cards.PvarCards(host)
        self._cvars = cvar_cards.CvarCards(host)
        self._events = Card("Events", on_action=self._act)
        self._told = Markup()
        self._last: Readings | None = None
        self.cards = [*self._pvars.cards, *self._cvars.cards, self._events]

    def settings(self) -> Settings:
        return self._cvars.wanted, self._pvars.chosen

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Settings) -> Readings:
        cvars = cvar_cards.compute(snapshot, settings[0])
        pvars = pvar_cards.compute(snapshot, selection, settings[1])
        events = readings.event_types(snapshot)
        return Readings(pvars, cvars, events.table, (*pvars.gaps, *cvars.gaps, *events.gaps))

    def draw(self, result: Readings) -> None:
        self._last = result
        self._pvars.draw(result.pvars, self.focus)
        self._cvars.draw(result.cvars, self.focus)
        self._draw_events(result)

    def _draw_events(self, result: Readings) -> None:
        if result.events.is_empty():
            self._events.say(result.cvars.why_none)
            return
        columns = {
            "Name": "prose third", "Description": "prose muted", "Kept": "number",
            "Subscribed": "prose fifth",
        }  # fmt: skip
        steers = result.cvars.live and self.host.change is not None
        rows = (_event(event, steers) for event in result.events.to_dicts())
        self._events.show(self._told + markup.table(columns, rows))

    def _act(self, data: dict[str, str]) -> None:
        if self.host.change is None:
            return
        if data["action"] == "subscribe":
            self.host.change(lambda to: to.subscribe(data["name"]), self._tell)
        else:
            self.host.change(lambda to: to.unsubscribe(data["name"]), self._tell)

    def _tell(self, outcome: Markup) -> None:
        self._told = outcome
        if self._last is not None:
            self._draw_events(self._last)


def _event(event: dict[str, Any], steers: bool) -> list[markup.Content]:
    state = Markup()
    if event["ranks"]:
        state = chip(ranks_text(event["ranks"]), "accent") + muted(event["note"], "div")
    if steers:
        action = "unsubscribe" if event["ranks"] else "subscribe"
        button = tag("button", action.capitalize(), data_action=action, data_name=event["name"])
        state += tag("span", button, cls="actions")
    last = event["last"] and tag("div", "Last: ", tag("code", event["last"]))
    return [
        tag("code", event["name"]) + muted(event["provider"], "div"),
        markup.join([event["description"], last]),
        None if event["count"] is None else f"{event['count']:,}",
        state,
    ]
