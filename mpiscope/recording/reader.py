"""Reading a recording, finished or still growing."""

import fcntl
import os
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from mpiscope.recording import chunks, manifest
from mpiscope.recording.directory import MANIFEST
from mpiscope.recording.manifest import Chunk, Manifest
from mpiscope.recording.schema import TABLES

_CACHED_RECORDS = 2_000_000
# Where a lock cannot tell, a writer that has not committed for this long is taken for dead.
_SILENCE_S = 15.0
_ATTEMPTS = 5


@dataclass(frozen=True)
class Damage:
    """A chunk whose rows are missing from what was read."""

    table: str
    chunk: Chunk
    reason: str

    def __str__(self) -> str:
        rows = f"{self.chunk.rows:,} rows of {self.table}"
        return f"{self.chunk.file} is damaged ({self.reason}), so {rows} are missing."


class Reader:
    """Takes snapshots of a recording, and keeps the chunks that they share. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._lock = threading.RLock()
        self._text = b""
        self._snapshot: Snapshot | None = None
        self._frames: dict[str, pl.DataFrame] = {}
        self._records: OrderedDict[str, pl.DataFrame] = OrderedDict()
        self._damage: dict[str, Damage] = {}
        self.snapshot()

    def snapshot(self) -> "Snapshot":
        """The recording as of its last commit; the same object until that changes."""
        with self._lock:
            for attempt in range(1, _ATTEMPTS + 1):
                # The writer is asked first, as it may close between the two questions.
                known = self._snapshot
                writing = (known is None or known.live) and self._locked()
                text = manifest.read_text(self.path)
                same = known is not None and text == self._text
                listing = known.manifest if known and same else manifest.parse(self.path, text)
                live = not listing.closed and self._is_live(listing, writing)
                if known and same and live == known.live:
                    return known
                if self._load_present(listing, last_try=attempt == _ATTEMPTS):
                    break
            self._text = text
            self._snapshot = Snapshot(self, listing, live)
            self._forget_unlisted(listing)
            return self._snapshot

    def _locked(self) -> bool | None:
        """Whether a writer holds the lock; None on a file system that has no locks."""
        try:
            file = os.open(self.path / manifest.LOCK, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        finally:
            os.close(file)
        return False

    def _is_live(self, listing: Manifest, writing: bool | None) -> bool:
        if writing is not None and (writing or listing.host == socket.gethostname()):
            return writing
        try:
            return time.time() - (self.path / MANIFEST).lstat().st_mtime < _SILENCE_S
        except OSError:
            return False

    def _load_present(self, listing: Manifest, last_try: bool) -> bool:
        """Read now the tables that a later commit replaces. False if one has gone already."""
        for name, table in TABLES.items():
            for chunk in listing.tables.get(name, ()) if table.latest else ():
                try:
                    self.load(name, chunk)
                except FileNotFoundError:
                    if not last_try:
                        return False
                    self.note_damage(name, chunk, "it is missing")
        return True

    def _forget_unlisted(self, listing: Manifest) -> None:
        listed = {chunk.file for table in listing.tables.values() for chunk in table}
        for cache in (self._frames, self._records):
            for name in cache.keys() - listed:
                del cache[name]

    def load(self, table: str, chunk: Chunk) -> pl.DataFrame | None:
        """A chunk's rows, or None if it is damaged. Raises FileNotFoundError if it has gone."""
        with self._lock:
            cache = self._records if table == "records" else self._frames
            if chunk.file in self._damage:
                return None
            if chunk.file not in cache:
                try:
                    cache[chunk.file] = chunks.load(self.path, table, chunk)
                except chunks.DamagedError as error:
                    self.note_damage(table, chunk, str(error))
                    return None
            frame = cache[chunk.file]
            if table == "records":
                self._records.move_to_end(chunk.file)
                while sum(map(len, self._records.values())) > _CACHED_RECORDS:
                    self._records.popitem(last=False)
            return frame

    def note_damage(self, table: str, chunk: Chunk, reason: str) -> None:
        with self._lock:
            self._damage[chunk.file] = Damage(table, chunk, reason)

    def damage(self) -> list[Damage]:
        with self._lock:
            return list(self._damage.values())


