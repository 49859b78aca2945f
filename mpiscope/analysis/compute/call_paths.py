"""Time by call path: exact in MPI, and sampled outside it."""

import polars as pl

from mpiscope.analysis.compute import samples
from mpiscope.analysis.query import QueryResult, clipping, incomplete, joining, totals
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.paths import with_frames
from mpiscope.analysis.query.selection import EVERYTHING, RANK, BoundSelection, Selection
from mpiscope.analysis.waits import wait_times
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

_SUMS = ("calls", "time_ns", "wait_ns", "samples")


def call_paths(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """By rank, path and MPI function, the longest first."""
    rows, gaps = timed_paths(snapshot, selection, for_view=False)
    frames = pl.col("frames")
    only_site = pl.concat_list(pl.struct(pl.col("caller").alias("function"), "file", "line"))
    has_only_site = (frames.list.len() == 0) & pl.col("file").is_not_null()
    key = [*RANK, "path", "mpi_function", "method", "main"]
    table = (
        with_frames(snapshot, rows)
        .with_columns(path=pl.when(has_only_site).then(only_site).otherwise(frames))
        .group_by(key)
        .agg(pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in _SUMS)
        .select(*key[:4], *_SUMS, *key[4:])
        .sort("time_ns", *RANK, "mpi_function", descending=[True] + [False] * 3, nulls_last=True)
    )
    return QueryResult(table, gaps)


def timed_paths(snapshot: Snapshot, selection: Selection, for_view: bool) -> QueryResult:
    """The sums of `call_paths` with the number of each `path`, and in MPI the site's line too.
    For a view, calls are clipped to the span, those in flight count, and the work is bounded."""
    calls, call_gaps = site_times(snapshot, selection, for_view)
    outside, gaps = samples.path_times(snapshot, BoundSelection(snapshot, selection))
    sites = snapshot.table("sites").unique("site", keep="last").select("site", "path")
    calls = with_names(snapshot, calls)
    if for_view:
        unfinished = with_names(snapshot, unreturned_times(snapshot, selection))
        name = pl.coalesce("method", "function") + ", not yet returned"
        calls = pl.concat([calls, unfinished.with_columns(method=name)], how="diagonal")
    calls = joining.join_first(calls, sites, ["site"])
    table = pl.concat([calls.rename({"function": "mpi_function"}), outside], how="diagonal")
    return QueryResult(table, tuple(dict.fromkeys((*call_gaps, *gaps))))


def viewed_paths(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """The `timed_paths` that took time, for a view that draws `wait_ns` as a part of that."""
    rows, gaps = timed_paths(snapshot, selection, for_view=True)
    # The time between the polls of a loop already counts under that loop's lines.
    wait_ns = pl.col("wait_ns").fill_null(0).clip(upper_bound="time_ns")
    rows = rows.filter(pl.col("time_ns") > 0).with_columns(wait_ns, pl.col("samples").fill_null(0))
    return QueryResult(rows, gaps)


def site_times(snapshot: Snapshot, selection: Selection, for_view: bool) -> QueryResult:
    """The `calls`, `time_ns` and `wait_ns` of each rank, `function` and `site`, which are still
    numbers, and by whether it was the `main` thread that called."""
    selected = BoundSelection(snapshot, selection)
    rows, gaps = (clipping if for_view else totals).call_totals(snapshot, selected)
    find_waits = wait_times.waits_for_view if for_view else wait_times.waits
    waits, wait_gaps = find_waits(snapshot, selection, by_site=True)
    key = [*RANK, "function", "site"]
    rows = rows.select(*key, "calls", time_ns="total_ns", main=pl.col("thread").eq_missing(0))
    groups = Groups(pl.concat([rows, waits], how="diagonal"), key)
    sums = groups.sum("calls"), groups.sum("time_ns"), groups.max("main")
    table = groups.table(*sums, groups.sum("wait_ns").fill_null(0)).drop_nulls("calls")
    limits = incomplete.dropped(snapshot, selected, ["sites", "paths"])
    return QueryResult(table, (*gaps, *limits, *wait_gaps))


def unreturned_times(snapshot: Snapshot, selection: Selection) -> pl.DataFrame:
    """Like `site_times`, for the calls that are in flight. Their waits are not known yet."""
    calls = clipping.in_flight(snapshot, BoundSelection(snapshot, selection))
    end, start = (
        pl.col(name).clip(selection.start_ns, selection.end_ns) for name in ("end_ns", "start_ns")
    )
    return calls.select(*RANK, "function", "site", time_ns=end - start, main=pl.col("thread") == 0)
