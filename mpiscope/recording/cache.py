"""What the snapshots of one reader share: decoded chunks, damage, and results of analysis."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from mpiscope.recording import chunks, manifest
from mpiscope.recording.manifest import Chunk, Manifest

# How often a reader tries again when the writer has replaced a file under it.
ATTEMPTS = 5
_CACHED_BYTES = 192 << 20


@dataclass(frozen=True)
class Damage:
    """A chunk whose rows are missing from what was read."""

    table: str
    chunk: Chunk
    reason: str

    def __str__(self) -> str:
        rows = f"{self.chunk.rows:,} rows of {self.table}"
        return f"{self.chunk.file} is damaged ({self.reason}), so {rows} are missing."


class ReadCache:
    """Reads a recording's files, and keeps what was read. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The last result of each `derived` function, with the chunks that it came from.
        self.derived: dict[Hashable, tuple[list[list[Chunk]], Any]] = {}
        # The results of each `Snapshot.reduce_chunks`, by file.
        self.reduced: dict[Hashable, dict[str, pl.DataFrame]] = {}
        # By table, the last `Snapshot.sums` and its version.
        self.sums: dict[str, tuple[int, pl.DataFrame]] = {}
        # The objects of `Snapshot.reader_state`, by their class.
        self.states: dict[type, Any] = {}
        self.damage: dict[str, Damage] = {}
        self._lock = threading.RLock()
        self._parsed: tuple[bytes, Manifest] | None = None
        # By file, with their size, the least recently used first.
        self._frames: OrderedDict[str, tuple[pl.DataFrame, int]] = OrderedDict()
        self._cached_bytes = 0

    def newest_manifest(self) -> Manifest:
        """The manifest that is on disk now; the same object until that changes."""
        with self._lock:
            text = manifest.read_text(self.path)
            if self._parsed is None or self._parsed[0] != text:
                self._parsed = text, manifest.parse(self.path, text)
            return self._parsed[1]

    def forget_unlisted(self, newest: Manifest) -> None:
        listed = {chunk.file for table in newest.tables.values() for chunk in table}
        with self._lock:
            for name in self._frames.keys() - listed:
                self._cached_bytes -= self._frames.pop(name)[1]

    def load(self, table: str, chunk: Chunk) -> pl.DataFrame | None:
        """A chunk's rows, or None if it is damaged. Raises FileNotFoundError if it has gone."""
        with self._lock:
            if chunk.file in self.damage:
                return None
            if chunk.file in self._frames:
                self._frames.move_to_end(chunk.file)
                return self._frames[chunk.file][0]
            try:
                frame = chunks.load(self.path, table, chunk)
            except chunks.DamagedError as error:
                self.damage[chunk.file] = Damage(table, chunk, str(error))
                return None
            self._frames[chunk.file] = frame, (size := int(frame.estimated_size()))
            self._cached_bytes += size
            while self._cached_bytes > _CACHED_BYTES and len(self._frames) > 1:
                self._cached_bytes -= self._frames.popitem(last=False)[1][1]
            return frame

    def evict_first(self, chunk: Chunk) -> None:
        """Puts its rows first in line, so that one pass over a long table evicts nothing else."""
        with self._lock:
            if chunk.file in self._frames:
                self._frames.move_to_end(chunk.file, last=False)
