"""The table of messages."""

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.matching.pairing import CHANNEL, any_late, pair, point_to_point
from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.analysis.query.selection import EVERYTHING, BoundSelection, Selection
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot


def messages(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Each message, from when its send began until its receive returned.

    The selection applies to the sender. `received_ns` is null for a message that has not been
    received, or whose receive cannot be told from others.
    """
    selected = BoundSelection(snapshot, selection)
    start_ns, end_ns = selected.bounds
    # A channel of a late rank is judged on all its traffic. Else a receive ends after its send
    # begins, most often soon after, and the rest of the stream is read only for those that do not.
    late = any_late(snapshot)
    spans = [(None, None)] if late else [(start_ns, end_ns + 10**8), (start_ns, None)]
    for span in spans:
        records = pl.concat(point_to_point(batch) for batch in snapshot.record_batches(*span))
        paired = selected.calls(pair(snapshot, records))
        if not paired.filter("trusted")["received_ns"].has_nulls() or end_ns >= snapshot.now_ns:
            break
    table = paired.select(*CHANNEL, "bytes", sent_ns="start_ns", received_ns="received_ns")
    gaps = incomplete.stream_gaps(snapshot, selected, "channels", "requests")
    gaps += _unpaired(snapshot, paired) + _to_unknown_ranks(selected.calls(records))
    return QueryResult(table.sort("sent_ns", "source"), tuple(dict.fromkeys(gaps)))


def _to_unknown_ranks(records: pl.DataFrame) -> tuple[str, ...]:
    count = records.filter(is_op(Op.SEND), flagged(Flag.POSTS), pl.col("peer").is_null()).height
    what = "Messages to processes whose rank in this job is not known are left out"
    return (f"{what}: {count:,}.",) if count else ()


def _unpaired(snapshot: Snapshot, paired: pl.DataFrame) -> tuple[str, ...]:
    """Why messages that may well have been received have no `received_ns`."""
    open_ends = paired.filter(pl.col("received_ns").is_null())
    if open_ends.is_empty():
        return ()
    known = snapshot.table("ranks").filter(pl.col("rank").is_in(open_ends["dest"].implode()))
    receivers = Selection(known["rank"].to_list(), open_ends.select(pl.min("start_ns")).item())
    gaps = incomplete.stream_gaps(
        snapshot, BoundSelection(snapshot, receivers), "channels", "requests"
    )
    if doubtful := open_ends.filter(~pl.col("trusted") | pl.col("unnumbered")).height:
        gaps += (
            f"{count_text(doubtful, 'message')} could not be paired with certainty: threads raced "
            "on a channel, a wildcard receive is still pending, or the traffic or its communicator "
            "is older than the recording.",
        )
    return gaps
