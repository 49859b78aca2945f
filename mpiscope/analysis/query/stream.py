"""The table of calls."""

from collections.abc import Callable, Collection, Iterator

import polars as pl
from polars.io.plugins import register_io_source

from mpiscope.analysis.query import QueryResult, incomplete, methods, peers
from mpiscope.analysis.query.names import with_error_class, with_names
from mpiscope.analysis.query.operations import IS_CALL, is_op
from mpiscope.analysis.query.selection import EVERYTHING, THREAD, BoundSelection, Selection
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot

_SEARCHED_ROWS = 1_000_000


def calls(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Every timed call that has returned, in each thread's order."""
    selected = BoundSelection(snapshot, selection)
    batches = snapshot.record_batches(*selected.bounds)
    records = pl.concat(selected.calls(batch.filter(IS_CALL)) for batch in batches)
    table = describe_calls(snapshot, records.sort(*THREAD, "seq"))
    return QueryResult(table, incomplete.stream_gaps(snapshot, selected, "sites"))


def scan_calls(
    snapshot: Snapshot, selection: Selection, warn: Callable[[tuple[str, ...]], None]
) -> tuple[pl.LazyFrame, tuple[str, ...]]:
    """As `calls`, in the recording's order and a chunk at a time. Damage shows only while a query
    reads, and goes to `warn`."""
    selected = BoundSelection(snapshot, selection)
    gaps = incomplete.stream_gaps(snapshot, selected, "sites")

    def read(
        columns: list[str] | None, wanted: pl.Expr | None, most_rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        for batch in snapshot.record_batches(*selected.bounds):
            rows = describe_calls(snapshot, selected.calls(batch.filter(IS_CALL)))
            if most_rows is not None:
                rows = rows.head(most_rows)
                most_rows -= rows.height
            rows = rows if wanted is None else rows.filter(wanted)
            yield rows if columns is None else rows.select(columns)
            if most_rows == 0:
                break
        after = incomplete.stream_gaps(snapshot, selected, "sites")
        warn(tuple(gap for gap in after if gap not in gaps))

    schema = describe_calls(snapshot, snapshot.table("open_polls").clear()).schema
    return register_io_source(read, schema=schema), gaps


def last_calls(
    snapshot: Snapshot, generation: int, ranks: Collection[int], count: int
) -> pl.DataFrame:
    """Up to `count` calls of each rank, oldest first, in the columns of `calls` and of `peers`."""
    ours = pl.col("rank").is_in(list(ranks)) & (pl.col("generation") == generation)
    read = [snapshot.table("open_polls").filter(ours)]
    found = read[0].filter(IS_CALL)
    for batch in snapshot.recent_records(_SEARCHED_ROWS) if ranks else ():
        read.append(batch.filter(ours))
        found = pl.concat([read[-1].filter(IS_CALL), found]).sort("start_ns")
        found = found.filter(pl.int_range(pl.len()).reverse().over("rank") < count)
        if found.height == count * len(ranks):
            break
    calls = peers.of_returned(describe_calls(snapshot, found), pl.concat(read))
    return methods.joined(calls).sort("start_ns")


def describe_calls(snapshot: Snapshot, records: pl.DataFrame) -> pl.DataFrame:
    """Rows of the stream in the public columns of `calls`."""
    collective = is_op(Op.COLLECTIVE)
    return with_error_class(snapshot, with_names(snapshot, records)).select(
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
        pl.when(~collective).then("tag"),
        "sent_bytes",
        "received_bytes",
        "error",
        "file",
        "line",
        "code",
        "method",
        "error_class",
    )