class Snapshot:
    """All tables as of one commit. Rows are read when first asked for."""

    def __init__(self, reader: Reader, listing: Manifest, live: bool) -> None:
        self.reader = reader
        self.manifest = listing
        self.live = live
        # A writer's death is a change too, though it commits nothing.
        self.version = listing.version + (not live and not listing.closed)
        self.now_ns = listing.now_ns
        self.info: dict[str, Any] = listing.info
        self._tables: dict[str, pl.DataFrame] = {}
        self._overtaken: dict[str, Damage] = {}
        self._present = {
            name: [reader.load(name, chunk) for chunk in self._chunks(name)]
            for name, table in TABLES.items()
            if table.latest
        }

    def _chunks(self, table: str) -> list[Chunk]:
        return self.manifest.tables.get(table, [])

    def table(self, name: str) -> pl.DataFrame:
        if name == "records":
            return _join(name, list(self._read(name, self._chunks(name))))
        if name not in self._tables:
            if name in self._present:
                frames = [frame for frame in self._present[name] if frame is not None]
            else:
                frames = list(self._read(name, self._chunks(name)))
            self._tables[name] = _join(name, frames)
        return self._tables[name]

    def table_version(self, name: str) -> int:
        """A number that changes when the table's rows do."""
        listed = self._chunks(name)
        return listed[-1].last if listed else 0

    def records(self, start_ns: int | None = None, end_ns: int | None = None) -> pl.DataFrame:
        """The stream's rows that overlap a span, polls still going on included."""
        return pl.concat(self.record_batches(start_ns, end_ns))

    def record_batches(
        self, start_ns: int | None = None, end_ns: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """As `records`, a chunk at a time, for work that must not hold them all."""
        overlap = pl.lit(True)
        if start_ns is not None:
            overlap &= pl.col("end_ns") >= start_ns
        if end_ns is not None:
            overlap &= pl.col("start_ns") < end_ns
        whole = start_ns is None and end_ns is None
        for frame in self._read("records", self._overlapping(start_ns, end_ns)):
            yield (frame if whole else frame.filter(overlap)).drop(chunks.COMMIT)
        yield self.table("open_polls").filter(overlap)

    def records_after(self, version: int) -> Iterator[pl.DataFrame]:
        """The complete records that commits after `version` added, a chunk at a time."""
        newer = [chunk for chunk in self._chunks("records") if chunk.last > version]
        for frame in self._read("records", newer):
            yield frame.filter(pl.col(chunks.COMMIT) > version).drop(chunks.COMMIT)

    def recent_records(self, limit: int) -> Iterator[pl.DataFrame]:
        """Chunks of complete records, newest first, until they have held `limit` rows."""
        for frame in self._read("records", self._chunks("records")[::-1]):
            yield frame.drop(chunks.COMMIT)
            if (limit := limit - frame.height) <= 0:
                return

    def failed_records(self) -> pl.DataFrame:
        """The records that have an MPI error."""
        frames = self._read("records", [chunk for chunk in self._chunks("records") if chunk.errors])
        return _join("records", [frame.filter(pl.col("error") != 0) for frame in frames])

    def count_records(self, start_ns: int | None = None, end_ns: int | None = None) -> int:
        """At least as many rows as `records` would give, without reading any."""
        stored = sum(chunk.rows for chunk in self._overlapping(start_ns, end_ns))
        return stored + self.table("open_polls").height

    def damage(self, *tables: str) -> list[Damage]:
        """The chunks of these tables, or of all, that have been found unreadable so far."""
        found = [*self.reader.damage(), *self._overtaken.values()]
        return [damage for damage in found if not tables or damage.table in tables]

    def _overlapping(self, start_ns: int | None, end_ns: int | None) -> list[Chunk]:
        return [
            chunk
            for chunk in self._chunks("records")
            if (start_ns is None or chunk.end_ns >= start_ns)
            and (end_ns is None or chunk.start_ns < end_ns)
        ]

    def _read(self, table: str, wanted: list[Chunk]) -> Iterator[pl.DataFrame]:
        for chunk in wanted:
            try:
                frame = self.reader.load(table, chunk)
            except FileNotFoundError:
                frame = self._follow(table, chunk)
            if frame is not None:
                yield frame

    def _follow(self, table: str, chunk: Chunk) -> pl.DataFrame | None:
        """Find a chunk's rows in the one that the writer has since merged it into."""
        for _ in range(_ATTEMPTS):
            heirs = self.reader.snapshot()._chunks(table)
            heir = next((c for c in heirs if c.first <= chunk.first and chunk.last <= c.last), None)
            if heir is None:
                reason = "it went to keep the budget while it was being read"
                self._overtaken[chunk.file] = Damage(table, chunk, reason)
                return None
            if heir == chunk:
                break
            try:
                frame = self.reader.load(table, heir)
            except FileNotFoundError:
                continue
            ours = pl.col(chunks.COMMIT).is_between(chunk.first, chunk.last)
            rows = None if frame is None else frame.filter(ours)
            if rows is not None and rows.height != chunk.rows:
                reason = "it was coarsened to keep the budget while it was being read"
                self._overtaken[chunk.file] = Damage(table, chunk, reason)
            return rows
        self.reader.note_damage(table, chunk, "it is missing")
        return None


def _join(table: str, frames: list[pl.DataFrame]) -> pl.DataFrame:
    if not frames:
        return TABLES[table].columns.to_frame()
    return pl.concat(frames).drop(chunks.COMMIT)
