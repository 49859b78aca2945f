"""Finding the waits in a stream as it grows, in bounded memory."""

from collections.abc import Callable, Iterable

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.query import clocks
from mpiscope.analysis.query.selection import EARLIEST, LATEST, RANK, BoundSelection
from mpiscope.analysis.waits import matchers, unmeasured, wait_states
from mpiscope.analysis.waits.polling_loops import PollingLoops
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

# How many waits are kept one by one, and how many records are matched at a time.
_MOST_SPANS = 2_000_000
_BATCH_ROWS = 200_000

LINE = [*RANK, "kind", "function", "site", "context", "caused_by"]
_WAIT = [*LINE, "start_ns", "until_ns"]


class WaitAccumulator:
    """Matches each record once, and keeps the waits that it finds and that `keep` lets through."""

    def __init__(
        self,
        keep: Callable[[pl.DataFrame], pl.DataFrame] = lambda spans: spans,
        most_spans: int | None = None,
    ) -> None:
        self.version = 0
        # It has read no record that ended before the first of these, or began after the second.
        self.since_ns, self.until_ns = EARLIEST, LATEST
        self._most_spans = most_spans or _MOST_SPANS
        # Waits that began up to this time are kept only as sums.
        self.summed_until_ns = -(2**63)
        self._summed: list[pl.DataFrame] = []
        self._last_sums: tuple[object, pl.DataFrame] | None = None
        self._keep = keep
        self._loops = PollingLoops()
        self._messages = matchers.MessageMatcher()
        self._collectives = matchers.CollectiveMatcher()
        self._spans = self._provisional = wait_states.NO_SPANS
        self._unmatched: list[pl.DataFrame] = []
        self._unmeasured: list[pl.DataFrame] = []

    def is_behind_by_at_most(self, snapshot: Snapshot, records: int) -> bool:
        is_behind = self.version <= snapshot.manifest.version
        return is_behind and snapshot.count_after(self.version) <= records

    def catch_up(self, snapshot: Snapshot, on_read: Callable[[int], None] | None = None) -> None:
        """`on_read` is told of each further count of records."""
        self._read(snapshot, snapshot.records_after(self.version), on_read)

    def read_window(self, snapshot: Snapshot, start_ns: int, end_ns: int | None) -> None:
        self.since_ns, self.until_ns = start_ns, LATEST if end_ns is None else end_ns
        # The last batch has the polls that are still going on, which will come again.
        self._read(snapshot, list(snapshot.record_batches(start_ns, end_ns))[:-1])

    def _read(
        self,
        snapshot: Snapshot,
        stream: Iterable[pl.DataFrame],
        on_read: Callable[[int], None] | None = None,
    ) -> None:
        batches: list[pl.DataFrame] = []
        for batch in stream:
            batches.append(batch)
            if on_read is not None:
                on_read(batch.height)
            if sum(map(len, batches)) >= _BATCH_ROWS:
                self._feed(snapshot, pl.concat(batches))
                batches = []
        if batches:
            self._feed(snapshot, pl.concat(batches))
        self.version = snapshot.manifest.version

    def lines(self, snapshot: Snapshot, selected: BoundSelection) -> pl.DataFrame:
        """A row for each selected call and kind that waited, or for the oldest, their sums."""
        spans = selected.calls(pl.concat([self._spans, self._provisional]))
        return pl.concat([*map(selected.calls, self._summed), self._by_call(snapshot, spans)])

    def sums(self, snapshot: Snapshot, selected: BoundSelection) -> pl.DataFrame:
        """The `lines` summed by `LINE`. Several parts of a report ask for the same."""
        key = snapshot.version, selected.selection
        if self._last_sums is None or self._last_sums[0] != key:
            self._last_sums = key, summed(self.lines(snapshot, selected))
        return self._last_sums[1]

    def each_wait(self, snapshot: Snapshot, wanted: pl.Expr) -> pl.DataFrame:
        """The wanted spans, each with its `wait_ns`, but for those that are kept only as sums."""
        spans = pl.concat([self._spans, self._provisional])
        return self._with_wait_ns(snapshot, spans.filter(wanted))

    def left_out(self, snapshot: Snapshot, selected: BoundSelection) -> tuple[str, ...]:
        """Why waits may be missing although their records are all there."""
        unmatched = pl.concat([*self._unmatched, _count_by_rank(self._messages.unnumbered())])
        gaps = []
        if count := int(selected.overlapping(unmatched)["count"].sum()):
            gaps.append(
                f"{count_text(count, 'operation')} could not be matched with certainty: threads "
                "raced, collectives differed, or the recording lacks what came before or what an "
                "older mpiscope did not note."
            )
        if self._messages.shifted.height:
            gaps.append("Channels that had traffic pending when watching began are left out.")
        if self._unmeasured:
            gaps += unmeasured.gaps(snapshot, selected, pl.concat(self._unmeasured))
        return tuple(gaps)

    def _feed(self, snapshot: Snapshot, records: pl.DataFrame) -> None:
        self._last_sums = None
        self._messages.note_absences(records)
        records, other_loops = self._loops.feed(snapshot, records)
        if (sums := unmeasured.sums(snapshot, records, other_loops)).height:
            self._unmeasured.append(sums)
        found = [each.feed(snapshot, records) for each in (self._messages, self._collectives)]
        self._spans = pl.concat([self._spans, *(self._keep(each.spans) for each in found)])
        self._provisional = pl.concat(each.provisional for each in found)
        self._unmatched += [
            _count_by_rank(each.unmatched) for each in found if each.unmatched.height
        ]
        if self._spans.height > self._most_spans:
            self._sum_oldest(snapshot)

    def _with_wait_ns(self, snapshot: Snapshot, spans: pl.DataFrame) -> pl.DataFrame:
        """Give each call its waits, leaving out matches that have since become doubtful."""
        if (shifted := self._messages.shifted).height:
            for ends in (["rank", "caused_by"], ["caused_by", "rank"]):
                own = ["generation", "comm", *ends, "tag"]
                spans = spans.join(shifted, left_on=own, right_on=pairing.CHANNEL, how="anti")
        spans = clocks.drop_uncertain_waits(snapshot, spans)
        return wait_states.with_wait_ns(spans.filter(pairing.on_verified(snapshot)), _WAIT)

    def _by_call(self, snapshot: Snapshot, spans: pl.DataFrame) -> pl.DataFrame:
        waited = self._with_wait_ns(snapshot, spans)
        return waited.select(*LINE, "start_ns", "until_ns", "wait_ns", calls=pl.lit(1, pl.Int64))

    def _sum_oldest(self, snapshot: Snapshot) -> None:
        middle_ns = int(self._spans.select(pl.median("start_ns")).item())
        self.summed_until_ns = max(self.summed_until_ns, middle_ns)
        old = pl.col("start_ns") <= self.summed_until_ns
        lines = pl.concat([*self._summed, self._by_call(snapshot, self._spans.filter(old))])
        self._summed = [summed(lines)]
        self._spans = self._spans.filter(~old)


def summed(lines: pl.DataFrame) -> pl.DataFrame:
    """One row for each `LINE`."""
    groups = Groups(lines, LINE)
    times = groups.min("start_ns"), groups.max("until_ns")
    return groups.table(*times, groups.sum("wait_ns"), groups.sum("calls"))


def _count_by_rank(operations: pl.DataFrame) -> pl.DataFrame:
    """How many operations each rank has, and over what time."""
    count = pl.len().cast(pl.Int64)
    return operations.group_by(RANK).agg(pl.min("start_ns"), pl.max("end_ns"), count=count)
