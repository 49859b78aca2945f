"""Whom each waiting operation depends on, given all that has been sent, posted and entered."""

import functools
import re
from enum import Enum, auto
from typing import NamedTuple

from mpiscope.analysis.hangs.counts import Counts, Match
from mpiscope.analysis.hangs.evidence import Evidence, State
from mpiscope.analysis.hangs.threads import Operation, Wait
from mpiscope.recording.schema import Flag, Op

# Collectives whose result depends on every member; does so at the root; depends on the root.
_FROM_ALL = re.compile(
    r"MPI_I?(barrier|allreduce|allgatherv?|alltoall[vw]?|reduce_scatter(_block)?)", re.IGNORECASE
)
_TO_ROOT = re.compile(r"MPI_I?(reduce|gatherv?)", re.IGNORECASE)
_FROM_ROOT = re.compile(r"MPI_I?(bcast|scatterv?)", re.IGNORECASE)
# Calls that wait for other ranks in ways that the probe does not count.
_UNCOUNTED = re.compile(
    r"MPI_(Win_(fence|free|wait|complete|start|test)|Comm_(create_group|disconnect)"
    r"|File_(close|sync|set_(view|size|info|atomicity)|preallocate|.*_all|.*_ordered))"
)
_NEEDS_NOBODY = Flag.CANCELLING | Flag.CANCELLED | Flag.BUFFERED


class Strength(Enum):
    """How surely an operation keeps its call from returning."""

    # MPI does not let it complete without those ranks.
    REQUIRED = auto()
    # The library may have buffered it, or may not need that rank. It is to blame only if nothing
    # else explains the wait.
    POSSIBLE = auto()
    # Both sides are posted, but the peer stays outside MPI and so moves no data.
    PROGRESS = auto()
    # The counts do not show whether those ranks have done their part.
    UNDECIDED = auto()
    # It is not known whom the call waits for, only whom it might.
    INFERRED = auto()


class Dependency(NamedTuple):
    """An operation can go on once any of `ranks` acts, or with `every`, once all of them have."""

    operation: Operation | None
    ranks: frozenset[int]
    strength: Strength
    every: bool = False


# For a wait that no rank is known to decide, such as one for a file.
UNKNOWN = Dependency(None, frozenset(), Strength.POSSIBLE, every=True)


class DependencyFinder:
    """Matches waiting operations against the messages and collectives that are under way."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.counts = Counts(evidence)
        self._found: dict[Operation, Dependency | None] = {}
        # Thousands of ranks in one collective share a set.
        self._absent_among = functools.cache(
            lambda absent, senders, lost: (absent & senders) - lost
        )

    def dependencies(self, wait: Wait) -> list[Dependency]:
        """What a wait depends on: nothing, if all that it waits for is matched and moving."""
        if not wait.operations:
            return [self._infer(wait) if _UNCOUNTED.fullmatch(wait.function) else UNKNOWN]
        found = [self.dependency(each) for each in wait.operations]
        if wait.any_of and None in found:
            return []
        return [each for each in found if each is not None]

    def dependency(self, each: Operation) -> Dependency | None:
        """What an operation depends on: None, if it is matched and moving."""
        if each not in self._found:
            self._found[each] = self._find(each)
        return self._found[each]

    def _find(self, each: Operation) -> Dependency | None:
        if each.op == Op.OTHER or each.comm not in self._evidence.comms:
            return UNKNOWN
        if each.has(_NEEDS_NOBODY):
            return None
        if each.op == Op.COLLECTIVE:
            return self._collective(each)
        if each.peer is None and not each.has(Flag.ANY_SOURCE):
            return None
        return self._send(each) if each.op == Op.SEND else self._receive(each)

    def _collective(self, each: Operation) -> Dependency | None:
        assert each.comm is not None
        if each.ordinal is None or each.has(Flag.PERSISTENT):
            return Dependency(each, self.counts.members(each.comm) - {each.rank}, Strength.INFERRED)
        if not (absent := self.counts.absent_from(each.comm, each.ordinal)):
            return None
        lost = self.counts.lost_on(each.comm)
        if needed := self._absent_among(absent, self._senders(each), lost):
            return Dependency(each, needed, Strength.REQUIRED, every=True)
        return Dependency(each, absent, Strength.UNDECIDED if lost else Strength.POSSIBLE)

    def _senders(self, each: Operation) -> frozenset[int]:
        """The ranks without which the standard does not let a collective end on this one."""
        assert each.comm is not None
        if each.has(Flag.EMPTY_BLOCK):
            return frozenset()
        is_root = each.peer == each.rank
        if _FROM_ALL.fullmatch(each.function) or (is_root and _TO_ROOT.fullmatch(each.function)):
            return self.counts.peers(each.comm, each.rank)
        if each.peer is not None and _FROM_ROOT.fullmatch(each.function):
            return frozenset([each.peer])
        return frozenset()

    def _send(self, send: Operation) -> Dependency | None:
        if send.peer is None or send.tag is None or send.ordinal is None:
            return UNKNOWN
        match = self.counts.match_of_send(send)
        if match is Match.YES:
            return None if self.counts.is_taken(send) else self._on_progress(send, send.peer)
        strength = Strength.REQUIRED if send.has(Flag.SYNCHRONOUS) else Strength.POSSIBLE
        strength = strength if match is Match.NO else Strength.UNDECIDED
        return Dependency(send, self.counts.partners(send), strength)

    def _receive(self, receive: Operation) -> Dependency | None:
        match = self.counts.match_of_receive(receive)
        if match is not Match.YES:
            strength = Strength.REQUIRED if match is Match.NO else Strength.UNDECIDED
            return Dependency(receive, self.counts.partners(receive), strength)
        sender = None if receive.peer is None else self._evidence.ranks.get(receive.peer)
        route = (Op.SEND, receive.comm, receive.rank)
        if sender and any((each.op, each.comm, each.peer) == route for each in sender.pending):
            return self._on_progress(receive, sender.number)
        return None

    def _on_progress(self, each: Operation, peer: int) -> Dependency | None:
        """A matched transfer still depends on its peer for as long as that is outside MPI."""
        other = self._evidence.ranks.get(peer)
        if other is None or other.state is State.WAITING or (other.inside and not other.died):
            return None
        return Dependency(each, frozenset([peer]), Strength.PROGRESS)

    def _infer(self, wait: Wait) -> Dependency:
        ranks = self._evidence.ranks
        comm = wait.comm if wait.comm in self._evidence.comms else None
        members = frozenset(ranks) if comm is None else self.counts.members(comm)
        elsewhere = {n for n in members if n not in ranks or ranks[n].inside != wait.function}
        return Dependency(None, frozenset(elsewhere), Strength.INFERRED) if elsewhere else UNKNOWN
