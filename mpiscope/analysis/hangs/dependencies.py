"""Whom each waiting operation depends on, given all that has been sent, posted and entered."""

import itertools
import re
from collections import Counter, defaultdict
from enum import Enum, auto
from typing import NamedTuple

from mpiscope.analysis.hangs.evidence import Evidence, Operation, State, Wait
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op

# Collectives whose result depends on every member.
_ALL_TO_ALL = re.compile(
    r"MPI_(I?(barrier|allreduce|allgatherv?|alltoall[vw]?|reduce_scatter(_block)?)"
    r"|Comm_(split|split_type))",
    re.IGNORECASE,
)
# Calls that wait for other ranks in ways that the probe does not count.
_UNCOUNTED = re.compile(
    r"MPI_(Win_(fence|free|wait|complete|start|test)|Comm_(create_group|disconnect)"
    r"|File_(close|sync|set_(view|size|info|atomicity)|preallocate|.*_all|.*_ordered))"
)
_CHANNEL = ("rank", "comm", "peer", "tag")
_NEEDS_NOBODY = Flag.CANCELLING | Flag.CANCELLED | Flag.BUFFERED
_WILDCARD = Flag.ANY_SOURCE | Flag.ANY_TAG


class Strength(Enum):
    """How surely an operation keeps its call from returning."""

    # MPI does not let it complete without those ranks.
    REQUIRED = auto()
    # The library may have buffered it, or may not need that rank. It is to blame only if nothing
    # else explains the wait.
    POSSIBLE = auto()
    # Both sides are posted, but the peer stays outside MPI and so moves no data.
    PROGRESS = auto()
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
        # Messages sent and not known to be received: by receiver, then by (comm, source, tag).
        self._unreceived: dict[int, dict[tuple[int, int, int], int]] = defaultdict(dict)
        channels = evidence.channels
        keys = zip(*(channels[name].to_list() for name in _CHANNEL), strict=True)
        self._row_of = dict(zip(keys, itertools.count()))
        self._counts = {n: channels[n].fill_null(0).to_list() for n in ("sent", "received")}
        for (rank, comm, peer, tag), row in self._row_of.items():
            if (sent := self._counts["sent"][row]) and peer is not None and tag is not None:
                count = sent - self._count(peer, comm, rank, tag, "received")
                if count > 0:
                    self._unreceived[peer][comm, rank, tag] = count
        self._receives: dict[int, list[Operation]] = defaultdict(list)
        for number, state in evidence.ranks.items():
            blocking = [each for wait in state.waits for each in wait.operations]
            for each in dict.fromkeys(state.pending + blocking):
                if each.op == Op.RECEIVE and not self._is_received(each):
                    self._receives[number].append(each)
        self._matched: dict[int, set[Operation]] = {}
        self._groups: dict[tuple[int, bool], frozenset[int]] = {}
        self._absent: dict[tuple[int, int], frozenset[int]] = {}

    def dependencies(self, wait: Wait) -> list[Dependency]:
        """What a wait depends on: nothing, if all that it waits for is matched and moving."""
        if not wait.operations:
            return [self._infer(wait) if _UNCOUNTED.fullmatch(wait.function) else UNKNOWN]
        found = [self._dependency(each) for each in wait.operations]
        if wait.any_of and None in found:
            return []
        return [each for each in found if each is not None]

    def unexpected_messages(self, receive: Operation) -> list[Row]:
        """Rows of `channels` for messages from its peer that no receive is posted for."""
        sources = self._sources(receive)
        return [
            self._evidence.channels.row(self._row_of[source, comm, receive.rank, tag], named=True)
            for (comm, source, tag), count in self._unreceived[receive.rank].items()
            if source in sources and count > self._posted(receive.rank, comm, source, tag)
        ]

    def _members(self, comm: int) -> frozenset[int]:
        return self._group(comm, False) | self._group(comm, True)

    def _absent_from(self, comm: int, ordinal: int) -> frozenset[int]:
        """The members that have not entered one of a communicator's collectives."""
        if (comm, ordinal) not in self._absent:
            self._absent[comm, ordinal] = frozenset(
                rank
                for rank in self._members(comm)
                if self._count(rank, comm, None, None, "sent") < ordinal
            )
        return self._absent[comm, ordinal]

    def _dependency(self, each: Operation) -> Dependency | None:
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
            return Dependency(each, self._members(each.comm) - {each.rank}, Strength.INFERRED)
        if not (absent := self._absent_from(each.comm, each.ordinal)):
            return None
        if _ALL_TO_ALL.fullmatch(each.function) and not self._group(each.comm, True):
            return Dependency(each, absent, Strength.REQUIRED, every=True)
        if each.peer in absent and re.search("bcast|scatter", each.function.lower()):
            return Dependency(each, frozenset([each.peer]), Strength.REQUIRED)
        return Dependency(each, absent, Strength.POSSIBLE)

    def _send(self, send: Operation) -> Dependency | None:
        if send.comm is None or send.peer is None or send.tag is None or send.ordinal is None:
            return UNKNOWN
        taken = self._count(send.peer, send.comm, send.rank, send.tag, "received")
        if send.ordinal <= taken:
            return None
        posted = self._posted(send.peer, send.comm, send.rank, send.tag)
        # Racing threads may have numbered their messages the other way round.
        if send.ordinal <= taken + posted or (posted and send.has(Flag.UNCERTAIN)):
            return self._on_progress(send, send.peer)
        strength = Strength.REQUIRED if send.has(Flag.SYNCHRONOUS) else Strength.POSSIBLE
        return Dependency(send, frozenset([send.peer]), strength)

    def _receive(self, receive: Operation) -> Dependency | None:
        if receive.op == Op.PROBE:
            matched = bool(self._candidates(receive))
        else:
            matched = self._is_received(receive) or receive in self._matched_on(receive.rank)
        if not matched:
            return Dependency(receive, self._sources(receive), Strength.REQUIRED)
        sender = None if receive.peer is None else self._evidence.ranks.get(receive.peer)
        route = (Op.SEND, receive.comm, receive.rank)
        if sender and any((each.op, each.comm, each.peer) == route for each in sender.pending):
            return self._on_progress(receive, sender.row["rank"])
        return None

    def _is_received(self, receive: Operation) -> bool:
        """Whether the channel's count already includes this receive's message."""
        if receive.ordinal is not None or receive.function in ("MPI_Mrecv", "MPI_Improbe"):
            return True
        waits = self._evidence.ranks[receive.rank].waits
        probing = any(receive in w.operations for w in waits if w.function == "MPI_Mprobe")
        return receive.function == "MPI_Mprobe" and not probing

    def _on_progress(self, each: Operation, peer: int) -> Dependency | None:
        """A matched transfer still depends on its peer for as long as that is outside MPI."""
        other = self._evidence.ranks.get(peer)
        if other is None or other.state is State.WAITING or (other.inside and not other.died):
            return None
        return Dependency(each, frozenset([peer]), Strength.PROGRESS)

    def _infer(self, wait: Wait) -> Dependency:
        ranks = self._evidence.ranks
        comm = wait.comm if wait.comm in self._evidence.comms else None
        members = frozenset(ranks) if comm is None else self._members(comm)
        elsewhere = {n for n in members if n not in ranks or ranks[n].inside != wait.function}
        return Dependency(None, frozenset(elsewhere), Strength.INFERRED) if elsewhere else UNKNOWN

    def _matched_on(self, rank: int) -> set[Operation]:
        """A rank's pending receives that may have a message. Earlier ones are served first."""
        if rank not in self._matched:
            self._matched[rank] = set()
            claims: Counter[frozenset[tuple[int, int, int]]] = Counter()
            for receive in self._receives[rank]:
                candidates = self._candidates(receive)
                supply = sum(self._unreceived[rank][key] for key in candidates)
                if len(candidates) > 1:
                    supply -= sum(count for keys, count in claims.items() if keys < candidates)
                if supply > claims[candidates]:
                    claims[candidates] += 1
                    self._matched[rank].add(receive)
        return self._matched[rank]

    def _candidates(self, receive: Operation) -> frozenset[tuple[int, int, int]]:
        unreceived = self._unreceived[receive.rank]
        if receive.has(_WILDCARD):
            return frozenset(key for key in unreceived if _accepts(receive, *key))
        return frozenset(unreceived.keys() & {(receive.comm, receive.peer, receive.tag)})

    def _posted(self, rank: int, comm: int, source: int, tag: int) -> int:
        return sum(_accepts(receive, comm, source, tag) for receive in self._receives[rank])

    def _sources(self, receive: Operation) -> frozenset[int]:
        if receive.peer is not None:
            return frozenset([receive.peer])
        assert receive.comm is not None
        local, remote = self._group(receive.comm, False), self._group(receive.comm, True)
        return local if not remote or receive.rank in remote else remote

    def _group(self, comm: int, remote: bool) -> frozenset[int]:
        if (comm, remote) not in self._groups:
            listed = self._evidence.comms[comm]["remote" if remote else "members"] or ()
            # A process outside the job has no number, and may do anything.
            self._groups[comm, remote] = frozenset(-1 if n is None else n for n in listed)
        return self._groups[comm, remote]

    def _count(self, rank: int, comm: int, peer: int | None, tag: int | None, column: str) -> int:
        row = self._row_of.get((rank, comm, peer, tag))
        return 0 if row is None else int(self._counts[column][row])


def _accepts(receive: Operation, comm: int, source: int, tag: int) -> bool:
    any_source = receive.peer is None and receive.has(Flag.ANY_SOURCE)
    any_tag = receive.tag is None and receive.has(Flag.ANY_TAG)
    return (
        receive.comm == comm
        and (any_source or receive.peer == source)
        and (any_tag or receive.tag == tag)
    )
