"""Searching a directed graph.

NetworkX keeps three dictionaries for a node with one edge, and those take seconds in a large job.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class Digraph(Generic[Node]):
    """`targets` has where each node's edges lead. A node that has none need not be a key."""

    def __init__(self, targets: Mapping[Node, Collection[Node]]) -> None:
        self._targets = targets

    @functools.cached_property
    def reversed(self) -> "Digraph[Node]":
        sources: dict[Node, list[Node]] = {}
        for node, targets in self._targets.items():
            for target in targets:
                sources.setdefault(target, []).append(node)
        return Digraph(sources)

    def among(self, nodes: set[Node]) -> "Digraph[Node]":
        """Only the edges between these nodes."""
        return Digraph({node: nodes.intersection(self._targets.get(node, ())) for node in nodes})

    def reach(self, start: Iterable[Node]) -> set[Node]:
        """These nodes, and all to which edges lead from them, directly or not."""
        return _reach(start, self._targets)

    def weak_components(self) -> Iterator[set[Node]]:
        """The sets of nodes that edges connect, whatever their direction."""
        seen: set[Node] = set()
        for node in self._targets:
            if node not in seen:
                seen |= (part := _reach([node], self._targets, self.reversed._targets))
                yield part

    def strong_components(self) -> Iterator[set[Node]]:
        """The sets of nodes that all reach each other, by Gabow's path-based search."""
        # The nodes that have been seen and have no component yet, and each one's place among them.
        # A node that has its component has the place -1.
        unassigned: list[Node] = []
        places: dict[Node, int] = {}
        # The places at which the parts of the search's path begin that are known to be strong.
        starts: list[int] = []
        # The nodes to visit, last first. At a None the search leaves the last place on its `path`.
        ahead: list[Node | None] = [*self._targets]
        path: list[int] = []
        while ahead:
            if (node := ahead.pop()) is None:
                if starts[-1] == (first := path.pop()):
                    starts.pop()
                    yield (part := set(unassigned[first:]))
                    places.update(dict.fromkeys(part, -1))
                    del unassigned[first:]
            elif (place := places.get(node)) is None:
                place = places[node] = len(unassigned)
                unassigned.append(node)
                starts.append(place)
                path.append(place)
                ahead.append(None)
                ahead += self._targets.get(node, ())
            elif place >= 0:
                while starts[-1] > place:
                    starts.pop()


def _reach(start: Iterable[Node], *directions: Mapping[Node, Collection[Node]]) -> set[Node]:
    found = set(start)
    ahead = list(found)
    while ahead:
        node = ahead.pop()
        for targets in directions:
            for target in targets.get(node, ()):
                if target not in found:
                    found.add(target)
                    ahead.append(target)
    return found
