"""A busy relay writes its records into the recording itself, if it shares the hub's file system.

It finds that out by making a file there, for which the hub then looks. Until then, and if anything
fails, the records go to the hub in batches.
"""

import enum
import logging
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from mpiscope._log import survive
from mpiscope.collect.relay.batch_builder import pack
from mpiscope.protocol.batch import Batch, NumberedColumn, StreamReport, WrittenRecords
from mpiscope.protocol.relay_hub import FileGrant
from mpiscope.recording import directory

if TYPE_CHECKING:
    from mpiscope.collect.unpack import Unpacker

# A relay writes files while its rounds have the first number of records, and none of fewer than
# the second. Less costs the hub less than another file would cost every reader.
_BUSY_RECORDS, _LEAST_RECORDS = 32_000, 4_000
# About so many rows of `coverage` go to the hub with a file, however large that is.
_COVERAGE_ROWS = 2048


class FileState(enum.Enum):
    """UNTRIED -> PREPARING -> TRIED -> WRITING. Each can lead to REFUSED, which is final."""

    UNTRIED = enum.auto()
    PREPARING = enum.auto()
    TRIED = enum.auto()
    WRITING = enum.auto()
    REFUSED = enum.auto()


class RecordFiles:
    """On the hub's own node it is never `allowed`, since the two then work side by side."""

    def __init__(self, allowed: bool) -> None:
        self.state = FileState.UNTRIED if allowed else FileState.REFUSED
        self._is_busy = False
        self._grant: FileGrant | None = None
        self._unpacker: Unpacker | None = None
        # By column, the highest of our numbers that the hub has been told, and has translated.
        self._defined: dict[NumberedColumn, int] = {"site": 0, "context": 0, "comm": 0}
        self._known = dict(self._defined)
        self._count = 0

    @property
    def is_writing(self) -> bool:
        return self.state is FileState.WRITING and self._grant is not None

    def report(self, round_records: int, records_per_s: int) -> StreamReport:
        """What the hub needs to know at the end of a full round."""
        self._is_busy = round_records >= _BUSY_RECORDS
        wants = self._is_busy and self.state is not FileState.REFUSED
        return StreamReport(records_per_s, wants, self.state is FileState.TRIED)

    def take(self, grant: FileGrant | None) -> None:
        is_new, self._grant = grant is not self._grant, grant
        if grant is None or not is_new:
            return
        if self.state is FileState.UNTRIED:
            self.state = FileState.PREPARING
            # Importing Polars takes longer than a ring lasts.
            threading.Thread(target=self._prepare, args=(grant,), daemon=True).start()
        elif self.state is FileState.TRIED and grant.shared is not None:
            self.state = FileState.WRITING if grant.shared else FileState.REFUSED
            if not grant.shared:
                with survive("removing the trial file", OSError):
                    _trial(grant).unlink()
        if self._unpacker is not None:
            for name, (first, numbers) in grant.numbers.items():
                for local, shared in enumerate(numbers, first):
                    if local == self._known[name] + 1:
                        self._unpacker.numbers[name].define(local, shared)
                        self._known[name] = local

    def _prepare(self, grant: FileGrant) -> None:
        state = FileState.REFUSED
        with survive("trying the recording's directory from this node", OSError, ImportError):
            if os.path.exists(_folder(grant) / directory.LOCK):
                from mpiscope.collect.unpack import Unpacker, new_numbers

                self._unpacker = Unpacker(new_numbers())
                _trial(grant).touch(0o600, exist_ok=False)
                state = FileState.TRIED
        self.state = state

    def will_write(self, batch: Batch) -> bool:
        records = batch.appended.get("records")
        rows = 0 if records is None else len(records.arrays["start_ns"].data) // 8
        return self.is_writing and rows >= (_LEAST_RECORDS if self._is_busy else _BUSY_RECORDS)

    def note_definitions(self, batch: Batch) -> None:
        """Comes before each batch is sent. It makes the batch ask for the numbers that we lack."""
        self._defined["site"] += len(batch.sites)
        self._defined["context"] += len(batch.contexts)
        self._defined["comm"] = max([self._defined["comm"], *(each.number for each in batch.comms)])
        if self.state is FileState.WRITING:
            batch.known_numbers = dict(self._known)

    def lacks_numbers(self, batch: Batch) -> bool:
        """Whether the hub has yet to number something that this batch's records may name."""
        return bool(batch.sites or batch.contexts or batch.comms) or self._known != self._defined

    def write(self, batch: Batch) -> None:
        """Puts a file in place of the batch's records, unless that fails."""
        from mpiscope.collect import unpack
        from mpiscope.recording import call_bins, chunk_files

        grant, self.state = self._grant, FileState.REFUSED
        assert grant is not None
        assert self._unpacker is not None
        with survive(
            "writing records on this node", OSError, unpack.BadBatchError, level=logging.WARNING
        ):
            rows = unpack.join(
                "records", [self._unpacker.unpack("records", batch.appended["records"])]
            )
            self._count += 1
            chunk = chunk_files.write_records(_folder(grant), grant.writer, self._count, rows)
            bins = call_bins.of_records(rows, grant.job_size, _COVERAGE_ROWS)
            coverage = pack([{column.name: column.to_numpy() for column in bins}])
            batch.written = WrittenRecords(
                self._count, chunk.rows, chunk.bytes, chunk.crc32, chunk.start_ns, chunk.end_ns,
                chunk.errors, coverage,
            )  # fmt: skip
            del batch.appended["records"]
            self.state = FileState.WRITING


def _folder(grant: FileGrant) -> Path:
    return Path(os.fsdecode(grant.path))


def _trial(grant: FileGrant) -> Path:
    return _folder(grant) / directory.trial_name(grant.writer)
