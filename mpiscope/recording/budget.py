"""What a recording gives up to stay within its budget, and how that is counted."""

import polars as pl

from mpiscope.recording.chunks import COMMIT
from mpiscope.recording.schema import TABLES

# Tables of detail, whose oldest chunks are deleted.
DETAIL = ("records", "pvars", "events", "regions")
# Tables whose rows are combined instead, so that their sums stay exact.
SUMMARIES = ("totals", "traffic", "activity", "drops")

_THREAD = ("generation", "rank", "thread")
_ROWS_COMBINED = 8


def count_loss(table: str, frame: pl.DataFrame) -> pl.DataFrame:
    """The rows of `drops` that account for giving up `frame`, a part of a table of detail."""
    if table == "records":
        lost = frame.select(*_THREAD, "start_ns", "end_ns", name=pl.lit("calls"), count="repeats")
    else:
        start, end = ("start_ns", "end_ns") if table == "regions" else ("time_ns", "time_ns")
        lost = frame.select(
            "generation",
            "rank",
            thread=None,
            start_ns=start,
            end_ns=end,
            count=1,
            name=pl.col("name") if table == "events" else pl.lit("notes"),
        )
    schema = TABLES["drops"].columns
    return (
        lost.group_by(*_THREAD, "name", maintain_order=True)
        .agg(pl.sum("count"), pl.min("start_ns"), pl.max("end_ns"))
        .with_columns(stage=pl.lit("disk"))
        .select(schema.names())
        .cast(schema)
    )


def coarsen(table: str, frame: pl.DataFrame) -> pl.DataFrame:
    """Combine each key's neighbouring rows of a summary: less resolution, the same sums."""
    keys: tuple[str, ...]
    cover = [pl.min("after_ns"), pl.max("last_ns")]
    if table == "totals":
        keys = (*_THREAD, "function", "site", "context")
        timed = pl.col("total_ns").is_not_null().any()
        values = [
            *cover,
            pl.sum("calls", "sent_bytes", "received_bytes"),
            pl.when(timed).then(pl.sum("total_ns")),
            pl.max("max_ns"),
        ]
    elif table == "traffic":
        keys = (*_THREAD, "peer", "size_class", "context")
        values = [*cover, pl.sum("messages", "bytes")]
    elif table == "drops":
        keys = (*_THREAD, "stage", "name")
        values = [pl.sum("count"), pl.min("start_ns"), pl.max("end_ns")]
    else:
        keys = ("generation", "rank")
        values = [pl.col("time_ns", "calls", "mpi_ns", "idle_ns", "cpu_ns").last()]
    run = (pl.int_range(pl.len()).over(keys) // _ROWS_COMBINED).alias("run")
    combined = frame.group_by(*keys, run, maintain_order=True).agg(*values, pl.max(COMMIT))
    return combined.select(frame.columns)
