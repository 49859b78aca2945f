"""Finding the critical path: back from the end, and at each wait to the rank that caused it."""

import functools
from bisect import bisect_left
from dataclasses import dataclass

import polars as pl

from mpiscope._wording import capitalized, duration_text, ranks_text
from mpiscope.analysis.compute import intervals
from mpiscope.analysis.compute.intervals import END, INTERVAL, START, Intervals, rank_number
from mpiscope.analysis.compute.working_time import MAIN_THREAD, WorkingTime
from mpiscope.analysis.query import incomplete, ordering, stream_filter
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import EARLIEST, LATEST, RANK, BoundSelection, Selection
from mpiscope.analysis.waits import wait_times
from mpiscope.recording.snapshot import Snapshot, Span

# The path in a span is that of the whole run. This many later waits show where it enters the span.
_LATER_WAITS = 20_000
# Calls and loops of polls that have not ended are mentioned if they take this much of the time.
_NOTABLE_SHARE = 0.01
_CALL = [*INTERVAL, "thread", "repeats", "function", "site", "outside_ns"]


@dataclass(frozen=True)
class CriticalPath:
    # Intervals in the order of time. One is `waiting` if its rank waited for one that is not known,
    # or that was outside the selection.
    segments: pl.DataFrame
    # The part of the selection that they cover, which in a long run need not be all of it.
    span: Span
    is_whole: bool
    # The intervals in which ranks waited during that part, on the path or off it.
    waits: pl.DataFrame
    gaps: tuple[str, ...]
    # Records were lost or filtered during that part, so waits are missing.
    has_losses: bool

    @property
    def span_text(self) -> str:
        return f"from {self.span[0] / 1e9:,.2f} to {self.span[1] / 1e9:,.2f} s"


def find_path(
    snapshot: Snapshot, working: WorkingTime, for_view: bool, since_ns: int = EARLIEST
) -> CriticalPath:
    """The path through the working time from `since_ns` on, or through as much as is matched."""
    selected = wait_times.clipping_selection(snapshot, working.selected.selection)
    first_ns, last_ns = working.spans.select(START.min().fill_null(0), END.max().fill_null(0)).row(
        0
    )
    match = wait_times.matched_for_view if for_view else wait_times.matched_whole
    with match(snapshot, selected) as matched:
        start_ns = max(first_ns, since_ns, matched.since_ns, matched.summed_until_ns)
        end_ns = max(start_ns, min(last_ns, matched.until_ns))
        soon_after = START.filter(end_ns <= START).bottom_k(_LATER_WAITS).max().fill_null(end_ns)
        wanted = MAIN_THREAD & (pl.col("until_ns") > start_ns) & (soon_after >= START)
        found = matched.each_wait(snapshot, wanted)
        left_out = matched.left_out(snapshot, selected)
    until = pl.col("until_ns")
    waits = found.select(*RANK, "caused_by", start_ns=until - pl.col("wait_ns"), end_ns=until)
    blocked = _blocked(working)
    ahead = intervals.clipped(working.whole, start_ns, LATEST)
    segments = intervals.clipped(_walk(ahead, pl.concat([waits, blocked])), start_ns, end_ns)

    # A wait needs its partner's records too, and a partner may be any rank.
    anyone = BoundSelection(snapshot, Selection(None, start_ns, end_ns))
    filtered = stream_filter.missing_waits(snapshot, anyone)
    gaps = (
        *filtered,
        *incomplete.stream_gaps(snapshot, anyone, "channels", "requests"),
        *left_out,
        *_still_blocked(Intervals(segments).cut(blocked), working.length_ns),
        *_still_polling(snapshot, working),
    )
    unreadable = (damage.chunk for damage in snapshot.damage("records"))
    has_losses = bool(filtered or incomplete.dropped(snapshot, anyone, ["calls"])) or any(
        chunk.start_ns < end_ns and start_ns <= chunk.end_ns for chunk in unreadable
    )
    is_whole = (start_ns, end_ns) == (first_ns, last_ns)
    waits = intervals.clipped(waits, start_ns, end_ns)
    return CriticalPath(segments, (start_ns, end_ns), is_whole, waits, gaps, has_losses)


def calls_within(snapshot: Snapshot, working: WorkingTime, spans: pl.DataFrame) -> pl.DataFrame:
    """The parts of calls within intervals, with their `function`, `site` and `mpi_ns`. Only in a
    run of polls is that less than their length."""
    within = Intervals(spans)
    share = 1 - pl.col("outside_ns").fill_null(0) / (END - START).clip(1)
    columns = [*INTERVAL, "function", "site"]
    parts = [within.cut(working.in_flight().select(*columns, share=1.0))]
    bounds = [spans.select(START.min(), END.max()).row(0)] if spans.height else []
    for batch in snapshot.records_in(bounds, _CALL):
        query = batch.lazy().filter(IS_CALL, MAIN_THREAD).select(*columns, share=share.clip(0, 1))
        parts.append(within.cut(query.collect(engine="in-memory")))
    calls = pl.concat(parts, rechunk=True)
    calls = calls[ordering.order(calls, *RANK, "start_ns")]
    # A call from a callback lies within another, and its time must not count twice.
    overlaps = (calls["start_ns"] < calls["end_ns"].shift()) & ~ordering.firsts(calls, *RANK)
    reach = END.cum_max().shift().over(RANK).fill_null(EARLIEST) if overlaps.any() else EARLIEST
    calls = intervals.clipped(calls, reach, LATEST)
    return calls.select(*columns, mpi_ns=((END - START) * pl.col("share")).round().cast(pl.Int64))


