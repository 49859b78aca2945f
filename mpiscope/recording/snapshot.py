"""A recording as of one commit."""

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import polars as pl

from mpiscope.recording import chunks, summaries
from mpiscope.recording.manifest import Chunk, Manifest
from mpiscope.recording.schema import SUMMARIZED, SUMMARY, TABLES

if TYPE_CHECKING:
    from mpiscope.recording.reader import Reader

T = TypeVar("T")
# From a time to a time, both included.
Span = tuple[int, int]

# How often a reader tries again when the writer has replaced a file under it.
ATTEMPTS = 5
# Opening a chunk takes about as long as reading this many of its rows.
_ROWS_A_FILE = 4000


@dataclass(frozen=True)
class Damage:
    """A chunk whose rows are missing from what was read."""

    table: str
    chunk: Chunk
    reason: str

    def __str__(self) -> str:
        rows = f"{self.chunk.rows:,} rows of {self.table}"
        return f"{self.chunk.file} is damaged ({self.reason}), so {rows} are missing."


class Snapshot:
    """All tables as of one commit. Rows are read when first asked for."""

    def __init__(self, reader: "Reader", listing: Manifest, live: bool) -> None:
        self.reader = reader
        self.path = reader.path
        self.manifest = listing
        self.live = live
        # A writer's death is a change too, though it commits nothing.
        self.version = listing.version + (not live and not listing.closed)
        self.now_ns = listing.now_ns
        self.info: dict[str, Any] = listing.info
        self._overtaken: dict[str, Damage] = {}
        self._present = {
            name: [reader.load(name, chunk) for chunk in self._chunks(name)]
            for name, table in TABLES.items()
            if table.latest
        }

    def _chunks(self, table: str) -> list[Chunk]:
        return self.manifest.tables.get(table, [])

    def table(self, name: str) -> pl.DataFrame:
        """All of a table, as finely as it is kept. One that is summarized may be very large."""
        if name == "records":
            return _join(name, list(self._read(name, self._chunks(name))))
        return self._derive(name, lambda: self._whole(name), name)

    def _whole(self, name: str) -> pl.DataFrame:
        if name in self._present:
            return _join(name, [frame for frame in self._present[name] if frame is not None])
        listed = self._chunks(name)
        if name in SUMMARIZED:
            listed = summaries.choose(self._scales(name), lambda chunk: True)
        return _join(name, list(self._read(name, listed)))

    def digest(self, name: str, reduce: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.DataFrame:
        """`reduce` of each chunk of a long table, end to end. A chunk is reduced only once."""

        def make() -> pl.DataFrame:
            known, parts = self.reader.digests.get((name, reduce), {}), {}
            for chunk in self._chunks(name):
                if chunk.file in known:
                    parts[chunk.file] = known[chunk.file]
                else:
                    for frame in self._read(name, [chunk]):
                        parts[chunk.file] = reduce(_plain(frame))
                    self.reader.demote(chunk)
            self.reader.digests[name, reduce] = parts
            return pl.concat(parts.values(), rechunk=True) if parts else reduce(_join(name, []))

        return self._derive((name, reduce), make, name)

    def derive(self, function: Callable[["Snapshot"], T], *tables: str) -> T:
        """`function(self)`, which later snapshots share for as long as these tables stand still."""
        return self._derive(function, lambda: function(self), *tables)

    def carried(self, kind: type[T]) -> T:
        """The one `kind()` that all snapshots of this reader share, for an incremental analysis."""
        state: T = self.reader.carried.get(kind) or self.reader.carried.setdefault(kind, kind())
        return state

    def _derive(self, key: Hashable, make: Callable[[], T], *tables: str) -> T:
        sources = [self._chunks(name + suffix) for name in tables for suffix in ("", SUMMARY)]
        known = self.reader.derived.get(key)
        value: T = known[1] if known is not None and known[0] == sources else make()
        if not self._overtaken:
            self.reader.derived[key] = sources, value
        return value

    def summary(
        self, name: str, spans: Sequence[Span] = (), most_rows: int | None = None
    ) -> pl.DataFrame:
        """All of a summarized table: coarsely, but in `spans` as finely as `most_rows` allows."""

        def read() -> pl.DataFrame:
            return _join(name, list(self._read(name, self._choose(name, spans, most_rows))))

        return read() if spans else self._derive((name, SUMMARY), read, name)

    def summary_within(self, name: str, span: Span, most_rows: int) -> pl.DataFrame:
        """As `summary`, without the chunks that lie outside the span."""
        chosen = [c for c in self._choose(name, [span], most_rows) if _touches(c, [span])]
        return _join(name, list(self._read(name, chosen)))

    def _choose(self, name: str, spans: Sequence[Span], most_rows: int | None) -> list[Chunk]:
        def fits(listed: list[Chunk]) -> bool:
            return most_rows is None or sum(c.rows + _ROWS_A_FILE for c in listed) <= most_rows

        return summaries.choose(self._scales(name), lambda chunk: _touches(chunk, spans), fits)

    def _scales(self, name: str) -> list[list[Chunk]]:
        return summaries.scales(self._chunks(name), self._chunks(name + SUMMARY))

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
        for frame in self._read("records", newer):
            yield frame.filter(pl.col(chunks.COMMIT) > version).drop(chunks.COMMIT)

    def recent_records(self, limit: int) -> Iterator[pl.DataFrame]:
        """Chunks of complete records, newest first, until they have held `limit` rows."""
        for frame in self._read("records", self._chunks("records")[::-1]):
            yield frame.drop(chunks.COMMIT)
            if (limit := limit - frame.height) <= 0:
                return

    def failed_records(self, limit: int) -> pl.DataFrame:
        """The first records that have an MPI error, from chunks of about `limit` rows in all."""
        listed = [chunk for chunk in self._chunks("records") if chunk.errors]
        before = itertools.accumulate((chunk.rows for chunk in listed), initial=0)
        frames = self._read(
            "records", [c for c, n in zip(listed, before, strict=False) if n < limit]
        )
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
        listed = [(c.start_ns, c.end_ns, c.rows) for c in self._chunks("records")]
        starts, ends, counts = np.array(listed, np.float64).reshape(-1, 3).T

        def rows_before(time_ns: int) -> float:
            return float(((time_ns - starts) / np.maximum(ends - starts, 1)).clip(0, 1) @ counts)

        if (earlier := rows_before(end_ns) - rows) <= 0:
            return None
        times = range(max(int(starts.min()), -(2**61)), min(end_ns, int(ends.max()), 2**61))
        return times.start + bisect.bisect(times, earlier, key=rows_before)

    def damage(self, *tables: str) -> list[Damage]:
        """The chunks of these tables, or of all, that have been found unreadable so far."""
        found = [*self.reader.damage(), *self._overtaken.values()]
        return [damage for damage in found if not tables or damage.table in tables]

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
        for _ in range(ATTEMPTS):
            newest = self.reader.snapshot()
            if chunk in newest._chunks(table) or chunk in newest._chunks(table + SUMMARY):
                break
            heirs = newest._chunks(table)
            heir = next((c for c in heirs if c.first <= chunk.first and chunk.last <= c.last), None)
            try:
                frame = None if heir is None else self.reader.load(table, heir)
            except FileNotFoundError:
                continue
            ours = pl.col(chunks.COMMIT).is_between(chunk.first, chunk.last)
            rows = None if frame is None else frame.filter(ours)
            if heir is None or (rows is not None and rows.height != chunk.rows):
                reason = "it went to keep the budget while it was being read"
                self._overtaken[chunk.file] = Damage(table, chunk, reason)
                return None
            return rows
        self.reader.note_damage(table, chunk, "it is missing")
        return None


def _span(start_ns: int | None, end_ns: int | None) -> Span:
    return -(2**63) if start_ns is None else start_ns, (2**63 if end_ns is None else end_ns) - 1


def _touches(chunk: Chunk, spans: Sequence[Span]) -> bool:
    return any(chunk.start_ns <= end_ns and start_ns <= chunk.end_ns for start_ns, end_ns in spans)


def _join(table: str, frames: list[pl.DataFrame]) -> pl.DataFrame:
    if not frames:
        return TABLES[table].columns.to_frame()
    return _plain(pl.concat(frames, rechunk=len(frames) > 1))


def _plain(stored: pl.DataFrame) -> pl.DataFrame:
    """Without the commit. Unlike `drop`, this plans no query."""
    frame = stored.clone()
    frame.drop_in_place(chunks.COMMIT)
    return frame
