"""The one writer of a recording."""

import contextlib
import fcntl
import itertools
import logging
import os
import socket
import time
import zlib
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from mpiscope.recording import budget, chunks
from mpiscope.recording.directory import MANIFEST
from mpiscope.recording.manifest import FORMAT, LOCK, MAGIC, Chunk, Manifest, write_file
from mpiscope.recording.schema import TABLES

# This many chunks of one tier are merged into one of the next, until a chunk has _FULL_ROWS.
_FAN_IN = 16
_FULL_ROWS = 128_000
_PARQUET_ROWS = 32_000
# A reader that has just read the manifest must still find the files that it names.
_GRACE_S = 1.0
# Space held back, so that a full disk still has room for the account of what it cost.
_RESERVE = "reserve"
_RESERVE_BYTES = 1 << 20

_log = logging.getLogger("mpiscope")


class Writer:
    """Collects rows, and makes them visible to readers all at once on each `commit`."""

    def __init__(self, path: Path, info: dict[str, Any], budget_bytes: int) -> None:
        self._path = path
        self._info = dict(info)
        self._budget_bytes = budget_bytes
        self._version = 0
        self._file_numbers = itertools.count()
        self._tables: dict[str, list[Chunk]] = defaultdict(list)
        self._unwritten: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._latest: dict[str, pl.DataFrame] = {}
        # Files that the next manifest leaves out, then those that wait for their readers.
        self._replaced: list[Chunk] = []
        self._expiring: deque[tuple[float, list[Chunk]]] = deque()
        self._warned = False
        self._lock: int | None = os.open(path / LOCK, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with contextlib.suppress(OSError):  # Without locks, readers go by the manifest's age.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.commit(0)
        with contextlib.suppress(OSError):
            write_file(path / _RESERVE, os.urandom(min(_RESERVE_BYTES, budget_bytes // 16)))

    def append(self, table: str, frame: pl.DataFrame) -> None:
        if frame.height:
            self._unwritten[table].append(_conform(table, frame))

    def replace(self, table: str, frame: pl.DataFrame) -> None:
        frame = _conform(table, frame)
        if table not in self._latest or not frame.equals(self._latest[table]):
            self._latest[table] = frame
            self._unwritten[table] = [frame]

    def update_info(self, info: dict[str, Any]) -> None:
        self._info.update(info)

    def commit(self, now_ns: int) -> None:
        """Publish all that was given. A disk that refuses costs detail, and raises nothing."""
        self._commit(now_ns, closing=False)

    def close(self, now_ns: int) -> None:
        if self._lock is None:
            return
        self._remove(_RESERVE)
        self._commit(now_ns, closing=True)
        self._expire(0.0)
        self._remove(LOCK)
        os.close(self._lock)
        self._lock = None

    def _commit(self, now_ns: int, closing: bool) -> None:
        self._version += 1
        try:
            self._write_rows()
            for table in list(self._tables):
                self._merge(table, closing)
            self._keep_budget()
            self._write_manifest(now_ns, closing)
        except OSError as error:
            self._recover(error, now_ns, closing)
        self._expire(_GRACE_S)

    def _recover(self, error: OSError, now_ns: int, closing: bool) -> None:
        """Make the space that the recording has now its budget, and go on within that."""
        if not self._warned:
            self._warned = True
            _log.warning(
                "mpiscope: cannot write to %s (%s). The program runs on; detail that does not "
                "fit is dropped and counted.",
                self._path,
                error.strerror,
            )
        self._remove(_RESERVE)
        self._expire(0.0)
        for table in budget.DETAIL:
            if frames := self._unwritten.pop(table, None):
                self.append("drops", budget.count_loss(table, pl.concat(frames)))
        self._budget_bytes = min(self._budget_bytes, self._size() * 3 // 4)
        while self._size() > self._budget_bytes and self._drop_oldest():
            pass
        try:
            self._write_rows()
            self._write_manifest(now_ns, closing)
        except OSError:
            # Deleting the dropped detail ahead of the manifest is the only way left to make room.
            for chunk in self._replaced:
                if chunk.file.startswith(budget.DETAIL):
                    self._remove(chunk.file)
            self._shrink_unwritten()
            with contextlib.suppress(OSError):  # The next commit tries again.
                self._write_rows()
                self._write_manifest(now_ns, closing)
        self._expire(0.0)

    def _shrink_unwritten(self) -> None:
        """Keep memory bounded for as long as the disk takes nothing."""
        for table in budget.SUMMARIES:
            if len(self._unwritten.get(table, ())) >= _FAN_IN:
                rows = self._stamp(pl.concat(self._unwritten[table]))
                self._unwritten[table] = [budget.coarsen(table, rows).drop(chunks.COMMIT)]

    def _stamp(self, frame: pl.DataFrame) -> pl.DataFrame:
        commit = pl.Series(chunks.COMMIT, [self._version], pl.Int64)
        return frame.hstack([commit.new_from_index(0, frame.height)])

    def _write_rows(self) -> None:
        for table, frames in list(self._unwritten.items()):
            frame = self._stamp(pl.concat(frames, rechunk=True))
            chunk = self._store(table, frame, self._version, self._version, tier=0)
            if TABLES[table].latest:
                self._replaced += self._tables.pop(table, [])
            self._tables[table].append(chunk)
            del self._unwritten[table]

    def _store(self, table: str, frame: pl.DataFrame, first: int, last: int, tier: int) -> Chunk:
        # Uncompressed chunks must not use up a small budget.
        large = frame.height >= _PARQUET_ROWS or frame.estimated_size() > self._budget_bytes / 256
        suffix = "parquet" if tier or large else "arrow"
        data = chunks.encode(table, frame, suffix)
        name = f"{table}-{next(self._file_numbers):08}.{suffix}"
        write_file(self._path / name, data)
        chunk = Chunk(name, frame.height, len(data), zlib.crc32(data), first, last, tier)
        if table != "records":
            return chunk
        return msgspec.structs.replace(
            chunk,
            start_ns=frame["start_ns"].min(),
            end_ns=frame["end_ns"].max(),
            errors=(frame["error"] != 0).sum(),
        )

    def _merge(self, table: str, closing: bool) -> None:
        """Merge the newest chunks while enough of them share a tier; on closing, all that can."""
        listed = self._tables[table]
        while listed:
            tier = listed[-1].tier
            run: list[Chunk] = []
            for chunk in reversed(listed):
                if self._is_full(chunk) or (chunk.tier > tier and not closing):
                    break
                run.insert(0, chunk)
            if closing:
                if len(run) > 1 or (run and run[0].file.endswith(".arrow")):
                    self._rewrite(table, run, tier + 1)
                break
            if len(run) < _FAN_IN and sum(chunk.rows for chunk in run) < _FULL_ROWS:
                break
            if not self._rewrite(table, run, tier + 1):
                break
        # A burst can leave Arrow chunks stranded before a full one.
        for index in range(max(len(listed) - 2, 0), len(listed)):
            if self._is_full(listed[index]):
                before = reversed(listed[:index])
                run = list(itertools.takewhile(lambda c: c.file.endswith(".arrow"), before))
                if run:
                    self._rewrite(table, run[::-1], 1)
                    break

    def _is_full(self, chunk: Chunk) -> bool:
        # Detail is dropped a chunk at a time, so a chunk stays a small part of the budget.
        return chunk.rows >= _FULL_ROWS or chunk.bytes > self._budget_bytes // 64

    def _rewrite(self, table: str, run: list[Chunk], tier: int, coarser: bool = False) -> bool:
        """Put one chunk in place of neighbouring ones. False if one of them is damaged."""
        try:
            frame = pl.concat([chunks.load(self._path, table, chunk) for chunk in run])
        except (chunks.DamagedError, FileNotFoundError):
            return False  # It stays listed, so that readers warn of it.
        if coarser:
            frame = budget.coarsen(table, frame)
        listed = self._tables[table]
        index = listed.index(run[0])
        merged = self._store(table, frame, run[0].first, run[-1].last, tier)
        listed[index : index + len(run)] = [merged]
        self._replaced += run
        return True

    def _size(self, tables: tuple[str, ...] = tuple(TABLES)) -> int:
        return sum(chunk.bytes for name in tables for chunk in self._tables.get(name, ()))

    def _keep_budget(self) -> None:
        if self._size() <= self._budget_bytes:
            return
        if self._size(budget.SUMMARIES) > self._budget_bytes // 2:
            self._coarsen_oldest()
        while self._size() > self._budget_bytes and self._drop_oldest():
            self._write_rows()

    def _coarsen_oldest(self) -> None:
        """Coarsen the older half of the largest summary, a few chunks a commit."""
        table = max(budget.SUMMARIES, key=lambda name: self._size((name,)))
        listed = self._tables[table]
        older = listed[: (len(listed) + 1) // 2]
        runs = [older[index : index + _FAN_IN] for index in range(0, len(older), _FAN_IN)]
        if runs:
            run = max(runs, key=lambda run: sum(chunk.rows for chunk in run))
            self._rewrite(table, run, max(chunk.tier for chunk in run) or 1, coarser=True)

    def _drop_oldest(self) -> bool:
        """Give up the oldest chunk of the largest table of detail. False if there is none."""
        table = max(budget.DETAIL, key=lambda name: self._size((name,)))
        # Small tables would free nothing worth what they say.
        if table != "records" and self._size((table,)) < self._budget_bytes // 8:
            table = "records"
        for chunk in self._tables.get(table, ()):
            try:
                frame = chunks.load(self._path, table, chunk)
            except (chunks.DamagedError, FileNotFoundError):
                continue  # Its rows cannot be counted, so it stays listed for readers to warn of.
            self.append("drops", budget.count_loss(table, frame))
            self._tables[table].remove(chunk)
            self._replaced.append(chunk)
            return True
        return False

    def _write_manifest(self, now_ns: int, closed: bool) -> None:
        manifest = Manifest(
            MAGIC,
            FORMAT,
            self._version,
            now_ns,
            closed,
            socket.gethostname(),
            self._info,
            dict(self._tables),
        )
        write_file(self._path / MANIFEST, msgspec.json.encode(manifest, enc_hook=str))
        self._expiring.append((time.monotonic(), self._replaced))
        self._replaced = []

    def _expire(self, age_s: float) -> None:
        while self._expiring and time.monotonic() - self._expiring[0][0] >= age_s:
            for chunk in self._expiring.popleft()[1]:
                self._remove(chunk.file)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._path / name).unlink()


def _conform(table: str, frame: pl.DataFrame) -> pl.DataFrame:
    """The frame in its table's columns and types. A column that it lacks is null."""
    schema = TABLES[table].columns
    if frame.schema == schema:
        return frame
    absent = dict.fromkeys(schema.keys() - set(frame.columns))
    return frame.with_columns(**absent).select(schema.names()).cast(schema)
