"""A scaling study: one program on several numbers of ranks."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import polars as pl

from mpiscope._errors import Error
from mpiscope._wording import count_text
from mpiscope.analysis.compute import efficiency, hotspots, line_pairs, samples
from mpiscope.analysis.compute.efficiency import Efficiency
from mpiscope.analysis.compute.intervals import END, START
from mpiscope.analysis.compute.working_time import WorkingTime
from mpiscope.analysis.query import QueryResult, totals
from mpiscope.analysis.query.names import INITS
from mpiscope.analysis.query.selection import EVERYTHING, BoundSelection, Selection
from mpiscope.recording.snapshot import Snapshot

_LINE = [*hotspots.LINE, "mpi_function"]
_MOST_LINES = 15
# A line is named if it takes longer than it ideally would by this share of the largest run.
_LEAST_LOSS = 0.01


class _Run(NamedTuple):
    snapshot: Snapshot
    measured: Efficiency


def scaling(snapshots: Sequence[Snapshot], weak: bool) -> QueryResult:
    """A row for each recording, from the fewest ranks to the most."""
    return _table(_measured(snapshots), weak)


def build_report(snapshots: Sequence[Snapshot], weak: bool) -> dict[str, Any]:
    """The study as plain values: what `mpiscope report` prints for several recordings."""
    runs = _measured(snapshots)
    (table, gaps), (lines, line_gaps) = _table(runs, weak), _worst_lines(runs, weak)
    start_up = pl.Series("start_up_ns", [run.measured.start_up_ns for run in runs], pl.Int64)
    return {
        "scaling": "weak" if weak else "strong",
        "runs": table.with_columns(start_up).to_dicts(),
        "lines": lines.head(_MOST_LINES).to_dicts(),
        "incomplete": list(dict.fromkeys((*gaps, *line_gaps))),
    }


def _measured(snapshots: Sequence[Snapshot]) -> list[_Run]:
    if len(snapshots) < 2:
        raise Error(
            f"A scaling study needs two or more recordings, and got {len(snapshots)}. Record the "
            "program on several numbers of ranks."
        )
    runs = [_Run(snapshot, efficiency.measure(snapshot)) for snapshot in snapshots]
    for snapshot, measured in runs:
        if not measured.runtime_ns:
            why = " ".join(measured.gaps)
            raise Error(f"{snapshot.path} has no runtime to compare. Leave it out. {why}")
    if len({run.measured.ranks for run in runs}) == 1:
        raise Error(
            f"All these recordings have {count_text(runs[0].measured.ranks, 'rank')}, and a "
            "scaling study needs several numbers. To compare two runs of one size, use "
            "mpiscope.compare or --against."
        )
    return sorted(runs, key=lambda run: run.measured.ranks)


def _table(runs: Sequence[_Run], weak: bool) -> QueryResult:
    rows = [asdict(run.measured) | {"path": str(run.snapshot.path)} for run in runs]
    ranks, runtime_ns, useful_ns = map(pl.col, ("ranks", "runtime_ns", "useful_ns"))
    work = ranks / ranks.first() if weak else pl.lit(1)
    table = (
        pl.from_dicts(rows, {**efficiency.COLUMNS, "path": pl.String()})
        .with_columns(
            speedup=work * runtime_ns.first() / runtime_ns,
            computation=pl.when(useful_ns > 0).then(work * useful_ns.first() / useful_ns),
        )
        .with_columns((pl.col("parallel") * pl.col("computation")).alias("global"))
        .select(pl.exclude("path"), "path")
    )
    gaps: list[str] = []
    for snapshot, measured in runs:
        going_on = "The run has not ended." if snapshot.live else None
        gaps += _labelled(snapshot, (going_on, *measured.gaps, measured.estimate))
    return QueryResult(table, tuple(gaps))


def _worst_lines(runs: Sequence[_Run], weak: bool) -> QueryResult:
    """The lines of the largest run that take longer than those of the smallest would let one hope.
    `times_ns` has their time in each run."""
    sampled = all(samples.has_samples(run.snapshot) for run in runs)
    found = [_line_times(run.snapshot, sampled) for run in runs]
    times = [_times_at(found[-1].table, each.table) for each in found]
    smallest, largest = runs[0].measured, runs[-1].measured
    share = 1 if weak else smallest.ranks / largest.ranks
    lines = (
        found[-1]
        .table.select(
            *_LINE,
            times_ns=pl.concat_list(map(pl.lit, times)),
            ideal_ns=(pl.lit(times[0]) * share).round().cast(pl.Int64),
        )
        .with_columns(lost_ns=pl.lit(times[-1]) - pl.col("ideal_ns"))
        .filter(pl.col("lost_ns") >= _LEAST_LOSS * (largest.runtime_ns or 0))
        .sort("lost_ns", descending=True, maintain_order=True)
    )
    gaps = (_labelled(run.snapshot, each.gaps) for run, each in zip(runs, found, strict=True))
    return QueryResult(lines, tuple(gap for own in gaps for gap in own))


def _line_times(snapshot: Snapshot, sampled: bool) -> QueryResult:
    """Each line's `time_ns` after start-up, on the rank that spent the most there. On the mean
    rank, a line that only one rank runs would seem to scale."""
    spans = WorkingTime(snapshot, BoundSelection(snapshot, EVERYTHING)).spans
    after_start_up = Selection(None, *spans.select(START.min(), END.max()).row(0))
    outside, gaps = hotspots.hotspots(snapshot, after_start_up)
    # Unless every run has samples, computing can be compared only as a whole.
    outside = outside.filter("main").select("rank", "time_ns", *(hotspots.LINE if sampled else ()))
    profile, profile_gaps = totals.profile(snapshot)
    calls = (
        profile.filter(~pl.col("function").is_in([*INITS, "MPI_Finalize"]))
        .drop_nulls("total_ns")
        .with_columns(mpi_function="function", function="caller", time_ns="total_ns")
    )
    table = (
        pl.concat([calls.select("rank", *_LINE, "time_ns"), outside], how="diagonal")
        .group_by("rank", *_LINE)
        .agg(pl.sum("time_ns"))
        .group_by(_LINE)
        .agg(pl.max("time_ns"))
        .pipe(line_pairs.with_text)
    )
    # A line's calls and its computing are paired apart. Compiled code may have only its function.
    without_line = pl.when(pl.col("line").is_null()).then("function")
    text = pl.concat_str("text", "mpi_function", without_line, separator=" ", ignore_nulls=True)
    return QueryResult(table.with_columns(text=text, caller="function"), (*gaps, *profile_gaps))


def _times_at(lines: pl.DataFrame, other: pl.DataFrame) -> pl.Series:
    """The time that each of these lines took in another run."""
    paired = line_pairs.pair(other, lines, same_place_first=True)
    return paired.drop_nulls("row").sort("row")["before_time_ns"].fill_null(0)


def _labelled(snapshot: Snapshot, gaps: Sequence[str | None]) -> list[str]:
    return [f"{snapshot.path}: {gap}" for gap in gaps if gap]
