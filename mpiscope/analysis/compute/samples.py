"""Dividing time that is known exactly among the call paths at which samples found a rank.

Each function gives rows of `generation`, `rank`, `path`, `time_ns` and `samples`. Path 0 has the
time of which the samples tell nothing.
"""

import polars as pl

from mpiscope._wording import duration_text
from mpiscope.analysis.compute import intervals, outside_time
from mpiscope.analysis.compute.intervals import END, START, Intervals
from mpiscope.analysis.query import QueryResult, incomplete, joining
from mpiscope.analysis.query.paths import own_lines
from mpiscope.analysis.query.selection import RANK, BoundSelection
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot, Span, derived

NO_SAMPLES = (
    "The recording has no samples, so time outside MPI has no line. Sampling was off or has not "
    "begun, or an older mpiscope made it."
)
IS_OUTSIDE = pl.col("function").is_null()

_TIME, _MAIN = pl.col("time_ns"), pl.col("main")
_COLUMNS = [*RANK, "path", "time_ns", "samples"]
_MOST_ROWS = 400_000
# Where the threads of OpenMP and OpenBLAS spin while they have no work.
_SPINNING = r"^(gomp_\w*wait\w*|__kmp_\w*(wait|yield)\w*|blas_thread_server|_*sched_yield)$"
# More than this share of the sampled time is not guessed at without a warning.
_MOST_GUESSED = 0.1


def has_samples(snapshot: Snapshot) -> bool:
    return not snapshot.summary("stack_samples").is_empty()


def path_times(snapshot: Snapshot, selected: BoundSelection) -> QueryResult:
    """The selection's time outside MPI. A rank's rows that are `main` add up to its exact time.
    The others have the time for which its other threads were seen to work."""
    exact, gaps = outside_time.outside_times(snapshot, selected)
    rows, cut = selected_samples(snapshot, selected)
    main = share_out(rows, exact).with_columns(main=True)
    working = rows.filter(~_MAIN, IS_OUTSIDE, pl.col("state") != "sleeping", pl.col("path") > 0)
    others = _by_path(working.filter(~pl.col("path").is_in(_spinning(snapshot).implode())))
    lost = incomplete.dropped(snapshot, selected, ["samples"])
    missing = () if has_samples(snapshot) else (NO_SAMPLES,)
    return QueryResult(
        pl.concat([main, others.with_columns(_TIME.round().cast(pl.Int64), main=False)]),
        (*missing, *gaps, *cut, *lost, *incomplete.damaged(snapshot, "stack_samples", "paths")),
    )


def selected_samples(snapshot: Snapshot, selected: BoundSelection) -> QueryResult:
    """Rows of `stack_samples`. Of one that an edge of the selection cuts, its share within."""
    if not selected.selection.by_time:
        return QueryResult(selected.candidates(snapshot.summary("stack_samples")))
    rows = selected.candidates(samples_in(snapshot, selected.edges))
    rows = rows.filter(pl.col("from_ns") < END, pl.col("to_ns") > START)
    inside = rows.with_columns(START.clip(lower_bound="from_ns"), END.clip(upper_bound="to_ns"))
    share = (inside["end_ns"] - inside["start_ns"]) / (rows["end_ns"] - rows["start_ns"])
    if selected.runs is not None:
        # A sample that was taken in a region lay in one of its runs.
        every = [selected.runs, *([] if selected.other_runs is None else [selected.other_runs])]
        runs = Intervals(intervals.merged(pl.concat(every)))
        share = (runs.overlap_ns(inside) / runs.overlap_ns(rows)).fill_nan(None).fill_null(share)
    rows = rows.with_columns(share=share.clip(0, 1)).filter(pl.col("share") > 0)
    within = pl.col("share")
    guessed_ns, sampled_ns, longest_ns = (
        rows.filter(_MAIN, IS_OUTSIDE)
        .select(
            guessed=(_TIME * within * (1 - within)).sum(),
            sampled=(_TIME * within).sum(),
            longest=(END - START).filter(within < 1).max(),
        )
        .row(0)
    )
    rows = rows.with_columns(pl.col("time_ns", "samples") * within)
    if guessed_ns <= sampled_ns * _MOST_GUESSED:
        return QueryResult(rows)
    coarse = (
        f"Samples are kept as sums over up to {duration_text(longest_ns)}, which reach beyond the "
        "selection. Some of its time may be counted under lines that ran just before or after it."
    )
    return QueryResult(rows, (coarse,))


def samples_in(snapshot: Snapshot, spans: list[Span]) -> pl.DataFrame:
    """All rows of `stack_samples`, finely within the spans. Each has a length."""
    rows = snapshot.summary("stack_samples", spans, _MOST_ROWS)
    return rows.with_columns(END.clip(lower_bound=START + 1))


