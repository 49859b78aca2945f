"""All of the ranks' time by line of code, split into computing, MPI and waiting."""

from collections.abc import Sequence

import polars as pl

from mpiscope.analysis.compute.call_paths import viewed_paths
from mpiscope.analysis.compute.hotspots import LINE, with_lines
from mpiscope.analysis.query import QueryResult
from mpiscope.analysis.query.paths import own_lines_along
from mpiscope.analysis.query.selection import Selection
from mpiscope.recording.snapshot import Snapshot

PARTS = ("compute_ns", "mpi_ns", "wait_ns")
_TIME = pl.col("time_ns")


def placed_times(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """Rows of a rank, a `path`, the line that it counts under, and the `PARTS` of its `time_ns`.
    `inside` is the MPI call or the library function that took the time."""
    rows, gaps = viewed_paths(snapshot, selection)
    in_mpi = pl.col("mpi_function").is_not_null()
    calls = rows.filter(in_mpi).with_columns(
        function="caller", inside=pl.coalesce("method", "mpi_function")
    )
    outside = with_lines(snapshot, rows.filter(~in_mpi).drop("file", "line", "code"))
    table = pl.concat([calls, outside], how="diagonal").select(
        "rank",
        "path",
        *LINE,
        "inside",
        "time_ns",
        "samples",
        "wait_ns",
        compute_ns=_TIME * ~in_mpi,
        mpi_ns=(_TIME - pl.col("wait_ns")) * in_mpi,
    )
    return QueryResult(table, gaps)


def costliest(rows: pl.DataFrame) -> pl.DataFrame:
    """The lines by their own time. Code without lines has a row for each function."""
    known = rows.drop_nulls("file").with_columns(own_ns=_TIME)
    function = pl.when(pl.col("line").is_null()).then("function")
    return _of_mean_rank(known.with_columns(function), ["file", "line", "function"], rows)


def in_file(snapshot: Snapshot, rows: pl.DataFrame, file: str) -> pl.DataFrame:
    """The lines of one file, each with the time of all that it calls. `own_ns` is without that."""
    own = rows.filter(file=file).drop_nulls("line").with_columns(own_ns=_TIME)
    along = own_lines_along(snapshot, rows["path"]).filter(file=file)
    is_own = pl.col("file").eq_missing(file) & pl.col("line").eq_missing(pl.col("line_right"))
    callers = (
        rows.join(along, on="path")
        .filter(~is_own)
        .with_columns(line="line_right", code="code_right", inside="function")
    )
    return _of_mean_rank(pl.concat([own, callers], how="diagonal"), ["line"], rows)


def _of_mean_rank(rows: pl.DataFrame, key: Sequence[str], every: pl.DataFrame) -> pl.DataFrame:
    """With the spread among the ranks of `every`, and `inside` if one thing took most time."""
    ranks = max(every["rank"].n_unique(), 1)
    sums = (*PARTS, "time_ns", "own_ns")
    chief = (
        rows.group_by(*key, "inside")
        .agg(_TIME.sum())
        .filter(_TIME.sum().over(key) < _TIME * 2)
        .drop("time_ns")
    )
    return (
        rows.group_by("rank", *key)
        .agg(pl.sum(*sums, "samples"), pl.col("code").sort_by(_TIME).last())
        .group_by(key)
        .agg(
            pl.sum(*sums) / ranks,
            pl.sum("samples"),
            pl.col("code").sort_by(_TIME).last(),
            ranks=pl.len(),
            least_ns=pl.when(pl.len() == ranks).then(_TIME.min()).otherwise(0),
            most_ns=_TIME.max(),
            most_rank=pl.col("rank").sort_by("time_ns", "rank").last(),
        )
        .join(chief, on=key, how="left", nulls_equal=True)
        .sort("time_ns", *key, descending=[True] + [False] * len(key), nulls_last=True)
    )
