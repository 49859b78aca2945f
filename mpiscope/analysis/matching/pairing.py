"""Pairing sends with receives.

The probe numbers the messages of each channel (communicator, source, destination, tag) on both
sides, outside the ring. MPI keeps their order, so equal ordinals are one message, whatever
records were lost in between.
"""

import polars as pl

from mpiscope.analysis.query import joining
from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.analysis.query.operations import flagged, is_op, with_own_bytes
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

CHANNEL = ["generation", "comm", "source", "dest", "tag"]
MESSAGE = [*CHANNEL, "ordinal"]
_REQUEST = [*RANK, "request"]
# What is kept of the call that posts an operation, and of the one that completes it.
_CALL = ["thread", "seq", "function", "site", "context", "start_ns", "end_ns"]
_SURE_ORDINAL = pl.when(~flagged(Flag.UNCERTAIN)).then("ordinal")


def point_to_point(records: pl.DataFrame, sized: bool = True) -> pl.DataFrame:
    """The rows that post, complete or number a send or a receive, each with its own `bytes`, which
    is null unless they are `sized`."""
    stage = flagged(Flag.POSTS | Flag.COMPLETES | Flag.NUMBERS | Flag.FREED)
    rows = records.filter(is_op(Op.SEND) | is_op(Op.RECEIVE), stage)
    return with_own_bytes(rows) if sized else rows.with_columns(bytes=pl.lit(None, pl.Int64))


def sends(records: pl.DataFrame) -> pl.DataFrame:
    """One row a message sent: its posting call, and its completing one as `done_*`."""
    rows, is_send = records.lazy(), is_op(Op.SEND)
    done = rows.filter(is_send, flagged(Flag.COMPLETES | Flag.FREED), ~flagged(Flag.POSTS)).select(
        *_REQUEST, call_as("done_"), cancelled=flagged(Flag.CANCELLED)
    )
    posted = rows.filter(is_send, flagged(Flag.POSTS), pl.col("peer").is_not_null()).select(
        *_REQUEST, *_CALL, "comm", "tag", "bytes", "flags", source="rank", dest="peer",
        ordinal=_SURE_ORDINAL,
    )  # fmt: skip
    sent = joining.join(_collect(posted), _collect(done), _REQUEST, "left")
    if (cancelled := sent.drop_in_place("cancelled")).any():
        sent = sent.filter(~cancelled.fill_null(False))
    return _with_own_call(sent, "done_", Flag.COMPLETES)


def receives(records: pl.DataFrame) -> pl.DataFrame:
    """One row a message received: its completing call, and its posting one as `post_*`."""
    rows, is_receive = records.lazy(), is_op(Op.RECEIVE)
    completes = flagged(Flag.COMPLETES)
    posts = rows.filter(is_receive, flagged(Flag.POSTS), ~completes)
    posts = posts.select(*_REQUEST, call_as("post_"), post_ordinal=_SURE_ORDINAL)
    numbers = rows.filter(is_receive, flagged(Flag.NUMBERS), ~completes)
    numbers = numbers.select(*_REQUEST, late_ordinal=_SURE_ORDINAL)
    done = rows.filter(
        is_receive, completes, ~flagged(Flag.CANCELLED), pl.col("peer").is_not_null()
    ).select(
        *_REQUEST, *_CALL, "comm", "tag", "bytes", "error", "capacity_bytes", "flags", "ordinal",
        source="peer", dest="rank",
    )  # fmt: skip
    received = joining.join_first(_collect(done), _collect(posts), _REQUEST)
    received = joining.join_first(received, _collect(numbers), _REQUEST)
    ordinal = pl.coalesce("ordinal", "late_ordinal", "post_ordinal")
    received = received.with_columns(ordinal=pl.when(~flagged(Flag.UNCERTAIN)).then(ordinal))
    return _with_own_call(received.drop("late_ordinal", "post_ordinal"), "post_", Flag.POSTS)


def _collect(rows: pl.LazyFrame) -> pl.DataFrame:
    """The rows have many columns, and a query copies only those that it uses."""
    return rows.collect(engine="in-memory")


def _with_own_call(operations: pl.DataFrame, prefix: str, flag: Flag) -> pl.DataFrame:
    """A blocking operation has the flag of its other stage too, and is its own call for that."""
    if not (operations["flags"].to_numpy() & int(flag)).any():
        return operations
    return operations.with_columns(
        pl.when(flagged(flag)).then(name).otherwise(prefix + name).alias(prefix + name)
        for name in _CALL
    )


def without(rows: pl.DataFrame, *operations: pl.DataFrame) -> pl.DataFrame:
    """The rows of none of these operations, which are known by their request or else their call."""
    names = [*THREAD, "seq", "request"]
    gone = pl.concat(pl.DataFrame([each[name] for name in names]) for each in operations)
    is_gone = joining.is_in(rows, gone, _REQUEST)
    if rows["request"].has_nulls():
        blocking = gone.filter(gone["request"].is_null())
        is_gone |= rows["request"].is_null() & joining.is_in(rows, blocking, [*THREAD, "seq"])
    return rows.filter(~is_gone)


def has_no_partner() -> pl.Expr:
    """Whether a row shows that its operation has no partner to be found."""
    no_peer = pl.col("peer").is_null()
    unseen = flagged(Flag.FREED) | (flagged(Flag.COMPLETES) & no_peer)
    nowhere = is_op(Op.SEND) & flagged(Flag.POSTS) & no_peer
    return flagged(Flag.CANCELLED) | nowhere | (is_op(Op.RECEIVE) & unseen)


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
    sent, received = sends(records), receives(records)
    return with_ends(
        with_trusted(snapshot, sent, shifted_channels(snapshot, sent, received)), received
    )


def with_ends(sent: pl.DataFrame, received: pl.DataFrame) -> pl.DataFrame:
    """Add `received_ns` and `dest_thread` to sends that have `trusted`."""
    ends = received.select(*MESSAGE, received_ns="end_ns", dest_thread="thread")
    ends = ends.filter(pl.Series(joining.group_sizes(ends, MESSAGE) == 1))
    paired = joining.join_first(sent, ends, MESSAGE)
    return paired.with_columns(pl.when("trusted").then("received_ns"))
