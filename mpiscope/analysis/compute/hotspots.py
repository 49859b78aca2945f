"""Time outside MPI, by the line of the user's own code in which it was spent."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from mpiscope._wording import count_text, place_text
from mpiscope.analysis.compute import samples
from mpiscope.analysis.query import QueryResult
from mpiscope.analysis.query.paths import own_lines
from mpiscope.analysis.query.selection import EVERYTHING, RANK, BoundSelection, Selection
from mpiscope.recording.snapshot import Snapshot

LINE = ["function", "file", "line", "code"]
# With fewer samples than this, chance alone may put a time out by more than a third.
FEW_SAMPLES = 30


def hotspots(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """By rank, line and what ran inside it, the longest first."""
    table, gaps = unsorted_hotspots(snapshot, selection)
    descending = [True] + [False] * 7
    return QueryResult(
        table.sort("time_ns", *RANK, *LINE, "inside", descending=descending, nulls_last=True), gaps
    )


def unsorted_hotspots(snapshot: Snapshot, selection: Selection) -> QueryResult:
    paths, gaps = samples.path_times(snapshot, BoundSelection(snapshot, selection))
    lines = with_lines(snapshot, paths).group_by(*RANK, *LINE, "inside", "main")
    return QueryResult(
        lines.agg(pl.sum("time_ns", "samples")).select(pl.exclude("main"), "main"), gaps
    )


def with_lines(snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the `LINE` that each `path` counts under, and what ran `inside` it."""
    return rows.join(own_lines(snapshot), on="path", how="left", maintain_order="left")


def by_line(table: pl.DataFrame) -> pl.DataFrame:
    """The rows of `hotspots` summed over ranks, with the spread among them. A rank that was never
    seen at a line took no time there. `inside` is what took over half of the line's time."""
    line, time = [*LINE, "main"], pl.col("time_ns")
    ranks = max(table["rank"].n_unique(), 1)
    chief = (
        table.lazy()
        .group_by(*line, "inside")
        .agg(time.sum())
        .filter(time * 2 > time.sum().over(line))
        .drop("time_ns")
    )
    return (
        table.lazy()
        .group_by("rank", *line)
        .agg(pl.sum("time_ns", "samples"))
        .group_by(line)
        .agg(
            pl.sum("time_ns", "samples"),
            ranks=pl.len(),
            least_ns=pl.when(pl.len() == ranks).then(time.min()).otherwise(0),
            mean_ns=time.sum() / ranks,
            most_ns=time.max(),
            most_rank=pl.col("rank").sort_by("time_ns", "rank").last(),
        )
        .join(chief, on=line, how="left", nulls_equal=True)
        .sort("time_ns", *line, descending=[True] + [False] * 5, nulls_last=True)
        .collect(engine="in-memory")
    )


def line_text(row: Mapping[str, Any]) -> str:
    """Name a `LINE` as in: chemistry (solver.py, line 14); solver.py, line 20."""
    place = place_text(row["file"], row["line"])
    return place if row["function"] in (None, "<module>") else f"{row['function']} ({place})"


def few_samples_text(count: int) -> str:
    """Words to put after a time that rests on this many samples."""
    return f", judging by only {count_text(count, 'sample')}" if count < FEW_SAMPLES else ""
