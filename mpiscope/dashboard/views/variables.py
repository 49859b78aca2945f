"""MPI_T: pvars over time, cvars to search, write and tune, and events."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import ranks_text
from mpiscope.analysis.mpit import readings
from mpiscope.analysis.mpit.readings import CvarFilter
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.views import cvar_cards, pvar_cards, tuning_card
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import markup
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.recording.snapshot import Snapshot

Settings = tuple[CvarFilter, pvar_cards.Choice]


@dataclass(frozen=True)
class VariablesData:
    pvars: pvar_cards.PvarData
    cvars: cvar_cards.CvarData
    events: pl.DataFrame
    tuning: tuning_card.TuningData
    gaps: tuple[str, ...]


class VariablesView(View[VariablesData]):
    name = "variables"
    title = "Variables"
    help_text = (
        "Performance variables (pvars) are the counters of the library and of tools, "
        "and control variables (cvars) their settings."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._pvars = pvar_cards.PvarCards(page)
        self._cvars = cvar_cards.CvarCards(page)
        self._tuning = tuning_card.TuningCard(page)
        self._events = Card("Events", on_action=self._on_action)
        # What the last press of a button had to say, until the subscriptions change.
        self._outcome = Markup()
        self._subscribers: list[Any] = []
        self.cards = [*self._pvars.cards, self._tuning.card, *self._cvars.cards, self._events]

    def settings(self) -> Settings:
        return self._cvars.cvar_filter, self._pvars.choice

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Settings) -> VariablesData:
        cvars = cvar_cards.compute(snapshot, settings[0])
        pvars = pvar_cards.compute(snapshot, selection, settings[1])
        events = readings.event_types(snapshot)
        gaps = (*pvars.gaps, *cvars.gaps, *events.gaps)
        return VariablesData(pvars, cvars, events.table, tuning_card.compute(snapshot), gaps)

    def draw(self, result: VariablesData) -> None:
        self._pvars.draw(result.pvars, self.focus)
        self._cvars.draw(result.cvars, self.focus)
        self._tuning.draw(result.tuning)
        if result.events.is_empty():
            self._events.show_empty(result.cvars.why_no_cvars)
            return
        columns = {
            "Name": "prose third", "Description": "prose muted", "Kept": "number",
            "Subscribed": "prose fifth",
        }  # fmt: skip
        before, self._subscribers = self._subscribers, result.events["ranks"].to_list()
        if before != self._subscribers or not result.cvars.live:
            self._outcome = Markup()
        editable = result.cvars.live and self.page.change is not None
        rows = (_event_cells(event, editable) for event in result.events.to_dicts())
        self._events.show(self._outcome + markup.table(columns, rows))

    def _on_action(self, data: dict[str, str]) -> None:
        if self.page.change is None:
            return
        if data["action"] == "subscribe":
            self.page.change(lambda job: job.subscribe(data["name"]), self._set_outcome)
        else:
            self.page.change(lambda job: job.unsubscribe(data["name"]), self._set_outcome)

    def _set_outcome(self, outcome: Markup) -> None:
        self._outcome = outcome


def _event_cells(event: dict[str, Any], editable: bool) -> list[markup.Content]:
    state = Markup()
    if event["ranks"]:
        state = chip(ranks_text(event["ranks"]), "accent") + muted(event["note"], "div")
    if event["removed"]:
        state = muted("tool removed")
    elif editable:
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
