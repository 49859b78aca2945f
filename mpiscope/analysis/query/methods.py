"""Showing the method of mpi4py that the program wrote, in place of the MPI calls that it makes."""

import polars as pl

from mpiscope.analysis.query import peers
from mpiscope.analysis.query.selection import THREAD

# These pass their values from rank to rank, on a duplicate of the communicator.
REDUCTIONS = ("allreduce", "reduce", "scan", "exscan")

_METHOD, _FUNCTION = pl.col("method"), pl.col("function")
IS_REDUCTION = _METHOD.is_in(REDUCTIONS).fill_null(False)
# For a table with names: what to call each call, and the family to show it in.
CALL = pl.coalesce(_METHOD, _FUNCTION).alias("call")
FAMILY = pl.when(IS_REDUCTION).then(pl.lit("collective")).otherwise("family").alias("family")
# In an aggregation: the method that all of a group's rows have, or null.
ONLY_METHOD = pl.when(_METHOD.n_unique() == 1).then(_METHOD.first()).alias("method")

# A pickle's length goes ahead of it, in this many bytes. Were a pickle just as long, its calls
# would only stay apart.
_LENGTH_BYTES = 8
# With these a lowercase method prepares a communicator on which it is used for the first time.
_PREPARING = ["MPI_Comm_create_keyval", "MPI_Comm_set_attr", "MPI_Comm_dup"]


def joined(calls: pl.DataFrame) -> pl.DataFrame:
    """Calls with names and peers, with one row for those that surely are one call of a method.

    `parts` counts the MPI calls in a row. Where a method ends is not on record, so a call is
    joined to the one before only if no method ends with that.
    """
    calls = calls.with_columns(FAMILY, parts=pl.lit(1, pl.UInt32))
    if not calls["method"].str.contains("^[a-z]").any():
        return calls
    before, size = _FUNCTION.shift(), pl.max_horizontal("sent_bytes", "received_bytes")
    after_length = (size.shift() == _LENGTH_BYTES) & (size != _LENGTH_BYTES) & (before == _FUNCTION)
    goes_on = pl.any_horizontal(
        before + "v" == _FUNCTION,
        (before == "MPI_Mprobe") & (_FUNCTION == "MPI_Mrecv"),
        after_length & (IS_REDUCTION | (_METHOD == "bcast")),
        _METHOD.str.contains("^[a-z]") & before.is_in(_PREPARING),
        (_METHOD == "allreduce") & before.is_in(["MPI_Send", "MPI_Recv"]),
        (_METHOD == "sendrecv") & before.is_in(["MPI_Isend", "MPI_Mrecv"]),
    )
    alike = (pl.col(name) == pl.col(name).shift() for name in (*THREAD, "method", "file", "line"))
    follows = pl.all_horizontal(*alike, pl.col("seq") == pl.col("seq").shift() + 1, goes_on)
    sums = ["parts", "sent_bytes", "received_bytes"]
    return (
        calls.sort(*THREAD, "seq")
        .group_by(whole=(~follows.fill_null(False)).cum_sum(), maintain_order=True)
        .agg(
            pl.exclude("end_ns", *sums, *peers.COLUMNS).first(),
            pl.last("end_ns"),
            pl.sum(*sums),
            pl.col(peers.COLUMNS).explode(empty_as_null=False).drop_nulls().unique().sort(),
        )
        .select(calls.columns)
    )
