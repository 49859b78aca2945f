"""Changes to the tool stacks of a scope's engines. Each happens on all of its ranks or on none."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mpiscope._errors import Error
from mpiscope.analysis.query.limits import Ranks, chosen_ranks
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.control.agents import ask, problems_text
from mpiscope.control.recipes import AnyTool, Recipe, recipe_of
from mpiscope.launch.ipyparallel.engines import Engines
from mpiscope.protocol import tool_specs
from mpiscope.protocol.tool_layers import Layer, check_position, why_fixed
from mpiscope.rank.copied_tools import prepare_pickled
from mpiscope.rank.tool import Tool

# Each rank's layers, as names and whether they are on.
Arrangement = dict[int, list[tuple[str, bool]]]


class Toolbox:
    def __init__(self, control: HubClient, engines: Engines) -> None:
        self._control = control
        self._engines = engines
        self._recipes: dict[tuple[int, str], Recipe] = {}

    def add_listed(self, listed: Sequence[AnyTool]) -> None:
        """Puts the Python tools of a launch's list among the others, which are there already."""
        for position, tool in enumerate(listed, 1):
            if isinstance(tool, Tool):
                self._add(recipe_of(tool, {}), position, self._ranks(None), "listed at launch")

    def add(
        self,
        tool: AnyTool,
        name: str | None,
        options: Mapping[str, Any] | None,
        position: int | None,
        ranks: Ranks,
    ) -> None:
        if name is not None and not (isinstance(name, str) and 0 < len(name.encode()) < 180):
            raise Error(f"A tool's name must be text of 1 to 179 bytes, not {name!r}.")
        if not isinstance(options or {}, Mapping):
            raise Error(f'options must be a dict, as in options={{"seconds": 1}}, not {options!r}.')
        recipe = recipe_of(tool, {**(options or {}), **({} if name is None else {"name": name})})
        chosen = self._ranks(ranks)
        if position is not None:
            check_position(position, min(map(len, self._layers(chosen).values())) + 1)
        self._add(recipe, position, chosen, "added while running")

    def move(self, name: str, position: int, ranks: Ranks) -> None:
        layers = self._having(name, ranks)
        check_position(position, min(map(len, layers.values())))
        self._ask("move_tool", list(layers), name=name, position=position)

    def enable(self, name: str, enabled: bool, ranks: Ranks) -> None:
        self._ask("enable_tool", list(self._having(name, ranks)), name=name, enabled=bool(enabled))

    def remove(self, name: str, ranks: Ranks) -> None:
        self._ask("remove_tool", list(self._having(name, ranks)), name=name)

    def restore(self, engines: Engines, wanted: Arrangement) -> None:
        """Gives new engines the stacks that the old ones had."""
        self._engines = engines
        present = self._layers(sorted(wanted))
        groups: dict[tuple[object, ...], list[int]] = {}
        for rank, layers in wanted.items():
            recipes = [id(self._recipes.get((rank, name))) for name, _ in layers]
            groups.setdefault((*layers, *recipes), []).append(rank)
        for ranks in groups.values():
            self._arrange(ranks, present[ranks[0]], wanted[ranks[0]])

    def _arrange(
        self, ranks: list[int], present: list[Layer], wanted: list[tuple[str, bool]]
    ) -> None:
        recipes = {name: self._recipes.get((ranks[0], name)) for name, _ in wanted}
        launched = {layer.name: layer for layer in present}
        for name in list(launched):
            if name not in recipes or recipes[name] is not None:
                self._ask("remove_tool", ranks, name=launched.pop(name).name)
        # A tool that the program itself brought in comes back when the program does so again.
        kept = [(name, on) for name, on in wanted if name in launched or recipes[name]]
        for name, _ in kept:
            if (recipe := recipes[name]) is not None:
                named = Recipe(recipe.source, {**recipe.options, "name": name})
                self._add(named, None, ranks, "added again at a restart")
        movable = [
            (position, name, on)
            for position, (name, on) in enumerate(kept, 1)
            if name not in launched or not launched[name].is_fixed
        ]
        # From the bottom, each can be lifted to its place without shifting an earlier one.
        for _, name, _ in movable:
            self._ask("move_tool", ranks, name=name, position=len(kept))
        for position, name, on in movable:
            self._ask("move_tool", ranks, name=name, position=position)
            self._ask("enable_tool", ranks, name=name, enabled=on)

    def _ranks(self, ranks: Ranks) -> list[int]:
        return chosen_ranks(ranks, len(self._engines.ids))

    def _ask(self, command: str, ranks: list[int], **args: Any) -> dict[int, Any]:
        return ask(self._control, command, args, ranks)

    def _layers(self, ranks: list[int]) -> dict[int, list[Layer]]:
        answers = self._ask("list_tools", ranks)
        return {rank: [Layer(*layer) for layer in layers] for rank, layers in answers.items()}

    def _having(self, name: str, ranks: Ranks) -> dict[int, list[Layer]]:
        """The stacks to change: those of `ranks`, or else all that have the tool."""
        stacks = self._layers(self._ranks(ranks))
        found = {
            rank: next((layer for layer in layers if layer.name == name), None)
            for rank, layers in stacks.items()
        }
        if ranks is None and any(found.values()):
            found = {rank: layer for rank, layer in found.items() if layer is not None}
        _raise_any({rank: why_fixed(name, layer) for rank, layer in found.items()})
        return {rank: stacks[rank] for rank in found}

    def _add(self, recipe: Recipe, position: int | None, ranks: list[int], origin: str) -> None:
        key = secrets.token_hex(8)
        try:
            if isinstance(recipe.source, bytes):
                # Code goes by ipyparallel's channel, between cells. No pickle crosses our own.
                work = key, recipe.source, recipe.options, origin, ranks
                _raise_any(dict(self._engines.apply(prepare_pickled, *work).values()))
            else:
                self._ask(
                    "prepare_tool",
                    ranks,
                    key=key,
                    spec=tool_specs.join(recipe.source, recipe.options),
                )
            # A counter counts from the start of its watch, so that must precede the first call.
            self._control.command("refresh", {}, ranks, timeout_s=2)
        except BaseException:
            self._control.command("discard_tool", {"key": key}, ranks, timeout_s=2)
            raise
        names = self._ask("commit_tool", ranks, key=key, position=position)
        self._recipes |= dict.fromkeys(names.items(), recipe)


def _raise_any(problems: Mapping[int, str | None]) -> None:
    if text := problems_text(problems):
        raise Error(text)
