"""A node's ranks: which processes they are, and one reading of them all."""

import json
import socket
from collections.abc import Iterator

from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.listener import Visitor
from mpiscope.collect.relay.numbering import Numbering
from mpiscope.collect.relay.outbox import Amender, Outbox, Part, pack
from mpiscope.collect.relay.rank_reader import RankReader
from mpiscope.protocol import wire
from mpiscope.recording import Row

# A round goes on in another batch once one has this much.
_BATCH_BYTES = 1 << 23
_BUSY = ("starting", "computing", "in_mpi")


def _unrecorded(processes: int, clock: Clock) -> Row:
    loss: Row = {"stage": "ring", "name": "processes", "count": processes}
    return loss | dict.fromkeys(("start_ns", "end_ns"), clock.now_ns())


class Ranks:
    def __init__(self) -> None:
        self._numbering = Numbering()
        self._amender = Amender()
        # Processes that have loaded MPI, and may yet turn out to be ranks.
        self.candidates: list[Visitor] = []
        self.readers: list[RankReader] = []
        # For the next batch.
        self.complaints: list[str] = []
        self._drops: list[Row] = []
        self._replies: list[tuple[int, int, wire.Reply]] = []
        self._changed: set[str] = set()

    def is_busy(self) -> bool:
        return any(reader.status.state in _BUSY for reader in self.readers)

    def are_gone(self) -> bool:
        """No process is left that could make a call. Some may not have been read to the end."""
        living = [reader.visitor for reader in self.readers if not reader.ended]
        return not any(visitor.is_alive() for visitor in [*self.candidates, *living])

    def are_done(self) -> bool:
        return not self.candidates and all(reader.ended for reader in self.readers)

    def has_replies(self) -> bool:
        return bool(self._replies)

    def claims(self) -> list[wire.Claim]:
        """Those that the hub has yet to answer. Forgets processes that went without using MPI."""
        claims = []
        for visitor in list(self.candidates):
            gone = visitor.hung_up and not visitor.is_alive()
            if (claim := visitor.claim()) is not None:
                claims.append(claim)
            elif gone:
                self.candidates.remove(visitor)
                visitor.close()
        return claims

    def questions(self) -> list[wire.Question]:
        asked: dict[str, wire.Question] = {}
        for reader in self.readers:
            if reader.is_behind and not reader.ended:
                asked = reader.peers.questions | asked
        return list(asked.values())

    def hear(self, kin: wire.Kin) -> None:
        for reader in self.readers:
            reader.peers.hear(kin)

    def are_behind(self) -> bool:
        return any(reader.is_behind and not reader.ended for reader in self.readers)

    def admit(self, grant: wire.Grant, clock: Clock) -> RankReader | None:
        visitor = next((each for each in self.candidates if each.name == grant.segment), None)
        if visitor is None:
            return None
        self.candidates.remove(visitor)
        if grant.rank is None:
            # Its rank numbers are those of another job, and would be taken for this one's.
            self._drops.append({"generation": visitor.generation} | _unrecorded(1, clock))
            visitor.close()
            return None
        self.readers.append(RankReader(visitor, grant, clock, self._numbering))
        return self.readers[-1]

    def count_unwatched(self, processes: int, clock: Clock) -> None:
        """With no segment, nothing tells their generation or rank."""
        self._drops.append(_unrecorded(processes, clock))

    def expect_end(self) -> None:
        for reader in self.readers:
            reader.status.end_expected = reader.ended or reader.visitor.is_alive()

    def command(self, command: wire.Command) -> None:
        line = json.dumps({"id": command.request, "name": command.name, "args": command.args})
        asked = None if command.ranks is None else set(command.ranks)
        for reader in self.readers:
            generation, rank = reader.identity["generation"], reader.identity["rank"]
            if generation != command.generation or (asked is not None and rank not in asked):
                continue
            ended = reader.ended or reader.visitor.hung_up
            if ended or not reader.notes.has_agent:
                why = f"the rank {'has ended' if ended else 'runs no Python agent'}"
                self._replies.append((command.request, rank, wire.Reply(error=why)))
            else:
                reader.visitor.tell(line.encode() + b"\n")

    def read(self, clock: Clock, whole: bool, stage: str) -> Iterator[Outbox]:
        """The batches of one round. Only the last is `whole`, with the tables of the present."""
        out = Outbox(clock.now_ns(), whole, stage)
        for reader in [reader for reader in self.readers if not reader.ended]:
            if out.array_bytes >= _BATCH_BYTES:
                out.batch.whole = False
                yield self._set_aside(out)
                out = Outbox(clock.now_ns(), whole, stage)
            self._read(reader, out)
        self._set_aside(out)
        if whole:
            out.batch.replies, self._replies = self._replies, []
            out.batch.complaints, self.complaints = self.complaints, []
            if self._drops:
                out.append("drops", self._drops)
            out.batch.latest = {
                table: self._amender.shorten(table, pack(self._parts_of(table)))
                for table in self._changed
            }
            self._drops, self._changed = [], set()
        yield out

    def _set_aside(self, out: Outbox) -> Outbox:
        self._replies += out.replies
        self._changed |= out.changed
        return out

    def _read(self, reader: RankReader, out: Outbox) -> None:
        try:
            reader.visitor.tell()
            reader.read(out)
        except Exception as error:
            # A program that writes to stray addresses can spoil its segment.
            who = f"rank {reader.identity['rank']} on {socket.gethostname()}"
            self.complaints.append(f"{who} is no longer recorded: {error!r}.")
            reader.abandon(out)

    def _parts_of(self, table: str) -> list[Part]:
        parts: list[Part] = []
        for reader in self.readers:
            parts += [*reader.latest.get(table, ()), reader.notes.latest.get(table, [])]
        return parts
