"""What the ranks' counts of messages and collectives say about the operations that wait."""

import functools
from collections import Counter, defaultdict
from enum import Enum, auto
from typing import cast

import polars as pl

from mpiscope.analysis.hangs.evidence import Evidence, State
from mpiscope.analysis.hangs.threads import Operation
from mpiscope.analysis.query import joining
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op

_WILDCARD = Flag.ANY_SOURCE | Flag.ANY_TAG
# A receive that is being cancelled may take no message, and racing ones are in no known order.
_MAY_TAKE_NONE = Flag.CANCELLING | Flag.UNCERTAIN

# A channel as its receiver sees it: the communicator, the source and the tag.
_Channel = tuple[int, int, int]
_KEY = ["rank", "comm", "peer", "tag"]


class Match(Enum):
    """Whether the other side of a send or a receive has been posted."""

    NO = auto()
    MAYBE = auto()
    YES = auto()


class Counts:
    """The table `channels`, joined with the receives that are posted."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        channels = evidence.channels
        self._channels = channels = channels.with_columns(pl.col("sent", "received").fill_null(0))
        channels = channels.select(*_KEY, "sent", "received")
        if (joining.group_sizes(channels, _KEY) > 1).any():
            channels = channels.unique(_KEY, keep="last", maintain_order=True)
        # Messages that were sent and are not known to be received: by receiver, and by sender.
        self._unreceived: dict[int, dict[_Channel, int]] = defaultdict(dict)
        self._yet_to_receive: dict[int, set[int]] = defaultdict(set)
        messages = channels.drop_nulls(["peer", "tag"])
        taken = messages.select("comm", "tag", rank="peer", peer="rank", taken="received")
        left = joining.join_first(messages, taken, _KEY)
        left = left.select(*_KEY, count=pl.col("sent") - pl.col("taken").fill_null(0))
        for rank, comm, peer, tag, count in left.filter(pl.col("count") > 0).rows():
            self._unreceived[peer][comm, rank, tag] = count
            self._yet_to_receive[rank].add(peer)
        # Each rank's communicators, with the number of collectives that it has entered on them.
        self._entered: dict[int, dict[int, int]] = defaultdict(dict)
        collectives = channels.filter(pl.col("tag").is_null()).select("rank", "comm", "sent")
        for rank, comm, entered in collectives.rows():
            self._entered[rank][comm] = entered
        self._matches: dict[int, dict[Operation, Match]] = {}
        self._receives: dict[int, list[Operation]] = {}
        self._groups: dict[tuple[int, tuple[str, ...]], frozenset[int]] = {}
        self._absent: dict[tuple[int, int], frozenset[int]] = {}
        self._lost: dict[int, frozenset[int]] = {}
        self._simultaneous: dict[int, bool] = {}

    @functools.cached_property
    def _row_of(self) -> dict[tuple[int, ...], int]:
        keys = zip(*(self._channels[name].to_list() for name in _KEY), strict=True)
        return {key: row for row, key in enumerate(keys)}

    @functools.cached_property
    def _received_counts(self) -> list[int]:
        return self._channels["received"].to_list()

    def members(self, comm: int) -> frozenset[int]:
        return self._group(comm, "members", "remote")

    def peers(self, comm: int, rank: int) -> frozenset[int]:
        """The group that a rank's calls refer to: on an inter-communicator, the other one."""
        local, remote = self._group(comm, "members"), self._group(comm, "remote")
        return local if not remote or rank in remote else remote

    def partners(self, each: Operation) -> frozenset[int]:
        """The ranks that could match a send, a receive or a probe."""
        assert each.comm is not None
        return self.peers(each.comm, each.rank) if each.peer is None else frozenset([each.peer])

    def lost_on(self, comm: int) -> frozenset[int]:
        """The members that were read, but no longer have their counts of a communicator."""
        if comm not in self._lost:
            ranks = self._evidence.ranks
            self._lost[comm] = frozenset(
                number
                for number in self.members(comm)
                if number in ranks and ranks[number].pending_read_ns is not None
                if comm not in self._entered[number]
            )
        return self._lost[comm]

    def absent_from(self, comm: int, ordinal: int) -> frozenset[int]:
        """The members that are not known to have entered one of a communicator's collectives."""
        if (comm, ordinal) not in self._absent:
            self._absent[comm, ordinal] = frozenset(
                rank for rank in self.members(comm) if self._entered[rank].get(comm, 0) < ordinal
            )
        return self._absent[comm, ordinal]

    def behind(self, rank: int) -> list[frozenset[int]]:
        """Sets of ranks that have yet to take what this one has sent, also within collectives."""
        entered = self._entered[rank].items()
        late = [self.absent_from(*each) for each in entered if each[0] in self._evidence.comms]
        return [ranks for ranks in (frozenset(self._yet_to_receive[rank]), *late) if ranks]

    def has_messages(self, rank: int) -> bool:
        """Whether any was sent to a rank that it is not known to have received."""
        return bool(self._unreceived.get(rank))

    def match_of_receive(self, receive: Operation) -> Match:
        assert receive.comm is not None
        if self._is_received(receive):
            return Match.YES
        match = Match.NO
        if self.has_messages(receive.rank):
            if receive.rank not in self._matches:
                self._matches[receive.rank] = self._share_out(receive.rank)
            match = self._matches[receive.rank].get(receive, Match.MAYBE)
        lost = self.lost_on(receive.comm)
        uncounted = lost and not lost.isdisjoint(self.partners(receive))
        return Match.MAYBE if uncounted and match is Match.NO else match

    def match_of_send(self, send: Operation) -> Match:
        channel, receiver, ordinal = _route(send)
        taken = self._received(receiver, channel)
        if ordinal <= taken:
            return Match.YES
        posted = self._posted(receiver, channel)
        only_ours = (each for each in posted if self._candidates(each) == {channel})
        if ordinal <= taken + sum(not each.has(Flag.CANCELLING) for each in only_ours):
            return Match.YES
        # Racing threads may have numbered their messages the other way round.
        earliest = 1 if send.has(Flag.UNCERTAIN) else ordinal
        unknown = earliest <= taken + len(posted) or receiver in self.lost_on(channel[0])
        return Match.MAYBE if unknown else Match.NO

    def is_taken(self, send: Operation) -> bool:
        """Whether the receiver has counted a send's message."""
        channel, receiver, ordinal = _route(send)
        return ordinal <= self._received(receiver, channel)

    def is_delivered(self, send: Operation) -> bool:
        """Whether it is taken, and by a receive that has completed."""
        if None in (send.comm, send.peer, send.tag, send.ordinal) or not self.is_taken(send):
            return False
        channel, receiver, _ = _route(send)
        rank = self._evidence.ranks.get(receiver)
        return rank is not None and not any(
            each.op == Op.RECEIVE and _accepts(each, channel) for each in rank.pending
        )

    def unexpected_messages(self, receive: Operation) -> list[Row]:
        """Rows of `channels` for messages from its peer that no receive is posted for."""
        rank, sources = receive.rank, self.partners(receive)
        return [
            self._evidence.channels.row(self._row_of[source, comm, rank, tag], named=True)
            for (comm, source, tag), count in self._unreceived[rank].items()
            if source in sources and comm in self._entered[rank]
            if count > len(self._posted(rank, (comm, source, tag)))
        ]

    def _share_out(self, rank: int) -> dict[Operation, Match]:
        """Gives a rank's messages to its receives, which MPI serves in the order of posting."""
        # At most this many of a channel's messages are left for the receives that follow.
        left = dict(self._unreceived[rank])
        waits = self._evidence.ranks[rank].waits
        probes = [each for wait in waits for each in wait.operations if each.op == Op.PROBE]
        receives = (*self._open_receives(rank), *probes)
        # Earlier receives that take from any of several channels, and what they had between them.
        rivals: Counter[frozenset[_Channel]] = Counter()
        shared: dict[frozenset[_Channel], int] = {}
        matches = {}
        for receive in receives:
            channels = frozenset(each for each in self._candidates(receive) if left[each])
            if not channels:
                matches[receive] = Match.NO
                continue
            supply = sum(left[each] for each in channels)
            demand = sum(count for others, count in rivals.items() if others & channels)
            matches[receive] = Match.YES if supply > demand else Match.MAYBE
            if receive.op == Op.PROBE:
                continue
            if not self._takes_a_counted_message(receive):
                rivals[channels] += 1
            elif len(channels) == 1:
                left[min(channels)] -= 1
            else:
                rivals[channels] += 1
                shared[channels] = shared.get(channels, supply) - 1
                if shared[channels] == 0:
                    left |= dict.fromkeys(channels, 0)
        return matches

    def _takes_a_counted_message(self, receive: Operation) -> bool:
        """A wildcard may instead have got a message that its sender's counts do not show yet."""
        if receive.has(_MAY_TAKE_NONE) or receive.comm not in self._evidence.comms:
            return False
        return receive.peer is not None or self._held_at_once(receive.comm)

    def _held_at_once(self, comm: int) -> bool:
        """Whether there was a moment at which all the members had the counts that were read."""
        if comm not in self._simultaneous:
            ranks = [self._evidence.ranks.get(number) for number in self.members(comm)]
            read = [rank.pending_read_ns for rank in ranks if rank and rank.pending_read_ns]
            seen = [rank.seen_ns for rank in ranks if rank and rank.state is not State.ENDED]
            complete = len(read) == len(ranks) and not self.lost_on(comm)
            last_ns = max(read, default=0)
            self._simultaneous[comm] = complete and all(last_ns <= each for each in seen)
        return self._simultaneous[comm]

    def _open_receives(self, rank: int) -> list[Operation]:
        """Those whose message, if they have one, is not counted yet. The oldest comes first."""
        if rank not in self._receives and (state := self._evidence.ranks.get(rank)):
            blocking = [each for wait in state.waits for each in wait.operations]
            self._receives[rank] = [
                each
                for each in dict.fromkeys([*state.pending, *blocking])
                if each.op == Op.RECEIVE and not self._is_received(each)
            ]
        return self._receives.get(rank, [])

    def _is_received(self, receive: Operation) -> bool:
        """Whether the channel's count already includes this receive's message."""
        if receive.ordinal is not None or receive.function in ("MPI_Mrecv", "MPI_Improbe"):
            return receive.op == Op.RECEIVE
        if receive.function != "MPI_Mprobe":
            return False
        waits = self._evidence.ranks[receive.rank].waits
        return not any(receive in w.operations for w in waits if w.function == "MPI_Mprobe")

    def _candidates(self, receive: Operation) -> set[_Channel]:
        unreceived = self._unreceived[receive.rank]
        if receive.has(_WILDCARD):
            return {channel for channel in unreceived if _accepts(receive, channel)}
        return unreceived.keys() & {(receive.comm, receive.peer, receive.tag)}

    def _posted(self, rank: int, channel: _Channel) -> list[Operation]:
        return [receive for receive in self._open_receives(rank) if _accepts(receive, channel)]

    def _received(self, rank: int, channel: _Channel) -> int:
        row = self._row_of.get((rank, *channel))
        return 0 if row is None else self._received_counts[row]

    def _group(self, comm: int, *columns: str) -> frozenset[int]:
        key = comm, columns
        if key not in self._groups:
            listed = (n for column in columns for n in self._evidence.comms[comm][column] or ())
            # A process outside the job has no number, and may do anything.
            self._groups[key] = frozenset(-1 if n is None else n for n in listed)
        return self._groups[key]


def _route(send: Operation) -> tuple[_Channel, int, int]:
    """A numbered send's channel, receiver and ordinal."""
    comm, peer, tag, ordinal = cast(
        tuple[int, int, int, int], (send.comm, send.peer, send.tag, send.ordinal)
    )
    return (comm, send.rank, tag), peer, ordinal


def _accepts(receive: Operation, channel: _Channel) -> bool:
    comm, source, tag = channel
    any_source = receive.peer is None and receive.has(Flag.ANY_SOURCE)
    any_tag = receive.tag is None and receive.has(Flag.ANY_TAG)
    return (
        receive.comm == comm
        and (any_source or receive.peer == source)
        and (any_tag or receive.tag == tag)
    )
