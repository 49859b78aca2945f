"""Reading the stream's rows as operations: sends, receives and collectives."""

import polars as pl

from mpiscope.analysis.query import joining
from mpiscope.analysis.query.selection import THREAD
from mpiscope.recording.schema import Flag, Op

IS_CALL = pl.col("repeats") > 0


def flagged(flags: Flag) -> pl.Expr:
    """Whether a row has any of these flags."""
    return (pl.col("flags") & int(flags)) != 0


def is_op(op: Op) -> pl.Expr:
    return pl.col("op") == int(op)


def with_own_bytes(records: pl.DataFrame) -> pl.DataFrame:
    """Add `bytes`, the size of each row's own send or receive. A call's row holds the call's."""
    call = [*THREAD, "seq"]
    others = (
        records.filter(~IS_CALL, ~flagged(Flag.NUMBERS) | flagged(Flag.COMPLETES))
        .group_by(call)
        .agg(other_sent=pl.sum("sent_bytes"), other_received=pl.sum("received_bytes"))
    )

    def own(whole: str, other: str) -> pl.Expr:
        return pl.col(whole) - pl.when(IS_CALL).then(pl.col(other)).fill_null(0)

    size = pl.when(is_op(Op.SEND)).then(own("sent_bytes", "other_sent"))
    return (
        joining.join_first(records, others, call)
        .with_columns(bytes=size.otherwise(own("received_bytes", "other_received")))
        .drop("other_sent", "other_received")
    )
