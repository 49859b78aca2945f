"""A recording as of one commit."""

import bisect
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import polars as pl

from mpiscope.recording import summaries
from mpiscope.recording.cache import ATTEMPTS, Damage, ReadCache
from mpiscope.recording.chunks import without_commit
from mpiscope.recording.manifest import Chunk, Manifest
from mpiscope.recording.schema import SUMMARY, TABLES
from mpiscope.recording.table import COMMIT

T = TypeVar("T")
# From a time to a time, both included.
Span = tuple[int, int]

# Opening a chunk takes about as long as reading this many of its rows.
_ROWS_A_FILE = 4000
# Fewer rows of a summary take less time to use than to add up first.
_MANY_SUMS = 200_000


class Snapshot:
    """All tables as of one commit. Rows are read when first asked for."""

    def __init__(self, cache: ReadCache, manifest: Manifest, live: bool) -> None:
        self.path = cache.path
        self.manifest = manifest
        self.live = live
        # A writer's death is a change too, though it commits nothing.
        self.version = manifest.version + (not live and not manifest.closed)
        self.now_ns = manifest.now_ns
        self.info: dict[str, Any] = manifest.info
        self._cache = cache
        # Chunks that the writer deleted before they were read, and did not merge into another.
        self.deleted_since: dict[str, Damage] = {}
        # These are read at once, since the next commit may replace them.
        self._latest = {
            name: list(self._read(name, self._chunks(name)))
            for name, table in TABLES.items()
            if table.latest
        }

    def _chunks(self, table: str) -> list[Chunk]:
        return self.manifest.tables.get(table, [])

    def table(self, name: str) -> pl.DataFrame:
        """All of a table, as finely as it is kept. One that is summarized may be very large."""

        def read() -> pl.DataFrame:
            if name in self._latest:
                return _join(name, self._latest[name])
            stored = self._read(name, self._choose(name, None, None))
            return _join(name, [*stored, *self._latest.get(TABLES[name].open_rows or "", ())])

        return read() if name == "records" else self._derive(name, read, name)

    def reduce_chunks(
        self, name: str, reduce: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> pl.DataFrame:
        """Concatenates `reduce` of each chunk of a long table. A chunk is reduced only once."""

        def make() -> pl.DataFrame:
            known, parts = self._cache.reduced.get((name, reduce), {}), {}
            for chunk in self._chunks(name):
                if chunk.file in known:
                    parts[chunk.file] = known[chunk.file]
                else:
                    for frame in self._read(name, [chunk]):
                        parts[chunk.file] = reduce(without_commit(frame))
                    self._cache.evict_first(chunk)
            self._cache.reduced[name, reduce] = parts
            return pl.concat(parts.values(), rechunk=True) if parts else reduce(_join(name, []))

        return self._derive((name, reduce), make, name)

    def reader_state(self, kind: type[T]) -> T:
        """The one `kind()` that all snapshots of this reader share, for an incremental analysis."""
        state: T = self._cache.states.setdefault(kind, kind())
        return state

    def _derive(self, key: Hashable, make: Callable[[], T], *tables: str) -> T:
        sources = [self._chunks(part) for name in tables for part in _parts_of(name)]
        known = self._cache.derived.get(key)
        value: T = known[1] if known is not None and known[0] == sources else make()
        if not self.deleted_since:
            self._cache.derived[key] = sources, value
        return value

    def summary(
        self, name: str, spans: Sequence[Span] = (), most_rows: int | None = None
    ) -> pl.DataFrame:
        """All of a summarized table: coarsely, but in `spans` as finely as `most_rows` allows."""
        chosen = self._choose(name, spans, most_rows)

        def read() -> pl.DataFrame:
            return _join(name, self._read(name, chosen))

        if spans and chosen != self._choose(name, (), None):
            return read()
        return self._derive((name, SUMMARY), read, name)

    def sums(self, name: str) -> pl.DataFrame:
        """As `summary`, of a table of `Sums`, and for questions about the whole run only.

        A large table is added up over time, and a later snapshot adds only what is new to that.
        """
        chosen = self._choose(name, (), None)
        if sum(chunk.rows for chunk in chosen) < _MANY_SUMS:
            return self.summary(name)

        def add() -> pl.DataFrame:
            version, earlier = self._cache.sums.get(name, (-1, None))
            detail = self._chunks(name)
            newer = [chunk for chunk in detail if chunk.last > version]
            follows = bool(detail) and detail[0].first <= version <= self.manifest.version
            if earlier is not None and follows and len(newer) <= len(chosen):
                is_new = pl.col(COMMIT) > version
                parts = [earlier, *(rows.filter(is_new) for rows in self._read(name, newer))]
            else:
                parts = list(self._read(name, chosen))
            whole = pl.concat([TABLES[name].stored_columns.to_frame(), *parts])
            whole = summaries.add_all(TABLES[name], whole)
            if not self.deleted_since:
                self._cache.sums[name] = self.manifest.version, whole
            return without_commit(whole)

        return self._derive((name, "sums"), add, name)

    def summary_within(self, name: str, span: Span, most_rows: int) -> pl.DataFrame:
        """As `summary`, without the chunks that lie outside the span."""
        chosen = [c for c in self._choose(name, [span], most_rows) if _touches(c, [span])]
        return _join(name, self._read(name, chosen))

    def _choose(
        self, name: str, spans: Sequence[Span] | None, most_rows: int | None
    ) -> list[Chunk]:
        """Chunks that hold each commit once, and finely in `spans`; everywhere for None."""

        def fits(listed: list[Chunk]) -> bool:
            return most_rows is None or sum(c.rows + _ROWS_A_FILE for c in listed) <= most_rows

        scales = summaries.scales(self._chunks(name), self._chunks(name + SUMMARY))
        return summaries.choose(scales, lambda c: spans is None or _touches(c, spans), fits)

    def records(self, start_ns: int | None = None, end_ns: int | None = None) -> pl.DataFrame:
        """The stream's rows that overlap a span, polls still going on included."""
        return pl.concat(self.record_batches(start_ns, end_ns))

    def record_batches(
        self, start_ns: int | None = None, end_ns: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """As `records`, a chunk at a time, for work that must not hold them all."""
        return self.records_in([_span(start_ns, end_ns)])

    def records_in(
        self, spans: Sequence[Span], columns: Sequence[str] = tuple(TABLES["records"].columns)
    ) -> Iterator[pl.DataFrame]:
        """The rows that overlap any of a few spans, a chunk at a time."""
        overlap = pl.any_horizontal(
            False, *((pl.col("end_ns") >= a) & (pl.col("start_ns") <= b) for a, b in spans)
        )
        for chunk in self._chunks("records"):
            for stored in self._read("records", [chunk]) if _touches(chunk, spans) else ():
                frame = pl.DataFrame([stored[name] for name in columns])
                inside = any(a <= chunk.start_ns and chunk.end_ns <= b for a, b in spans)
                yield frame if inside else frame.filter(overlap)
        yield self.table("open_polls").lazy().filter(overlap).select(columns).collect()

    def records_after(self, version: int) -> Iterator[pl.DataFrame]:
        """The complete records that commits after `version` added, a chunk at a time."""
        newer = [chunk for chunk in self._chunks("records") if chunk.last > version]
        for chunk in newer:
            for frame in self._read("records", [chunk]):
                is_new = chunk.first > version
                yield without_commit(frame if is_new else frame.filter(pl.col(COMMIT) > version))

    def recent_records(self, limit: int, since_ns: int = -(2**63)) -> Iterator[pl.DataFrame]:
        """Chunks of complete records, newest first, until they have held `limit` rows. Those that
        ended before `since_ns` count, but are not read."""
        for chunk in reversed(self._chunks("records")):
            if chunk.end_ns < since_ns:
                limit -= chunk.rows
            else:
                for frame in self._read("records", [chunk]):
                    yield frame.drop(COMMIT)
                    limit -= frame.height
            if limit <= 0:
                return

    def failed_records(self, limit: int) -> pl.DataFrame:
        """The first records that have an MPI error, from chunks of about `limit` rows in all."""
        listed = [chunk for chunk in self._chunks("records") if chunk.errors]
        before = itertools.accumulate((chunk.rows for chunk in listed), initial=0)
        first = [chunk for chunk, rows in zip(listed, before, strict=False) if rows < limit]
        frames = self._read("records", first)
        return _join("records", [frame.filter(pl.col("error") != 0) for frame in frames])

    def count_records(self, start_ns: int | None = None, end_ns: int | None = None) -> int:
        """At least as many rows as `records` would give, without reading any."""
        return self.count_in([_span(start_ns, end_ns)])

    def count_in(self, spans: Sequence[Span]) -> int:
        """How many rows `records_in` would have to read."""
        stored = sum(chunk.rows for chunk in self._chunks("records") if _touches(chunk, spans))
        return stored + self.table("open_polls").height

    def count_after(self, version: int) -> int:
        """About how many rows `records_after` would give."""
        newer = (chunk for chunk in self._chunks("records") if chunk.last > version)
        shares = ((c.rows, (c.last - version) / max(c.last - c.first + 1, 1)) for c in newer)
        return round(sum(rows * min(share, 1) for rows, share in shares))

    def reach_back(self, end_ns: int, rows: int) -> int | None:
        """The time from which about `rows` records lead up to `end_ns`. None if fewer do."""
        return self._reach(end_ns, -rows)

    def reach_forward(self, start_ns: int, rows: int) -> int | None:
        """The time up to which about `rows` records follow `start_ns`. None if fewer do."""
        return self._reach(start_ns, rows)

    def _reach(self, from_ns: int, rows: int) -> int | None:
        listed = [(c.start_ns, c.end_ns, c.rows) for c in self._chunks("records")]
        starts, ends, counts = np.array(listed, np.float64).reshape(-1, 3).T

        def rows_before(time_ns: int) -> float:
            return float(((time_ns - starts) / np.maximum(ends - starts, 1)).clip(0, 1) @ counts)

        if (earlier := rows_before(from_ns) + rows) <= 0 or (rows > 0 and earlier >= counts.sum()):
            return None
        last_ns = min(from_ns if rows <= 0 else 2**61, int(ends.max()), 2**61)
        times = range(max(int(starts.min()), -(2**61)), last_ns)
        return times.start + bisect.bisect(times, earlier, key=rows_before)

    def damage(self, *tables: str) -> list[Damage]:
        """The chunks of these tables, or of all, that have been found unreadable so far."""
        found = [*self._cache.damage.copy().values(), *self.deleted_since.values()]
        parts = {part for name in tables for part in _parts_of(name)}
        return [damage for damage in found if not tables or damage.table in parts]

    def _read(self, table: str, wanted: list[Chunk]) -> Iterator[pl.DataFrame]:
        for chunk in wanted:
            try:
                frame = self._cache.load(table, chunk)
            except FileNotFoundError:
                frame = self._read_merged(table, chunk)
            if frame is not None:
                yield frame

    def _read_merged(self, table: str, chunk: Chunk) -> pl.DataFrame | None:
        """Finds the rows of a deleted chunk in the one that the writer has merged it into."""
        for _ in range(ATTEMPTS):
            newest = self._cache.newest_manifest().tables
            if chunk in newest.get(chunk.table, ()):
                break
            earlier = (c for c in newest.get(table, ()) if c.first <= chunk.first)
            merged = next((c for c in earlier if chunk.last <= c.last), None)
            try:
                frame = None if merged is None else self._cache.load(table, merged)
            except FileNotFoundError:
                continue  # That one has been merged in turn.
            ours = pl.col(COMMIT).is_between(chunk.first, chunk.last)
            rows = None if frame is None else frame.filter(ours)
            if merged is None or (rows is not None and rows.height != chunk.rows):
                reason = "it went to keep the budget while it was being read"
                self.deleted_since[chunk.file] = Damage(table, chunk, reason)
                return None
            return rows
        self._cache.damage[chunk.file] = Damage(table, chunk, "it is missing")
        return None


def derived(*tables: str) -> Callable[[Callable[[Snapshot], T]], Callable[[Snapshot], T]]:
    """Makes a reader's snapshots share a function's result until one of these tables changes."""

    def decorate(function: Callable[[Snapshot], T]) -> Callable[[Snapshot], T]:
        @functools.wraps(function)
        def cached(snapshot: Snapshot) -> T:
            return snapshot._derive(function, lambda: function(snapshot), *tables)

        return cached

    return decorate


def _parts_of(table: str) -> tuple[str, ...]:
    """The lists of the manifest that have a table's rows."""
    open_rows = TABLES[table].open_rows
    return table, table + SUMMARY, *([open_rows] if open_rows else ())


def _span(start_ns: int | None, end_ns: int | None) -> Span:
    return -(2**63) if start_ns is None else start_ns, (2**63 if end_ns is None else end_ns) - 1


def _touches(chunk: Chunk, spans: Sequence[Span]) -> bool:
    return any(chunk.start_ns <= end_ns and start_ns <= chunk.end_ns for start_ns, end_ns in spans)


def _join(table: str, stored: Iterable[pl.DataFrame]) -> pl.DataFrame:
    if not (frames := list(stored)):
        return TABLES[table].columns.to_frame()
    return without_commit(pl.concat(frames, rechunk=len(frames) > 1))
