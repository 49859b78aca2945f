"""The lines in which slow ranks spend more time than the others.

Each function gives a few rows of a `LINE`, the chief one first, with its heaviest `path`.
"""

import polars as pl

from mpiscope.analysis.compute import samples
from mpiscope.analysis.compute.hotspots import LINE, with_lines
from mpiscope.analysis.compute.intervals import END, START, Intervals
from mpiscope.recording.snapshot import Snapshot

_MOST_LINES = 3
# A line is named if it has this share of the chief line's extra time, and this many times what
# chance would give.
_LEAST_SHARE = 0.2
_DEVIATIONS = 2


def of_ranks(snapshot: Snapshot, paths: pl.DataFrame, slow: list[int], size: int) -> pl.DataFrame:
    """With the `extra_ns` of the mean slow rank over the mean of the others, and its `samples`."""
    is_slow = pl.col("rank").is_in(slow)
    weight = pl.when(is_slow).then(1 / len(slow)).otherwise(-1 / (size - len(slow)))
    return _chief(snapshot, paths.with_columns(weight=weight))


def of_steps(snapshot: Snapshot, steps: pl.DataFrame) -> pl.DataFrame:
    """Those that took longer on a rank whenever that rank was slow. A row of samples holds many
    steps, so this tells nothing where the slow rank changes within each row."""
    computed = pl.col("compute_ns")
    ahead = steps.with_columns(rate=(computed - computed.mean().over("step")) / (END - START))
    rows = _during(snapshot, steps)
    weight = pl.lit(Intervals(ahead).overlap_ns(rows, "rate")) / (END - START)
    return _chief(snapshot, rows.with_columns(weight=weight))


def busiest(snapshot: Snapshot, steps: pl.DataFrame) -> pl.DataFrame:
    """Those that took longest on all ranks together."""
    return _chief(snapshot, _during(snapshot, steps).with_columns(weight=1.0))


def _during(snapshot: Snapshot, steps: pl.DataFrame) -> pl.DataFrame:
    first_ns, last_ns, generation = steps.select(START.min(), END.max(), pl.max("generation")).row(
        0
    )
    rows = samples.samples_in(snapshot, [(first_ns, last_ns)])
    return rows.filter(
        "main", samples.IS_OUTSIDE, first_ns < END, last_ns > START, generation=generation
    )


def _chief(snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
    """The lines with the greatest sum of `time_ns` times `weight`."""
    weighted, extra = pl.col("time_ns") * pl.col("weight"), pl.col("extra_ns")
    paths = rows.group_by("path").agg(
        extra_ns=weighted.sum(),
        variance=(weighted**2 / pl.col("samples").clip(1)).sum(),
        samples=pl.col("samples").filter(pl.col("weight") > 0).sum(),
    )
    return (
        with_lines(snapshot, paths.filter(pl.col("path") > 0))
        .group_by(LINE)
        .agg(pl.sum("extra_ns", "variance", "samples"), pl.col("path").sort_by(extra).last())
        .filter(pl.col("file").is_not_null(), extra > _DEVIATIONS * pl.col("variance").sqrt())
        .filter(extra >= extra.max() * _LEAST_SHARE)
        .sort(extra, *LINE, descending=[True] + [False] * len(LINE))
        .head(_MOST_LINES)
    )
