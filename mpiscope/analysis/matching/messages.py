"""The table of messages."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.matching.pairing import CHANNEL, MESSAGE
from mpiscope.analysis.matching.stages import Stages
from mpiscope.analysis.query import QueryResult, incomplete, joining, ordering
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.analysis.query.selection import EVERYTHING, BoundSelection, Selection
from mpiscope.recording.schema import TABLES, Flag, Op
from mpiscope.recording.snapshot import Snapshot

# How many records are paired at a time.
_BATCH_ROWS = 50_000
# In how many stretches of time the messages are sorted.
_STRETCHES = 16
_NO_ROWS = pairing.point_to_point(TABLES["records"].columns.to_frame())
_NO_CHANNELS = Stages(_NO_ROWS).sends().select(CHANNEL)


def messages(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Each message, from when its send began until its receive returned.

    The selection applies to the sender. `received_ns` is null for a message that has not been
    received, or whose receive cannot be told from others.
    """
    selected = BoundSelection(snapshot, selection)
    start_ns, end_ns = selected.bounds
    # A channel of a late rank is judged on all its traffic. Else a receive ends after its send
    # begins, most often soon after, and the rest of the stream is read only for those that do not.
    late = pairing.any_late(snapshot)
    spans = [(None, None)] if late else [(start_ns, end_ns + 10**8), (start_ns, None)]
    for span in spans:
        found = _Messages(snapshot, selected)
        table = found.read(snapshot.record_batches(*span))
        open_ends = table.filter(table["received_ns"].is_null())
        if not open_ends["trusted"].any() or end_ns >= snapshot.now_ns:
            break
    gaps = incomplete.stream_gaps(snapshot, selected, "channels", "requests")
    gaps += _unpaired(snapshot, open_ends, found.unnumbered)
    if found.to_unknown_ranks:
        what = "Messages to processes whose rank in this job is not known are left out"
        gaps += (f"{what}: {found.to_unknown_ranks:,}.",)
    return QueryResult(table.drop("trusted"), tuple(dict.fromkeys(gaps)))


class _Messages:
    """Pairs a stream a batch at a time, keeping only the rows whose partners have not come."""

    def __init__(self, snapshot: Snapshot, selected: BoundSelection) -> None:
        self._snapshot, self._selected = snapshot, selected
        self._open = _NO_ROWS
        self._shifted = _NO_CHANNELS
        # Channels with a receive that has no ordinal.
        self.unnumbered = _NO_CHANNELS
        self.to_unknown_ranks = 0

    def read(self, stream: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """The selected messages in the order of sending, each with whether it is `trusted`."""
        parts, batch = [], [self._open]
        for records in stream:
            rows = pairing.point_to_point(records)
            nowhere = rows.filter(is_op(Op.SEND), flagged(Flag.POSTS), pl.col("peer").is_null())
            self.to_unknown_ranks += self._selected.calls(nowhere).height
            batch.append(rows)
            # Where many partners were lost, batches grow, so that no row is tried very often.
            if sum(map(len, batch)) >= _BATCH_ROWS + 2 * self._open.height:
                parts.append(self._pair(pl.concat(batch, rechunk=True), is_last=False))
                batch = [self._open]
        parts.append(self._pair(pl.concat(batch, rechunk=True), is_last=True))
        table = _merge(parts)
        if self._shifted.is_empty():
            return table
        trusted = table["trusted"] & ~joining.is_in(table, self._shifted, CHANNEL)
        return table.with_columns(pl.when(trusted).then("received_ns"), trusted=trusted)

    def _pair(self, rows: pl.DataFrame, is_last: bool) -> pl.DataFrame:
        """The selected messages that no later row can change. The others' rows stay open."""
        snapshot, stages = self._snapshot, Stages(rows)
        sent, received = pairing.sends(stages), pairing.receives(stages)
        # Until a send is complete it may be cancelled, and a receive may be numbered late.
        unnumbered = pl.col("ordinal").is_null()
        if not is_last:
            sent = sent.filter(pl.col("done_end_ns").is_not_null())
            unnumbered = flagged(Flag.UNCERTAIN)
        shifted = pairing.shifted_channels(snapshot, sent, received)
        self._shifted = pl.concat([self._shifted, shifted]).unique()
        channels = received.filter(unnumbered).select(CHANNEL)
        self.unnumbered = pl.concat([self.unnumbered, channels]).unique()
        paired = pairing.with_ends(pairing.with_trusted(snapshot, sent, _NO_CHANNELS), received)
        if not is_last:
            paired = paired.filter(pl.col("received_ns").is_not_null() | ~pl.col("trusted"))
            is_taken = joining.is_in(received, paired, MESSAGE)
            taken = received.filter(unnumbered | ~pairing.on_verified(snapshot) | is_taken)
            # A cancelled request's row may be read before that of another thread that posted it.
            alone = np.flatnonzero(stages.lack_partner() & ~stages.flagged(Flag.CANCELLED))
            self._open = stages.rest(paired["row"].to_numpy(), taken["row"].to_numpy(), alone)
        found = self._selected.calls(paired).select(
            *CHANNEL, "bytes", sent_ns="start_ns", received_ns="received_ns", trusted="trusted"
        )
        return _sorted(found)


def _sorted(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.rechunk()[ordering.order(rows, "sent_ns", "source")]


def _merge(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """Sorted parts as one table. It takes a stretch of time at once, and drops from the list what
    it has used, so that the rows are never there twice."""
    merged = [parts[0].clear()]
    starts_ns = sorted(part["sent_ns"][0] for part in parts if part.height)
    for end_ns in [*starts_ns[:: len(starts_ns) // _STRETCHES + 1][1:], None]:
        heads = [merged[0]]
        for number, part in enumerate(parts):
            count = part.height if end_ns is None else part["sent_ns"].search_sorted(end_ns)
            if count:
                heads.append(part.head(count))
                parts[number] = part.slice(count) if count < part.height else merged[0]
        merged.append(_sorted(pl.concat(heads)))
    return pl.concat(merged)


def _unpaired(
    snapshot: Snapshot, open_ends: pl.DataFrame, unnumbered: pl.DataFrame
) -> tuple[str, ...]:
    """Why messages that may well have been received have no `received_ns`."""
    if open_ends.is_empty():
        return ()
    known = snapshot.table("ranks").filter(pl.col("rank").is_in(open_ends["dest"].implode()))
    receivers = Selection(known["rank"].to_list(), open_ends.select(pl.min("sent_ns")).item())
    gaps = incomplete.stream_gaps(
        snapshot, BoundSelection(snapshot, receivers), "channels", "requests"
    )
    if doubtful := int(
        (~open_ends["trusted"] | joining.is_in(open_ends, unnumbered, CHANNEL)).sum()
    ):
        gaps += (
            f"{count_text(doubtful, 'message')} could not be paired with certainty: threads raced "
            "on a channel, a wildcard receive is still pending, or the traffic or its communicator "
            "is older than the recording.",
        )
    return gaps
