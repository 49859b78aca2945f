"""How long each rank's main thread was outside MPI. These times are exact, not sampled."""

import polars as pl

from mpiscope.analysis.compute import intervals
from mpiscope.analysis.compute.intervals import END, INTERVAL, START, Intervals
from mpiscope.analysis.compute.working_time import MAIN_THREAD, cell_runs
from mpiscope.analysis.query import QueryResult, clipping, incomplete, joining
from mpiscope.analysis.query.names import INITS, is_function
from mpiscope.analysis.query.selection import LATEST, RANK, BoundSelection
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot, derived

_MOST_ROWS = 400_000
_START_UP_NS = 60_000_000_000
_PAUSES = ("idle_ns", "suspended_compute_ns", "suspended_mpi_ns")


def outside_times(snapshot: Snapshot, selected: BoundSelection) -> QueryResult:
    """By rank: the `busy_ns` for which it was neither idle nor suspended in the selection, the
    `outside_ns` of that which lay outside MPI, and how many separate `spans` it has there."""
    spans = _lives(snapshot).filter(selected.selection.has_rank(), START < END).select(INTERVAL)
    gaps: tuple[str, ...] = ()
    if selected.runs is not None:
        spans = Intervals(spans).cut(intervals.merged(selected.runs))
        gaps = incomplete.dropped(snapshot, selected, ["notes"])
    spans = intervals.clipped(spans, selected.start_ns, selected.end_ns)

    calls, call_gaps = clipping.call_totals(snapshot, selected)
    of_engine = joining.is_in(calls, _lives(snapshot).filter("is_engine"), RANK)
    starts_engine = is_function(snapshot, *INITS) & (pl.col("context") == 0) & of_engine
    in_mpi = calls.lazy().filter(MAIN_THREAD, ~starts_engine).select(*RANK, "total_ns")
    in_flight = snapshot.table("threads").filter(MAIN_THREAD, START.is_not_null())
    in_flight = Intervals(spans).cut(in_flight.select(*RANK, START, end_ns=pl.lit(LATEST)))
    parts = [
        spans.select(*RANK, length_ns=END - START, spans=pl.lit(1, pl.UInt32)),
        in_mpi.collect(engine="in-memory"),
        in_flight.select(*RANK, total_ns=END - START),
        _pauses(snapshot, selected, spans),
    ]
    groups = Groups(pl.concat(parts, how="diagonal"), RANK)
    sums = groups.table(*map(groups.sum, ("spans", "length_ns", "total_ns", *_PAUSES)))
    awake_ns = pl.col("length_ns") - pl.col("idle_ns") - pl.col("suspended_compute_ns")
    table = (
        sums.drop_nulls("spans")
        .fill_null(0)
        .select(
            *RANK,
            "spans",
            busy_ns=(awake_ns - pl.col("suspended_mpi_ns")).clip(0),
            outside_ns=(awake_ns - pl.col("total_ns")).clip(0),
        )
    )
    return QueryResult(table, (*gaps, *call_gaps, *incomplete.damaged(snapshot, "activity")))


@derived("ranks", "activity", "regions", "open_regions")
def _lives(snapshot: Snapshot) -> pl.DataFrame:
    """For how long each rank was watched. An engine begins when it is first idle."""
    ranks = (
        snapshot.table("ranks").select(*RANK, "first_seen_ns", "seen_ns").unique(RANK, keep="last")
    )
    idle = pl.col("idle_ns")
    firsts = snapshot.summary("activity").filter(idle > 0).select(*RANK, idle_from_ns=idle)
    if firsts.height:
        early = snapshot.summary("activity", [(0, _START_UP_NS)], _MOST_ROWS).filter(idle > 0)
        times = (
            early.select(*RANK, idle_from_ns=pl.col("time_ns") - idle),
            cell_runs(snapshot).select(*RANK, idle_from_ns=START),
        )
        firsts = pl.concat(times).group_by(RANK).min()
    return ranks.join(firsts, on=RANK, how="left").select(
        *RANK,
        is_engine=pl.col("idle_from_ns").is_not_null(),
        start_ns=pl.coalesce("idle_from_ns", "first_seen_ns", 0),
        end_ns="seen_ns",
    )


def _pauses(snapshot: Snapshot, selected: BoundSelection, spans: pl.DataFrame) -> pl.DataFrame:
    """Rows that add up to each rank's `_PAUSES` within the spans."""
    groups = Groups(snapshot.summary("activity"), RANK)
    sums = groups.table(*map(groups.max, _PAUSES))
    is_whole = selected.runs is None and not selected.selection.by_time
    if is_whole or not sums.select(_PAUSES).sum_horizontal().sum():
        return sums
    # What a running sum gained between two readings is spread evenly between them.
    steps = (
        snapshot.summary("activity", [selected.bounds], _MOST_ROWS)
        .sort(*RANK, "time_ns")
        .select(
            *RANK,
            pl.col(_PAUSES).fill_null(0).diff().over(RANK),
            start_ns=pl.col("time_ns").shift().over(RANK),
            end_ns="time_ns",
        )
        .filter(START < END)
    )
    # But none of the idle time lay in a cell, nor in any other region.
    busy = intervals.merged(cell_runs(snapshot) if selected.runs is None else selected.runs)
    within, in_busy = Intervals(spans).overlap_ns(steps), Intervals(busy).overlap_ns(steps)
    in_both = Intervals(Intervals(spans).cut(busy)).overlap_ns(steps)
    return steps.select(
        *RANK,
        pl.col("idle_ns") * (pl.lit(within - in_both) / (END - START - in_busy).clip(1)),
        pl.col(_PAUSES[1:]) * (pl.lit(within) / (END - START)),
    ).with_columns(pl.col(_PAUSES).round().cast(pl.Int64))
