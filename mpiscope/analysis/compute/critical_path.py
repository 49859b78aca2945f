"""The critical path: the ranks and lines on which the run's length depends."""

import polars as pl

from mpiscope.analysis.compute import hotspots, intervals, samples
from mpiscope.analysis.compute.intervals import END, INTERVAL, START
from mpiscope.analysis.compute.path_walk import CriticalPath, calls_within, find_path
from mpiscope.analysis.compute.working_time import WorkingTime
from mpiscope.analysis.query import QueryResult, incomplete, ordering
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.selection import EVERYTHING, RANK, BoundSelection, Selection
from mpiscope.recording.snapshot import Snapshot

_KEY = [*RANK, *hotspots.LINE, "mpi_function"]


def critical_path(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """The path's time by rank, line and MPI function, the longest first."""
    working = WorkingTime(snapshot, BoundSelection(snapshot, selection))
    path = find_path(snapshot, working, for_view=False)
    calls = calls_within(snapshot, working, path.segments)
    in_mpi = calls.group_by(*RANK, "function", "site").agg(time_ns=pl.sum("mpi_ns"))
    in_mpi = with_names(snapshot, in_mpi).with_columns(mpi_function="function", function="caller")
    computing = _without(path.segments, calls.with_columns(end_ns=START + pl.col("mpi_ns")))
    outside = hotspots.with_lines(snapshot, samples.divide(snapshot, computing))
    not_followed = pl.DataFrame(
        {"time_ns": working.length_ns - intervals.covered_ns(path.segments)}
    )
    table = (
        pl.concat([in_mpi, outside, not_followed], how="diagonal")
        .group_by(_KEY)
        .agg(pl.sum("time_ns"))
        .filter(pl.col("time_ns") > 0)
        .sort("time_ns", *_KEY, descending=[True] + [False] * len(_KEY), nulls_last=True)
    )
    unsampled = computing.height > 0 and not samples.has_samples(snapshot)
    gaps = (
        *_gaps(working, path, "The rest is one row without a rank. Give a span to see it."),
        *[samples.NO_SAMPLES] * unsampled,
        *incomplete.dropped(snapshot, working.selected, ["sites"]),
        *incomplete.damaged(snapshot, "stack_samples", "paths"),
    )
    return QueryResult(table, gaps)


def segments(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """For a view, with bounded work: when the path lay on which rank, in the order of time."""
    working = WorkingTime(snapshot, BoundSelection(snapshot, selection))
    path = find_path(snapshot, working, for_view=True)
    table = intervals.merged(path.segments).sort("start_ns")
    return QueryResult(table, _gaps(working, path, "Zoom in to see another part."))


def _gaps(working: WorkingTime, path: CriticalPath, advice: str) -> tuple[str, ...]:
    partial = f"The run is too long to follow its critical path, except {path.span_text}. {advice}"
    return (*working.gaps, *[partial] * (not path.is_whole), *path.gaps)


def _without(spans: pl.DataFrame, parts: pl.DataFrame) -> pl.DataFrame:
    """What is left of intervals without some parts of them, which do not overlap."""
    starts = pl.concat([spans.select(*RANK, START), parts.select(*RANK, start_ns=END)])
    ends = pl.concat([spans.select(*RANK, END), parts.select(*RANK, end_ns=START)])
    return (
        starts[ordering.order(starts, *RANK, "start_ns")]
        .with_columns(ends["end_ns"][ordering.order(ends, *RANK, "end_ns")])
        .filter(START < END)
        .select(INTERVAL)
    )
