"""Writing the files of chunks. Several processes may do so in one recording."""

import itertools
import zlib
from pathlib import Path
from typing import Any

import polars as pl

from mpiscope.recording import chunks, directory
from mpiscope.recording.manifest import Chunk, write_file
from mpiscope.recording.schema import SUMMARY, TABLES

# A merge gains nothing from this size on, so such a chunk is compressed at once. A smaller one is
# compressed only when it is merged.
LARGE_ROWS = 32_000
# The commit of rows whose writer cannot know it. It is later than any, so they count as new.
_UNKNOWN_COMMIT = 2**63 - 1


class ChunkWriter:
    """One process's source of chunk files.

    It counts its files from `first`, which is not 0 if it carries on from a writer that has died.
    """

    def __init__(self, path: Path, writer: int, budget_bytes: int, first: int = 0) -> None:
        self.path = path
        self.budget_bytes = budget_bytes
        self._writer, self._counts = writer, itertools.count(first)

    def store(self, table: str, frame: pl.DataFrame, first: int, last: int, tier: int) -> Chunk:
        """Writes the stored rows of commits `first` to `last`, of a table or of its summary."""
        # Uncompressed chunks must not use up a small budget.
        large = frame.height >= LARGE_ROWS or frame.estimated_size() > self.budget_bytes / 256
        suffix = "parquet" if tier or large else "arrow"
        name = directory.chunk_name(table, self._writer, next(self._counts), suffix)
        return _write(
            self.path / name, table, frame, chunks.encode(table, frame, suffix), first, last, tier
        )


def write_records(path: Path, writer: int, count: int, records: pl.DataFrame) -> Chunk:
    """Writes a relay's chunk, for `Writer.adopt`."""
    stored = chunks.with_commit(records, _UNKNOWN_COMMIT)
    data = chunks.encode("records", stored, "parquet", chunks.calls_by_thread(records))
    file = path / directory.chunk_name("records", writer, count, "parquet")
    return _write(file, "records", stored, data, 0, 0, 0)


def _write(
    file: Path, table: str, frame: pl.DataFrame, data: bytes, first: int, last: int, tier: int
) -> Chunk:
    write_file(file, data)
    facts: dict[str, Any] = {}
    if span := TABLES[table.removesuffix(SUMMARY)].span:
        facts = {"start_ns": frame[span[0]].min() or 0, "end_ns": frame[span[1]].max() or 0}
    if table == "records":
        facts["errors"] = (frame["error"] != 0).sum()
    return Chunk(file.name, frame.height, len(data), zlib.crc32(data), first, last, tier, **facts)
