"""Messages and collectives as steps inside the calls that post and complete them."""

import enum

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.matching.stages import Stages
from mpiscope.analysis.query import QueryResult
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.operations import IS_CALL, flagged, is_op
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.analysis.waits.collectives import INSTANCE
from mpiscope.recording.codes import PERSISTENT_TAG_STEP, Flag, Op
from mpiscope.recording.snapshot import Snapshot

CALL = [*THREAD, "seq"]
_BYTES = ["sent_bytes", "received_bytes"]
_POSTS, _COMPLETES = flagged(Flag.POSTS), flagged(Flag.COMPLETES)


class Step(enum.IntEnum):
    """Those before `SEND_COMPLETE` happen as their call begins, and the others as it returns."""

    SEND = enum.auto()
    SEND_POST = enum.auto()
    RECEIVE_POST = enum.auto()
    COLLECTIVE_BEGIN = enum.auto()
    COLLECTIVE_POST = enum.auto()
    SEND_COMPLETE = enum.auto()
    RECEIVE = enum.auto()
    RECEIVE_COMPLETE = enum.auto()
    COLLECTIVE_END = enum.auto()
    COLLECTIVE_COMPLETE = enum.auto()


def steps(snapshot: Snapshot) -> QueryResult:
    """Each `step` with its `CALL`, `comm`, `request`, `peer` or root, `tag` and bytes. A collective
    has the name of its `function`, which for a persistent one lacks the "_init".

    Other tools match operations by their order, so that one missing partner would shift all later
    pairs. An operation is therefore given only if the recording has all who took part in it.
    """
    point_to_point, collective = [], []
    for batch in snapshot.record_batches():
        point_to_point.append(pairing.point_to_point(batch))
        collective.append(_collective_rows(batch))
    messages, message_gaps = _message_steps(snapshot, pl.concat(point_to_point))
    collectives, gaps = _collective_steps(snapshot, pl.concat(collective))
    table = pl.concat([messages, collectives], how="diagonal_relaxed").sort("ordinal")
    return QueryResult(table.drop("ordinal"), (*message_gaps, *gaps))


def paired_sends(snapshot: Snapshot, records: pl.DataFrame) -> QueryResult:
    """The rows of `pairing.pair` whose receive is known."""
    sends = pairing.pair(snapshot, records)
    paired = sends.drop_nulls("received_ns")
    bare = sends.height - paired.height
    gap = f"There is no arrow for {count_text(bare, 'message')} with no known receive."
    return QueryResult(paired, (gap,) if bare else ())


def _message_steps(snapshot: Snapshot, records: pl.DataFrame) -> QueryResult:
    sends, gaps = paired_sends(snapshot, records)
    every = pairing.receives(Stages(records))
    receives = every.join(sends, on=pairing.MESSAGE, how="semi")
    if bare := every.height - receives.height:
        gaps += (f"There is no arrow for {count_text(bare, 'receive')} with no known send.",)
    envelope = pl.col("comm", "tag")
    sent = envelope, pl.col("dest").alias("peer"), pl.col("bytes").alias("sent_bytes")
    received = envelope, pl.col("source").alias("peer"), pl.col("bytes").alias("received_bytes")
    # A receive whose posting was lost stands as a blocking one in the call that completed it.
    was_posted = ~_POSTS & pl.col("post_seq").is_not_null()
    parts = [
        _step(Step.SEND, sends.filter(_COMPLETES), "", *sent),
        _step(Step.SEND_POST, sends.filter(~_COMPLETES), "", *sent),
        _step(Step.SEND_COMPLETE, sends.filter(~_COMPLETES).drop_nulls("done_seq"), "done_"),
        _step(Step.RECEIVE, receives.filter(~was_posted), "", *received),
        _step(Step.RECEIVE_POST, receives.filter(was_posted), "post_"),
        _step(Step.RECEIVE_COMPLETE, receives.filter(was_posted), "", *received),
    ]
    return QueryResult(pl.concat(parts, how="diagonal"), gaps)


def _collective_rows(records: pl.DataFrame) -> pl.DataFrame:
    """Each with its own bytes: a call's row has those of all the call's operations."""
    others = records.filter(~IS_CALL, ~flagged(Flag.NUMBERS) | _COMPLETES)
    own = (pl.col(n) - pl.when(IS_CALL).then(pl.col(f"{n}_right")).fill_null(0) for n in _BYTES)
    return (
        records.filter(is_op(Op.COLLECTIVE), _POSTS | _COMPLETES)
        .join(others.group_by(CALL).agg(pl.sum(*_BYTES)), on=CALL, how="left")
        .select(*CALL, *INSTANCE[1:], "function", "site", "flags", "peer", "request", *own)
    )


def _collective_steps(snapshot: Snapshot, rows: pl.DataFrame) -> QueryResult:
    persistent = flagged(Flag.PERSISTENT)
    maker = (pl.col("tag") % PERSISTENT_TAG_STEP).cast(pl.UInt16)
    posts = rows.filter(_POSTS).with_columns(
        function=pl.when(persistent).then(maker).otherwise("function"),
        tag=pl.when(persistent).then("tag").otherwise(-1),
    )
    done = rows.filter(~_POSTS).select(
        *RANK, "request", pl.col("thread", "seq", *_BYTES).name.prefix("done_")
    )
    size = pl.col("members").list.len() + pl.col("remote").list.len().fill_null(0)
    sizes = latest_communicators(snapshot).filter("verified").select(*INSTANCE[:2], size=size)
    name = pl.col("function")
    whole = (
        with_names(snapshot, posts)
        .join(done, on=[*RANK, "request"], how="left")
        .filter(_COMPLETES | pl.col("done_seq").is_not_null(), pl.col("ordinal").is_not_null())
        .join(sizes, on=INSTANCE[:2])
        .filter(pl.len().over(INSTANCE) == pl.col("size"))
        .with_columns(
            pl.when(persistent).then(name.str.strip_suffix("_init")).otherwise(name),
            *(pl.sum_horizontal(column, f"done_{column}") for column in _BYTES),
            # On an inter-communicator, the others in the root's group do not name it.
            pl.coalesce("peer", pl.max("peer").over(INSTANCE)),
        )
    )
    facts = pl.col("function", "comm", "peer", *_BYTES)
    parts = [
        _step(Step.COLLECTIVE_BEGIN, whole.filter(_COMPLETES), "", facts),
        _step(Step.COLLECTIVE_END, whole.filter(_COMPLETES), "", facts),
        _step(Step.COLLECTIVE_POST, whole.filter(~_COMPLETES), "", facts),
        _step(Step.COLLECTIVE_COMPLETE, whole.filter(~_COMPLETES), "done_", facts),
    ]
    bare = posts.height - whole.height
    gap = (
        f"There is no collective operation for {count_text(bare, 'call')} that not every member "
        "of the communicator is known to have completed."
    )
    return QueryResult(pl.concat(parts), (gap,) if bare else ())


def _step(step: Step, rows: pl.DataFrame, prefix: str, *columns: pl.Expr) -> pl.DataFrame:
    """`prefix` begins the names of the columns that have the step's call."""
    call = {"thread": f"{prefix}thread", "seq": f"{prefix}seq"}
    return rows.select(*RANK, "request", "ordinal", *columns, **call, step=pl.lit(int(step)))