def share_out(rows: pl.DataFrame, exact: pl.DataFrame) -> pl.DataFrame:
    """Divides each rank's `outside_ns` as these samples of its main thread do. `exact` has the
    columns of `outside_times`."""
    sums = (
        rows.filter(_MAIN)
        .group_by(RANK)
        .agg(pl.sum("samples"), seen_ns=_TIME.sum(), seen_outside_ns=_TIME.filter(IS_OUTSIDE).sum())
    )
    seen_ns, samples = pl.col("seen_ns"), pl.col("samples")
    unseen_ns = pl.col("busy_ns") - seen_ns
    # By chance, each span can have a sample more or less than its length would give.
    chance_ns = 2 * seen_ns / samples * pl.min_horizontal("spans", samples).sqrt()
    short_ns = (pl.col("outside_ns") - pl.col("seen_outside_ns")).clip(0, unseen_ns.clip(0))
    exact = joining.join_first(exact, sums, RANK).with_columns(
        unsampled_ns=pl.when(unseen_ns > chance_ns).then(short_ns).otherwise(0)
    )
    return _scaled(_by_path(rows.filter(_MAIN, IS_OUTSIDE)), exact)


def divide(snapshot: Snapshot, spans: pl.DataFrame) -> pl.DataFrame:
    """Divides intervals that ranks spent outside MPI, and that do not overlap on any one rank,
    as the samples taken around each of them do. A rank's rows add up to its intervals."""
    first_ns, last_ns = spans.select(START.min().fill_null(0), END.max().fill_null(0)).row(0)
    rows = samples_in(snapshot, [(first_ns, last_ns)])
    rows = rows.filter(_MAIN, first_ns <= END, last_ns >= START).join(spans, on=RANK, how="semi")
    outside, wanted = rows.filter(IS_OUTSIDE), Intervals(spans)
    # Between two edges of rows, the same rows hold, each with its time spread over its length.
    rate = _TIME / (END - START)
    edges = (
        outside.select(*RANK, start_ns=edge, rate=sign * rate, rows=pl.lit(sign))
        for edge, sign in ((START, 1), (END, -1))
    )
    parts = (
        pl.concat(edges)
        .sort(*RANK, "start_ns")
        .with_columns(pl.col("rate", "rows").cum_sum(), end_ns=START.shift(-1))
        .filter(pl.col("rows") > 0, pl.col("rate") > 0, START < END)
    )
    parts = parts.with_columns(weight=pl.lit(wanted.overlap_ns(parts)) / (END - START) / "rate")
    share = Intervals(parts).overlap_ns(outside, "weight") / (END - START)
    sampled = outside.with_columns(_TIME * share, pl.col("samples") * share.clip(0, 1))
    covered_ns = Intervals(intervals.merged(rows)).overlap_ns(spans)
    exact = (
        spans.select(*RANK, outside_ns=END - START, unsampled_ns=END - START - covered_ns)
        .group_by(RANK)
        .sum()
    )
    return _scaled(_by_path(sampled.filter(_TIME >= 1)), exact)


def _by_path(rows: pl.DataFrame) -> pl.DataFrame:
    samples = pl.sum("samples").round().clip(1).cast(pl.Int64)
    return rows.group_by(*RANK, "path").agg(_TIME.sum(), samples).filter(_TIME > 0)


def _scaled(paths: pl.DataFrame, exact: pl.DataFrame) -> pl.DataFrame:
    """Makes a rank's paths add up to its `outside_ns`, of which path 0 gets the `unsampled_ns`."""
    divided_ns = pl.col("outside_ns") - pl.col("unsampled_ns")
    so_far = (_TIME.cum_sum() / _TIME.sum() * divided_ns).round().cast(pl.Int64)
    scaled = (
        joining.join(paths, exact.select(*RANK, "outside_ns", "unsampled_ns"), RANK, "inner")
        .sort(*RANK, "path")
        .with_columns(time_ns=so_far.over(RANK))
        .with_columns((_TIME - _TIME.shift(fill_value=0).over(RANK)).alias("time_ns"))
    )
    rest = joining.join_first(exact, scaled.group_by(RANK).agg(_TIME.sum()), RANK).with_columns(
        path=pl.lit(0, pl.Int32),
        time_ns=pl.col("outside_ns") - _TIME.fill_null(0),
        samples=pl.lit(0, pl.Int64),
    )
    both = Groups(pl.concat([scaled.select(_COLUMNS), rest.select(_COLUMNS)]), [*RANK, "path"])
    return both.table(both.sum("time_ns"), both.sum("samples")).filter(_TIME > 0)


@derived("paths")
def _spinning(snapshot: Snapshot) -> pl.Series:
    innermost = pl.coalesce("inside", "function")
    return own_lines(snapshot).filter(innermost.str.contains(_SPINNING))["path"]
