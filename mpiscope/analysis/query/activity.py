"""How ranks spend their time, from the samples of their running sums."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis.query import QueryResult, incomplete, joining, ordering, tables
from mpiscope.analysis.query.presence import with_rank_end
from mpiscope.analysis.query.selection import LATEST, RANK, BoundSelection, Selection
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

Floats = NDArray[np.float64]

# Samples come about three times a second, so a shorter step would show nothing more.
_SHORTEST_STEP_NS = 250_000_000
# An idle rank is sampled every two seconds.
_LONGEST_PAUSE_NS = 3_000_000_000
_MOST_SAMPLES = 400_000
_SUMS = ("time_ns", "mpi_ns", "idle_ns", "calls")
_BETWEEN_CELLS = ("idle", "failed")
_RUNNING = ("computing", "in_mpi", *_BETWEEN_CELLS)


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
    if (generation := frame["generation"]).min() == generation.max():
        return frame
    return frame.filter(pl.col("generation") == pl.max("generation"))


def rank_count(snapshot: Snapshot) -> int:
    highest: Any = snapshot.table("ranks")["rank"].max()
    return int(max(snapshot.info.get("size") or 0, 0 if highest is None else highest + 1))


def span(snapshot: Snapshot, selection: Selection) -> tuple[int, int]:
    """The part of the run so far that holds the selection."""
    selected = BoundSelection(snapshot, selection)
    start_ns, end_ns = selected.bounds
    if selected.runs is not None and selected.runs.height:
        unfinished = with_rank_end(snapshot, selected.runs.filter(end_ns=LATEST))
        ends = [*unfinished["rank_end_ns"].fill_null(LATEST) + 1]
        first, last = selected.runs.select(
            pl.min("start_ns"), pl.col("end_ns").replace(LATEST, max(ends, default=0)).max()
        ).row(0)
        start_ns, end_ns = max(start_ns, first), min(end_ns, last)
    start_ns = max(start_ns, 0)
    return start_ns, max(min(end_ns, snapshot.now_ns), start_ns + 1)


def _samples(snapshot: Snapshot, selection: Selection, start_ns: int, end_ns: int) -> pl.DataFrame:
    """Each rank's samples together and in order, numbered by `series`. Of many, only some."""
    near = (start_ns - _LONGEST_PAUSE_NS, end_ns + _LONGEST_PAUSE_NS)
    samples = snapshot.summary("activity", [near], _MOST_SAMPLES)
    if selection.ranks is not None:
        samples = samples.filter(selection.has_rank())
    series = pl.col("generation").cast(pl.Int64) * 2**32 + pl.col("rank")
    ordered = joining.take(samples, [*RANK, *_SUMS], ordering.order(samples, *RANK))
    return ordered.select("rank", pl.col(_SUMS).fill_null(0), series=series)


def increments(snapshot: Snapshot, selection: Selection, edges_ns: Floats) -> Increments:
    """What the ranks added between consecutive `edges_ns`, interpolating between samples."""
    samples = _samples(snapshot, selection, int(edges_ns[0]), int(edges_ns[-1]))
    return _interpolate(samples, edges_ns)


def _interpolate(
    samples: pl.DataFrame, edges_ns: Floats, until_ns: NDArray[np.int64] | None = None
) -> Increments:
    """Each series is idle from its last sample to its entry in `until_ns`."""
    if samples.is_empty():
        return Increments(np.zeros(0, np.int32), *np.zeros((4, 0, len(edges_ns) - 1)))
    times = samples["time_ns"].to_numpy()
    firsts = np.flatnonzero(np.diff(samples["series"].to_numpy(), prepend=-1))
    lasts = np.append(firsts[1:], len(times)) - 1
    # With the series laid end to end, one interpolation serves them all.
    shifts = np.arange(len(firsts)) * (float(np.ptp(times)) + 1)
    laid = times + shifts.repeat(lasts - firsts + 1)
    asked = edges_ns.clip(times[firsts, None], times[lasts, None])
    watched = np.diff(asked)
    asked += shifts[:, None]
    mpi, idle, calls = (
        np.diff(np.interp(asked, laid, sums)) if sums.any() else np.zeros_like(watched)
        for sums in (samples[name].to_numpy() for name in _SUMS[1:])
    )
    # Several threads can be in MPI at once, but a rank has only so much time.
    mpi = mpi.clip(0, watched)
    idle = idle.clip(0, watched - mpi)
    if until_ns is not None:
        rows = np.flatnonzero(until_ns > times[lasts])
        idle_tail = np.diff(edges_ns.clip(times[lasts[rows], None], until_ns[rows, None]))
        watched[rows] += idle_tail
        idle[rows] += idle_tail
    return Increments(samples["rank"].to_numpy()[firsts], watched, mpi, idle, calls)


