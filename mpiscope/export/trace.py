"""A recording as the parts of a trace: spans on threads, and arrows between them."""

import functools
from collections.abc import Iterator

import polars as pl
from rich.progress import Progress

from mpiscope._wording import count_text
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.query import QueryResult, incomplete, tables
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import EVERYTHING, THREAD, BoundSelection
from mpiscope.analysis.query.stream import describe_calls
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot


class Trace:
    """All that a format's writer reads. It advances `progress` as the writer goes."""

    def __init__(self, snapshot: Snapshot, progress: Progress) -> None:
        task = progress.add_task("Pairing messages", total=None)
        self._snapshot, self._advance = snapshot, functools.partial(progress.advance, task)
        self._arrows = _arrows(snapshot)
        self.end_ns, self.arrow_count = snapshot.now_ns, self._arrows.table.height
        # How many calls that have returned `calls` has given so far.
        self.call_count = 0
        total = snapshot.count_records() + 2 * self.arrow_count
        progress.update(task, description="Writing the trace", total=total)

    def calls(self) -> Iterator[Row]:
        """The rows of `calls()`, a chunk at a time, and then calls in flight, with no `end_ns`."""
        snapshot = self._snapshot
        for batch in snapshot.record_batches():
            calls = describe_calls(snapshot, batch.filter(IS_CALL).sort(*THREAD, "seq"))
            self.call_count += int(calls["repeats"].sum())
            yield from calls.iter_rows(named=True)
            self._advance(batch.height)
        threads = with_names(
            snapshot, snapshot.table("threads").drop_nulls(["function", "start_ns"])
        )
        columns = [*THREAD, "function", "family", "start_ns", "file", "line", "code"]
        yield from threads.select(columns).iter_rows(named=True)

    def arrows(self) -> Iterator[Row]:
        """The messages of which both ends are known. Progress allows for a pass for each end."""
        for part in self._arrows.table.iter_slices():
            yield from part.iter_rows(named=True)
            self._advance(part.height)

    def regions(self) -> pl.DataFrame:
        return tables.regions(self._snapshot).table

    def losses(self) -> pl.DataFrame:
        """The rows of `drops()`, each with a start and an end."""
        lost = tables.drops(self._snapshot).table.filter(pl.col("count") > 0)
        return lost.with_columns(
            pl.col("start_ns").fill_null(0), pl.col("end_ns").fill_null(self.end_ns)
        )

    def gaps(self) -> tuple[str, ...]:
        """Why the trace is incomplete. Ask after `calls`, since damage is found by reading."""
        return (*_gaps(self._snapshot), *self._arrows.gaps)


def _arrows(snapshot: Snapshot) -> QueryResult:
    records = pl.concat(pairing.point_to_point(batch) for batch in snapshot.record_batches())
    paired = pairing.pair(snapshot, records)
    table = (
        paired.drop_nulls("received_ns")
        .rename({"thread": "source_thread", "start_ns": "sent_ns"})
        .select(*pairing.CHANNEL, "bytes", "source_thread", "dest_thread", "sent_ns", "received_ns")
    )
    bare = paired.height - table.height
    gap = f"There is no arrow for {count_text(bare, 'message')} with no known receive."
    return QueryResult(table.sort("sent_ns"), (gap,) if bare else ())


def _gaps(snapshot: Snapshot) -> tuple[str, ...]:
    everything = BoundSelection(snapshot, EVERYTHING)
    found = [
        *incomplete.stream_gaps(snapshot, everything, "sites", "channels", "requests"),
        *tables.regions(snapshot).gaps,
        *incomplete.damaged(snapshot, "ranks", "threads", "communicators"),
    ]
    # Trivial queries count as filtered too, but they take no time and so have no place here.
    untimed = snapshot.summary("totals").filter(pl.col("total_ns").is_null())["calls"].sum()
    if (filtered := int(snapshot.table("ranks")["filtered"].sum()) - int(untimed)) > 0:
        found.append(
            f"The recorder's settings kept {count_text(filtered, 'call')} out of the trace."
        )
    if snapshot.live:
        found.append("The run was still going when this was written.")
    return tuple(dict.fromkeys(found))
