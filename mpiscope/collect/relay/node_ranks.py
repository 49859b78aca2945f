"""A node's ranks: which processes they are, and one round of reading them all."""

import json
import math
import socket
from collections.abc import Iterator

from mpiscope._log import hint, log
from mpiscope.collect import sources
from mpiscope.collect.clock import Clock
from mpiscope.collect.numbering import Numbering
from mpiscope.collect.relay.batch_builder import BatchBuilder, DeltaEncoder, Part, pack
from mpiscope.collect.relay.frame_namer import FrameNamer
from mpiscope.collect.relay.listener import Connection, RankProcess
from mpiscope.collect.relay.rank_reader import RankReader
from mpiscope.collect.relay.samples import RankSamples
from mpiscope.protocol import commands
from mpiscope.protocol.batch import RankReply
from mpiscope.protocol.client_hub import Reply, RunCommand
from mpiscope.protocol.relay_hub import RankAssignment, RankClaim, SpawnQuestion, SpawnRanks
from mpiscope.recording import Row

_BUSY = ("starting", "computing", "in_mpi")
_ENDED = "the rank has ended"


class NodeRanks:
    """A process is a candidate until the hub answers its claim. A rank then gets a reader."""

    def __init__(self) -> None:
        self._numbering = Numbering()
        self._deltas = DeltaEncoder()
        self.candidates: list[RankProcess] = []
        self.readers: list[RankReader] = []
        self._samples: dict[RankReader, RankSamples] = {}
        self._namer = FrameNamer()
        # Since when the next full round has waited for the namer, and for which of its answers.
        self._awaited: tuple[float, int] | None = None
        # For the next batch that ends a full round.
        self.warnings: list[str] = []
        self.replies: list[RankReply] = []
        self._drops: list[Row] = []
        self._changed: set[str] = set()

    def open_processes(self) -> list[RankProcess]:
        """Those that have yet to be read to their end."""
        return self.candidates + [reader.process for reader in self.readers if not reader.ended]

    def any_busy(self) -> bool:
        return any(not each.ended and each.tracker.state in _BUSY for each in self.readers)

    def any_behind(self) -> bool:
        return any(reader.is_behind for reader in self.readers)

    def holds_samples(self) -> bool:
        return any(samples.held for samples in self._samples.values())

    def awaits_names(self, now: float, most_s: float) -> bool:
        """Whether a round would lack samples that had been taken when this was first asked."""
        if self._awaited is None:
            for samples in self._samples.values():
                samples.collect()
            self._awaited = now, self._namer.asked
        since, answer = self._awaited
        return self._namer.answered < answer and now < since + most_s

    def claims(self) -> list[RankClaim]:
        """Those that the hub has yet to answer. Forgets processes that went without using MPI."""
        claims = []
        for process in list(self.candidates):
            gone = process.connection is Connection.HUNG_UP and not process.is_alive()
            if (claim := process.claim()) is not None:
                claims.append(claim)
            elif gone:
                self.candidates.remove(process)
                process.close()
        return claims

    def questions(self) -> list[SpawnQuestion]:
        asked: dict[str, SpawnQuestion] = {}
        for reader in self.readers:
            if reader.is_behind:
                asked = reader.peers.questions | asked
        return list(asked.values())

    def take_answer(self, answer: SpawnRanks) -> None:
        for reader in self.readers:
            reader.peers.take_answer(answer)

    def assign(self, assignment: RankAssignment, clock: Clock) -> RankReader | None:
        """Gives the new reader, if the answer to a claim has made a candidate a rank."""
        process = next((each for each in self.candidates if each.name == assignment.segment), None)
        if process is None:
            return None
        self.candidates.remove(process)
        if assignment.rank is None:
            # Its rank numbers are those of another job, and would be taken for this one's.
            self.count_unrecorded(1, clock, process.generation)
            process.close()
            return None
        sources.forget_rebuilt()
        self.readers.append(reader := RankReader(process, assignment, clock, self._numbering))
        if process.sampled is not None:
            self._samples[reader] = RankSamples(
                process.sampled,
                process.pid,
                reader.identity,
                reader.notes,
                self._numbering,
                self._namer,
            )
        return reader

    def count_unrecorded(self, processes: int, clock: Clock, generation: int | None = None) -> None:
        drop = {"generation": generation, "stage": "ring", "name": "processes", "count": processes}
        self._drops.append(drop | dict.fromkeys(("start_ns", "end_ns"), clock.now_ns()))

    def look_for_suspension(self) -> None:
        for reader in self.readers:
            if not reader.ended:
                reader.tracker.look_for_suspension()

    def expect_end(self) -> None:
        for reader in self.readers:
            reader.tracker.end_expected = reader.ended or reader.process.is_alive()

    def send_command(self, command: RunCommand) -> None:
        """Begins it on the ranks that it is for, and replies for those that cannot take it."""
        line = json.dumps({"id": command.id, "name": command.name, "args": command.args})
        is_about_mpit = issubclass(commands.TYPES.get(command.name, object), commands.MpitCommand)
        asked = None if command.ranks is None else set(command.ranks)
        for reader in self.readers:
            generation, rank = reader.identity["generation"], reader.identity["rank"]
            if generation != command.generation or (asked is not None and rank not in asked):
                continue
            why = None
            if reader.ended or reader.process.connection is Connection.HUNG_UP:
                why = _ENDED
            elif is_about_mpit:
                reader.notes.executor.begin(command, reader.notes.is_engine)
                self._serve_executor(reader)
            elif reader.notes.has_agent:
                reader.process.send(line.encode() + b"\n")
            else:
                why = "the rank runs no Python agent"
            if why is not None:
                self.replies.append((command.id, rank, Reply(error=why)))

    def _serve_executor(self, reader: RankReader) -> None:
        """Sends the next steps of commands about MPI_T, and takes the replies of finished ones."""
        link = reader.notes.executor
        if reader.ended:
            link.refuse_all(_ENDED)
        else:
            reader.process.send(link.unsent)
        self.replies += [(id, reader.identity["rank"], reply) for id, reply in link.replies]
        self.warnings += link.warnings
        link.unsent, link.replies, link.warnings = b"", [], []

    def read(
        self,
        clock: Clock,
        full: bool,
        loss_stage: str,
        last: bool = False,
        most_records: float = math.inf,
        batch_bytes: float = math.inf,
    ) -> Iterator[BatchBuilder]:
        """The batches of one round. Only the last is `full`, with the tables of the present.

        A `last` round holds no sample back. Another batch begins once one has `batch_bytes`.
        """
        for samples in self._samples.values() if full else ():
            samples.collect()
        self._numbering.forget_released_comms()
        out = BatchBuilder(clock.now_ns(), full, loss_stage, most_records)
        for reader in [reader for reader in self.readers if not reader.ended]:
            if out.array_bytes >= batch_bytes:
                out.batch.full = False
                self._keep_for_full_batch(out)
                yield out
                left = max(out.most_records - out.records, 0)
                out = BatchBuilder(clock.now_ns(), full, loss_stage, left)
            self._read(reader, out)
        if full:
            self._report_samples(out, clock, last)
        self._keep_for_full_batch(out)
        if full:
            out.batch.replies, out.batch.warnings = self.replies, self.warnings
            if self._drops:
                out.append("drops", self._drops)
            for table in self._changed:
                self._add_latest(out, table)
            self.replies, self.warnings, self._drops, self._changed = [], [], [], set()
        yield out

    def _report_samples(self, out: BatchBuilder, clock: Clock, last: bool) -> None:
        self._awaited = None
        for reader, samples in list(self._samples.items()):
            if reader.ended:
                samples.collect()
            try:
                if not reader.is_behind:
                    samples.report(out, clock, reader.ended, last)
            except Exception as error:
                log.warning("Cannot report samples", exc_info=True)
                who = f"rank {reader.identity['rank']} on {socket.gethostname()}"
                self.warnings.append(f"{who} is no longer sampled: {error!r}. {hint()}")
                samples.abandon(out)
            if reader.ended and not samples.held:
                del self._samples[reader]

    def _keep_for_full_batch(self, out: BatchBuilder) -> None:
        self.replies += out.replies
        self._changed |= out.changed - {"open_drops"}
        # Its rows move to `drops`, so it goes with them, or they would count twice meanwhile.
        if "open_drops" in out.changed:
            self._add_latest(out, "open_drops")

    def _add_latest(self, out: BatchBuilder, table: str) -> None:
        out.batch.latest[table] = self._deltas.shorten(table, pack(self._parts_of(table)))

    def _read(self, reader: RankReader, out: BatchBuilder) -> None:
        try:
            reader.read(out)
            reader.notes.report_writes(out)
        except Exception as error:
            # A program that writes to stray addresses can spoil its segment.
            who = f"rank {reader.identity['rank']} on {socket.gethostname()}"
            log.warning("Cannot read %s", who, exc_info=True)
            self.warnings.append(f"{who} is no longer recorded: {error!r}. {hint()}")
            reader.abandon(out)
        self._serve_executor(reader)

    def _parts_of(self, table: str) -> list[Part]:
        parts: list[Part] = []
        for reader in self.readers:
            parts += [*reader.latest.get(table, ()), reader.notes.latest.get(table, [])]
        if table == "thread_stacks":
            parts += [samples.latest for samples in self._samples.values()]
        return parts