def _blocked(working: WorkingTime) -> pl.DataFrame:
    """Calls that have not returned, as waits for the rank that was last outside MPI."""
    calls = working.in_flight().select(INTERVAL)
    if calls.is_empty():
        return calls.select(*RANK, caused_by="rank", start_ns=START, end_ns=END)
    entered = calls.group_by(RANK).agg(entered_ns=START.min())
    causes = (
        working.whole.group_by(RANK)
        .agg(END.max())
        .join(entered, on=RANK, how="left")
        .sort(pl.coalesce("entered_ns", "end_ns"), "rank")
        .group_by("generation")
        .agg(caused_by=pl.last("rank"))
    )
    return calls.join(causes, on="generation").select(*RANK, "caused_by", "start_ns", "end_ns")


def _still_blocked(on_path: pl.DataFrame, length_ns: int) -> tuple[str, ...]:
    if (blocked_ns := intervals.covered_ns(on_path)) <= length_ns * _NOTABLE_SHARE:
        return ()
    return (
        f"The critical path ends with {duration_text(blocked_ns)} in a call of "
        f"{ranks_text(on_path['rank'])} that has not returned, which is taken for waiting.",
    )


def _still_polling(snapshot: Snapshot, working: WorkingTime) -> tuple[str, ...]:
    threads = snapshot.table("threads").filter(MAIN_THREAD)
    polls = threads.select(*RANK, start_ns="polling_since_ns", end_ns="last_end_ns").drop_nulls()
    polls = Intervals(working.spans).cut(polls)
    if (polled_ns := intervals.covered_ns(polls)) <= working.length_ns * _NOTABLE_SHARE:
        return ()
    return (
        f"{capitalized(ranks_text(polls['rank']))} spent up to {duration_text(polled_ns)} in a "
        "loop of polls that has not ended, which is not counted as waiting.",
    )


class _Search:
    """Finds intervals one at a time. Ranks are given by their `rank_number`."""

    def __init__(self, rows: pl.DataFrame, cause: str) -> None:
        ordered = rows[ordering.order(rows, *RANK, "start_ns")]
        columns = ordered.select(START, END, cause=rank_number(cause), owner=rank_number())
        self._starts, self._ends, self._causes, ranks = (each.to_numpy().data for each in columns)
        self._range = functools.cache(
            lambda rank: (bisect_left(ranks, rank), bisect_left(ranks, rank + 1))
        )

    def before(self, rank: int, time_ns: int) -> tuple[int, int, int]:
        """The start, end and cause of the rank's last interval that began before a time."""
        first, stop = self._range(rank)
        row = bisect_left(self._starts, time_ns, first, stop) - 1
        if row < first:
            return EARLIEST, EARLIEST, rank
        return self._starts[row], self._ends[row], self._causes[row]


def _walk(working: pl.DataFrame, waits: pl.DataFrame) -> pl.DataFrame:
    """Segments that hold each moment once at which any rank works.

    Each step depends on the one before, so this is a loop. It runs over the path's segments only.
    """
    work, wait = _Search(working, "rank"), _Search(waits, "caused_by")
    # Of the intervals that have begun by each of these times, the one that ends last.
    reaches = END.cum_max().shift().fill_null(EARLIEST) < END
    longest = working.sort("start_ns", *RANK).filter(reaches).select(START, END, rank_number())
    starts, ends, owners = (each.to_list() for each in longest)

    found = []
    rank, time_ns = -1, LATEST
    began_ns = LATEST
    # The ranks that the path has been on at this very time. Clocks that disagree can form a cycle.
    visited: set[int] = set()
    while True:
        if time_ns <= began_ns:
            # This rank did not work before, so the path goes on with one that did.
            if (row := bisect_left(starts, time_ns) - 1) < 0:
                break
            rank, began_ns, time_ns = owners[row], starts[row], min(time_ns, ends[row])
        since_ns, until_ns, cause = wait.before(rank, time_ns)
        waiting = until_ns >= time_ns
        if waiting:
            visited.add(rank)
            cause_began_ns, cause_ended_ns, _ = work.before(cause, time_ns)
            if cause_ended_ns < time_ns:
                since_ns = max(since_ns, cause_ended_ns)
            elif cause not in visited:
                rank, began_ns = cause, cause_began_ns
                continue
        reached_ns = max(since_ns if waiting else until_ns, began_ns)
        found.append((rank, reached_ns, time_ns, waiting))
        time_ns = reached_ns
        visited.clear()

    schema = dict.fromkeys(("number", "start_ns", "end_ns", "waiting"), pl.Int64)
    number = pl.col("number")
    return pl.DataFrame(found[::-1], schema, orient="row").select(
        (number // 2**32).cast(pl.Int32).alias("generation"),
        (number % 2**32).cast(pl.Int32).alias("rank"),
        START,
        END,
        pl.col("waiting").cast(pl.Boolean),
    )
