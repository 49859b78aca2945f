"""The table of waits: the time that calls lost because another rank was late."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import polars as pl

from mpiscope.analysis import timeline
from mpiscope.analysis.query import (
    QueryResult,
    activity,
    clipping,
    incomplete,
    methods,
    stream_filter,
)
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.selection import (
    EARLIEST,
    EVERYTHING,
    LATEST,
    RANK,
    BoundSelection,
    Selection,
)
from mpiscope.analysis.waits.accumulator import WaitAccumulator, summed
from mpiscope.analysis.waits.clipped import ClippedSelection
from mpiscope.recording.snapshot import Snapshot

# A view matches a stream of up to this many records whole, and of a longer one a window, which
# grows for as long as the view keeps up.
_VIEWED_WHOLE = 1_000_000
_VIEWED_WINDOW = 80_000
_VIEWED_SPANS = 100_000


@dataclass
class _Cache:
    """What a reader has matched so far, so that each call reads only the new records."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    # Of the whole stream, and of the window that a view follows. Each is taken out while it is
    # fed, so that an interrupt cannot leave a half-fed one behind.
    whole: WaitAccumulator | None = None
    window: WaitAccumulator | None = None


def waits(
    snapshot: Snapshot, selection: Selection = EVERYTHING, by_site: bool = False
) -> QueryResult:
    """Time lost by rank, kind, line and the rank that caused it, the most first. Or only `by_site`:
    by rank and by the numbers of the `function` and the `site`."""
    selected = BoundSelection(snapshot, selection)
    with matched_whole(snapshot, selected) as matched:
        return _result(snapshot, selected, matched, by_site)


def match_ahead(snapshot: Snapshot, on_read: Callable[[int], None]) -> None:
    """Does the slow part of later questions now, and tells of each further count of records."""
    with matched_whole(snapshot, BoundSelection(snapshot, EVERYTHING), on_read):
        pass


@contextlib.contextmanager
def matched_whole(
    snapshot: Snapshot, selected: BoundSelection, on_read: Callable[[int], None] | None = None
) -> Iterator[WaitAccumulator]:
    """The waits of the whole stream, or at least the selected ones, for the length of the block."""
    cache = snapshot.reader_state(_Cache)
    with cache.lock:
        shared = matched = cache.whole or WaitAccumulator()
        cache.whole = None
        if shared.version > snapshot.manifest.version:
            matched = WaitAccumulator(selected.calls)
        matched.catch_up(snapshot, on_read)
        cache.whole = shared
        if selected.selection.by_time and selected.bounds[0] <= matched.summed_until_ns:
            matched = WaitAccumulator(selected.calls)
            matched.catch_up(snapshot)
        yield matched


def waits_for_view(snapshot: Snapshot, selection: Selection, by_site: bool = False) -> QueryResult:
    """As `waits`, but clipped to the span, and with bounded work: of a long stream only the last
    part, and it says so."""
    selected = clipping_selection(snapshot, selection)
    with matched_for_view(snapshot, selected) as matched:
        result = _result(snapshot, selected, matched, by_site)
        start_ns, end_ns = matched.since_ns, matched.until_ns
    if start_ns == EARLIEST:
        return result
    if end_ns == LATEST:
        end_ns = activity.span(snapshot, selection)[1]
    window = (
        f"The run is too long to match for a view, so these are the waits from "
        f"{start_ns / 1e9:,.2f} to {end_ns / 1e9:,.2f} s, less any that cross either end. "
        "The dashboard can filter to another span, and waits() has them all."
    )
    return QueryResult(result.table, (window, *result.gaps))


def clipping_selection(snapshot: Snapshot, selection: Selection) -> BoundSelection:
    """One that also takes the waits which began before its span and reach into it."""
    return (ClippedSelection if selection.by_time else BoundSelection)(snapshot, selection)


