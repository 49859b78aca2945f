"""Changes the ranks' tool stacks, on all chosen ranks or on none."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mpiscope._errors import Error
from mpiscope.analysis.query.limits import Ranks, chosen_ranks
from mpiscope.control.agents import Agents, raise_refusals
from mpiscope.control.tool_sources import AnyTool, ToolSource, source_of
from mpiscope.protocol import tool_specs
from mpiscope.protocol.commands import (
    CommitTool,
    DiscardTool,
    EnableTool,
    ListTools,
    MoveTool,
    PrepareTool,
    Refresh,
    RemoveTool,
)
from mpiscope.protocol.tool_layers import Layer, check_position, why_fixed
from mpiscope.rank.pickled_tools import prepare_pickled
from mpiscope.rank.tool import Tool

if TYPE_CHECKING:
    from mpiscope.launch.ipyparallel.engines import Engines

# Each rank's tools from the top, as their names and whether they are on.
Arrangement = dict[int, list[tuple[str, bool]]]


class ToolControl:
    """The part of `JobControl` that changes tools. It remembers those it added, for a restart."""

    def __init__(
        self, agents: Agents, rank_count: Callable[[], int], engines: "Engines | None"
    ) -> None:
        self._agents, self._rank_count, self._engines = agents, rank_count, engines
        # By rank and name.
        self._added: dict[tuple[int, str], ToolSource] = {}

    def add_listed(self, listed: Sequence[AnyTool]) -> None:
        """Adds the Python tools of a launch's list. The probe has loaded the others by itself."""
        for position, tool in enumerate(listed, 1):
            if isinstance(tool, Tool):
                self._add(source_of(tool, {}), position, self._chosen(None), "listed at launch")

    def add(
        self,
        tool: AnyTool,
        name: str | None = None,
        options: Mapping[str, Any] | None = None,
        position: int | None = None,
        ranks: Ranks = None,
    ) -> None:
        if name is not None and not (isinstance(name, str) and 0 < len(name.encode()) < 180):
            raise Error(f"A tool's name must be text of 1 to 179 bytes, not {name!r}.")
        if not isinstance(options or {}, Mapping):
            raise Error(f'options must be a dict, as in options={{"seconds": 1}}, not {options!r}.')
        source = source_of(tool, {**(options or {}), **({} if name is None else {"name": name})})
        chosen = self._chosen(ranks)
        if position is not None:
            stacks = self._agents.ask(ListTools(), chosen)
            check_position(position, min(map(len, stacks.values())) + 1)
        self._add(source, position, chosen, "added while running")

    def move(self, name: str, position: int, ranks: Ranks = None) -> None:
        stacks = self._stacks_with(name, ranks)
        check_position(position, min(map(len, stacks.values())))
        self._agents.ask(MoveTool(name, position), stacks)

    def enable(self, name: str, enabled: bool, ranks: Ranks = None) -> None:
        self._agents.ask(EnableTool(name, bool(enabled)), self._stacks_with(name, ranks))

    def remove(self, name: str, ranks: Ranks = None) -> None:
        self._agents.ask(RemoveTool(name), self._stacks_with(name, ranks))

    def restore(self, engines: "Engines", wanted: Arrangement) -> None:
        """After a restart, gives the new engines the stacks that the old ones had."""
        self._engines = engines
        present = self._agents.ask(ListTools(), sorted(wanted))
        alike: dict[tuple[object, ...], list[int]] = {}
        for rank, layers in wanted.items():
            sources = [id(self._added.get((rank, name))) for name, _ in layers]
            alike.setdefault((*layers, *sources), []).append(rank)
        for ranks in alike.values():
            self._arrange(ranks, present[ranks[0]], wanted[ranks[0]])

    def _arrange(
        self, ranks: list[int], present: list[Layer], wanted: list[tuple[str, bool]]
    ) -> None:
        sources = {name: self._added.get((ranks[0], name)) for name, _ in wanted}
        launched = {layer.name: layer for layer in present}
        for name in list(launched):
            if name not in sources or sources[name] is not None:
                self._agents.ask(RemoveTool(launched.pop(name).name), ranks)
        # A tool that the program itself brought in comes back when the program does so again.
        kept = [(name, on) for name, on in wanted if name in launched or sources[name]]
        for name, _ in kept:
            if (source := sources[name]) is not None:
                named = ToolSource(source.code, {**source.options, "name": name})
                self._add(named, None, ranks, "added again at a restart")
        movable = [
            (position, name, on)
            for position, (name, on) in enumerate(kept, 1)
            if name not in launched or not launched[name].is_fixed
        ]
        # From the bottom, each can be lifted to its place without shifting an earlier one.
        for _, name, _ in movable:
            self._agents.ask(MoveTool(name, len(kept)), ranks)
        for position, name, on in movable:
            self._agents.ask(MoveTool(name, position), ranks)
            self._agents.ask(EnableTool(name, on), ranks)

    def _chosen(self, ranks: Ranks) -> list[int]:
        size = self._rank_count() if self._engines is None else len(self._engines.ids)
        return chosen_ranks(ranks, size)

    def _stacks_with(self, name: str, ranks: Ranks) -> dict[int, list[Layer]]:
        """The stacks of `ranks`, or else all that have the tool. Raises unless it may change."""
        stacks = self._agents.ask(ListTools(), self._chosen(ranks))
        found = {
            rank: next((layer for layer in layers if layer.name == name), None)
            for rank, layers in stacks.items()
        }
        if ranks is None and any(found.values()):
            found = {rank: layer for rank, layer in found.items() if layer is not None}
        raise_refusals({rank: why_fixed(name, layer) for rank, layer in found.items()})
        return {rank: stacks[rank] for rank in found}

    def _add(self, source: ToolSource, position: int | None, ranks: list[int], origin: str) -> None:
        key = secrets.token_hex(8)
        try:
            self._prepare(key, source, ranks, origin)
            # A counter counts from the start of its watch, so that must precede the first call.
            self._agents.send(Refresh(), ranks, timeout_s=2)
        except BaseException:
            self._agents.send(DiscardTool(key), ranks, timeout_s=2)
            raise
        names = self._agents.ask(CommitTool(key, position), ranks)
        self._added |= dict.fromkeys(names.items(), source)

    def _prepare(self, key: str, source: ToolSource, ranks: list[int], origin: str) -> None:
        if isinstance(source.code, str):
            self._agents.ask(PrepareTool(key, tool_specs.join(source.code, source.options)), ranks)
        elif self._engines is None:
            raise Error("A Python tool can be added only through the scope that has the engines.")
        else:
            # Code goes by ipyparallel's channel, between cells. No pickle crosses our own.
            args = key, source.code, source.options, origin, ranks
            raise_refusals(dict(self._engines.apply(prepare_pickled, *args).values()))
