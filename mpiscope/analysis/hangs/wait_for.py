"""What the hang rules are given, and what they give back."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mpiscope.analysis.finding import Site
from mpiscope.analysis.hangs import collectives, graph, reductions
from mpiscope.analysis.hangs.collectives import Mismatch
from mpiscope.analysis.hangs.dependencies import Dependency, DependencyFinder, Strength
from mpiscope.analysis.hangs.evidence import State, gather
from mpiscope.analysis.hangs.proof import Proof
from mpiscope.analysis.hangs.threads import Wait
from mpiscope.recording.snapshot import Snapshot

_STOPPED = (State.IDLE, State.ENDED)


@dataclass(frozen=True)
class Cause:
    """One hang, as a rule explains it. `waiters` are the ranks that it blocks directly."""

    waiters: Collection[int]
    culprits: Collection[int]
    text: str
    sites: list[Site | None]
    # Further ranks that the explanation rests on. They must be halted for it to be certain.
    others: Collection[int] = ()
    # Set if the waiters are not stuck, only kept waiting: whom each of them waits for.
    delayed: dict[int, list[Dependency]] | None = None


class Abandoned(NamedTuple):
    """Ranks that wait directly for `stopped` ones, which have ended or are idle."""

    waiters: set[int]
    stopped: set[int]
    dependencies: list[Dependency]


class WaitForAnalysis:
    """Who waits for whom in one snapshot, and who is stuck."""

    def __init__(self, snapshot: Snapshot, hang_after_ns: int) -> None:
        self._snapshot = snapshot
        self.evidence = gather(snapshot, hang_after_ns)
        self.ranks = self.evidence.ranks
        self._overdue = {
            wait.rank
            for rank in self.ranks.values()
            for wait in rank.waits
            if wait.waited_ns >= hang_after_ns
        }
        self.finder = DependencyFinder(self.evidence)
        self._waits = waits = {
            number: [(wait, self.finder.dependencies(wait)) for wait in rank.waits]
            for number, rank in self.ranks.items()
            if rank.waits
        }
        stopped = [n for n, rank in self.ranks.items() if rank.state in _STOPPED]
        self.graph = graph.WaitForGraph(waits, stopped)
        # Each with the ranks that it blocks.
        self.mismatches = self._block_on_mismatches(self._find_mismatches(snapshot))
        self.unmet = self.graph.unmet()
        self.edges = graph.edges_of(self.unmet)
        # Only those that have lasted long enough to be a hang.
        cycles = [cycle for cycle in self.graph.cycles(self.edges) if cycle <= self._overdue]
        # Each with the ranks that block each other in it. Their cycles need no other explanation.
        self.reduction_mismatches = list(
            reductions.mismatches(snapshot, self.evidence, self.graph, cycles)
        )
        explained = {rank for _, ranks in self.reduction_mismatches for rank in ranks}
        self.cycles = [cycle for cycle in cycles if explained.isdisjoint(cycle)]
        self.abandoned = list(self._abandoned())

    @functools.cached_property
    def proof(self) -> Proof:
        mismatches = [mismatch for mismatch, _ in self.mismatches]
        return Proof(
            self._snapshot, self.evidence, self.finder, self._waits, self.graph.stuck, mismatches
        )

    def waited_long(self, ranks: Iterable[int]) -> bool:
        """Whether any of these ranks has waited long enough for a hang."""
        return not self._overdue.isdisjoint(ranks)

    def _find_mismatches(self, snapshot: Snapshot) -> list[Mismatch]:
        """The collectives on which ranks disagree."""
        waiting = [
            (wait, dependencies, each)
            for waits in self.graph.waits.values()
            for wait, dependencies in waits
            for each in wait.operations
            if collectives.is_counted(each) and each.comm in self.evidence.comms
        ]
        # A collective that merely lacks a busy rank is not worth reading the stream for.
        comms = set(collectives.disputed(collectives.under_way(self.evidence))["comm"])
        comms |= {
            each.comm
            for wait, dependencies, each in waiting
            if each.comm is not None and (wait.rank in self.graph.stuck or not dependencies)
        }
        if not comms:
            return []
        return collectives.mismatches(snapshot, collectives.history(snapshot, self.evidence, comms))

    def _block_on_mismatches(self, found: list[Mismatch]) -> list[tuple[Mismatch, set[int]]]:
        """In the graph, give each wait in or after one a dependency that no rank can meet."""
        if not found:
            return []
        first: dict[int | None, int] = {each.comm: min(each.disputed) for each in found}
        blocked = defaultdict(set)

        def needs(wait: Wait, dependencies: list[Dependency]) -> list[Dependency]:
            broken = {
                each: Dependency(each, frozenset(), Strength.REQUIRED)
                for each in wait.operations
                if collectives.is_counted(each) and each.comm in first
                if (each.ordinal or 0) >= first[each.comm]
            }
            own = [broken.get(each) or self.finder.dependency(each) for each in wait.operations]
            if not broken or (wait.any_of and None in own):
                return dependencies
            for each in broken:
                blocked[each.comm].add(wait.rank)
            return list(filter(None, own))

        waits = {
            n: [(wait, needs(wait, own)) for wait, own in both] for n, both in self._waits.items()
        }
        self.graph = graph.WaitForGraph(waits, self.graph.stopped)
        return [(mismatch, blocked[mismatch.comm]) for mismatch in found]

    def _abandoned(self) -> Iterable[Abandoned]:
        """The groups in which a rank died, or in or behind which one has waited long."""
        stopped = frozenset(n for n in self.graph.stopped if not self._is_about_to_be_read(n))
        if not stopped:
            return
        # A wait that such a rank may have ended is no reason to blame its other sources either.
        unread = self.graph.stopped - stopped
        stuck = self.graph.stuck_among(self.graph.stuck - unread) if unread else self.graph.stuck
        direct = {
            rank: on_stopped
            for rank, dependencies in graph.narrowed(self.unmet, stopped.intersection).items()
            if rank in stuck and (on_stopped := [each for each in dependencies if each.ranks])
        }
        for ranks in graph.connected_ranks(graph.edges_of(direct)):
            waiters = ranks - stopped
            died = any(self.ranks[rank].died for rank in ranks & stopped)
            if died or self.waited_long(graph.reach(self.edges, waiters, backwards=True)):
                yield Abandoned(waiters, ranks & stopped, [d for n in waiters for d in direct[n]])

    def _is_about_to_be_read(self, number: int) -> bool:
        """Whether a stopped rank's counts lack its last calls, which the next reading will bring.

        It may well have done its part in those. A second thread could put off the reading for good.
        """
        rank = self.ranks[number]
        is_watched = rank.row["state"] in ("in_mpi", "idle") and not self.evidence.over
        return is_watched and rank.pending_read_ns is None and len(rank.mpi_tids) <= 1
