"""Control variables to browse, and the log of what was written."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import ranks_text
from mpiscope.analysis.mpit import readings, settings
from mpiscope.analysis.mpit.readings import CvarFilter
from mpiscope.analysis.query import activity
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.views.cvar_editor import CvarEditor
from mpiscope.dashboard.views.run_info import has_engines, why_no_mpit_data
from mpiscope.dashboard.widgets import inputs, markup, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.mpit import _vendors
from mpiscope.recording.snapshot import Snapshot

_MOST_CVARS = 60
_MOST_WRITES = 30
_MOST_VALUES = 8
# The only two texts of the last column under which a cvar can be written from here.
_ANY_RANKS, _ALL_RANKS = "any ranks", "all ranks"
_ONLY = {"All": "", "Changed": "changed", "Differ": "differing"}
_STATES = {"written": "good", "pending": "warn", "failed": "bad"}


@dataclass(frozen=True)
class CvarData:
    cvar_filter: CvarFilter
    cvars: pl.DataFrame
    categories: list[tuple[str, int]]
    writes: pl.DataFrame
    exports: str
    why_no_cvars: str
    live: bool
    engines: bool
    ranks: int
    gaps: tuple[str, ...]


def compute(snapshot: Snapshot, cvar_filter: CvarFilter) -> CvarData:
    cvars = readings.cvar_values(snapshot, cvar_filter)
    return CvarData(
        cvar_filter, cvars.table, readings.cvar_categories(snapshot), settings.writes(snapshot),
        settings.export_lines(snapshot), why_no_mpit_data(snapshot), snapshot.live,
        has_engines(snapshot), activity.rank_count(snapshot), cvars.gaps,
    )  # fmt: skip


class CvarCards:
    def __init__(self, page: PageActions) -> None:
        self._page = page
        self._search = inputs.text("Search names and descriptions")
        self._category = inputs.Menu("Category", {"All": ""}, page.refresh, width=170)
        self._only = inputs.RadioButtons("Which cvars", _ONLY, page.refresh)
        self._search.param.watch(lambda _: page.refresh(), "value_input")
        self._shown: dict[str, dict[str, Any]] = {}
        self._editor = CvarEditor(page)
        self._cvars = Card(
            "Control variables",
            inputs=[self._search, self._category.layout, self._only.layout],
            on_action=self._edit,
        )
        self._changes = Card("Changes")
        self.cards = [self._editor.card, self._cvars, self._changes]

    @property
    def cvar_filter(self) -> CvarFilter:
        search = self._search.value_input or ""
        return CvarFilter(search, self._category.value or None, self._only.value or None)

    def draw(self, result: CvarData, focus: Focus) -> None:
        self._search.visible = self._category.layout.visible = bool(result.categories)
        self._only.layout.visible = bool(result.categories)
        categories = {f"{name} ({count})": name for name, count in result.categories}
        self._category.set_options({"All": "", **categories})
        self._draw_changes(result)
        self._shown = {row["name"]: row for row in result.cvars.head(_MOST_CVARS).to_dicts()}
        writable = result.live and self._page.change is not None
        edited = self._shown.get(self._editor.name or "")
        if not writable or (edited is not None and edited["removed"]):
            self._editor.close()
        self._editor.draw(result.writes, result.ranks)
        columns = {
            "Name": "prose third", "Value": "prose fifth", "Description": "prose muted",
            "Set on": "index",
        }  # fmt: skip
        cells = partial(_cvar_cells, writable, result.engines, focus)
        what = "cvars; cvars() has them all" if self._page.static else "cvars; search for others"
        cvars = markup.head_table(columns, result.cvars, cells, _MOST_CVARS, what)
        self._cvars.show(cvars, if_empty=_why_empty(result))

    def _draw_changes(self, result: CvarData) -> None:
        self._changes.layout.visible = bool(result.writes.height or result.exports)
        columns = {
            "When": "number", "Name": "prose third", "Value": "prose fifth", "Ranks": "index",
            "State": "prose",
        }  # fmt: skip
        log = markup.head_table(columns, result.writes, _write_cells, _MOST_WRITES, "writes")
        script = muted("For a job script:", "p") + tag("pre", result.exports)
        self._changes.show(markup.join([log, script if result.exports else None]))

    def _edit(self, data: dict[str, str]) -> None:
        if (cvar := self._shown.get(data.get("name", ""))) is not None:
            self._editor.open(cvar)


def _why_empty(result: CvarData) -> str:
    if not result.categories:
        return result.why_no_cvars
    if search := result.cvar_filter.search:
        return f"No cvar has “{search}” in its name or description and passes the filters."
    if result.cvar_filter.category:
        return "No cvar passes the filters."
    if result.cvar_filter.only == "changed":
        return "No cvar has been set at launch, written or changed."
    return "Every cvar has the same value on all ranks."


def _code(value: str | None) -> Markup:
    return tag("code", value) if value else muted("empty")


def _where_set(cvar: dict[str, Any], engines: bool) -> str:
    scope = cvar["scope"]
    if cvar["removed"]:
        return "tool removed"
    if scope in ("constant", None):
        return scope or ""
    if scope == "readonly" or _vendors.is_unused_copy(cvar["provider"], cvar["datatype"]):
        return "at launch only"
    if cvar["binding"] not in ("none", None):
        return "in the program"
    if scope == "local":
        return _ANY_RANKS
    # A script has no moment at which all its ranks can safely write together.
    return _ALL_RANKS if engines else "at launch only"


def _cvar_cells(
    writable: bool, engines: bool, focus: Focus, cvar: dict[str, Any]
) -> list[markup.Content]:
    def holders(ranks: list[int]) -> Markup:
        return focus.group(ranks, muted(ranks_text(ranks)))

    values = cvar["values"] or []
    parts = [_code(values[0]["value"]) if values else muted("not read")]
    if len(values) > 1:
        chosen = set(focus.ranks)
        shown = sorted(values, key=lambda value: chosen.isdisjoint(value["ranks"]))[:_MOST_VALUES]
        each = (tag("div", _code(v["value"]), " ", holders(v["ranks"])) for v in shown)
        parts = [chip(f"{len(values)} values", "warn"), *each]
    if cvar["changed"]:
        parts.append(tag("div", chip("changed", "accent")))
    if cvar["pending"] is not None:
        parts.append(tag("div", chip("pending", "warn"), " ", _code(cvar["pending"])))
    where = _where_set(cvar, engines)
    scope = muted(where, "div")
    if writable and where in (_ANY_RANKS, _ALL_RANKS):
        button = tag("button", "Change", data_action="edit", data_name=cvar["name"])
        scope += tag("span", button, cls="actions")
    origin = " · ".join(dict.fromkeys(filter(None, (cvar["provider"], cvar["category"]))))
    return [
        tag("code", cvar["name"], data_key=cvar["name"]) + muted(origin, "div"),
        markup.join(parts),
        tag("div", cvar["description"], cls="clamp"),
        scope,
    ]


def _write_cells(write: dict[str, Any]) -> list[markup.Content]:
    before = write["previous"][0] if len(write["previous"]) == 1 else "several values"
    return [
        units.timestamp(write["time_ns"]),
        tag("code", write["name"]),
        markup.join([_code(before), " → ", _code(write["value"])]),
        units.rank_list(write["ranks"]),
        markup.join(
            [chip(write["state"], _STATES.get(write["state"], "")), " ", muted(write["note"])]
        ),
    ]
