"""Which nodes' calls are streamed, and which relays write their records themselves."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mpiscope._log import survive
from mpiscope.collect.hub.present import NodeTables
from mpiscope.collect.unpack import BadBatchError
from mpiscope.protocol.batch import Batch, NumberedColumn, StreamReport, WrittenRecords
from mpiscope.protocol.relay_hub import FileGrant, StreamPlan
from mpiscope.protocol.wire import MOST_RANKS
from mpiscope.recording import directory
from mpiscope.recording.manifest import Chunk

# A rank's totals and its present cost the hub about as much as so many records a second.
_RECORDS_A_RANK = 58
# Relays that write their own chunks may make this many times the records that the hub takes.
_WRITTEN_TIMES = 5
# A node rejoins the stream only within this part of the limit, so that the choice is steady.
_REJOIN_SHARE = 0.8
# A streamed node may always make so many times the records of its last round.
_GROWTH = 4


@dataclass(eq=False)
class NodeStream:
    """A relay's part in the stream. `writer` is its number among the recording's writers."""

    writer: int
    report: StreamReport = field(default_factory=StreamReport)
    streamed: bool = True
    most_records: int | None = None
    first_rank: int = MOST_RANKS
    ranks: int = 0
    # None until the relay has made its trial file.
    shares_disk: bool | None = None
    known_numbers: dict[NumberedColumn, int] = field(default_factory=dict)
    _last_file: int = 0

    @property
    def writes(self) -> bool:
        return self.report.wants_to_write and self.shares_disk is not False

    def take(self, batch: Batch, path: Path) -> None:
        self.known_numbers = batch.known_numbers
        if batch.full:
            self.report = batch.stream
        if self.report.made_trial and self.shares_disk is None:
            self.shares_disk = os.path.lexists(path / directory.trial_name(self.writer))

    def allow(self, records_per_s: int, job_size: int) -> None:
        """A node's rate is known only after a round. This bounds a sudden burst of all nodes."""
        share = _WRITTEN_TIMES * records_per_s * self.ranks // max(job_size, self.ranks, 1)
        most = max(share, _GROWTH * self.report.records_per_s)
        self.most_records = (most if self.first_rank else None) if self.streamed else 0

    def chunk_of(self, written: WrittenRecords) -> Chunk:
        if not self.shares_disk or written.count <= self._last_file:
            raise BadBatchError("it has written a chunk without leave, or out of turn")
        self._last_file = written.count
        name = directory.chunk_name("records", self.writer, written.count, "parquet")
        span = written.start_ns, written.end_ns
        return Chunk(
            name, written.rows, written.bytes, written.crc32, 0, 0, 0, *span, written.errors
        )

    def plan(self, path: Path, job_size: int, tables: NodeTables) -> StreamPlan:
        if not (self.report.wants_to_write or self.report.made_trial or self.shares_disk):
            return StreamPlan(self.most_records)
        numbers = {}
        for name, known in self.known_numbers.items():
            lacking = range(known + 1, tables.numbers[name].highest + 1)
            numbers[name] = lacking.start, list(map(tables.numbers[name].one, lacking))
        grant = FileGrant(os.fsencode(path), self.writer, self.shares_disk, job_size, numbers)
        return StreamPlan(self.most_records, grant)


def check_file(path: Path, chunk: Chunk) -> None:
    with survive(f"looking for {chunk.file}", OSError):
        if os.lstat(path / chunk.file).st_size == chunk.bytes:
            return
    raise BadBatchError(f"{chunk.file} is not in the recording as it says")


def choose(streams: Iterable[NodeStream], records_per_s: int, ranks: int) -> None:
    """Streams the nodes with the lowest ranks, as many as fit the rate, and always the first."""
    limits = {False: records_per_s - _RECORDS_A_RANK * ranks, True: _WRITTEN_TIMES * records_per_s}
    taken: dict[bool, int] = {}
    for stream in sorted(streams, key=lambda each: each.first_rank):
        rate, route = stream.report.records_per_s, stream.writes
        limit = limits[route] * (1 if stream.streamed else _REJOIN_SHARE)
        stream.streamed = not (rate and taken.get(route)) or taken[route] + rate <= limit
        if stream.streamed:
            taken[route] = taken.get(route, 0) + rate
        stream.allow(records_per_s, ranks)
