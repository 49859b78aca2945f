"""The chunks that the writer keeps of one table, and how they are merged and summarized."""

import itertools
import zlib
from pathlib import Path

import polars as pl

from mpiscope.recording import chunks, summaries
from mpiscope.recording.manifest import Chunk, write_file
from mpiscope.recording.schema import SUMMARY, TABLES

# This many chunks of one tier are merged into one of the next, until they are sealed.
_FAN_IN = 16
_SEALED_ROWS = 128_000
_SUMMARIZED_ROWS = 8192
# A merge gains nothing from this size on, so such a chunk is compressed at once. A smaller one is
# compressed only when it is merged.
_LARGE_ROWS = 32_000


class Files:
    """Makes the files of chunks. `replaced` collects those that the next manifest leaves out."""

    def __init__(self, path: Path, budget_bytes: int, first_number: int = 0) -> None:
        self.path = path
        self.budget_bytes = budget_bytes
        self.replaced: list[Chunk] = []
        self._numbers = itertools.count(first_number)

    def store(self, table: str, frame: pl.DataFrame, first: int, last: int, tier: int) -> Chunk:
        # Uncompressed chunks must not use up a small budget.
        large = frame.height >= _LARGE_ROWS or frame.estimated_size() > self.budget_bytes / 256
        suffix = "parquet" if tier or large else "arrow"
        data = chunks.encode(table, frame, suffix)
        name = f"{table}-{next(self._numbers):08}.{suffix}"
        write_file(self.path / name, data)
        facts = {}
        if span := TABLES[table].span:
            facts = {"start_ns": frame[span[0]].min() or 0, "end_ns": frame[span[1]].max() or 0}
        if table == "records":
            facts["errors"] = (frame["error"] != 0).sum()
        return Chunk(name, frame.height, len(data), zlib.crc32(data), first, last, tier, **facts)  # type: ignore[arg-type]


class Shelf:
    """A write that fails raises OSError, and leaves every row listed exactly once."""

    def __init__(self, table: str, files: Files) -> None:
        self._table = table
        self._files = files
        self.listed: list[Chunk] = []
        # The rows of the last chunks, which are not sealed yet, so that a merge reads nothing.
        self._open: list[pl.DataFrame] = []

    def listing(self) -> dict[str, list[Chunk]]:
        return {self._table: self.listed}

    def size(self) -> int:
        return sum(chunk.bytes for listed in self.listing().values() for chunk in listed)

    def add(self, frame: pl.DataFrame, version: int) -> None:
        chunk = self._files.store(self._table, frame, version, version, tier=0)
        if TABLES[self._table].latest:
            self._files.replaced += self.listed
            self.listed = [chunk]
        else:
            self.listed.append(chunk)
            self._open.append(frame)

    def remove(self, chunk: Chunk) -> None:
        index = self.listed.index(chunk) - len(self.listed)
        if -index <= len(self._open):
            del self._open[index]
        del self.listed[index]
        self._files.replaced.append(chunk)

    def tidy(self, closing: bool) -> None:
        if not self._open:
            return
        if closing or self._is_due():
            self._seal()
        while len(self._open) >= _FAN_IN and self.listed[-_FAN_IN].tier == self.listed[-1].tier:
            self._merge(len(self._open) - _FAN_IN, len(self._open))

    def _is_due(self) -> bool:
        return self._holds(_SEALED_ROWS)

    def _holds(self, rows: int) -> bool:
        unsealed = self.listed[-len(self._open) :]
        # Detail is dropped a chunk at a time, so a chunk stays a small part of the budget.
        return (
            sum(chunk.rows for chunk in unsealed) >= rows
            or sum(chunk.bytes for chunk in unsealed) > self._files.budget_bytes // 64
        )

    def _seal(self) -> None:
        """Merge the open chunks, but for the large ones, and leave none in Arrow."""
        end = len(self._open)
        sizes = [frame.height >= _LARGE_ROWS for frame in reversed(self._open)]
        for large, run in itertools.groupby(sizes):
            start = end - len(list(run))
            first = self.listed[start - len(self._open)]
            if not large and (end - start > 1 or first.file.endswith(".arrow")):
                self._merge(start, end)
            end = start
        self._open = []

    def _merge(self, start: int, end: int) -> None:
        """Put one chunk in place of some open ones."""
        sealed = len(self.listed) - len(self._open)
        run = self.listed[sealed + start : sealed + end]
        frame = pl.concat(self._open[start:end], rechunk=True)
        tier = max(chunk.tier for chunk in run) + 1
        merged = self._files.store(self._table, frame, run[0].first, run[-1].last, tier)
        self.listed[sealed + start : sealed + end] = [merged]
        self._open[start:end] = [frame]
        self._files.replaced += run


class SummarizedShelf(Shelf):
    """What is sealed together is summarized together, so no chunk crosses a summary's edge."""

    def __init__(self, table: str, files: Files) -> None:
        super().__init__(table, files)
        self._summary: list[Chunk] = []
        self._commits = 0
        # By scale: the rows that no coarser chunk holds yet, with their first and last commit.
        self._waiting: list[list[tuple[pl.DataFrame, int, int]]] = [[]]

    def listing(self) -> dict[str, list[Chunk]]:
        return {self._table: self.listed, self._table + SUMMARY: self._summary}

    def rows(self) -> int:
        return sum(chunk.rows for chunk in (*self.listed, *self._summary))

    def add(self, frame: pl.DataFrame, version: int) -> None:
        super().add(frame, version)
        self._commits += 1

    def _is_due(self) -> bool:
        return self._commits >= summaries.STEP and self._holds(_SUMMARIZED_ROWS)

    def _seal(self) -> None:
        due, rows = self._is_due(), pl.concat(self._open)
        first, last = self.listed[-len(self._open)].first, self.listed[-1].last
        super()._seal()
        if due:
            self._commits = 0
            self._waiting[0].append((rows, first, last))
            self._summarize()

    def _summarize(self) -> None:
        for scale, waiting in enumerate(self._waiting):
            if len(waiting) < (summaries.STEP if scale else 1):
                return
            frame = summaries.coarsen(self._table, pl.concat(rows for rows, _, _ in waiting))
            first, last = waiting[0][1], waiting[-1][2]
            chunk = self._files.store(self._table + SUMMARY, frame, first, last, scale + 1)
            self._summary.append(chunk)
            waiting.clear()
            if scale + 1 == len(self._waiting):
                self._waiting.append([])
            self._waiting[scale + 1].append((frame, first, last))

    def thin(self) -> bool:
        """Give up the oldest chunks of the largest scale that a coarser one can stand for."""
        by_scale = summaries.scales(self.listed, self._summary)
        choices = []
        for scale, (listed, coarser) in enumerate(itertools.pairwise(by_scale)):
            heir = next((c for c in coarser if listed and c.last >= listed[0].last), None)
            finer = (other[0] for other in by_scale[:scale] if other)
            if heir is not None and all(chunk.first > heir.last for chunk in finer):
                choices.append((sum(chunk.bytes for chunk in listed), scale, heir.last))
        if not choices:
            return False
        _, scale, last = max(choices)
        for chunk in by_scale[scale]:
            if chunk.last <= last:
                (self._summary if scale else self.listed).remove(chunk)
                self._files.replaced.append(chunk)
        return True
