"""Regions by name, without holding each of their runs."""

import polars as pl

from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.selection import BoundSelection, Selection, region_runs
from mpiscope.recording.snapshot import Snapshot, derived


@derived("regions", "open_regions")
def region_names(snapshot: Snapshot) -> list[str]:
    """In the order in which they first began."""
    firsts = _all_sums(snapshot).group_by("name").agg(pl.min("first_ns"))
    return firsts.sort("first_ns", "name")["name"].to_list()


def region_durations(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """Each region's runs that touch the selection, newest region first.

    Durations are over the runs that have ended, on each rank. `open_ns` is the age of the oldest
    run that has not.
    """
    if selection.by_time or selection.region is not None:
        table = _by_name(
            _sums(BoundSelection(snapshot, selection).overlapping(region_runs(snapshot)))
        )
    elif selection.ranks is not None:
        table = _by_name(_all_sums(snapshot).filter(selection.has_rank()))
    else:
        table = _all_by_name(snapshot)
    ages = (snapshot.now_ns - table["opened_ns"]).alias("open_ns")
    gaps = incomplete.note_gaps(snapshot, "regions", "open_regions", of=selection)
    return QueryResult(table.hstack([ages]), gaps)


def _sums(runs: pl.DataFrame) -> pl.DataFrame:
    length = pl.col("end_ns") - pl.col("start_ns")
    return runs.group_by("name", "rank").agg(
        pl.sum("mpi_ns"),
        runs=pl.len(),
        ended=length.count(),
        total_ns=length.sum(),
        longest_ns=length.max(),
        first_ns=pl.min("start_ns"),
        opened_ns=pl.col("start_ns").filter(length.is_null()).min(),
    )


def _all_sums(snapshot: Snapshot) -> pl.DataFrame:
    ended, unfinished = snapshot.reduce_chunks("regions", _sums), snapshot.table("open_regions")
    if unfinished.is_empty():
        return ended
    # `open_regions` can still list a run that `regions` already has as ended.
    last = snapshot.reduce_chunks("regions", _last_runs)
    unfinished = unfinished.join(last, on=["generation", "rank", "name", "index"], how="anti")
    no_end = pl.lit(None, pl.Int64)
    return pl.concat([ended, _sums(unfinished.with_columns(end_ns=no_end, mpi_ns=no_end))])


def _last_runs(runs: pl.DataFrame) -> pl.DataFrame:
    return runs.group_by("generation", "rank", "name").agg(pl.max("index"))


@derived("regions", "open_regions")
def _all_by_name(snapshot: Snapshot) -> pl.DataFrame:
    return _by_name(_all_sums(snapshot))


def _by_name(sums: pl.DataFrame) -> pl.DataFrame:
    total_ns = pl.sum("total_ns")
    return (
        sums.with_columns(pl.sum("runs").over("name", "rank"))
        .group_by("name")
        .agg(
            pl.max("runs", "longest_ns"),
            pl.min("first_ns", "opened_ns"),
            mean_ns=pl.when(pl.sum("ended") > 0).then(total_ns / pl.sum("ended")),
            mpi_share=pl.when(total_ns > 0).then((pl.sum("mpi_ns") / total_ns).clip(0, 1)),
        )
        .sort("first_ns", "name", descending=True)
    )
