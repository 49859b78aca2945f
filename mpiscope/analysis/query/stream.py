"""The table of calls."""

import polars as pl

from mpiscope.analysis.query import incomplete
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import IS_CALL, is_op
from mpiscope.analysis.query.result import QueryResult
from mpiscope.analysis.query.selection import EVERYTHING, THREAD, BoundSelection, Selection
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot


def calls(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Every timed call that has returned, in each thread's order."""
    selected = BoundSelection(snapshot, selection)
    batches = snapshot.record_batches(*selected.bounds)
    records = pl.concat(selected.calls(batch.filter(IS_CALL)) for batch in batches)
    table = describe_calls(snapshot, records.sort(*THREAD, "seq"))
    return QueryResult(table, incomplete.stream_gaps(snapshot, selected, "sites"))


def describe_calls(snapshot: Snapshot, records: pl.DataFrame) -> pl.DataFrame:
    """Rows of the stream in the public columns of `calls`."""
    collective = is_op(Op.COLLECTIVE)
    return with_names(snapshot, records).select(
        *THREAD,
        "seq",
        "function",
        "family",
        "start_ns",
        "end_ns",
        "repeats",
        "comm",
        pl.when(~collective).then("peer"),
        pl.when(collective).then("peer").alias("root"),
        "tag",
        "sent_bytes",
        "received_bytes",
        "error",
        "file",
        "line",
        "code",
    )
