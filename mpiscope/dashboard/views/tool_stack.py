"""The layers between the program and the library."""

import json
from dataclasses import dataclass
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import capitalized, count_text, ranks_text
from mpiscope.analysis.mpit import tool_stacks
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.views import reserved_ranks
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.views.run_info import is_compiled, library_name
from mpiscope.dashboard.widgets import inputs, markup, python_stack, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_ANY = "any"
_MOST_STACKS = 8
_MOST_CHANGES = 50
_MOST_NAMED = 4
_KINDS = {
    "recorder": "fixed first layer",
    "builtin": "built in",
    "c": "C tool",
    "pmpi": "PMPI library",
    "python": "Python tool",
}
# The recorder is always first, and an unmodified PMPI library cannot be told of a change.
_FIXED = ("recorder", "pmpi")


@dataclass(frozen=True)
class ToolStackData:
    live: bool
    compiled: bool
    library: str
    stacks: list[list[Row]]
    history: pl.DataFrame
    functions: list[str]
    function: str
    reserved: reserved_ranks.ReservedRanks
    gaps: tuple[str, ...]


class ToolStackView(View[ToolStackData]):
    name = "tool_stack"
    title = "Tool stack"
    help_text = (
        "Every MPI call goes down from the program through these layers to the library, "
        "passing by those that are off or do not wrap it."
    )
    filtered = False

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._function = inputs.Menu("Path of", {"Any function": _ANY}, page.refresh)
        self._stacks: list[list[Row]] = []
        self._layers = Card("Layers", inputs=[self._function.layout], on_action=self._change)
        self._history = Card("Changes")
        self.cards = [self._layers, self._history]

    def settings(self) -> str:
        return str(self._function.value)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: str) -> ToolStackData:
        stacks = tool_stacks.grouped(snapshot, selection)
        return ToolStackData(
            snapshot.live,
            is_compiled(snapshot),
            library_name(snapshot) or "The MPI library",
            [stack.to_dicts() for stack in stacks.table.partition_by("group")],
            tool_stacks.history(snapshot),
            tool_stacks.function_names(snapshot),
            settings,
            reserved_ranks.read(snapshot),
            stacks.gaps,
        )

    def draw(self, result: ToolStackData) -> None:
        self._function.set_options({"Any function": _ANY} | {f: f for f in result.functions})
        self._stacks = result.stacks
        if result.stacks:
            editable = result.live and self.page.change is not None
            drawn = (
                _stack(stack, result, editable and not result.compiled, self.focus)
                for stack in result.stacks[:_MOST_STACKS]
            )
            rest = markup.left_out(len(result.stacks), _MOST_STACKS, "different stacks")
            if editable and result.compiled:
                rest += " Changing the stack needs mpiscope's agent, which runs in Python."
            kinds = {layer["kind"] for stack in result.stacks for layer in stack}
            if result.function != _ANY and not kinds <= {"recorder", "builtin"}:
                rest += (
                    " If a tool of yours calls another function in its place, that is not shown."
                )
            reserved = reserved_ranks.draw(result.reserved)
            self._layers.show(tag("div", *drawn, cls="stacks") + reserved + muted(rest, "div"))
        else:
            self._layers.show_empty("No rank has reported its stack.")
        columns = {"When": "number", "Tool": "prose", "Change": "prose", "Ranks": "prose"}
        history = markup.head_table(columns, result.history, _cells, _MOST_CHANGES, "changes")
        self._history.show(history, if_empty="No tool has been added, moved or switched.")

    def _change(self, data: dict[str, str]) -> None:
        """Does what a layer's button says, on the ranks that share its stack."""
        layers = {_key(layer): layer for stack in self._stacks for layer in stack}
        layer = layers.get(data.get("layer", ""))
        if layer is None or self.page.change is None:
            return
        name, ranks, action = layer["tool"], layer["ranks"], data["action"]
        notify = self.page.notify
        if action in ("on", "off"):
            self.page.change(lambda job: job.tools.enable(name, action == "on", ranks), notify)
        else:
            position = layer["position"] + (-1 if action == "up" else 1)
            self.page.change(lambda job: job.tools.move(name, position, ranks), notify)


