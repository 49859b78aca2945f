"""Call stacks: as samples found them over time, and with the time that each took in all."""

from typing import NamedTuple

import polars as pl

from mpiscope._wording import count_text, duration_text
from mpiscope.analysis.compute import call_paths, samples
from mpiscope.analysis.query import QueryResult, incomplete, totals
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.paths import Frame, frame_text, merged_frame, with_ancestors
from mpiscope.analysis.query.selection import EVERYTHING, RANK, BoundSelection
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot


class StackFrame(NamedTuple):
    name: str
    file: str | None = None
    line: int | None = None


# Outermost first.
Stack = tuple[StackFrame, ...]


class StackReader:
    """Names frames as the Flame view does: the user's code by line, and a library by function."""

    def __init__(self, snapshot: Snapshot, paths: pl.Series) -> None:
        self._stacks: dict[int, Stack] = {}
        for path, parent, frame in with_ancestors(snapshot, paths):
            above, named = self._stacks.get(parent, ()), _named(merged_frame(frame))
            repeats = frame.library is not None and above[-1:] == (named,)
            self._stacks[path] = above if repeats else (*above, named)

    def stack_of(self, row: Row) -> Stack:
        """The frames of a row's `path`, or else its line, and then its MPI `function` if any."""
        if (stack := self._stacks.get(row["path"])) is None:
            site = Frame(row["caller"], row["file"], row["line"], None, None, None)
            stack = (_named(site),)
        return (*stack, StackFrame(row["function"])) if row["function"] else stack


def sampled(snapshot: Snapshot) -> QueryResult:
    """The rows of `stack_samples` in the order of time, each with the name of its `thread`."""
    rows = snapshot.table("stack_samples")
    # A summary's row does not tell when in its span the samples were taken.
    is_placed = pl.col("time_ns") >= pl.col("end_ns") - pl.col("start_ns")
    gaps = [
        *incomplete.dropped(snapshot, BoundSelection(snapshot, EVERYTHING), ["samples"]),
        *incomplete.damaged(snapshot, "stack_samples", "paths"),
    ]
    count, until_ns = rows.filter(~is_placed).select(pl.sum("samples"), pl.max("end_ns")).row(0)
    if count:
        gaps.append(
            f"The trace lacks {count_text(count, 'sample')} from the first "
            f"{duration_text(until_ns)}, which the recording keeps only as sums."
        )
    key = [*RANK, "tid"]
    threads = snapshot.table("threads").unique(key, keep="last").select(*key, "thread")
    name = pl.coalesce(pl.format("thread {}", "thread"), pl.format("tid {}", "tid"))
    rows = rows.filter(is_placed).join(threads, on=key, how="left")
    rows = rows.with_columns(thread=name, site=pl.lit(0)).sort(*key, "start_ns")
    return QueryResult(with_names(snapshot, rows), tuple(gaps))


def timed(snapshot: Snapshot) -> QueryResult:
    """The `time_ns` of `call_paths()`, and of calls in flight, by whether the thread is `main`."""
    everything = BoundSelection(snapshot, EVERYTHING)
    sums, call_gaps = totals.call_totals(snapshot, everything)
    returned = sums.group_by(*RANK, "function", "site", main=pl.col("thread") == 0).agg(
        time_ns=pl.sum("total_ns")
    )
    in_flight = with_names(snapshot, call_paths.unreturned_times(snapshot, EVERYTHING))
    in_flight = in_flight.with_columns(pl.col("function") + ", not yet returned")
    sites = snapshot.table("sites").unique("site", keep="last").select("site", "path")
    calls = pl.concat([with_names(snapshot, returned), in_flight], how="diagonal")
    outside, gaps = samples.path_times(snapshot, everything)
    table = pl.concat([calls.join(sites, on="site", how="left"), outside], how="diagonal")
    limits = incomplete.dropped(snapshot, everything, ["sites", "paths"])
    return QueryResult(table.filter(pl.col("time_ns") > 0), (*call_gaps, *limits, *gaps))


def _named(frame: Frame) -> StackFrame:
    return StackFrame(frame_text(frame), frame.file, frame.line)
