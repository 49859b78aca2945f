"""The writer that keeps a recording's manifest, and with it the budget."""

import itertools
import logging
import os
import socket
import sys
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from mpiscope._log import log, survive
from mpiscope.recording import call_bins, chunks, directory, manifest, summaries
from mpiscope.recording.chunk_files import ChunkWriter
from mpiscope.recording.chunk_lists import ChunkList, SummarizedChunkList
from mpiscope.recording.directory import FILES_A_WRITER, FIRST_RELAY, LOCK, MANIFEST, OWNER, RESERVE
from mpiscope.recording.manifest import FORMAT, MAGIC, Chunk, Manifest, write_file
from mpiscope.recording.schema import TABLES

# While the disk takes nothing, a summarized table is coarsened when this many frames wait.
_HELD_FRAMES = 16
# A reader that has just read the manifest must still find the files that it names.
_GRACE_NS = 10**9
_RESERVE_BYTES = 1 << 20
# `records` has at most one file for so many bytes of the budget, but may always have the second
# number of files.
_BUDGET_A_FILE, _FEW_FILES = 1 << 17, 1024


def _is_of_relay(name: str) -> bool:
    return directory.writer_of(name) >= FIRST_RELAY


class Writer:
    """Collects rows and relays' chunks, and shows them to readers all at once on each `commit`.

    It takes over `lock`, from `directory.lock`, or else locks the directory itself. With `earlier`,
    the last manifest of a writer that has died, it carries on with that recording.
    """

    def __init__(
        self,
        path: Path,
        info: dict[str, Any],
        budget_bytes: int,
        lock: int | None = None,
        earlier: Manifest | None = None,
    ) -> None:
        self.path = path
        self._info = dict(info)
        # Rows that are given now are in every manifest of a higher version than this, and no other.
        self.version = 0 if earlier is None else earlier.version
        found = [] if earlier is None else [c for each in earlier.tables.values() for c in each]
        first = max((c.number + 1 for c in found if c.number < FILES_A_WRITER), default=0)
        self._files = ChunkWriter(path, OWNER, budget_bytes, first)
        # Chunks that the next manifest leaves out.
        self._replaced: list[Chunk] = []
        self._lists = {
            name: (SummarizedChunkList if table.summary else ChunkList)(
                name, self._files, self._replaced
            )
            for name, table in TABLES.items()
        }
        self._summarized = [c for c in self._lists.values() if isinstance(c, SummarizedChunkList)]
        self._droppable = [each for each in self._lists.values() if each.table.loss]
        self._unwritten: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._latest: dict[str, pl.DataFrame] = {}
        # Relays' chunks for the next commit, and between them the records that came before them.
        self._queued: deque[Chunk | pl.DataFrame] = deque()
        # Chunks that are no longer listed, and since when. Their files wait for late readers.
        self._expiring: deque[tuple[int, Chunk]] = deque()
        self._ranks_seen = 0
        self._warned = False
        self._lock: int | None = directory.lock(path) if lock is None else lock
        if earlier is None:
            self.commit(0)
        else:
            # A relay's file may be on its way into the manifest.
            keep = {MANIFEST, LOCK, *(chunk.file for chunk in found)}
            directory.remove_files(path, keep, only=lambda name: not _is_of_relay(name))
            for listed in self._lists.values():
                listed.resume(earlier.tables)
        with survive("reserving room on the disk", OSError, level=logging.WARNING):
            write_file(path / RESERVE, os.urandom(min(_RESERVE_BYTES, budget_bytes // 16)))

    def append(self, table: str, frame: pl.DataFrame) -> None:
        """Adds rows to a table that grows. A column that they lack is null."""
        if frame.height:
            self._unwritten[table].append(chunks.conform(frame, TABLES[table].columns))

    def discard_uncommitted(self) -> None:
        """Forgets the rows that were appended, and the chunks adopted, since the last commit."""
        self._queued.clear()
        for table in self._unwritten.keys() - self._latest.keys():
            del self._unwritten[table]

    def has_rows(self, table: str) -> bool:
        return bool(self._lists[table].listed or self._unwritten.get(table))

    def read(self, table: str, where: pl.Expr) -> pl.DataFrame:
        """Some of the rows that were appended to a table. Raises as `chunks.load` does."""
        stored = (chunks.load(self.path, table, chunk) for chunk in self._lists[table].listed)
        frames = itertools.chain(map(chunks.without_commit, stored), self._unwritten.get(table, ()))
        return pl.concat(
            [TABLES[table].columns.to_frame(), *(each.filter(where) for each in frames)]
        )

    def replace(self, table: str, frame: pl.DataFrame) -> None:
        """Gives all the rows of a table that is replaced whole."""
        frame = chunks.conform(frame, TABLES[table].columns)
        if table not in self._latest or not frame.equals(self._latest[table]):
            self._latest[table] = frame
            self._unwritten[table] = [frame]
            if table == "ranks":
                # Spawned ranks come after the job's own.
                self._ranks_seen = frame["rank"].n_unique()

    def adopt(self, chunk: Chunk, after_rows: bool = False) -> None:
        """Lists a relay's chunk of `records` from the next commit on, without reading it.

        It comes before the records that wait for that commit, unless it must come `after_rows`.
        """
        if after_rows:
            self._bin_records()
            self._queued += self._unwritten.pop("records", [])
        self._queued.append(chunk)

    def update_info(self, info: dict[str, Any]) -> None:
        self._info.update(info)

    def close(self, now_ns: int) -> None:
        if self._lock is None:
            return
        self._remove(RESERVE)
        self.commit(now_ns, closing=True)
        self._expire(now_ns)
        # Trial files, and what a relay wrote but did not live to report.
        listed = {chunk.file for chunk in self._lists["records"].listed}
        directory.remove_files(self.path, listed, only=_is_of_relay)
        self._remove(LOCK)
        os.close(self._lock)
        self._lock = None

    def commit(self, now_ns: int, closing: bool = False) -> None:
        """Publishes all that was given. A disk that refuses costs detail, and raises nothing."""
        self._bin_records()
        try:
            self._write_rows()
            self._keep_budget()
            for listed in self._lists.values():
                listed.compact(closing)
            self._write_manifest(now_ns, closing)
        except OSError as error:
            self._recover(error, now_ns, closing)
        self._expire(now_ns - _GRACE_NS)

    def _recover(self, error: OSError, now_ns: int, closing: bool) -> None:
        """Lowers the budget to less than the disk has taken so far, and commits within that."""
        log.log(logging.DEBUG if self._warned else logging.WARNING, "Cannot commit: %s", error)
        if not self._warned:
            self._warned = True
            print(
                f"mpiscope: cannot write to {self.path} ({error.strerror}). The program runs on; "
                "detail that does not fit is dropped and counted.",
                file=sys.stderr,
            )
        self._remove(RESERVE)
        self._expire(now_ns)
        for rows in [each for each in self._queued if isinstance(each, pl.DataFrame)]:
            self.append("drops", self._lists["records"].count_loss(rows))
        self._queued = deque(each for each in self._queued if isinstance(each, Chunk))
        for listed in self._droppable:
            if frames := self._unwritten.pop(listed.name, None):
                self.append("drops", listed.count_loss(pl.concat(frames)))
        self._files.budget_bytes = min(self._files.budget_bytes, self._size_bytes() * 3 // 4)
        self._drop_to_budget()
        if not self._try_to_publish(now_ns, closing):
            # Deleting the dropped detail ahead of the manifest is the only way left to make room.
            for chunk in self._replaced:
                if any(chunk.table == listed.name for listed in self._droppable):
                    self._remove(chunk.file)
            self._shrink_unwritten()
            self._try_to_publish(now_ns, closing)
        self._expire(now_ns)

    def _try_to_publish(self, now_ns: int, closing: bool) -> bool:
        with survive("committing to a disk that has refused before", OSError):
            self._write_rows()
            self._write_manifest(now_ns, closing)
            return True
        return False

    def _shrink_unwritten(self) -> None:
        """Keeps memory bounded for as long as the disk takes nothing."""
        for listed in self._summarized:
            if len(frames := self._unwritten.get(listed.name, [])) >= _HELD_FRAMES:
                rows = chunks.with_commit(pl.concat(frames), self.version)
                frames[:] = [chunks.without_commit(summaries.coarsen(listed.table, rows))]

    def _bin_records(self) -> None:
        if frames := self._unwritten.get("records"):
            frames[:] = [pl.concat(frames, rechunk=True)]
            self.append("coverage", call_bins.of_records(frames[0], self.job_size()))

    def job_size(self) -> int:
        """The number of ranks, which decides how many share a row of `coverage`."""
        return max(self._info.get("size") or 1, self._ranks_seen)

    def _write_rows(self) -> None:
        # A version adds at most one chunk to a table.
        while self._queued:
            self.version = version = self.version + 1
            if isinstance(item := self._queued[0], Chunk):
                chunk = msgspec.structs.replace(item, first=version, last=version)
                self._lists["records"].add(chunk, None)
            else:
                self._store("records", [item])
            self._queued.popleft()
        self.version += 1
        for table, frames in list(self._unwritten.items()):
            self._store(table, frames)
            del self._unwritten[table]

    def _store(self, table: str, frames: list[pl.DataFrame]) -> None:
        version = self.version
        rows = chunks.with_commit(pl.concat(frames, rechunk=True), version)
        self._lists[table].add(self._files.store(table, rows, version, version, tier=0), rows)

    def _drop_to_budget(self) -> None:
        budget_bytes, records = self._files.budget_bytes, self._lists["records"]
        sizes = {listed: listed.size_bytes() for listed in self._lists.values()}
        while sum(sizes.values()) > budget_bytes:
            largest = max(self._droppable, key=sizes.__getitem__)
            # A small table is worth more than the room that it would free.
            largest = records if sizes[largest] < budget_bytes // 8 else largest
            if (dropped := self._drop_oldest(largest)) is None:
                break
            sizes[largest] -= dropped.bytes
        while self._has_too_many_files() and self._drop_oldest(records):
            pass

    def _has_too_many_files(self) -> bool:
        most = max(self._files.budget_bytes // _BUDGET_A_FILE, _FEW_FILES)
        return len(self._lists["records"].listed) > most

    def _size_bytes(self) -> int:
        return sum(listed.size_bytes() for listed in self._lists.values())

    def _keep_budget(self) -> None:
        for listed in self._summarized:
            while listed.has_too_many_rows() and listed.drop_summarized():
                pass
        is_full = self._size_bytes() > self._files.budget_bytes
        if not (is_full or self._has_too_many_files()):
            return
        while (
            is_full
            and sum(each.size_bytes() for each in self._summarized) > self._files.budget_bytes // 2
        ):
            largest_first = sorted(self._summarized, key=ChunkList.size_bytes, reverse=True)
            if not any(listed.drop_summarized() for listed in largest_first):
                break
        self._drop_to_budget()
        self._write_rows()

    def _drop_oldest(self, listed: ChunkList) -> Chunk | None:
        """Removes a table's oldest chunk, and counts its rows as lost. None if there is none."""
        for chunk in listed.listed:
            # Rows that cannot be read cannot be counted, so they stay for readers to warn of.
            with survive(f"dropping {chunk.file}", chunks.DamagedError, FileNotFoundError):
                self.append("drops", listed.count_chunk(chunk))
                listed.remove(chunk)
                return chunk
        return None

    def _write_manifest(self, now_ns: int, closed: bool) -> None:
        entries = (item for listed in self._lists.values() for item in listed.entries().items())
        tables = {name: listed for name, listed in entries if listed}
        host = socket.gethostname()
        manifest.write(
            self.path,
            Manifest(MAGIC, FORMAT, self.version, now_ns, closed, host, self._info, tables),
        )
        self._expiring.extend((now_ns, chunk) for chunk in self._replaced)
        self._replaced.clear()

    def _expire(self, until_ns: int) -> None:
        """Deletes the files that left the manifest at `until_ns` or before."""
        while self._expiring and self._expiring[0][0] <= until_ns:
            self._remove(self._expiring.popleft()[1].file)

    def _remove(self, name: str) -> None:
        with survive(f"deleting {name}", OSError):
            (self.path / name).unlink(missing_ok=True)
