"""A recording as the parts of a trace: spans on threads, and arrows between them."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.query import incomplete, tables
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.result import QueryResult
from mpiscope.analysis.query.selection import EVERYTHING, THREAD, BoundSelection
from mpiscope.analysis.query.stream import describe_calls
from mpiscope.recording.snapshot import Snapshot


def call_batches(snapshot: Snapshot) -> Iterator[tuple[pl.DataFrame, int]]:
    """The calls that have returned, a chunk at a time, each with the records that it took."""
    for batch in snapshot.record_batches():
        yield describe_calls(snapshot, batch.filter(IS_CALL).sort(*THREAD, "seq")), batch.height


def calls_in_flight(snapshot: Snapshot) -> pl.DataFrame:
    """The calls that had not returned when their ranks were last seen."""
    threads = snapshot.table("threads").drop_nulls(["function", "start_ns"])
    named = with_names(snapshot, threads)
    return named.select(*THREAD, "function", "family", "start_ns", "file", "line", "code")


def arrows(snapshot: Snapshot) -> QueryResult:
    """The messages of which both ends are known, with the thread at each."""
    records = pl.concat(pairing.point_to_point(batch) for batch in snapshot.record_batches())
    received = pairing.receives(records)
    paired = pairing.pair(snapshot, pairing.sends(records), received)
    ends = received.select(*pairing.MESSAGE, dest_thread="thread")
    table = (
        paired.drop_nulls("received_ns")
        .join(ends, on=pairing.MESSAGE)
        .select(
            *pairing.CHANNEL,
            "bytes",
            "dest_thread",
            "received_ns",
            source_thread="thread",
            sent_ns="start_ns",
        )
    )
    bare = paired.height - table.height
    gap = f"There is no arrow for {count_text(bare, 'message')} with no known receive."
    return QueryResult(table.sort("sent_ns"), (gap,) if bare else ())


def gaps(snapshot: Snapshot) -> tuple[str, ...]:
    """Why a trace lacks something. Ask after reading the stream."""
    found = [
        *incomplete.stream_gaps(
            snapshot, BoundSelection(snapshot, EVERYTHING), "sites", "channels", "requests"
        ),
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
