"""The writer that keeps a recording's manifest, and with it the budget."""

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
from mpiscope.recording.chunk_files import AFTER_OWNER, FILES_A_WRITER, OWNER, ChunkWriter
from mpiscope.recording.chunk_lists import ChunkList, SummarizedChunkList
from mpiscope.recording.directory import LOCK, MANIFEST, RESERVE
from mpiscope.recording.manifest import FORMAT, MAGIC, Chunk, Manifest, write_file
from mpiscope.recording.schema import TABLES

# While the disk takes nothing, a summarized table is coarsened when this many frames wait.
_HELD_FRAMES = 16
# A reader that has just read the manifest must still find the files that it names.
_GRACE_NS = 10**9
_RESERVE_BYTES = 1 << 20


class Writer:
    """Collects rows and others' chunks, and shows them to readers all at once on each `commit`.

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
        self._path = path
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
        # For each other writer, the number of its last file that was adopted.
        self._adopted: dict[int, int] = {}
        # Chunks that are no longer listed, and since when. Their files wait for late readers.
        self._expiring: deque[tuple[int, Chunk]] = deque()
        self._warned = False
        self._lock: int | None = directory.lock(path) if lock is None else lock
        if earlier is None:
            self.commit(0)
        else:
            directory.remove_files(path, keep={MANIFEST, LOCK, *(chunk.file for chunk in found)})
            for listed in self._lists.values():
                listed.resume(earlier.tables)
        with survive("reserving room on the disk", OSError, level=logging.WARNING):
            write_file(path / RESERVE, os.urandom(min(_RESERVE_BYTES, budget_bytes // 16)))

    def append(self, table: str, frame: pl.DataFrame) -> None:
        """Adds rows to a table that grows. A column that they lack is null."""
        if frame.height:
            self._unwritten[table].append(chunks.conform(frame, TABLES[table].columns))

    def discard_uncommitted(self) -> None:
        """Forgets the rows that were appended since the last commit."""
        for table in self._unwritten.keys() - self._latest.keys():
            del self._unwritten[table]

    def has_rows(self, table: str) -> bool:
        return bool(self._lists[table].listed or self._unwritten.get(table))

    def replace(self, table: str, frame: pl.DataFrame) -> None:
        """Gives all the rows of a table that is replaced whole."""
        frame = chunks.conform(frame, TABLES[table].columns)
        if table not in self._latest or not frame.equals(self._latest[table]):
            self._latest[table] = frame
            self._unwritten[table] = [frame]

    def add_writer(self) -> int:
        """A new number, for the `ChunkWriter` of another process."""
        number = max(self._adopted, default=AFTER_OWNER) + 1
        self._adopted[number] = -1
        return number

    def adopt(self, chunk: Chunk) -> None:
        """Lists another writer's chunk from the next commit on. One that comes again is ignored.

        From now on this writer merges and deletes it like its own. A large chunk is not read.
        Raises as `chunks.load` does, and ValueError for a chunk that no writer of ours can have.
        """
        writer, listed = chunk.number // FILES_A_WRITER, self._lists.get(chunk.table)
        if writer not in self._adopted or listed is None or listed.table.latest:
            raise ValueError(f"{chunk.file} is of an unknown writer, or of no table that grows")
        if chunk.number <= self._adopted[writer]:
            return
        # A version adds at most one chunk to a table, so each adopted chunk gets its own.
        version, rows = self.version + 1, None
        if listed.needs_rows(chunk):
            stored = chunks.load(self._path, listed.name, chunk)
            rows = chunks.with_commit(chunks.without_commit(stored), version)
        listed.add(msgspec.structs.replace(chunk, first=version, last=version), rows)
        self.version, self._adopted[writer] = version, chunk.number

    def update_info(self, info: dict[str, Any]) -> None:
        self._info.update(info)

    def close(self, now_ns: int) -> None:
        if self._lock is None:
            return
        self._remove(RESERVE)
        self.commit(now_ns, closing=True)
        self._expire(now_ns)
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
                f"mpiscope: cannot write to {self._path} ({error.strerror}). The program runs on; "
                "detail that does not fit is dropped and counted.",
                file=sys.stderr,
            )
        self._remove(RESERVE)
        self._expire(now_ns)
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
            self.append("coverage", call_bins.of_records(frames[0], self._job_size()))

    def _job_size(self) -> int:
        ranks = self._latest.get("ranks")
        # Spawned ranks come after the job's own.
        seen = 0 if ranks is None else ranks["rank"].n_unique()
        return max(self._info.get("size") or 1, seen)

    def _write_rows(self) -> None:
        # A version adds at most one chunk to a table.
        self.version = version = self.version + 1
        for table, frames in list(self._unwritten.items()):
            rows = chunks.with_commit(pl.concat(frames, rechunk=True), version)
            self._lists[table].add(self._files.store(table, rows, version, version, tier=0), rows)
            del self._unwritten[table]

    def _drop_to_budget(self) -> None:
        while self._size_bytes() > self._files.budget_bytes and self._drop_oldest():
            pass

    def _size_bytes(self) -> int:
        return sum(listed.size_bytes() for listed in self._lists.values())

    def _keep_budget(self) -> None:
        for listed in self._summarized:
            while listed.has_too_many_rows() and listed.drop_summarized():
                pass
        if self._size_bytes() <= self._files.budget_bytes:
            return
        while sum(each.size_bytes() for each in self._summarized) > self._files.budget_bytes // 2:
            largest_first = sorted(self._summarized, key=ChunkList.size_bytes, reverse=True)
            if not any(listed.drop_summarized() for listed in largest_first):
                break
        self._drop_to_budget()
        self._write_rows()

    def _drop_oldest(self) -> bool:
        """Removes the oldest chunk of the largest table that may lose. False if there is none."""
        largest = max(self._droppable, key=ChunkList.size_bytes)
        # A small table is worth more than the room that it would free.
        if largest.size_bytes() < self._files.budget_bytes // 8:
            largest = self._lists["records"]
        for chunk in largest.listed:
            # Rows that cannot be read cannot be counted, so they stay for readers to warn of.
            with survive(f"dropping {chunk.file}", chunks.DamagedError, FileNotFoundError):
                frame = chunks.load(self._path, largest.name, chunk)
                self.append("drops", largest.count_loss(frame))
                largest.remove(chunk)
                return True
        return False

    def _write_manifest(self, now_ns: int, closed: bool) -> None:
        entries = (item for listed in self._lists.values() for item in listed.entries().items())
        tables = {name: listed for name, listed in entries if listed}
        host = socket.gethostname()
        manifest.write(
            self._path,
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
            (self._path / name).unlink(missing_ok=True)