@contextlib.contextmanager
def matched_for_view(snapshot: Snapshot, selected: BoundSelection) -> Iterator[WaitAccumulator]:
    """As `matched_whole`, but of a long stream only a window at the selection's end."""
    if snapshot.count_records() <= _VIEWED_WHOLE:
        with matched_whole(snapshot, selected) as whole:
            yield whole
        return
    selection = selected.selection
    start_ns, end_ns = activity.span(snapshot, selection)
    cache = snapshot.reader_state(_Cache)
    with cache.lock:
        cache.whole = None
        follows = not selection.by_time and (selection.region is None or end_ns == snapshot.now_ns)
        matched = None
        if follows:
            matched, cache.window = cache.window, None
        if matched is not None and matched.is_behind_by_at_most(snapshot, 2 * _VIEWED_WINDOW):
            matched.catch_up(snapshot)
        else:
            # The ranks that were seen last have nobody to be matched with yet. Following the
            # run means reading their records too, which only pays if those are few.
            until_ns = timeline.latest(snapshot, selection, None)[1]
            since_ns = snapshot.reach_back(until_ns, _VIEWED_WINDOW) or 0
            follows &= until_ns >= (snapshot.reach_back(end_ns, _VIEWED_WINDOW // 2) or 0)
            matched = WaitAccumulator(most_spans=_VIEWED_SPANS if follows else None)
            if follows:
                matched.read_window(snapshot, since_ns, None)
            else:
                start_ns, end_ns = _widened(snapshot, selected, start_ns, until_ns)
                matched.read_window(snapshot, max(since_ns, start_ns), end_ns)
        if follows:
            cache.window = matched
        yield matched


def _widened(
    snapshot: Snapshot, selected: BoundSelection, start_ns: int, end_ns: int
) -> tuple[int, int]:
    """A window that also holds the partners of waits that cross the span, if those are near."""
    first_ns, last_ns = clipping.reach(snapshot, selected)
    if first_ns < selected.bounds[0]:
        start_ns = min(start_ns, first_ns)
    if (
        last_ns > selected.bounds[1]
        and (snapshot.reach_back(last_ns, _VIEWED_WINDOW) or 0) <= end_ns
    ):
        end_ns = max(end_ns, last_ns)
    return start_ns, end_ns


def _result(
    snapshot: Snapshot, selected: BoundSelection, matched: WaitAccumulator, by_site: bool
) -> QueryResult:
    if isinstance(selected, ClippedSelection):
        lines = summed(selected.clip(matched.lines(snapshot, selected)))
        start_ns, end_ns = clipping.reach(snapshot, selected)
    else:
        lines, (start_ns, end_ns) = matched.sums(snapshot, selected), selected.bounds
    if by_site:
        table = lines.group_by(*RANK, "function", "site").agg(pl.sum("wait_ns"))
    else:
        line = ["function", "family", "file", "line", "code"]
        table = (
            with_names(snapshot, lines)
            .group_by(*RANK, pl.col("kind").cast(pl.String), *line, "caused_by")
            .agg(pl.sum("wait_ns", "calls"), methods.ONLY_METHOD)
            .sort(["wait_ns", *RANK, "caused_by"], descending=[True, False, False, False])
        )
    # A wait needs its partner's records too, and a partner may be any rank.
    anyone = BoundSelection(
        snapshot, Selection(None, min(max(start_ns, matched.since_ns), end_ns), end_ns)
    )
    gaps = incomplete.stream_gaps(snapshot, anyone, "sites", "channels", "requests")
    gaps += stream_filter.missing_waits(snapshot, anyone)
    return QueryResult(table, (*gaps, *matched.left_out(snapshot, selected)))


def by_line(table: pl.DataFrame) -> pl.DataFrame:
    """The rows of `waits` summed by line, function and kind."""
    return _summed(table, ["function", "family", "kind"])


def by_method(table: pl.DataFrame) -> pl.DataFrame:
    """The same by `call`, which is the method where that is known. A reduction is one row, though
    it may wait in several `kinds` of way. Its `kind` is that of its longest row."""
    own_kind = pl.when(~methods.IS_REDUCTION).then("kind")
    rows = table.with_columns(methods.CALL, methods.FAMILY, own_kind=own_kind)
    lines = _summed(rows, ["call", "own_kind"], "kind", "family")
    return lines.with_columns(pl.col("kind", "family").list.first(), kinds="kind").drop("own_kind")


def _summed(table: pl.DataFrame, key: list[str], *listed: str) -> pl.DataFrame:
    """Sums by line and `key`, with the chief cause and its `share`, and the values of `listed`."""
    line = ["file", "line", "code", *key]
    by_cause = table.with_columns(caused_ns=pl.sum("wait_ns").over(*line, "caused_by"))
    return (
        by_cause.sort("wait_ns", descending=True)
        .group_by(line)
        .agg(
            pl.sum("wait_ns"),
            pl.col("caused_by").sort_by("caused_ns").last(),
            *(pl.col(name).unique(maintain_order=True) for name in listed),
            methods.ONLY_METHOD,
            share=pl.max("caused_ns") / pl.sum("wait_ns"),
            ranks=pl.col("rank").unique().sort(),
        )
        .sort("wait_ns", descending=True)
    )
