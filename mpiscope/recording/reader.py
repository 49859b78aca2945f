"""Following a recording, finished or still growing, and keeping what has been read of it."""

import fcntl
import os
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import polars as pl

from mpiscope.recording import chunks, manifest
from mpiscope.recording.directory import MANIFEST
from mpiscope.recording.manifest import Chunk, Manifest
from mpiscope.recording.schema import TABLES
from mpiscope.recording.snapshot import ATTEMPTS, Damage, Snapshot

_CACHED_BYTES = 192 << 20
# Where a lock cannot tell, a writer that has not committed for this long is taken for dead.
_SILENCE_S = 15.0


class Reader:
    """Takes snapshots of a recording, and keeps the chunks that they share. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._manifest = str(self.path / MANIFEST)
        self._lock = threading.RLock()
        self._text = b""
        self._snapshot: Snapshot | None = None
        # By file, with their size, the least recently used first.
        self._frames: OrderedDict[str, tuple[pl.DataFrame, int]] = OrderedDict()
        self._cached_bytes = 0
        # What `Snapshot.derive` last made of each function, and from which chunks.
        self.derived: dict[Hashable, tuple[list[list[Chunk]], Any]] = {}
        # What `Snapshot.digest` has made of each chunk, by file.
        self.digests: dict[Hashable, dict[str, pl.DataFrame]] = {}
        # What `Snapshot.carried` has made, by its class.
        self.carried: dict[type, Any] = {}
        self._damage: dict[str, Damage] = {}
        self.snapshot()

    def snapshot(self) -> Snapshot:
        """The recording as of its last commit; the same object until that changes."""
        with self._lock:
            for attempt in range(1, ATTEMPTS + 1):
                # The writer is asked first, as it may close between the two questions.
                known = self._snapshot
                writing = (known is None or known.live) and self._locked()
                text = manifest.read_text(self.path)
                same = known is not None and text == self._text
                listing = known.manifest if known and same else manifest.parse(self.path, text)
                live = not listing.closed and self._is_live(listing, writing)
                if known and same and live == known.live:
                    return known
                if self._load_present(listing, last_try=attempt == ATTEMPTS):
                    break
            self._text = text
            self._snapshot = Snapshot(self, listing, live)
            self._forget_unlisted(listing)
            return self._snapshot

    def mark(self) -> Hashable:
        """Differs after a commit, and costs one system call."""
        try:
            status = os.lstat(self._manifest)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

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
            return time.time() - os.lstat(self._manifest).st_mtime < _SILENCE_S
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
        for name in self._frames.keys() - listed:
            self._cached_bytes -= self._frames.pop(name)[1]

    def load(self, table: str, chunk: Chunk) -> pl.DataFrame | None:
        """A chunk's rows, or None if it is damaged. Raises FileNotFoundError if it has gone."""
        with self._lock:
            if chunk.file in self._damage:
                return None
            if chunk.file in self._frames:
                self._frames.move_to_end(chunk.file)
                return self._frames[chunk.file][0]
            try:
                frame = chunks.load(self.path, table, chunk)
            except chunks.DamagedError as error:
                self.note_damage(table, chunk, str(error))
                return None
            self._frames[chunk.file] = frame, (size := int(frame.estimated_size()))
            self._cached_bytes += size
            while self._cached_bytes > _CACHED_BYTES and len(self._frames) > 1:
                self._cached_bytes -= self._frames.popitem(last=False)[1][1]
            return frame

    def demote(self, chunk: Chunk) -> None:
        """Its rows are the first to go, so that one pass over a long table evicts nothing else."""
        with self._lock:
            if chunk.file in self._frames:
                self._frames.move_to_end(chunk.file, last=False)

    def note_damage(self, table: str, chunk: Chunk, reason: str) -> None:
        with self._lock:
            self._damage[chunk.file] = Damage(table, chunk, reason)

    def damage(self) -> list[Damage]:
        with self._lock:
            return list(self._damage.values())
