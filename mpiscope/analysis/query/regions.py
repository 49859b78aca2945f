"""Regions by name, without holding each of their runs."""

import polars as pl

from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.presence import with_rank_end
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
    run that goes on, and `unfinished_ns` the length of the longest whose rank ended first.
    """
    start, end, rank_end = pl.col("start_ns"), pl.col("end_ns"), pl.col("rank_end_ns")
    unfinished = with_rank_end(snapshot, _unfinished_runs(snapshot))
    if selection.by_time or selection.region is not None:
        selected = BoundSelection(snapshot, selection)
        unfinished = with_rank_end(snapshot, region_runs(snapshot).filter(end.is_null()))
        unfinished = selected.overlapping(unfinished.with_columns(end_ns="rank_end_ns"))
        ended = selected.overlapping(snapshot.table("regions"))
        table = _by_name(pl.concat([_sums(ended), _unfinished_sums(unfinished)]))
    elif selection.ranks is not None:
        unfinished = unfinished.filter(selection.has_rank())
        table = _by_name(_all_sums(snapshot).filter(selection.has_rank()))
    else:
        table = _all_by_name(snapshot)
    ages = unfinished.group_by("name").agg(
        open_ns=snapshot.now_ns - start.filter(rank_end.is_null()).min(),
        unfinished_ns=(rank_end - start).clip(0).max(),
    )
    gaps = incomplete.note_gaps(snapshot, "regions", "open_regions", of=selection)
    return QueryResult(table.join(ages, on="name", how="left", maintain_order="left"), gaps)


def _sums(runs: pl.DataFrame) -> pl.DataFrame:
    length = pl.col("end_ns") - pl.col("start_ns")
    return runs.group_by("name", "rank").agg(
        pl.sum("mpi_ns"),
        runs=pl.len(),
        ended=length.count(),
        total_ns=length.sum(),
        longest_ns=length.max(),
        first_ns=pl.min("start_ns"),
    )


def _unfinished_sums(runs: pl.DataFrame) -> pl.DataFrame:
    no_end = pl.lit(None, pl.Int64)
    return _sums(runs.with_columns(end_ns=no_end, mpi_ns=no_end))


def _all_sums(snapshot: Snapshot) -> pl.DataFrame:
    ended, unfinished = snapshot.reduce_chunks("regions", _sums), _unfinished_runs(snapshot)
    return pl.concat([ended, _unfinished_sums(unfinished)]) if unfinished.height else ended


@derived("regions", "open_regions")
def _unfinished_runs(snapshot: Snapshot) -> pl.DataFrame:
    if (listed := snapshot.table("open_regions")).is_empty():
        return listed
    # `open_regions` can still list a run that `regions` already has as ended.
    last = snapshot.reduce_chunks("regions", _last_runs)
    return listed.join(last, on=["generation", "rank", "name", "index"], how="anti")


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
            pl.min("first_ns"),
            mean_ns=pl.when(pl.sum("ended") > 0).then(total_ns / pl.sum("ended")),
            mpi_share=pl.when(total_ns > 0).then((pl.sum("mpi_ns") / total_ns).clip(0, 1)),
        )
        .sort("first_ns", "name", descending=True)
    )
