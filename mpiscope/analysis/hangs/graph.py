"""The wait-for graph: which ranks can still be released, and which block each other."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from mpiscope.analysis.hangs import digraph
from mpiscope.analysis.hangs.dependencies import UNKNOWN, Dependency, Strength
from mpiscope.analysis.hangs.threads import Wait

# The nodes are ranks, and those sets of ranks that they wait for which are not one other rank.
Edges = digraph.Digraph[int | frozenset[int]]
Dependencies = Mapping[int, list[Dependency]]


class WaitForGraph:
    """Waiting ranks and their dependencies. `stopped` ranks wait for nothing and do nothing."""

    def __init__(
        self, waits: Mapping[int, list[tuple[Wait, list[Dependency]]]], stopped: Iterable[int]
    ) -> None:
        self.waits = waits
        self.stopped = frozenset(stopped)
        self.stuck = self.stuck_among({*waits, *self.stopped})

    def stuck_among(self, suspects: Collection[int]) -> frozenset[int]:
        """Those of `suspects` that cannot move, even if every other rank does all it could."""
        stuck = set(suspects)
        if self._is_closed(stuck):
            return frozenset(stuck)
        # Thousands of ranks wait for one set at a collective, so each set is counted down once.
        left: dict[frozenset[int], int] = {}
        waiters: dict[frozenset[int], list[int]] = defaultdict(list)
        sets_of: dict[int, list[frozenset[int]]] = defaultdict(list)
        for rank in stuck & self.waits.keys():
            for each in self._dependencies(rank):
                waiters[each.ranks].append(rank)
        for ranks in waiters:
            held = ranks & stuck
            left[ranks] = len(held)
            for rank in held:
                sets_of[rank].append(ranks)

        def met(each: Dependency) -> bool:
            return left[each.ranks] == 0 if each.every else left[each.ranks] < len(each.ranks)

        queue = list(stuck & self.waits.keys())
        while queue:
            rank = queue.pop()
            if rank in stuck and any(_may_end(*wait, met) for wait in self.waits[rank]):
                stuck.remove(rank)
                for ranks in sets_of[rank]:
                    left[ranks] -= 1
                    if left[ranks] in (0, len(ranks) - 1):
                        queue += waiters[ranks]
        return frozenset(stuck)

    def _is_closed(self, suspects: set[int]) -> bool:
        """A quick test for the usual hang, in which each waits for nothing but other suspects."""
        shared: dict[frozenset[int], bool] = {}
        for rank in suspects:
            for _, own in self.waits.get(rank, ()):
                for each in own:
                    if (within := shared.get(each.ranks)) is None:
                        within = shared[each.ranks] = bool(each.ranks) and each.ranks <= suspects
                    if not within:
                        return False
                if not own:
                    return False
        return True

    def _dependencies(self, rank: int) -> list[Dependency]:
        return [each for _, dependencies in self.waits[rank] for each in dependencies]

    def blamed(self, rank: int) -> list[Dependency]:
        """A rank's known dependencies. One on mere progress counts only if there is no other."""
        known = [each for each in self._dependencies(rank) if each is not UNKNOWN]
        return [each for each in known if each.strength is not Strength.PROGRESS] or known

    def unmet(self) -> dict[int, list[Dependency]]:
        """For each stuck rank, the dependencies that block it, narrowed to their stuck ranks."""
        stuck_in = functools.cache(self.stuck.intersection)

        def blocking(wait: Wait, own: list[Dependency]) -> list[Dependency]:
            # The usual case, in which nothing need be copied.
            if len(own) == 1 and len(own[0].ranks) == 1 and own[0].ranks <= self.stuck:
                return own
            found = [
                each if len(held) == len(each.ranks) else each._replace(ranks=held)
                for each in own
                if len(held := stuck_in(each.ranks)) >= (1 if each.every else len(each.ranks))
                if each is not UNKNOWN
            ]
            if len(found) < 2:
                return found
            # Beside one that is required, the others may be done already.
            required = [each for each in found if each.strength is Strength.REQUIRED]
            return required if required and not wait.any_of else found

        unmet = {}
        for rank in self.stuck & self.waits.keys():
            first, *others = [blocking(*wait) for wait in self.waits[rank]]
            unmet[rank] = list(itertools.chain(first, *others)) if others else first
        return unmet

    def cycles(self, edges: Edges) -> list[frozenset[int]]:
        """Sets of ranks that block each other, and would whatever became of all the others."""
        found = []
        parts = [part for part in edges.strong_components() if len(part) > 1]
        while parts:
            part = parts.pop()
            ranks = _ranks(part)
            core = self.stuck if ranks == self.stuck else self.stuck_among(ranks)
            if len(core) == len(ranks):
                found.append(core)
            elif core:
                rest = edges.among(part - (ranks - core))
                parts += [each for each in rest.strong_components() if len(each) > 1]
        return sorted(found, key=min)


def narrowed(
    dependencies: Dependencies, narrow: Callable[[frozenset[int]], frozenset[int]]
) -> dict[int, list[Dependency]]:
    """Each dependency with `narrow` applied to its ranks, once for all that share a set."""
    narrow = functools.cache(narrow)
    return {
        rank: [each._replace(ranks=narrow(each.ranks)) for each in own]
        for rank, own in dependencies.items()
    }


def edges_of(dependencies: Dependencies) -> Edges:
    """Edges from each rank to those that it waits for, by way of a set that many may share."""
    targets: dict[int | frozenset[int], Collection[int | frozenset[int]]] = {}
    sets: set[frozenset[int]] = set()
    for rank, own in dependencies.items():
        nodes: list[int | frozenset[int]] = []
        for each in own:
            if len(each.ranks) == 1 and rank not in each.ranks:
                nodes += each.ranks
            else:
                nodes.append(each.ranks)
                sets.add(each.ranks)
        # The garbage collector passes over a tuple of numbers.
        targets[rank] = tuple(nodes)
    targets.update({ranks: ranks for ranks in sets})
    return Edges(targets)


def reach(edges: Edges, start: Iterable[int], backwards: bool = False) -> set[int]:
    """`start` and the ranks that they wait for, directly or not; or that wait for them."""
    return _ranks((edges.reversed if backwards else edges).reach(start))


def connected_ranks(edges: Edges) -> list[set[int]]:
    """The ranks of each connected part of the graph."""
    return [_ranks(part) for part in edges.weak_components()]


def _ranks(nodes: Iterable[object]) -> set[int]:
    return {node for node in nodes if isinstance(node, int)}


def _may_end(wait: Wait, own: list[Dependency], met: Callable[[Dependency], bool]) -> bool:
    required = (each for each in own if each.strength is Strength.REQUIRED)
    if not wait.any_of and not all(map(met, required)):
        return False
    # One dependency that may yet be met explains the wait, and the weaker ones may be done already.
    return not own or any(map(met, own))
