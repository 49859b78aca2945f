"""Lost time, found by matching the stream as it grows."""

import threading
import weakref
from collections.abc import Callable, Iterable

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis import timeline
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.query import activity, clocks, incomplete
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.result import QueryResult
from mpiscope.analysis.query.selection import EARLIEST, EVERYTHING, RANK, BoundSelection, Selection
from mpiscope.analysis.waits import matchers, wait_states
from mpiscope.recording.reader import Reader
from mpiscope.recording.snapshot import Snapshot

# How many waits are kept one by one, and how many records are matched at a time.
_MOST_SPANS = 2_000_000
_BATCH_ROWS = 200_000

# A view matches a stream of up to this many records whole, and of a longer one a window, which
# grows for as long as the view keeps up.
_VIEWED_WHOLE = 1_000_000
_VIEWED_WINDOW = 80_000
_VIEWED_SPANS = 100_000

_LINE = [*RANK, "kind", "function", "site", "context", "caused_by"]

_Ledgers = weakref.WeakKeyDictionary[Reader, "_Ledger"]
_ledgers: _Ledgers = weakref.WeakKeyDictionary()
_viewed: _Ledgers = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def waits(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Time lost by rank, kind, line and the rank that caused it, the most first."""
    selected = BoundSelection(snapshot, selection)
    with _lock:
        # Taken out meanwhile, so that an interrupt cannot leave a half-fed ledger behind.
        shared = ledger = _ledgers.pop(snapshot.reader, None) or _Ledger()
        if shared.version > snapshot.manifest.version:
            ledger = _Ledger(selected.calls)
        ledger.catch_up(snapshot)
        _ledgers[snapshot.reader] = shared
        if selection.by_time and selected.bounds[0] <= ledger.folded_ns:
            ledger = _Ledger(selected.calls)
            ledger.catch_up(snapshot)
        return _answer(snapshot, selected, ledger)


def waits_for_view(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """As `waits`, with bounded work: of a long stream only the last part, and it says so."""
    selected = BoundSelection(snapshot, selection)
    if snapshot.count_records() <= _VIEWED_WHOLE:
        return waits(snapshot, selection)
    start_ns, end_ns = activity.span(snapshot, selection)
    with _lock:
        _ledgers.pop(snapshot.reader, None)
        follows = not selection.by_time and (selection.region is None or end_ns == snapshot.now_ns)
        ledger = _viewed.pop(snapshot.reader, None) if follows else None
        if ledger is not None and ledger.can_follow(snapshot):
            ledger.catch_up(snapshot)
        else:
            # The ranks that were seen last have nobody to be matched with yet. Following the
            # run means reading their records too, which only pays if those are few.
            until_ns = timeline.latest(snapshot, selection, None)[1]
            since_ns = snapshot.reach_back(until_ns, _VIEWED_WINDOW) or 0
            follows &= until_ns >= (snapshot.reach_back(end_ns, _VIEWED_WINDOW // 2) or 0)
            ledger = _Ledger(most_spans=_VIEWED_SPANS)
            if follows:
                ledger.read_window(snapshot, since_ns, None)
            else:
                ledger.read_window(snapshot, max(since_ns, start_ns), end_ns := until_ns)
        if follows:
            _viewed[snapshot.reader] = ledger
        answer = _answer(snapshot, selected, ledger)
    window = (
        f"The run is too long to match for a view, so these are the waits from "
        f"{ledger.since_ns / 1e9:,.2f} to {end_ns / 1e9:,.2f} s, less any that cross either end. "
        "Filter to another span, or call waits() for all of them."
    )
    return QueryResult(answer.table, (window, *answer.gaps))


def _answer(snapshot: Snapshot, selected: BoundSelection, ledger: "_Ledger") -> QueryResult:
    lines = ledger.lines(snapshot, selected)
    line = ["function", "family", "file", "line", "code"]
    table = (
        with_names(snapshot, lines.group_by(_LINE).agg(pl.sum("wait_ns", "calls")))
        .group_by(*RANK, pl.col("kind").cast(pl.String), *line, "caused_by")
        .agg(pl.sum("wait_ns", "calls"))
        .sort(["wait_ns", *RANK, "caused_by"], descending=[True, False, False, False])
    )
    # A wait needs its partner's records too, and a partner may be any rank.
    start_ns, end_ns = selected.bounds
    anyone = BoundSelection(
        snapshot, Selection(None, min(max(start_ns, ledger.since_ns), end_ns), end_ns)
    )
    gaps = incomplete.stream_gaps(snapshot, anyone, "sites", "channels", "requests")
    return QueryResult(table, (*gaps, *ledger.unmatched(selected)))


class _Ledger:
    """The waits in the records that it has read, each of them once. `keep` narrows them."""

    def __init__(
        self,
        keep: Callable[[pl.DataFrame], pl.DataFrame] = lambda spans: spans,
        most_spans: int | None = None,
    ) -> None:
        self.version = 0
        # It has read no record that ended before this.
        self.since_ns = EARLIEST
        self._most_spans = most_spans or _MOST_SPANS
        # Waits that began up to this time are kept only as sums.
        self.folded_ns = -(2**63)
        self._folded: list[pl.DataFrame] = []
        self._keep = keep
        self._messages = matchers.Messages()
        self._collectives = matchers.Collectives()
        self._spans = self._provisional = wait_states.NO_SPANS
        self._doubtful: list[pl.DataFrame] = []

    def can_follow(self, snapshot: Snapshot) -> bool:
        is_behind = self.version <= snapshot.manifest.version
        return is_behind and snapshot.count_after(self.version) <= 2 * _VIEWED_WINDOW

    def catch_up(self, snapshot: Snapshot) -> None:
        self._read(snapshot, snapshot.records_after(self.version))

    def read_window(self, snapshot: Snapshot, start_ns: int, end_ns: int | None) -> None:
        self.since_ns = start_ns
        # The last batch has the polls that are still going on, which will come again.
        self._read(snapshot, list(snapshot.record_batches(start_ns, end_ns))[:-1])

    def _read(self, snapshot: Snapshot, stream: Iterable[pl.DataFrame]) -> None:
        batches: list[pl.DataFrame] = []
        for batch in stream:
            batches.append(batch)
            if sum(map(len, batches)) >= _BATCH_ROWS:
                self._feed(snapshot, pl.concat(batches, rechunk=True))
                batches = []
        if batches:
            self._feed(snapshot, pl.concat(batches, rechunk=True))
        self.version = snapshot.manifest.version

    def lines(self, snapshot: Snapshot, selected: BoundSelection) -> pl.DataFrame:
        """A row for each selected call and kind that waited, or for the oldest, their sums."""
        spans = selected.calls(pl.concat([self._spans, self._provisional]))
        return pl.concat([*map(selected.calls, self._folded), self._settle(snapshot, spans)])

    def unmatched(self, selected: BoundSelection) -> tuple[str, ...]:
        """Why operations whose records are all there could not be matched."""
        doubtful = pl.concat([*self._doubtful, _brief(self._messages.unnumbered())])
        gaps = []
        if count := int(selected.overlapping(doubtful)["count"].sum()):
            gaps.append(
                f"{count_text(count, 'operation')} could not be matched with certainty: threads "
                "raced, collectives were persistent or differed, or the traffic is older than the "
                "recording."
            )
        if self._messages.shifted.height:
            gaps.append("Channels that had traffic pending when watching began are left out.")
        return tuple(gaps)

    def _feed(self, snapshot: Snapshot, records: pl.DataFrame) -> None:
        steps = [each.feed(snapshot, records) for each in (self._messages, self._collectives)]
        self._spans = pl.concat([self._spans, *(self._keep(step.spans) for step in steps)])
        self._provisional = pl.concat(step.provisional for step in steps)
        self._doubtful += [_brief(step.doubtful) for step in steps if step.doubtful.height]
        if self._spans.height > self._most_spans:
            self._fold(snapshot)

    def _settle(self, snapshot: Snapshot, spans: pl.DataFrame) -> pl.DataFrame:
        """Give each call its waits, leaving out matches that have since become doubtful."""
        if (shifted := self._messages.shifted).height:
            for ends in (["rank", "caused_by"], ["caused_by", "rank"]):
                own = ["generation", "comm", *ends, "tag"]
                spans = spans.join(shifted, left_on=own, right_on=pairing.CHANNEL, how="anti")
        spans = clocks.drop_uncertain_waits(snapshot, spans)
        shared = wait_states.with_wait_ns(spans.filter(pairing.on_verified(snapshot)))
        return shared.select(*_LINE, "start_ns", "wait_ns", calls=pl.lit(1, pl.Int64))

    def _fold(self, snapshot: Snapshot) -> None:
        middle_ns = int(self._spans.select(pl.median("start_ns")).item())
        self.folded_ns = max(self.folded_ns, middle_ns)
        old = pl.col("start_ns") <= self.folded_ns
        lines = pl.concat([*self._folded, self._settle(snapshot, self._spans.filter(old))])
        self._folded = [lines.group_by(_LINE).agg(pl.min("start_ns"), pl.sum("wait_ns", "calls"))]
        self._spans = self._spans.filter(~old)


def _brief(operations: pl.DataFrame) -> pl.DataFrame:
    """How many operations each rank has, and over what time."""
    count = pl.len().cast(pl.Int64)
    return operations.group_by(RANK).agg(pl.min("start_ns"), pl.max("end_ns"), count=count)


def by_line(table: pl.DataFrame) -> pl.DataFrame:
    """The rows of `waits` summed by line and kind, with the chief cause and its `share`."""
    line = ["file", "line", "code", "function", "family", "kind"]
    causes = table.group_by(*line, "caused_by").agg("rank", pl.sum("wait_ns")).sort("wait_ns")
    return (
        causes.group_by(line)
        .agg(
            pl.sum("wait_ns"),
            pl.last("caused_by"),
            share=pl.last("wait_ns") / pl.sum("wait_ns"),
            ranks=pl.col("rank").explode(empty_as_null=False).unique().sort(),
        )
        .sort("wait_ns", descending=True)
    )
