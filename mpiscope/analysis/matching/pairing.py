"""Pairing sends with receives.

The probe numbers the messages of each channel (communicator, source, destination, tag) on both
sides, outside the ring. MPI keeps their order, so equal ordinals are one message, whatever
records were lost in between.
"""

import polars as pl

from mpiscope.analysis.matching.stages import STAGE, Stages
from mpiscope.analysis.query import joining
from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.analysis.query.operations import flagged, is_op, with_own_bytes
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot

CHANNEL = ["generation", "comm", "source", "dest", "tag"]
MESSAGE = [*CHANNEL, "ordinal"]
# What is kept of the call that posts an operation, and of the one that completes it.
_CALL = ["thread", "seq", "function", "site", "context", "start_ns", "end_ns"]


def point_to_point(records: pl.DataFrame, sized: bool = True) -> pl.DataFrame:
    """The rows that post, complete or number a send or a receive, each with its own `bytes`, which
    is null unless they are `sized`."""
    rows = records.filter(is_op(Op.SEND) | is_op(Op.RECEIVE), flagged(STAGE))
    return with_own_bytes(rows) if sized else rows.with_columns(bytes=pl.lit(None, pl.Int64))


def sends(stages: Stages) -> pl.DataFrame:
    """One row a message sent: its posting call, and its completing one as `done_*`."""
    return _with_calls(stages.rows, stages.sends(), "post", "done", "bytes", "flags")


def receives(stages: Stages) -> pl.DataFrame:
    """One row a message received: its completing call, and its posting one as `post_*`."""
    columns = "bytes", "flags", "error", "capacity_bytes"
    return _with_calls(stages.rows, stages.receives(), "done", "post", *columns)


def _with_calls(
    records: pl.DataFrame, messages: pl.DataFrame, own: str, other: str, *columns: str
) -> pl.DataFrame:
    """Puts two stages' calls in the place of their numbers. That of its `own` stays as `row`."""
    ours, theirs = (messages.drop_in_place(name) for name in (own, other))
    call = joining.take(records, ["rank", "request", *_CALL, *columns], ours.to_numpy())
    other_call = joining.take(records, _CALL, theirs.to_numpy()).select(call_as(f"{other}_"))
    return messages.hstack([ours.alias("row"), *call, *other_call])


def call_as(prefix: str) -> pl.Expr:
    """The columns that describe a row's call, with a prefix."""
    return pl.col(_CALL).name.prefix(prefix)


def on_verified(snapshot: Snapshot) -> pl.Expr:
    """Whether a row's `comm` is known to be the same communicator on all its ranks."""
    verified = latest_communicators(snapshot).filter("verified")["comm"]
    return pl.col("comm").is_in(verified.implode()).fill_null(False)


def any_late(snapshot: Snapshot) -> bool:
    """Whether the probe came into some rank after MPI had begun."""
    return bool(snapshot.table("ranks")["late"].any())


def shifted_channels(
    snapshot: Snapshot, sent: pl.DataFrame, received: pl.DataFrame
) -> pl.DataFrame:
    """Channels of late ranks on which the ordinals pair messages that cannot be the same.

    Traffic that was pending when the probe came in shifts one side's numbers.
    """
    if not any_late(snapshot):
        return sent.clear().select(CHANNEL)
    late = snapshot.table("ranks").filter("late").select(RANK)
    ends = received.select(*MESSAGE, "error", got="bytes", received_ns="end_ns")
    wrong = ((pl.col("bytes") != pl.col("got")) & (pl.col("error") == 0)) | (
        pl.col("received_ns") < pl.col("start_ns")
    )
    suspects = [sent.join(ends, on=MESSAGE).filter(wrong).select(CHANNEL)]
    # More receives than sends also shows it, if the sender's count is still current.
    counts = snapshot.table("channels")
    posted = counts.select("generation", "comm", "tag", "sent", source="rank", dest="peer")
    taken = counts.select("generation", "comm", "tag", "received", source="peer", dest="rank")
    surplus = (
        taken.join(posted, on=CHANNEL)
        .join(unmoved_ranks(snapshot), left_on=["generation", "source"], right_on=RANK, how="semi")
        .filter(pl.col("received") > pl.col("sent"))
    )
    channels = pl.concat([*suspects, surplus.select(CHANNEL)]).unique()
    return pl.concat(
        channels.join(late, left_on=["generation", end], right_on=RANK, how="semi")
        for end in ("source", "dest")
    ).unique()


def with_trusted(snapshot: Snapshot, sent: pl.DataFrame, shifted: pl.DataFrame) -> pl.DataFrame:
    """Add `trusted`: whether a send's ordinal tells which receive is its own."""
    trusted = on_verified(snapshot) & pl.col("ordinal").is_not_null()
    if shifted.is_empty():
        return sent.with_columns(trusted=trusted)
    return (
        sent.join(shifted.with_columns(shifted=True), on=CHANNEL, how="left")
        .with_columns(trusted=trusted & pl.col("shifted").is_null())
        .drop("shifted")
    )


def pair(snapshot: Snapshot, records: pl.DataFrame) -> pl.DataFrame:
    """The sends among rows of `point_to_point`, with `trusted`, and the `received_ns` and
    `dest_thread` of their receive."""
    stages = Stages(records)
    sent, received = sends(stages), receives(stages)
    return with_ends(
        with_trusted(snapshot, sent, shifted_channels(snapshot, sent, received)), received
    )


def with_ends(sent: pl.DataFrame, received: pl.DataFrame) -> pl.DataFrame:
    """Add `received_ns` and `dest_thread` to sends that have `trusted`."""
    ends = received.select(*MESSAGE, received_ns="end_ns", dest_thread="thread")
    ends = ends.filter(pl.Series(joining.group_sizes(ends, MESSAGE) == 1))
    paired = joining.join_first(sent, ends, MESSAGE)
    return paired.with_columns(pl.when("trusted").then("received_ns"))
