"""Each rank's resident size over time, and the limit that it runs under."""

from typing import NamedTuple

import polars as pl

from mpiscope._wording import duration_text, ranks_text
from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.activity import rank_count
from mpiscope.analysis.query.selection import RANK, BoundSelection, Selection
from mpiscope.recording.snapshot import Snapshot

_ROWS_A_RANK, _LEAST_ROWS = 300, 100_000


class MemoryUse(NamedTuple):
    """`series` has generation, rank, time_ns and rss_bytes, which is the highest since the last.

    `ranks` has a row for each generation and rank: its `host` and `node`, its last `rss_bytes`, its
    `peak_bytes`, the `limit_bytes` of its `cgroup` (of its node, where that is null), and the most
    that all processes under that limit have used, as `used_bytes`.
    """

    series: pl.DataFrame
    ranks: pl.DataFrame
    gaps: tuple[str, ...]


def memory(snapshot: Snapshot, selection: Selection) -> QueryResult:
    rows, gaps = _selected(snapshot, selection, None)
    table = rows.select(*RANK, time_ns="end_ns", rss_bytes="rss_bytes").sort(*RANK, "time_ns")
    return QueryResult(table, (*gaps, *_coarse(rows)))


def memory_use(snapshot: Snapshot, selection: Selection, points: int = 200) -> MemoryUse:
    """For views: bounded work, and at most `points` rows of the series for each rank."""
    rows, gaps = _selected(snapshot, selection, bounded_rows(snapshot))
    rows, time = rows.sort("end_ns"), pl.col("end_ns")
    step = (time - time.min()) // ((time.max() - time.min()) // points + 1)
    series = rows.group_by(*RANK, step.alias("step")).agg(
        time_ns=time.max(), rss_bytes=pl.max("peak_bytes")
    )
    ranks = rows.group_by(RANK).agg(
        pl.last("rss_bytes", "limit_bytes", "cgroup"), pl.max("peak_bytes", "used_bytes")
    )
    hosts = snapshot.table("ranks").select(*RANK, "host", "node").unique(RANK)
    # A summary's row may reach beyond the selection, and have its peak there.
    is_part = selection.by_time or selection.region is not None
    return MemoryUse(
        series.drop("step").sort(*RANK, "time_ns"),
        ranks.join(hosts, on=RANK, how="left").sort(RANK),
        (*gaps, *(_coarse(rows) if is_part else ())),
    )


def bounded_rows(snapshot: Snapshot) -> int:
    """How many rows of `memory` a view or a finding may read."""
    return max(_ROWS_A_RANK * rank_count(snapshot), _LEAST_ROWS)


def _selected(snapshot: Snapshot, selection: Selection, most_rows: int | None) -> QueryResult:
    selected = BoundSelection(snapshot, selection)
    every = snapshot.summary("memory", [selected.bounds], most_rows)
    rows = selected.overlapping(every)
    gaps = [*incomplete.damaged(snapshot, "memory"), *incomplete.missing_end(snapshot, selected)]
    ranks = snapshot.table("ranks").filter(selection.has_rank(), pl.col("seen_ns").is_not_null())
    if selected.runs is not None:
        rows, ranks = (each.join(selected.runs, on=RANK, how="semi") for each in (rows, ranks))
        gaps += incomplete.note_gaps(snapshot, "regions", of=selection)
    if every.is_empty():
        gaps.append("The recording has no samples of memory.")
    elif missing := set(ranks["rank"]) - set(rows["rank"]):
        gaps.append(
            f"No sample of the memory of {ranks_text(missing)} lies in the selection. "
            "A busy rank is sampled up to three times a second."
        )
    return QueryResult(rows, tuple(gaps))


def _coarse(rows: pl.DataFrame) -> tuple[str, ...]:
    length = pl.col("end_ns") - pl.col("start_ns")
    until_ns, longest_ns = (
        rows.filter(length > 0).select(pl.max("end_ns"), length.max().alias("ns")).row(0)
    )
    if until_ns is None:
        return ()
    return (
        f"Until {duration_text(until_ns)} into the run, memory is known only as its highest value "
        f"in spans of up to {duration_text(longest_ns)}.",
    )
