"""Writing the files of chunks. Several processes may do so in one recording."""

import itertools
import zlib
from pathlib import Path
from typing import Any

import polars as pl

from mpiscope.recording import call_bins, chunks
from mpiscope.recording.manifest import Chunk, write_file
from mpiscope.recording.schema import SUMMARY, TABLES

# A file's number is its writer's number times this, plus a count, so names cannot collide.
FILES_A_WRITER = 10**12
# The writer that keeps the manifest, and the one that counts what was lost if that has died.
OWNER, AFTER_OWNER = 0, 1
# A merge gains nothing from this size on, so such a chunk is compressed at once. A smaller one is
# compressed only when it is merged.
LARGE_ROWS = 32_000
# The commit of rows whose writer cannot know it. It is later than any, so they count as new.
_UNKNOWN_COMMIT = 2**63 - 1


class ChunkWriter:
    """One process's source of chunk files. `number` comes from `Writer.add_writer`.

    It counts its files from `first`, which is not 0 if it carries on from a writer that has died.
    """

    def __init__(self, path: Path, number: int, budget_bytes: int, first: int = 0) -> None:
        self.path = path
        self.budget_bytes = budget_bytes
        self._numbers = itertools.count(number * FILES_A_WRITER + first)

    def write(self, table: str, frame: pl.DataFrame, job_size: int) -> list[Chunk]:
        """Writes rows for `Writer.adopt`, which must get the chunks in the order of writing."""
        if frame.is_empty():
            return []
        frame = chunks.conform(frame, TABLES[table].columns)
        written = [self.store(table, chunks.with_commit(frame, _UNKNOWN_COMMIT), 0, 0, tier=0)]
        if table == "records":
            written += self.write("coverage", call_bins.of_records(frame, job_size), job_size)
        return written

    def store(self, table: str, frame: pl.DataFrame, first: int, last: int, tier: int) -> Chunk:
        """Writes the stored rows of commits `first` to `last`, of a table or of its summary."""
        # Uncompressed chunks must not use up a small budget.
        large = frame.height >= LARGE_ROWS or frame.estimated_size() > self.budget_bytes / 256
        suffix = "parquet" if tier or large else "arrow"
        data = chunks.encode(table, frame, suffix)
        name = f"{table}-{next(self._numbers):08}.{suffix}"
        write_file(self.path / name, data)
        facts: dict[str, Any] = {}
        if span := TABLES[table.removesuffix(SUMMARY)].span:
            facts = {"start_ns": frame[span[0]].min() or 0, "end_ns": frame[span[1]].max() or 0}
        if table == "records":
            facts["errors"] = (frame["error"] != 0).sum()
        return Chunk(name, frame.height, len(data), zlib.crc32(data), first, last, tier, **facts)