def _cells(row: Row) -> list[markup.Content]:
    time_ns, tool, change, ranks = row.values()
    return [units.timestamp(time_ns), tool, change, units.rank_list(ranks)]


def _key(layer: Row) -> str:
    """Identifies a layer with its stack, so that a click on an outdated drawing does nothing."""
    return json.dumps([layer["ranks"][0], len(layer["ranks"]), layer["position"], layer["tool"]])


def _stack(stack: list[Row], result: ToolStackData, editable: bool, focus: Focus) -> Markup:
    first_stack = {_compared_fields(layer) for layer in result.stacks[0]}
    differs = stack is not result.stacks[0]
    heading = tag(
        "h3",
        focus.group(stack[0]["ranks"], capitalized(ranks_text(stack[0]["ranks"]))),
        " ",
        chip("differs from the first stack", "warn") if differs else None,
    )
    function = result.function
    parts = [tag("div", "The program" if function == _ANY else function, cls="end"), _flow()]
    for layer, step in zip(stack, tool_stacks.path(stack, function), strict=True):
        wraps = step.wraps or function == _ANY
        buttons = _buttons(layer, len(stack)) if editable else None
        parts.append(_layer(layer, wraps, _compared_fields(layer) not in first_stack, buttons))
        parts.append(_flow(None if step.passes_on == function else f" as {step.passes_on}"))
    return tag("div", heading, *parts, tag("div", result.library, cls="end"), cls="stack")


def _flow(label: str | None = None) -> Markup:
    return tag("div", "↓", label, cls="flow")


def _compared_fields(layer: Row) -> tuple[Any, ...]:
    return layer["position"], layer["tool"], layer["kind"], layer["enabled"], layer["options"]


def _layer(layer: Row, wraps: bool, differs: bool, buttons: Markup | None) -> Markup:
    recorder = layer["kind"] == "recorder"
    functions = layer["functions"] or []
    header = tag(
        "header",
        tag("b", layer["tool"]),
        chip(_KINDS.get(layer["kind"], layer["kind"])),
        chip("has the reserved ranks", "accent") if layer["serves"] else None,
        None if layer["enabled"] else chip("off", "warn"),
        None if wraps else chip("passed by"),
        chip("differs", "warn") if differs else None,
        buttons,
    )
    seen = [count_text(layer["calls"], "call")]
    if layer["self_ns"] is not None:
        seen.append(f"about {units.duration(layer['self_ns'])} of its own")
    seen.append(
        f"{layer['dropped']:,} dropped" if recorder else count_text(layer["errors"], "error")
    )
    if layer["passed_by"]:
        seen.append(f"{layer['passed_by']:,} too large for it")
    since = None if layer["added_ns"] is None else f"since {units.timestamp(layer['added_ns'])}"
    details: dict[str, markup.Content] = {
        "Seen": ", ".join(seen),
        "Wraps": "every function" if recorder else _functions(functions),
        "Origin": ", ".join(filter(None, [layer["origin"], since])),
        "Options": tag("code", layer["options"]) if layer["options"] else None,
    }
    listed = (muted(term, "dt") + tag("dd", detail) for term, detail in details.items() if detail)
    failure = None
    if layer["traceback"]:
        frames = python_stack.draw(layer["traceback"])
        failure = markup.notice(markup.folded("It raised", frames), tone="bad")
    state = "layer" if wraps and layer["enabled"] else "layer skipped"
    return tag("div", header, tag("dl", *listed), failure, cls=state, data_key=layer["tool"])


def _functions(names: list[str]) -> markup.Content:
    if len(names) <= _MOST_NAMED:
        return ", ".join(names) or "nothing"
    return markup.folded(count_text(len(names), "function"), ", ".join(sorted(names)))


def _buttons(layer: Row, height: int) -> Markup | None:
    if layer["kind"] in _FIXED or layer["tool"] == "expose_mpit":
        return None
    switch = "off" if layer["enabled"] else "on"
    offered = (
        ("up", "Move up", layer["position"] > 1),
        ("down", "Move down", layer["position"] < height - 1),
        (switch, f"Switch {switch}", True),
    )
    buttons = (
        tag("button", label, data_action=action, data_layer=_key(layer),
            disabled=None if possible else "")
        for action, label, possible in offered
    )  # fmt: skip
    return tag("span", *buttons, cls="actions")
