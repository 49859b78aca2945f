"""Pairing sends with receives.

The probe numbers the messages of each channel (communicator, source, destination, tag) on both
sides, outside the ring. MPI keeps their order, so equal ordinals are one message, whatever
records were lost in between.
"""

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.query import incomplete
from mpiscope.analysis.query.operations import flagged, is_op, with_own_bytes
from mpiscope.analysis.query.result import QueryResult
from mpiscope.analysis.query.selection import EVERYTHING, RANK, Extent, Selection
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

CHANNEL = ["generation", "comm", "source", "dest", "tag"]
MESSAGE = [*CHANNEL, "ordinal"]
_REQUEST = [*RANK, "request"]
# What is kept of the call that posts an operation, and of the one that completes it.
_CALL = ["thread", "seq", "function", "site", "context", "start_ns", "end_ns"]


def messages(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Each message, from when its send began until its receive returned.

    The selection applies to the sender. `received_ns` is null for a message that has not been
    received, or whose receive cannot be told from others.
    """
    extent = Extent(snapshot, selection)
    start_ns, end_ns = extent.bounds
    # A channel of a late rank is judged on all its traffic. Else a receive ends after its send
    # begins, most often soon after, and the rest of the stream is read only for those that do not.
    late = any_late(snapshot)
    spans = [(None, None)] if late else [(start_ns, end_ns + 10**8), (start_ns, None)]
    for span in spans:
        records = pl.concat(point_to_point(batch) for batch in snapshot.record_batches(*span))
        sent, received = sends(records), receives(records)
        paired = extent.calls(pair(snapshot, sent, received))
        if not paired.filter("trusted")["received_ns"].has_nulls() or end_ns >= snapshot.now_ns:
            break
    table = paired.select(*CHANNEL, "bytes", sent_ns="start_ns", received_ns="received_ns")
    gaps = incomplete.stream_gaps(snapshot, extent, "channels", "requests")
    gaps += _unpaired(snapshot, paired) + _to_strangers(extent.calls(records))
    return QueryResult(table.sort("sent_ns", "source"), tuple(dict.fromkeys(gaps)))


def _to_strangers(records: pl.DataFrame) -> tuple[str, ...]:
    count = records.filter(is_op(Op.SEND), flagged(Flag.POSTS), pl.col("peer").is_null()).height
    what = "Messages to processes whose rank in this job is not known are left out"
    return (f"{what}: {count:,}.",) if count else ()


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
        *_REQUEST, *_renamed("done"), cancelled=flagged(Flag.CANCELLED)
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
    posts = posts.select(*_REQUEST, *_renamed("post"), post_ordinal=sure)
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


def _renamed(prefix: str) -> list[pl.Expr]:
    return [pl.col(name).alias(f"{prefix}_{name}") for name in _CALL]


def communicators(snapshot: Snapshot) -> pl.DataFrame:
    """Each communicator as last described."""
    return snapshot.derive(_communicators, "communicators")


def _communicators(snapshot: Snapshot) -> pl.DataFrame:
    described = snapshot.table("communicators")
    return described.unique(["generation", "comm"], keep="last", maintain_order=True)


def on_verified(snapshot: Snapshot) -> pl.Expr:
    """Whether a row's `comm` is known to be the same communicator on all its ranks."""
    verified = communicators(snapshot).filter("verified")["comm"]
    return pl.col("comm").is_in(verified.implode()).fill_null(False)


def any_late(snapshot: Snapshot) -> bool:
    """Whether the probe came into some rank after MPI had begun."""
    return bool(snapshot.table("ranks")["late"].any())


def contradicted(snapshot: Snapshot, sent: pl.DataFrame, received: pl.DataFrame) -> pl.DataFrame:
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
    # More receives than sends also shows it, once both sides have been counted at rest.
    counts = snapshot.table("channels")
    posted = counts.select("generation", "comm", "tag", "sent", source="rank", dest="peer")
    taken = counts.select("generation", "comm", "tag", "received", source="peer", dest="rank")
    resting = snapshot.table("stills").join(
        snapshot.table("threads").group_by(RANK).agg(pl.sum("progress")), on=[*RANK, "progress"]
    )
    surplus = (
        taken.join(posted, on=CHANNEL)
        .join(resting, left_on=["generation", "source"], right_on=RANK, how="semi")
        .filter(pl.col("received") > pl.col("sent"))
    )
    channels = pl.concat([*suspects, surplus.select(CHANNEL)]).unique()
    return pl.concat(
        channels.join(late, left_on=["generation", end], right_on=RANK, how="semi")
        for end in ("source", "dest")
    ).unique()


def trust(snapshot: Snapshot, sent: pl.DataFrame, contradictions: pl.DataFrame) -> pl.DataFrame:
    """Add `trusted`: whether a send's ordinal tells which receive is its own."""
    trusted = on_verified(snapshot) & pl.col("ordinal").is_not_null()
    if contradictions.is_empty():
        return sent.with_columns(trusted=trusted)
    return (
        sent.join(contradictions.with_columns(shifted=True), on=CHANNEL, how="left")
        .with_columns(trusted=trusted & pl.col("shifted").is_null())
        .drop("shifted")
    )


def pair(snapshot: Snapshot, sent: pl.DataFrame, received: pl.DataFrame) -> pl.DataFrame:
    """The sends, with `trusted`, `received_ns` and whether a receive is `unnumbered`."""
    ends = received.select(*MESSAGE, received_ns="end_ns").unique(MESSAGE, keep="none")
    unnumbered = received.filter(pl.col("ordinal").is_null()).select(CHANNEL).unique()
    return (
        trust(snapshot, sent, contradicted(snapshot, sent, received))
        .join(ends, on=MESSAGE, how="left")
        .join(unnumbered.with_columns(unnumbered=True), on=CHANNEL, how="left")
        .with_columns(pl.when("trusted").then("received_ns"))
    )


def _unpaired(snapshot: Snapshot, paired: pl.DataFrame) -> tuple[str, ...]:
    """Why messages that may well have been received have no `received_ns`."""
    open_ends = paired.filter(pl.col("received_ns").is_null())
    if open_ends.is_empty():
        return ()
    receivers = Selection(
        ranks=snapshot.table("ranks")
        .filter(pl.col("rank").is_in(open_ends["dest"].implode()))["rank"]
        .to_list(),
        start_ns=open_ends.select(pl.min("start_ns")).item(),
    )
    gaps = incomplete.stream_gaps(snapshot, Extent(snapshot, receivers), "channels", "requests")
    doubtful = open_ends.filter(~pl.col("trusted") | pl.col("unnumbered")).height
    return (*gaps, *([_unpairable(doubtful)] if doubtful else []))


def _unpairable(count: int) -> str:
    return (
        f"{count_text(count, 'message')} could not be paired with certainty: threads raced on a "
        "channel, a wildcard receive is still pending, or the traffic or its communicator is "
        "older than the recording."
    )
