"""The ranks that a call sends to and receives from, over all of its operations."""

import polars as pl

from mpiscope._wording import listing, ranks_text
from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

_OPERATION = ["op", "flags", "peer", "tag"]
# What `of_returned` needs of the stream.
RECORD_COLUMNS = [*THREAD, "seq", "start_ns", "end_ns", *_OPERATION]
_RECEIVES = is_op(Op.RECEIVE) | is_op(Op.PROBE)
_RANK_LISTS = {
    "dests": is_op(Op.SEND),
    "sources": _RECEIVES,
    "roots": is_op(Op.COLLECTIVE),
    "targets": ~(is_op(Op.SEND) | _RECEIVES | is_op(Op.COLLECTIVE)),
}
# The columns that a call gains. Each is a sorted list, or null.
COLUMNS = [*_RANK_LISTS, "tags"]
_WORDS = {"dests": "to", "sources": "from", "roots": "root", "targets": "with"}
# Enough for every neighbour in three dimensions.
_MOST_NAMED = 32


def of_returned(calls: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """Add `COLUMNS` to calls from the stream. `records` must hold all the rows of these calls."""
    # A row that only gives an ordinal is about the receive of an earlier call.
    earlier = flagged(Flag.NUMBERS) & ~flagged(Flag.POSTS | Flag.COMPLETES)
    return _with_peers(calls, records.filter(~earlier), [*THREAD, "seq"])


def of_in_flight(snapshot: Snapshot, threads: pl.DataFrame) -> pl.DataFrame:
    """Add `COLUMNS` to rows of `threads`. Requests are known once a rank has stopped moving."""
    awaited = snapshot.table("pending").drop_nulls("waiter")
    operations = threads.select(*THREAD, *_OPERATION)
    if awaited.height:
        awaited = awaited.join(unmoved_ranks(snapshot), on=RANK, how="semi")
        awaited = awaited.select(*RANK, pl.col("waiter").alias("thread"), *_OPERATION)
        operations = pl.concat([operations, awaited])
    return _with_peers(threads, operations, THREAD)


def _with_peers(calls: pl.DataFrame, operations: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    lists = {name: pl.col("peer").filter(kind) for name, kind in _RANK_LISTS.items()}
    # A persistent collective uses the column for a number of its own.
    lists["tags"] = pl.col("tag").filter(~is_op(Op.COLLECTIVE))
    peers = (
        operations.lazy()
        .filter(~flagged(Flag.CANCELLED))
        .join(calls.lazy(), on=key, how="semi")
        .group_by(key)
        .agg(each.drop_nulls().unique().sort().alias(name) for name, each in lists.items())
    )
    return calls.lazy().join(peers, on=key, how="left", maintain_order="left").collect()


def phrases(call: Row) -> list[str]:
    """A call's `COLUMNS` in words, as in: to rank 1; from ranks 1 and 3; tag 0."""
    parts = [
        f"{word} {ranks_text(call[name], most_named=_MOST_NAMED)}"
        for name, word in _WORDS.items()
        if call[name]
    ]
    if tags := call["tags"]:
        named = [str(tag) for tag in tags[:_MOST_NAMED]]
        more = [f"{len(tags) - len(named):,} more"] if len(tags) > len(named) else []
        parts.append(f"tag{'s' if tags[1:] else ''} {listing([*named, *more])}")
    return parts
