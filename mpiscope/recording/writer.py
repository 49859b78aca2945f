"""The one writer of a recording."""

import contextlib
import fcntl
import os
import socket
import sys
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from mpiscope.recording import budget, chunks, coverage, summaries
from mpiscope.recording.directory import MANIFEST
from mpiscope.recording.manifest import FORMAT, LOCK, MAGIC, Chunk, Manifest, write_file
from mpiscope.recording.schema import SUMMARIZED, SUMMARY, TABLES
from mpiscope.recording.shelves import Files, Shelf, SummarizedShelf

_HELD_FRAMES = 16
# Nearly every answer reads all of `drops`, so past this many rows only coarser ones are kept.
_MOST_DROPS = 200_000
# A reader that has just read the manifest must still find the files that it names.
_GRACE_S = 1.0
# Space held back, so that a full disk still has room for the account of what it cost.
_RESERVE = "reserve"
_RESERVE_BYTES = 1 << 20


class Writer:
    """Collects rows, and makes them visible to readers all at once on each `commit`."""

    def __init__(self, path: Path, info: dict[str, Any], budget_bytes: int) -> None:
        self._path = path
        self._info = dict(info)
        self._version = 0
        self._files = Files(path, budget_bytes)
        self._summarized = {name: SummarizedShelf(name, self._files) for name in SUMMARIZED}
        self._shelves = {
            name: self._summarized.get(name) or Shelf(name, self._files)
            for name in TABLES
            if not name.endswith(SUMMARY)
        }
        self._unwritten: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._latest: dict[str, pl.DataFrame] = {}
        # Files that are no longer listed, and wait for their readers.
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
        self._cover_records()
        try:
            self._write_rows()
            self._keep_budget()
            for shelf in self._shelves.values():
                shelf.tidy(closing)
            self._write_manifest(now_ns, closing)
        except OSError as error:
            self._recover(error, now_ns, closing)
        self._expire(_GRACE_S)

    def _recover(self, error: OSError, now_ns: int, closing: bool) -> None:
        """Make the space that the recording has now its budget, and go on within that."""
        if not self._warned:
            self._warned = True
            print(
                f"mpiscope: cannot write to {self._path} ({error.strerror}). The program runs on; "
                "detail that does not fit is dropped and counted.",
                file=sys.stderr,
            )
        self._remove(_RESERVE)
        self._expire(0.0)
        for table in budget.DETAIL:
            if frames := self._unwritten.pop(table, None):
                self.append("drops", budget.count_loss(table, pl.concat(frames)))
        self._files.budget_bytes = min(self._files.budget_bytes, self._size() * 3 // 4)
        while self._is_over_budget() and self._drop_oldest():
            pass
        try:
            self._write_rows()
            self._write_manifest(now_ns, closing)
        except OSError:
            # Deleting the dropped detail ahead of the manifest is the only way left to make room.
            for chunk in self._files.replaced:
                if chunk.file.startswith(budget.DETAIL):
                    self._remove(chunk.file)
            self._shrink_unwritten()
            with contextlib.suppress(OSError):  # The next commit tries again.
                self._write_rows()
                self._write_manifest(now_ns, closing)
        self._expire(0.0)

    def _shrink_unwritten(self) -> None:
        """Keep memory bounded for as long as the disk takes nothing."""
        for table in SUMMARIZED:
            if len(self._unwritten.get(table, ())) >= _HELD_FRAMES:
                rows = self._stamp(pl.concat(self._unwritten[table]))
                self._unwritten[table] = [summaries.coarsen(table, rows).drop(chunks.COMMIT)]

    def _stamp(self, frame: pl.DataFrame) -> pl.DataFrame:
        commit = pl.Series(chunks.COMMIT, [self._version], pl.Int64)
        return frame.hstack([commit.new_from_index(0, frame.height)])

    def _cover_records(self) -> None:
        if frames := self._unwritten.get("records"):
            records = pl.concat(frames, rechunk=True)
            self._unwritten["records"] = [records]
            self.append("coverage", coverage.of_records(records, self._job_size()))

    def _job_size(self) -> int:
        ranks = self._latest.get("ranks")
        # Spawned ranks come after the job's own.
        seen = 0 if ranks is None else ranks["rank"].n_unique()
        return max(self._info.get("size") or 1, seen)

    def _write_rows(self) -> None:
        # A version adds at most one chunk to a table.
        self._version += 1
        for table, frames in list(self._unwritten.items()):
            self._shelves[table].add(self._stamp(pl.concat(frames, rechunk=True)), self._version)
            del self._unwritten[table]

    def _is_over_budget(self) -> bool:
        return self._size() > self._files.budget_bytes

    def _size(self) -> int:
        return sum(shelf.size() for shelf in self._shelves.values())

    def _keep_budget(self) -> None:
        drops = self._summarized["drops"]
        while drops.rows() > _MOST_DROPS and drops.thin():
            pass
        if not self._is_over_budget():
            return
        sums = self._summarized.values()
        while sum(shelf.size() for shelf in sums) > self._files.budget_bytes // 2:
            if not any(shelf.thin() for shelf in sorted(sums, key=Shelf.size, reverse=True)):
                break
        while self._is_over_budget() and self._drop_oldest():
            pass
        self._write_rows()

    def _drop_oldest(self) -> bool:
        """Give up the oldest chunk of the largest table of detail. False if there is none."""
        table = max(budget.DETAIL, key=lambda name: self._shelves[name].size())
        # Small tables would free nothing worth what they say.
        if self._shelves[table].size() < self._files.budget_bytes // 8:
            table = "records"
        for chunk in self._shelves[table].listed:
            try:
                frame = chunks.load(self._path, table, chunk)
            except (chunks.DamagedError, FileNotFoundError):
                continue  # Its rows cannot be counted, so it stays listed for readers to warn of.
            self.append("drops", budget.count_loss(table, frame))
            self._shelves[table].remove(chunk)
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
            {
                table: listed
                for shelf in self._shelves.values()
                for table, listed in shelf.listing().items()
                if listed
            },
        )
        write_file(self._path / MANIFEST, msgspec.json.encode(manifest, enc_hook=str))
        self._expiring.append((time.monotonic(), self._files.replaced))
        self._files.replaced = []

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
    # `frame.schema` would take several times as long.
    if frame.columns == schema.names() and frame.dtypes == schema.dtypes():
        return frame
    absent = dict.fromkeys(schema.keys() - set(frame.columns))
    return frame.with_columns(**absent).select(schema.names()).cast(schema)