def _watched_until(snapshot: Snapshot, samples: pl.DataFrame) -> tuple[NDArray[np.int64], float]:
    """The time up to which each series is known, and that up to which all running ranks are."""
    series = samples["series"].to_numpy()
    lasts = np.flatnonzero(np.diff(series, append=-1))
    series, until_ns = series[lasts], samples["time_ns"].to_numpy()[lasts]
    ranks = snapshot.table("ranks")
    keys = ranks["generation"].to_numpy().astype(np.int64) * 2**32 + ranks["rank"].to_numpy()
    _, ours, rows = np.intersect1d(series, keys, return_indices=True)
    # Not `is_in`, which plans a query.
    between_cells, running = (
        np.any([ranks["state"].eq_missing(state).to_numpy() for state in states], axis=0)[rows]
        for states in (_BETWEEN_CELLS, _RUNNING)
    )
    seen_ns = ranks["seen_ns"].to_numpy()[rows]
    # An idle engine is seen as often as any rank, and sampled as soon as anything has changed.
    unsampled_ns = seen_ns - until_ns[ours]
    extended = between_cells & (unsampled_ns > 0) & (unsampled_ns < _LONGEST_PAUSE_NS)
    until_ns[ours[extended]] = seen_ns[extended]
    latest_ns = until_ns.max()
    running_ns = until_ns[ours[running & snapshot.live]]
    # A rank that is further behind is out of contact, and must not hold up the others.
    return until_ns, running_ns[running_ns > latest_ns - _LONGEST_PAUSE_NS].min(initial=latest_ns)


def _usual_pause_ns(samples: pl.DataFrame, start_ns: int, end_ns: int) -> float:
    """The mean time between two samples of a rank that is making calls."""
    series, times, calls = (samples[name].to_numpy() for name in ("series", "time_ns", "calls"))
    busy = (np.diff(series) == 0) & (np.diff(calls) > 0)
    pauses = np.diff(times)[busy & (times[1:] > start_ns) & (times[:-1] < end_ns)]
    return float(pauses.mean()) if len(pauses) else 0.0


def over_time(snapshot: Snapshot, selection: Selection, most_steps: int = 160) -> QueryResult:
    """Step by step, the shares of time in `mpi`, `compute` and `idle`, and `calls_per_s`."""
    start_ns, end_ns = span(snapshot, selection)
    samples = _samples(snapshot, selection, start_ns, end_ns)
    least_ns = max((end_ns - start_ns) / most_steps, _usual_pause_ns(samples, start_ns, end_ns) / 2)
    # Steps double and stay aligned, so that earlier steps keep their values as the run grows.
    step_ns = _SHORTEST_STEP_NS
    while step_ns < least_ns:
        step_ns *= 2
    edges = np.arange(start_ns // step_ns * step_ns, end_ns + step_ns, step_ns, dtype=np.float64)
    until_ns = None
    if samples.height:
        until_ns, all_until_ns = _watched_until(snapshot, samples)
        # Beyond that, the shares would be those of whichever ranks have reported first.
        edges = edges.clip(samples["time_ns"].to_numpy().min(), all_until_ns)
    added = _interpolate(samples, edges, until_ns)
    rates = np.divide(
        added.calls, added.watched_ns, out=np.zeros_like(added.calls), where=added.watched_ns > 0
    )
    watched = added.watched_ns.sum(axis=0)
    seen = watched > 0
    mpi, idle = (each.sum(axis=0)[seen] / watched[seen] for each in (added.mpi_ns, added.idle_ns))
    table = {
        "start_ns": edges[:-1][seen],
        "end_ns": edges[1:][seen],
        "mpi": mpi,
        "idle": idle,
        "calls_per_s": rates.sum(axis=0)[seen] * 1e9,
        "compute": (1 - mpi - idle).clip(0),
    }
    return QueryResult(pl.DataFrame(table), incomplete.damaged(snapshot, "activity"))


def rank_overview(snapshot: Snapshot) -> pl.DataFrame:
    """The current ranks, with `for_ns` in their state and the `mpi_share` of their busy time."""

    samples = Groups(snapshot.summary("activity"), RANK)
    gains = samples.table(*(samples.max(name) - samples.min(name) for name in _SUMS[:3]))
    busy_ns = pl.col("time_ns") - pl.col("idle_ns")
    shares = gains.select(
        *RANK, mpi_share=pl.when(busy_ns > 0).then((pl.col("mpi_ns") / busy_ns).clip(0, 1))
    )
    # A rank that works may have moved on since it was last seen.
    working = pl.col("state").is_in(["computing", "in_mpi"])
    known_ns = pl.when(working).then("seen_ns").otherwise(snapshot.now_ns)
    ranks = joining.join_first(current_ranks(snapshot), shares, RANK)
    return ranks.with_columns(for_ns=(known_ns - pl.col("since_ns")).clip(0))


def unmoved_ranks(snapshot: Snapshot) -> pl.DataFrame:
    """The ranks that have completed no call since their `pending` and `channels` were read."""
    progress = snapshot.table("threads").group_by(RANK).agg(pl.sum("progress"))
    return snapshot.table("stills").join(progress, on=[*RANK, "progress"]).select(RANK)
