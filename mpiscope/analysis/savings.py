"""The few things that would save most time: what Overview and the reports open with.

The mean rank's time is split into parts that do not overlap: each line outside MPI, the waiting
that an imbalance explains, the other waiting at each line, and the rest of each line's calls. A
part's size is what the run would save if that part went away and the rest stayed evenly shared.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from mpiscope._wording import duration_text, ranks_text
from mpiscope.analysis.advice.imbalance import Imbalance, find_imbalance
from mpiscope.analysis.compute.call_paths import site_times, unreturned_times
from mpiscope.analysis.compute.hotspots import (
    by_line,
    few_samples_text,
    line_text,
    unsorted_hotspots,
)
from mpiscope.analysis.finding import Site, call_text, site_of
from mpiscope.analysis.query.names import INITS, is_function, with_names
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

_MOST = 3
# Of the mean rank's time.
_LEAST_SHARE = 0.02
# What no change to the program would save: our own start, and the interpreter's end.
_IS_OVERHEAD = pl.col("inside").eq_missing("mpiscope") | (
    pl.col("file").is_in(["mpiscope", "python"]).fill_null(False) & pl.col("function").is_null()
)


@dataclass(frozen=True)
class Saving:
    """`share` is that of the mean rank's time. `site` is None if the line is not known."""

    kind: Literal["line", "imbalance", "wait", "call"]
    site: Site | None
    code: str | None
    saving_ns: int
    share: float
    message: str


def savings(
    snapshot: Snapshot, selection: Selection = EVERYTHING, for_view: bool = False
) -> tuple[list[Saving], tuple[str, ...]]:
    """At most three, the greatest first, and why they may be incomplete. An imbalance is judged
    for the whole run only: in a selection it shows as its waits."""
    outside, gaps = unsorted_hotspots(snapshot, selection)
    calls, call_gaps = site_times(snapshot, selection, for_view)
    outside, calls = outside.filter("main"), calls.filter("main", pl.col("time_ns") > 0)
    parts = outside, calls, unreturned_times(snapshot, selection).filter("main")
    every = pl.concat(part.select("rank", "time_ns") for part in parts)
    ranks = max(len(Groups(every, ["rank"]).firsts), 1)
    whole_ns = max(int(every["time_ns"].sum()), 1) / ranks
    uneven = find_imbalance(snapshot) if selection == EVERYTHING else None
    # The imbalance is part of the waiting, and so of the time in MPI.
    explained_ns = uneven.saving_ns * ranks if uneven else 0
    found = [
        *([_imbalance(uneven, whole_ns)] if uneven else []),
        *_lines(by_line(outside.filter(~_IS_OVERHEAD).drop_nulls("file")), ranks, whole_ns),
        *_calls(_by_call(snapshot, calls, explained_ns), ranks, whole_ns, bool(call_gaps)),
    ]
    worthwhile = (each for each in found if each.share >= _LEAST_SHARE)
    greatest = sorted(worthwhile, key=lambda each: -each.saving_ns)[:_MOST]
    return greatest, tuple(dict.fromkeys((*gaps, *call_gaps)))


def _imbalance(uneven: Imbalance, whole_ns: float) -> Saving:
    slow = uneven.finding.culprits
    who = f"{ranks_text(slow)} {'compute' if slow[1:] else 'computes'} for longer"
    if set(slow) <= set(uneven.finding.ranks):
        who = "the slowest rank changes from step to step"
    line = uneven.lines[0] if uneven.lines else {"file": None, "code": None}
    work = f"the work of {line_text(line)}" if uneven.lines else "the work"
    message = (
        f"Sharing out {work} evenly would save up to {duration_text(uneven.saving_ns)}: {who}."
    )
    site = site_of(line) or next(iter(uneven.finding.sites), None)
    share = uneven.saving_ns / whole_ns
    return Saving("imbalance", site, line["code"], uneven.saving_ns, share, message)


def _lines(lines: pl.DataFrame, ranks: int, whole_ns: float) -> Iterator[Saving]:
    for row in lines.head(_MOST).to_dicts():
        mean_ns = row["time_ns"] // ranks
        inside = f", mostly inside {row['inside']}" if row["inside"] else ""
        message = (
            f"The mean rank spends {duration_text(mean_ns)} in {line_text(row)}{inside}"
            f"{few_samples_text(row['samples'])}."
        )
        yield Saving("line", site_of(row), row["code"], mean_ns, mean_ns / whole_ns, message)


def _by_call(snapshot: Snapshot, calls: pl.DataFrame, explained_ns: int) -> pl.DataFrame:
    """Each line's `wait_ns` and `rest_ns` in MPI on all ranks. `explained_ns` is taken from the
    longest waits first, and then from the rest, in case that waits could not be measured."""
    groups = Groups(calls, ["function", "site"])
    sums = groups.table(groups.sum("time_ns"), groups.sum("wait_ns"), most_ns=groups.max("time_ns"))
    sums = sums.filter(~is_function(snapshot, *INITS, "MPI_Finalize"))
    time, wait, rest = pl.col("time_ns"), pl.col("wait_ns"), pl.col("rest_ns")
    lines = (
        with_names(snapshot, sums)
        .group_by("file", "line", "code", "method")
        .agg(
            pl.sum("time_ns", "wait_ns"),
            pl.col("function").sort_by("most_ns").last(),
            pl.min("caller"),
        )
        # The time between the polls of a loop already counts under that loop's lines.
        .with_columns(wait.clip(upper_bound=time), rest_ns=(time - wait).clip(0))
    )
    for part in (wait, rest):
        total_ns = lines.select(part.sum()).item()
        left = (part.cum_sum() - explained_ns).clip(0, part)
        lines = lines.sort(part, descending=True).with_columns(left)
        explained_ns = max(explained_ns - total_ns, 0)
    return lines


def _calls(lines: pl.DataFrame, ranks: int, whole_ns: float, has_gaps: bool) -> Iterator[Saving]:
    def describe(row: dict[str, Any]) -> str:
        call = call_text(row["function"], site_of(row))
        return f"{call}, called by {row['caller']}" if row["caller"] and not row["line"] else call

    for row in lines.top_k(_MOST, by="wait_ns").to_dicts():
        mean_ns = row["wait_ns"] // ranks
        message = f"The mean rank waits {duration_text(mean_ns)} for others in {describe(row)}."
        yield Saving("wait", site_of(row), row["code"], mean_ns, mean_ns / whole_ns, message)
    for row in lines.top_k(_MOST, by="rest_ns").to_dicts():
        mean_ns = row["rest_ns"] // ranks
        waiting = "some of which may be waiting" if has_gaps else "apart from waiting"
        message = f"The mean rank spends {duration_text(mean_ns)} in {describe(row)}, {waiting}."
        yield Saving("call", site_of(row), row["code"], mean_ns, mean_ns / whole_ns, message)
