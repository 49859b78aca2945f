"""For the Timeline: which lines ran between a window's calls, and where the critical path lay."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis import timeline
from mpiscope.analysis.compute import critical_path, hotspots, intervals, samples
from mpiscope.analysis.compute.intervals import END, START, Intervals
from mpiscope.analysis.query import QueryResult
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.analysis.timeline import Window
from mpiscope.recording.snapshot import Snapshot

_MOST_LINES = 48
_MOST_SEGMENTS = 400
_MOST_SAMPLE_ROWS = 200_000
_RUN = pl.Schema({"rank": pl.Int32, "start_ns": pl.Int64, "end_ns": pl.Int64, "key": pl.Int64})
_TIME = pl.col("time_ns")


def sampled_lines(
    snapshot: Snapshot, selection: Selection, window: Window, bins: int
) -> pl.DataFrame:
    """Intervals of a `rank`, each with the line that its samples found most, and its `order` among
    the window's lines by time. A gap between calls that is shorter than a sample has none."""
    span = window.start_ns, window.end_ns
    rows = snapshot.summary_within("stack_samples", span, _MOST_SAMPLE_ROWS).filter(
        "main", pl.col("rank").is_in(window.ranks), span[1] > START, span[0] < END, START < END
    )
    rows = BoundSelection(snapshot, Selection(region=selection.region_name)).in_region(rows)
    rows = hotspots.with_lines(snapshot, rows.filter(samples.IS_OUTSIDE).drop("function"))
    lines = (
        rows.drop_nulls("file")
        .group_by(hotspots.LINE)
        .agg(_TIME.sum())
        .sort("time_ns", *hotspots.LINE, descending=[True] + [False] * len(hotspots.LINE))
        .head(_MOST_LINES)
        .select(*hotspots.LINE, order=pl.int_range(pl.len()))
    )
    # All other lines, and samples without one, are one more that is not drawn.
    rows = rows.join(lines, on=hotspots.LINE, how="left", nulls_equal=True).with_columns(
        pl.col("order").fill_null(lines.height), outside_ns=END - START - _TIME
    )
    lanes = np.searchsorted(window.ranks, rows["rank"].to_numpy())
    shape = lines.height + 1, len(window.ranks), bins
    shares = timeline.coverage(rows, rows["order"].to_numpy() * shape[1] + lanes, *span, shape)
    runs = _runs(np.where(shares.any(axis=0), shares.argmax(axis=0), -1), window)
    if window.calls is not None and runs.height:
        period_ns = rows.select(_TIME.sum() / pl.sum("samples")).item()
        gaps = _gaps(window).filter(period_ns <= END - START)
        runs = Intervals(gaps).cut(runs.with_columns(generation=0))
    return runs.join(lines, left_on="key", right_on="order").rename({"key": "order"})


def path_segments(
    snapshot: Snapshot, selection: Selection, window: Window, bins: int
) -> QueryResult:
    """The critical path of all ranks as intervals of a `rank`, in the order of time. If they are
    too many to see, each bin goes to the rank that has most of it."""
    span = window.start_ns, window.end_ns
    path, gaps = critical_path.segments(
        snapshot, replace(selection, ranks=None, start_ns=span[0], end_ns=span[1])
    )
    if path.height > _MOST_SEGMENTS:
        ranks, lanes = np.unique(path["rank"].to_numpy(), return_inverse=True)
        rows = path.with_columns(outside_ns=0)
        shares = timeline.coverage(rows, lanes, *span, (len(ranks), 1, bins))
        chief = np.where(shares.any(axis=0), ranks[shares.argmax(axis=0)], -1)
        path = _runs(chief, window).with_columns(rank=pl.col("key").cast(pl.Int32))
    return QueryResult(path.select("rank", "start_ns", "end_ns"), gaps)


def _runs(keys: NDArray[np.int64], window: Window) -> pl.DataFrame:
    """The runs of equal keys by (lane, bin), without those of -1."""
    bins = keys.shape[1]
    lanes, firsts = np.nonzero(np.diff(keys, prepend=-2))
    stops = np.append(firsts[1:], 0)
    edges_ns = np.linspace(window.start_ns, window.end_ns, bins + 1).round().astype(np.int64)
    columns = (
        np.array(window.ranks)[lanes],
        edges_ns[firsts],
        edges_ns[np.where(stops > 0, stops, bins)],
        keys[lanes, firsts],
    )
    return pl.DataFrame(dict(zip(_RUN, columns, strict=True)), _RUN).filter(pl.col("key") >= 0)


def _gaps(window: Window) -> pl.DataFrame:
    """When each rank's main thread was in no call, within the window."""
    assert window.calls is not None
    columns = ("rank", "start_ns", "end_ns")
    calls = [each.filter(thread=0).select(columns) for each in (window.calls, window.in_flight)]
    ranks = pl.DataFrame({"rank": window.ranks}, {"rank": pl.Int32})
    edges = (
        ranks.with_columns(pl.lit(edge_ns, pl.Int64).alias(name) for name in columns[1:])
        for edge_ns in (window.start_ns, window.end_ns)
    )
    busy = intervals.merged(pl.concat([*calls, *edges]).with_columns(generation=0))
    return busy.with_columns(start_ns=END, end_ns=START.shift(-1).over("rank")).drop_nulls()
