"""The wait-for graph: who can still be released, and which ranks hold each other."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import networkx as nx

from mpiscope.analysis.hangs.dependencies import OPEN, Grip, Need
from mpiscope.analysis.hangs.evidence import Wait

Needs = Mapping[int, list[tuple[Wait, list[Need]]]]


class Graph:
    """Waiting ranks and their needs. `stopped` ranks wait for nothing, and will do nothing."""

    def __init__(self, needs: Needs, stopped: Iterable[int]) -> None:
        self.needs = needs
        self.stopped = frozenset(stopped)
        self.stuck = self.settle({*needs, *self.stopped})

    def settle(self, suspects: Collection[int]) -> frozenset[int]:
        """Those of `suspects` that cannot move, even if every other rank does all it could."""
        stuck = set(suspects)
        # Thousands of ranks share one need at a collective, so each set is counted down once.
        left: dict[frozenset[int], int] = {}
        watchers: dict[frozenset[int], list[int]] = defaultdict(list)
        sets_of: dict[int, list[frozenset[int]]] = defaultdict(list)
        for rank in stuck & self.needs.keys():
            for need in self.all_needs(rank):
                watchers[need.ranks].append(rank)
        for ranks in watchers:
            held = ranks & stuck
            left[ranks] = len(held)
            for rank in held:
                sets_of[rank].append(ranks)

        def met(need: Need) -> bool:
            return left[need.ranks] == 0 if need.every else left[need.ranks] < len(need.ranks)

        queue = list(stuck & self.needs.keys())
        while queue:
            rank = queue.pop()
            if rank in stuck and any(_may_end(*wait, met) for wait in self.needs[rank]):
                stuck.remove(rank)
                for ranks in sets_of[rank]:
                    left[ranks] -= 1
                    if left[ranks] in (0, len(ranks) - 1):
                        queue += watchers[ranks]
        return frozenset(stuck)

    def all_needs(self, rank: int) -> list[Need]:
        return [need for _, needs in self.needs.get(rank, ()) for need in needs]

    def unmet(self) -> dict[int, list[Need]]:
        """For each stuck rank, the needs that keep it, narrowed to the stuck ranks in them."""
        narrowed: dict[frozenset[int], frozenset[int]] = {}
        found: dict[int, list[Need]] = {}
        for rank in self.stuck & self.needs.keys():
            found[rank] = []
            for need in blamed(self.all_needs(rank)):
                if need.ranks not in narrowed:
                    narrowed[need.ranks] = need.ranks & self.stuck
                held = narrowed[need.ranks]
                if held if need.every else len(held) == len(need.ranks):
                    found[rank].append(Need(need.operation, held, need.grip, need.every))
        return found

    def cycles(self, links: "nx.DiGraph[object]") -> list[frozenset[int]]:
        """Sets of ranks that hold each other, and would whatever became of all the others."""
        found = []
        parts = [part for part in nx.strongly_connected_components(links) if len(part) > 1]
        while parts:
            part = parts.pop()
            ranks = {node for node in part if isinstance(node, int)}
            core = self.settle(ranks)
            if len(core) == len(ranks):
                found.append(core)
            elif core:
                rest = links.subgraph(part - (ranks - core))
                parts += [each for each in nx.strongly_connected_components(rest) if len(each) > 1]
        return sorted(found, key=min)


def link(needs: Mapping[int, list[Need]]) -> "nx.DiGraph[object]":
    """Edges from each rank to the sets of ranks that it needs, and from those to their members."""
    links: nx.DiGraph[object] = nx.DiGraph()
    links.add_nodes_from(needs)
    for rank, each in needs.items():
        for need in each:
            if need.ranks not in links:
                links.add_edges_from((need.ranks, other) for other in need.ranks)
            links.add_edge(rank, need.ranks)
    return links


def reach(links: "nx.DiGraph[object]", start: Iterable[int], backwards: bool = False) -> set[int]:
    """The ranks that `start` wait for, directly or not; or backwards, that wait for them."""
    sources = [rank for rank in start if rank in links]
    layers = nx.bfs_layers(links.reverse(copy=False) if backwards else links, sources)
    return {node for layer in layers for node in layer if isinstance(node, int)}


def blamed(needs: list[Need]) -> list[Need]:
    """A transfer that only lacks attention is named if nothing is missing outright."""
    known = [need for need in needs if need is not OPEN]
    return [need for need in known if need.grip is not Grip.UNATTENDED] or known


def _may_end(wait: Wait, needs: list[Need], met: Callable[[Need], bool]) -> bool:
    if not needs or wait.any_of:
        return not needs or any(map(met, needs))
    if not all(met(need) for need in needs if need.grip is Grip.FIRM):
        return False
    # One need that may yet be met explains the wait, and the loose ones may be done already.
    return any(map(met, needs))
