"""Replays recorded calls as if no send were buffered and every collective synchronized.

Each dependency rests on a thread's order of calls and on ordinals, and neither changes with a lost
record. A call whose other side is not among the records simply goes ahead.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from mpiscope.analysis.matching import pairing
from mpiscope.analysis.matching.stages import Stages
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

# The calls that wait for all their operations. A collective does so if it also completes.
_BLOCKING = "^MPI_(Wait|Waitall|[RS]?[Ss]end|Sendrecv.*|Recv|Mrecv)$"
_POSTING = "^MPI_(Irecv|Isendrecv.*|Start|Startall)$"
# Their members need not all meet.
_LOOSE_COLLECTIVES = "(?i)neighbor|_init$"
_THREADS_A_RANK = 1 << 10


class Dependency(NamedTuple):
    """Call `seq` of `thread` cannot return until thread `on` has begun its call `on_seq`.

    A collective is a thread too, with a negative number: it waits for each member in its call 0,
    and they wait for its call 1.
    """

    thread: int
    seq: int
    on: int
    on_seq: int
    op: int
    function: int | None
    site: int | None
    start_ns: int
    # It did return before the other call began.
    went_ahead: bool
    # It is a receive that another thread's message would do for.
    any_source: bool = False

    @property
    def rank(self) -> int:
        return self.thread // _THREADS_A_RANK

    @property
    def on_rank(self) -> int:
        return self.on // _THREADS_A_RANK


def _thread(rank: str, thread: str) -> pl.Expr:
    return pl.col(rank).cast(pl.Int64) * _THREADS_A_RANK + pl.col(thread)


def _named(snapshot: Snapshot, pattern: str) -> pl.Series:
    return snapshot.table("functions").filter(pl.col("name").str.contains(pattern))["function"]


def _of_messages(snapshot: Snapshot, records: pl.DataFrame) -> list[pl.DataFrame]:
    stages = Stages(pairing.point_to_point(records, sized=False))
    # Without buffering, a receive from any source that is left pending might take another message.
    any_source = flagged(Flag.ANY_SOURCE)
    is_left = any_source & pl.col("post_function").is_in(_named(snapshot, _POSTING).implode())
    received = pairing.receives(stages).filter(~is_left.any().over("dest", "comm"))
    received = received.with_columns(any_source=any_source)
    pairs = pairing.sends(stages).join(received, on=pairing.MESSAGE, suffix="_in")
    blocking = _named(snapshot, _BLOCKING).implode()
    sends = pairs.filter(pl.col("done_function").is_in(blocking), ~flagged(Flag.BUFFERED)).select(
        thread=_thread("source", "done_thread"),
        seq="done_seq",
        on=_thread("dest", "post_thread"),
        on_seq="post_seq",
        op=int(Op.SEND),
        function="done_function",
        site="done_site",
        start_ns="done_start_ns",
        went_ahead=pl.col("done_end_ns") <= pl.col("post_start_ns"),
    )
    receives = pairs.filter(pl.col("function_in").is_in(blocking)).select(
        thread=_thread("dest", "thread_in"),
        seq="seq_in",
        on=_thread("source", "thread"),
        on_seq="seq",
        op=int(Op.RECEIVE),
        function="function_in",
        site="site_in",
        start_ns="start_ns_in",
        went_ahead=False,
        any_source="any_source",
    )
    return [sends, receives]


def _of_collectives(snapshot: Snapshot, records: pl.DataFrame) -> list[pl.DataFrame]:
    rows = records.filter(is_op(Op.COLLECTIVE), ~flagged(Flag.PERSISTENT)).drop_nulls("ordinal")
    is_loose = pl.col("function").is_in(_named(snapshot, _LOOSE_COLLECTIVES).implode())
    one = ["comm", "ordinal"]
    rows = rows.filter(~is_loose.any().over(one)).with_columns(
        member=_thread("rank", "thread"),
        collective=-pl.struct(one).rank("dense").cast(pl.Int64),
        last_ns=pl.col("start_ns").filter(flagged(Flag.POSTS)).max().over(one),
    )
    waits = pl.col("function").is_in(_named(snapshot, _BLOCKING).implode()) | flagged(Flag.POSTS)
    call = [pl.lit(int(Op.COLLECTIVE)).alias("op"), pl.col("function", "site", "start_ns")]
    entries = rows.filter(flagged(Flag.POSTS)).select(
        *call, thread="collective", seq=0, on="member", on_seq="seq", went_ahead=False
    )
    exits = rows.filter(flagged(Flag.COMPLETES), waits).select(
        *call,
        thread="member",
        seq="seq",
        on="collective",
        on_seq=1,
        went_ahead=pl.col("end_ns") <= pl.col("last_ns"),
    )
    return [entries, exits]


def dependencies(snapshot: Snapshot, records: pl.DataFrame) -> list[Dependency]:
    """In each thread's order. There are none if no call went ahead, since no cycle can close."""
    records = records.filter(pairing.on_verified(snapshot))
    parts = [*_of_messages(snapshot, records), *_of_collectives(snapshot, records)]
    every = pl.concat(parts, how="diagonal_relaxed").select(Dependency._fields)
    every = every.drop_nulls(["thread", "seq", "on", "on_seq", "went_ahead"])
    if not every["went_ahead"].any():
        return []
    return list(map(Dependency._make, every.sort("thread", "seq", "op", "on").rows()))


def cycles(waits: list[Dependency]) -> Iterator[list[Dependency]]:
    """Each cycle at which the replay stands still. A call that went ahead is then let go."""
    left: dict[int, list[Dependency]] = defaultdict(list)
    for each in reversed(waits):
        left[each.thread].append(each)
    left = dict(left)
    ready, waiting = list(left), defaultdict(list)
    while left:
        while ready:
            thread = ready.pop()
            calls, has_moved = left.get(thread), False
            while calls and (
                calls[-1].on not in left or left[calls[-1].on][-1].seq >= calls[-1].on_seq
            ):
                calls.pop()
                has_moved = True
            if calls:
                waiting[calls[-1].on].append(thread)
            else:
                left.pop(thread, None)
            if has_moved or not calls:
                ready += waiting.pop(thread, ())
        if not left:
            return
        seen: dict[int, Dependency] = {}
        thread = next(iter(left))
        while thread not in seen:
            seen[thread] = left[thread][-1]
            thread = seen[thread].on
        cycle = list(seen.values())[list(seen).index(thread) :]
        released = next((each for each in cycle if each.went_ahead), cycle[0])
        if released.went_ahead and not any(each.any_source for each in cycle):
            yield cycle
        waiting[released.on].remove(released.thread)
        left[released.thread].pop()
        if not left[released.thread]:
            del left[released.thread]
        ready += [released.thread, *waiting.pop(released.thread, ())]
