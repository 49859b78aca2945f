"""Counting the rows that a recording gives up to stay within its budget."""

import polars as pl

from mpiscope.recording.schema import TABLES
from mpiscope.recording.table import Table


def count_loss(table: Table, frame: pl.DataFrame) -> pl.DataFrame:
    """The rows of `drops` that account for deleting `frame`, some rows of `table`."""
    assert table.loss
    assert table.span
    lost = frame.select(
        "generation",
        "rank",
        thread="thread" if "thread" in table.fields else None,
        name=pl.lit(table.loss.name) if table.loss.name else "name",
        count=table.loss.weight or 1,
        start_ns=table.span[0],
        end_ns=table.span[1],
    )
    schema = TABLES["drops"].columns
    return (
        lost.group_by("generation", "rank", "thread", "name", maintain_order=True)
        .agg(pl.sum("count"), pl.min("start_ns"), pl.max("end_ns"))
        .with_columns(stage=pl.lit("disk"))
        .select(schema.names())
        .cast(schema)
    )
