"""Pairing sends with receives.

The probe numbers the messages of each channel (communicator, source, destination, tag) on both
sides, outside the ring. MPI keeps their order, so equal ordinals are one message, whatever
records were lost in between.
"""

import polars as pl

from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.analysis.query.operations import flagged, is_op, with_own_bytes
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

CHANNEL = ["generation", "comm", "source", "dest", "tag"]
MESSAGE = [*CHANNEL, "ordinal"]
_REQUEST = [*RANK, "request"]
# What is kept of the call that posts an operation, and of the one that completes it.
_CALL = ["thread", "seq", "function", "site", "context", "start_ns", "end_ns"]


def point_to_point(records: pl.DataFrame, sized: bool = True) -> pl.DataFrame:
    """The rows that post, complete or number a send or a receive, each with its own `bytes`, which
    is null unless they are `sized`."""
    stage = flagged(Flag.POSTS | Flag.COMPLETES | Flag.NUMBERS | Flag.FREED)
    rows = records.filter(is_op(Op.SEND) | is_op(Op.RECEIVE), stage)
    return with_own_bytes(rows) if sized else rows.with_columns(bytes=pl.lit(None, pl.Int64))


def sends(records: pl.DataFrame) -> pl.DataFrame:
    """One row a message sent: its posting call, and its completing one as `done_*`."""
    rows = records.lazy().filter(is_op(Op.SEND))
    done = rows.filter(flagged(Flag.COMPLETES | Flag.FREED), ~flagged(Flag.POSTS)).select(
        *_REQUEST, call_as("done_"), cancelled=flagged(Flag.CANCELLED)
    )
    posted = rows.filter(flagged(Flag.POSTS), pl.col("peer").is_not_null())
    blocking = flagged(Flag.COMPLETES)
    return (
        posted.join(done, on=_REQUEST, how="left")
        .filter(~pl.col("cancelled").fill_null(False))
        .select(
            *_REQUEST,
            *_CALL,
            "comm",
            "tag",
            "bytes",
            "flags",
            *(pl.when(blocking).then(n).otherwise(f"done_{n}").alias(f"done_{n}") for n in _CALL),
            source="rank",
            dest="peer",
            ordinal=pl.when(~flagged(Flag.UNCERTAIN)).then("ordinal"),
        )
        .collect(engine="in-memory")
    )


def receives(records: pl.DataFrame) -> pl.DataFrame:
    """One row a message received: its completing call, and its posting one as `post_*`."""
    rows = records.lazy().filter(is_op(Op.RECEIVE))
    sure = pl.when(~flagged(Flag.UNCERTAIN)).then("ordinal")
    posts = rows.filter(flagged(Flag.POSTS), ~flagged(Flag.COMPLETES))
    posts = posts.select(*_REQUEST, call_as("post_"), post_ordinal=sure)
    numbers = rows.filter(flagged(Flag.NUMBERS), ~flagged(Flag.COMPLETES))
    numbers = numbers.select(*_REQUEST, late_ordinal=sure)
    blocking = flagged(Flag.POSTS)
    return (
        rows.filter(flagged(Flag.COMPLETES), ~flagged(Flag.CANCELLED), pl.col("peer").is_not_null())
        .join(posts.unique(_REQUEST), on=_REQUEST, how="left")
        .join(numbers.unique(_REQUEST), on=_REQUEST, how="left")
        .select(
            *_REQUEST,
            *_CALL,
            "comm",
            "tag",
            "bytes",
            "error",
            "capacity_bytes",
            "flags",
            *(pl.when(blocking).then(n).otherwise(f"post_{n}").alias(f"post_{n}") for n in _CALL),
            source="peer",
            dest="rank",
            ordinal=pl.when(~flagged(Flag.UNCERTAIN)).then(
                pl.coalesce("ordinal", "late_ordinal", "post_ordinal")
            ),
        )
        .collect(engine="in-memory")
    )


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
    """The sends among rows of `point_to_point`, with `trusted`, the `received_ns` and `dest_thread`
    of their receive, and whether a receive on their channel is `unnumbered`."""
    sent, received = sends(records), receives(records)
    ends = received.select(*MESSAGE, received_ns="end_ns", dest_thread="thread")
    unnumbered = received.filter(pl.col("ordinal").is_null()).select(CHANNEL).unique()
    return (
        with_trusted(snapshot, sent, shifted_channels(snapshot, sent, received))
        .join(ends.unique(MESSAGE, keep="none"), on=MESSAGE, how="left")
        .join(unnumbered.with_columns(unnumbered=True), on=CHANNEL, how="left")
        .with_columns(pl.when("trusted").then("received_ns"))
    )
