"""Calls in which a rank may have waited without the recording telling for whom or how long."""

import polars as pl

from mpiscope._wording import capitalized, duration_text, listing, ranks_text
from mpiscope.analysis.query import joining
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import IS_CALL, flagged, is_op
from mpiscope.analysis.query.selection import RANK, THREAD, BoundSelection
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot, derived

_FUNCTIONS = (
    r"^MPI_(Win_(fence|start|complete|wait|lock.*|unlock.*|flush.*|free)"
    r"|File_((read|write).*_(all|ordered).*|close|sync|set_(view|size)|preallocate|seek_shared)"
    r"|Comm_(create_(from_)?group|spawn.*|accept|connect|join|disconnect)|Intercomm_create.*"
    r"|(Comm_|Session_)?(Buffer_(detach|flush)|(detach|flush)_buffer))$"
)
_LEAST_NS = 1_000_000
_MOST_NAMED = 4


def sums(snapshot: Snapshot, records: pl.DataFrame, loops: pl.DataFrame) -> pl.DataFrame:
    """The `total_ns` of such calls by rank, context and function. That of `loops` has none."""
    listed = IS_CALL & pl.col("function").is_in(_functions(snapshot))
    # A one-sided, file or partitioned request.
    completes_other = is_op(Op.OTHER) & flagged(Flag.COMPLETES)
    calls = joining.where(records, records.select(listed | completes_other).to_series())
    if calls.is_empty() and loops.is_empty():
        return pl.DataFrame()
    calls = calls.unique([*THREAD, "seq"])
    columns = [*RANK, "context", "start_ns", "end_ns"]
    return (
        pl.concat([calls.select(*columns, "function"), loops.select(columns)], how="diagonal")
        .group_by(*RANK, "context", "function")
        .agg(
            pl.min("start_ns"),
            pl.max("end_ns"),
            total_ns=(pl.col("end_ns") - pl.col("start_ns")).sum(),
        )
    )


def gaps(snapshot: Snapshot, selected: BoundSelection, rows: pl.DataFrame) -> tuple[str, ...]:
    """Sentences about those of the `sums` that may touch the selection."""
    rows = selected.overlapping(selected.in_region(rows))
    loops, calls = rows.filter(pl.col("function").is_null()), rows.drop_nulls("function")
    sentences = []
    if calls["total_ns"].sum() >= _LEAST_NS:
        longest = calls.group_by("function").agg(pl.sum("total_ns"), site=pl.lit(0))
        names = with_names(snapshot, longest).sort("total_ns", descending=True)["function"]
        named = [*names.head(_MOST_NAMED), *["others"] * (len(names) > _MOST_NAMED)]
        sentences.append(f"{_spent(calls)} in {listing(named)}, where waits cannot be measured.")
    if loops["total_ns"].sum() >= _LEAST_NS:
        sentences.append(
            f"{_spent(loops)} in loops of polls that are not counted as waits, because they may "
            "have done other work or ended without success."
        )
    return tuple(sentences)


def _spent(rows: pl.DataFrame) -> str:
    total = duration_text(int(rows["total_ns"].sum()))
    return f"{capitalized(ranks_text(rows['rank']))} spent up to {total}"


@derived("functions")
def _functions(snapshot: Snapshot) -> list[int]:
    functions = snapshot.table("functions")
    return functions.filter(pl.col("name").str.contains(_FUNCTIONS))["function"].to_list()
