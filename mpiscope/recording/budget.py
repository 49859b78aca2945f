"""What a recording gives up to stay within its budget, and how that is counted."""

import polars as pl

from mpiscope.recording.schema import TABLES

# Tables of detail, whose oldest chunks are deleted.
DETAIL = ("records", "pvars", "events", "regions")

_THREAD = ("generation", "rank", "thread")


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
