"""The chunks that the manifest lists for one table, and how they are merged and summarized."""

import itertools

import polars as pl

from mpiscope.recording import chunks, summaries
from mpiscope.recording.chunk_files import LARGE_ROWS, ChunkWriter
from mpiscope.recording.manifest import Chunk
from mpiscope.recording.schema import SUMMARY, TABLES

# This many chunks of one tier are merged into one of the next, until they are sealed.
_FAN_IN = 16
_SEALED_ROWS = 128_000
_SUMMARIZED_ROWS = 8192


def _stays_as_written(chunk: Chunk) -> bool:
    return chunk.rows >= LARGE_ROWS or chunk.is_of_relay


class ChunkList:
    """A table's chunks in the order of their commits. Sealed ones are never merged again.

    Chunks that leave the list are added to `replaced`. A write that fails raises OSError, and
    leaves every row listed exactly once.
    """

    def __init__(self, name: str, files: ChunkWriter, replaced: list[Chunk]) -> None:
        self.name = name
        self.table = TABLES[name]
        self.listed: list[Chunk] = []
        self._files = files
        self._replaced = replaced
        # The last chunks, which are not sealed yet, with their rows, so that a merge reads nothing.
        self._unsealed: dict[Chunk, pl.DataFrame | None] = {}

    def entries(self) -> dict[str, list[Chunk]]:
        return {self.name: self.listed}

    def resume(self, tables: dict[str, list[Chunk]]) -> None:
        """Carries on from a manifest's lists. Raises as `chunks.load` does."""
        self.listed = list(tables.get(self.name, ()))
        if not self.table.latest:
            for chunk in itertools.dropwhile(self._is_sealed, self.listed):
                self._unsealed[chunk] = self._load(chunk) if self.needs_rows(chunk) else None

    def _is_sealed(self, chunk: Chunk) -> bool:
        """Of a chunk that only sealed ones precede."""
        return not chunk.file.endswith(".arrow")

    def _load(self, chunk: Chunk) -> pl.DataFrame:
        return chunks.load(self._files.path, self.name, chunk)

    def size_bytes(self) -> int:
        return sum(chunk.bytes for listed in self.entries().values() for chunk in listed)

    def needs_rows(self, chunk: Chunk) -> bool:
        """Whether compaction will use this chunk's rows."""
        return not _stays_as_written(chunk)

    def add(self, chunk: Chunk, rows: pl.DataFrame | None) -> None:
        """Lists a new chunk. Its stored `rows` may be None unless `needs_rows`."""
        if self.table.latest:
            self._replaced += self.listed
            self.listed = [chunk]
        else:
            self.listed.append(chunk)
            self._unsealed[chunk] = rows if self.needs_rows(chunk) else None

    def remove(self, chunk: Chunk) -> None:
        self.listed.remove(chunk)
        self._unsealed.pop(chunk, None)
        self._replaced.append(chunk)

    def count_chunk(self, chunk: Chunk) -> pl.DataFrame:
        """As `count_loss`, of a whole chunk. Raises as `chunks.load` does."""
        path = self._files.path
        return self.count_loss(
            chunks.load_calls(path, chunk) if chunk.is_of_relay else self._load(chunk)
        )

    def count_loss(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows of `drops` that account for deleting these."""
        loss, span = self.table.loss, self.table.span
        assert loss
        assert span
        name = pl.lit(loss.name) if loss.name else "name"
        keys = [key for key in ("generation", "rank", "thread") if key in self.table.fields]
        return (
            rows.with_columns(name=name, count=loss.weight or 1, stage=pl.lit("disk"))
            .group_by(*keys, "stage", "name", maintain_order=True)
            .agg(pl.sum("count"), start_ns=pl.min(span[0]), end_ns=pl.max(span[1]))
        )

    def compact(self, closing: bool) -> None:
        """Merges small chunks into larger ones, so that readers open few files."""
        if self._unsealed and (closing or self._is_due()):
            self._seal()
        while len(self._unsealed) >= _FAN_IN and len(run := self._last_run()) >= _FAN_IN:
            self._merge(run)

    def _last_run(self) -> list[Chunk]:
        """The small chunks of one tier at the end of the list."""
        tier = self.listed[-1].tier
        run = itertools.takewhile(
            lambda chunk: chunk.tier == tier and not _stays_as_written(chunk),
            reversed(self._unsealed),
        )
        return list(run)[::-1]

    def _is_due(self) -> bool:
        return self._holds(_SEALED_ROWS)

    def _holds(self, rows: int) -> bool:
        # Detail is dropped a chunk at a time, so a chunk stays a small part of the budget.
        return (
            sum(chunk.rows for chunk in self._unsealed) >= rows
            or sum(chunk.bytes for chunk in self._unsealed) > self._files.budget_bytes // 64
        )

    def _seal(self) -> None:
        """Merges the unsealed chunks, but for the large ones, and leaves none in Arrow."""
        for large, group in itertools.groupby(list(self._unsealed), _stays_as_written):
            run = list(group)
            if not large and (len(run) > 1 or run[0].file.endswith(".arrow")):
                self._merge(run)
        self._unsealed = {}

    def _rows(self, run: list[Chunk]) -> pl.DataFrame:
        frames = [self._unsealed[chunk] for chunk in run]
        return pl.concat([frame for frame in frames if frame is not None], rechunk=True)

    def _merge(self, run: list[Chunk]) -> None:
        """Puts one chunk in place of some unsealed neighbours."""
        rows, tier = self._rows(run), max(chunk.tier for chunk in run) + 1
        merged = self._files.store(self.name, rows, run[0].first, run[-1].last, tier)
        sealed = len(self.listed) - len(self._unsealed)
        start = self.listed.index(run[0], sealed)
        self.listed[start : start + len(run)] = [merged]
        known = self._unsealed | {merged: rows}
        self._unsealed = {chunk: known[chunk] for chunk in self.listed[sealed:]}
        self._replaced += run


class SummarizedChunkList(ChunkList):
    """What is sealed together is summarized together, so no chunk crosses a summary's edge."""

    def __init__(self, name: str, files: ChunkWriter, replaced: list[Chunk]) -> None:
        super().__init__(name, files, replaced)
        self._summary: list[Chunk] = []
        self._commits = 0
        # By scale: the rows that no coarser chunk holds yet, with their first and last commit.
        self._waiting: list[list[tuple[pl.DataFrame, int, int]]] = [[]]

    def entries(self) -> dict[str, list[Chunk]]:
        return {self.name: self.listed, self.name + SUMMARY: self._summary}

    def resume(self, tables: dict[str, list[Chunk]]) -> None:
        self._summary = list(tables.get(self.name + SUMMARY, ()))
        super().resume(tables)
        self._commits = len(self._unsealed)
        for scale in range(1, max((chunk.tier for chunk in self._summary), default=0) + 1):
            held = self._summarized_until(scale)
            waiting = (c for c in self._summary if c.tier == scale and c.first > held)
            self._waiting.append([(self._load(c), c.first, c.last) for c in waiting])

    def _is_sealed(self, chunk: Chunk) -> bool:
        return chunk.last <= self._summarized_until(0)

    def _summarized_until(self, scale: int) -> int:
        """The last commit that a coarser scale than this one holds."""
        return max((chunk.last for chunk in self._summary if chunk.tier > scale), default=-1)

    def has_too_many_rows(self) -> bool:
        most = self.table.most_rows
        return most is not None and sum(c.rows for c in (*self.listed, *self._summary)) > most

    def needs_rows(self, chunk: Chunk) -> bool:
        return True

    def add(self, chunk: Chunk, rows: pl.DataFrame | None) -> None:
        super().add(chunk, rows)
        self._commits += 1

    def _is_due(self) -> bool:
        return self._commits >= summaries.STEP and self._holds(_SUMMARIZED_ROWS)

    def _seal(self) -> None:
        due, run = self._is_due(), list(self._unsealed)
        rows = self._rows(run)
        super()._seal()
        if due:
            self._commits = 0
            self._waiting[0].append((rows, run[0].first, run[-1].last))
            self._summarize()

    def _summarize(self) -> None:
        for scale, waiting in enumerate(self._waiting):
            if len(waiting) < (summaries.STEP if scale else 1):
                return
            frame = summaries.coarsen(self.table, pl.concat(rows for rows, _, _ in waiting))
            first, last = waiting[0][1], waiting[-1][2]
            chunk = self._files.store(self.name + SUMMARY, frame, first, last, scale + 1)
            self._summary.append(chunk)
            waiting.clear()
            if scale + 1 == len(self._waiting):
                self._waiting.append([])
            self._waiting[scale + 1].append((frame, first, last))

    def drop_summarized(self) -> bool:
        """Removes old chunks that a coarser one stands for. False if there are none.

        They come from the scale that takes the most bytes.
        """
        by_scale = summaries.scales(self.listed, self._summary)
        choices = []
        for scale, (listed, coarser) in enumerate(itertools.pairwise(by_scale)):
            cover = next((c for c in coarser if listed and c.last >= listed[0].last), None)
            finer = (other[0] for other in by_scale[:scale] if other)
            if cover is not None and all(chunk.first > cover.last for chunk in finer):
                choices.append((sum(chunk.bytes for chunk in listed), scale, cover.last))
        if not choices:
            return False
        _, scale, last = max(choices)
        for chunk in by_scale[scale]:
            if chunk.last <= last:
                (self._summary if scale else self.listed).remove(chunk)
                self._replaced.append(chunk)
        return True
