"""How ranks spend their time, from the samples of their running sums."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis import loss, tables
from mpiscope.analysis.answer import Answer
from mpiscope.analysis.selection import RANK, Extent, Selection, region_runs
from mpiscope.recording.reader import Snapshot

Floats = NDArray[np.float64]

# Samples come about five times a second, so a shorter step would show nothing that was measured.
SHORTEST_STEP_NS = 250_000_000


@dataclass(frozen=True)
class Increments:
    """What each rank added in each step. Every array has a row for each entry of `ranks`."""

    ranks: NDArray[np.int32]
    watched_ns: Floats
    mpi_ns: Floats
    idle_ns: Floats
    calls: Floats


def current_ranks(snapshot: Snapshot) -> pl.DataFrame:
    """The ranks since the last restart."""
    return latest_generation(tables.ranks(snapshot).table)


def latest_generation(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.col("generation") == pl.max("generation"))


def rank_count(snapshot: Snapshot) -> int:
    highest = snapshot.table("ranks").select(pl.max("rank")).item()
    return int(max(snapshot.info.get("size") or 0, 0 if highest is None else highest + 1))


def span(snapshot: Snapshot, selection: Selection) -> tuple[int, int]:
    """The part of the run so far that holds the selection."""
    extent = Extent(snapshot, selection)
    start_ns, end_ns = extent.bounds
    if extent.runs is not None and extent.runs.height:
        first, last = extent.runs.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
        start_ns, end_ns = max(start_ns, first), min(end_ns, last)
    start_ns = max(start_ns, 0)
    return start_ns, max(min(end_ns, snapshot.now_ns), start_ns + 1)


def increments(snapshot: Snapshot, selection: Selection, edges_ns: Floats) -> Increments:
    """Cut the running sums at `edges_ns`, taking them as straight between two samples."""
    series = (
        snapshot.table("activity").filter(selection.has_rank()).sort("time_ns").partition_by(RANK)
    )
    sums = np.zeros((4, len(series), len(edges_ns)))
    for row, samples in enumerate(series):
        times = samples["time_ns"].to_numpy()
        for index, name in enumerate(("time_ns", "mpi_ns", "idle_ns", "calls")):
            sums[index, row] = np.interp(edges_ns, times, samples[name].fill_null(0).to_numpy())
    watched, mpi, idle, calls = np.diff(sums)
    # Several threads can be in MPI at once, but a rank has only so much time.
    mpi = mpi.clip(0, watched)
    ranks = np.array([samples["rank"][0] for samples in series], np.int32)
    return Increments(ranks, watched, mpi, idle.clip(0, watched - mpi), calls)


def over_time(snapshot: Snapshot, selection: Selection, most_steps: int = 160) -> Answer:
    """Step by step, the shares of time in `mpi`, `compute` and `idle`, and `calls_per_s`."""
    start_ns, end_ns = span(snapshot, selection)
    # Steps double and stay aligned, so that the past does not shimmer as the run grows.
    step_ns = SHORTEST_STEP_NS
    while step_ns * most_steps < end_ns - start_ns:
        step_ns *= 2
    edges = np.arange(start_ns // step_ns * step_ns, end_ns + step_ns, step_ns, dtype=np.float64)
    added = increments(snapshot, selection, edges)
    rates = np.divide(
        added.calls, added.watched_ns, out=np.zeros_like(added.calls), where=added.watched_ns > 0
    )
    first, last = snapshot.table("activity").select(
        pl.min("time_ns").alias("first"), pl.max("time_ns")
    ).fill_null(0).row(0)  # fmt: skip
    watched = pl.col("watched")
    table = (
        pl.DataFrame(
            {
                "start_ns": edges[:-1].clip(first, last),
                "end_ns": edges[1:].clip(first, last),
                "watched": added.watched_ns.sum(axis=0),
                "mpi": added.mpi_ns.sum(axis=0),
                "idle": added.idle_ns.sum(axis=0),
                "calls_per_s": rates.sum(axis=0) * 1e9,
            }
        )
        .filter(watched > 0)
        .with_columns(pl.col("mpi", "idle") / watched)
        .with_columns(compute=(1 - pl.col("mpi") - pl.col("idle")).clip(0))
    )
    return Answer(table.drop("watched"), loss.damaged(snapshot, "activity"))


def present(snapshot: Snapshot) -> pl.DataFrame:
    """The current ranks, with `for_ns` in their state and the `mpi_share` of their busy time."""

    def gained(name: str) -> pl.Expr:
        return pl.max(name) - pl.min(name)

    busy_ns = gained("time_ns") - gained("idle_ns")
    shares = (
        snapshot.table("activity")
        .group_by(RANK)
        .agg(mpi_share=pl.when(busy_ns > 0).then((gained("mpi_ns") / busy_ns).clip(0, 1)))
    )
    # A rank that works may have moved on since it was last seen.
    working = pl.col("state").is_in(["computing", "in_mpi"])
    known_ns = pl.when(working).then("seen_ns").otherwise(snapshot.now_ns)
    return (
        current_ranks(snapshot)
        .join(shares, on=RANK, how="left", maintain_order="left")
        .with_columns(for_ns=(known_ns - pl.col("since_ns")).clip(0))
    )


def region_names(snapshot: Snapshot) -> list[str]:
    """In the order in which they first began."""
    firsts = region_runs(snapshot).group_by("name").agg(pl.min("start_ns"))
    return firsts.sort("start_ns", "name")["name"].to_list()


def region_durations(snapshot: Snapshot, selection: Selection) -> Answer:
    """Each region's runs that touch the selection, newest region first.

    Durations are over the runs that have ended, on each rank. `open_ns` is the age of the oldest
    run that has not.
    """
    answer = tables.regions(snapshot, selection)
    runs = Extent(snapshot, selection).overlapping(answer.table)
    length = pl.col("end_ns") - pl.col("start_ns")
    table = (
        runs.group_by("name")
        .agg(
            runs=pl.col("rank").unique_counts().max(),
            mean_ns=length.mean(),
            longest_ns=length.max(),
            mpi_share=pl.when(length.sum() > 0).then((pl.sum("mpi_ns") / length.sum()).clip(0, 1)),
            open_ns=snapshot.now_ns - pl.col("start_ns").filter(pl.col("end_ns").is_null()).min(),
            first_ns=pl.min("start_ns"),
        )
        .sort("first_ns", "name", descending=True)
    )
    return Answer(table, answer.gaps)
