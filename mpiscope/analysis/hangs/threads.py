"""The threads and pending operations of a snapshot, and what a thread waits for.

A large job has so many rows that a dictionary for each takes seconds, as does the garbage collector
if all are kept. So they are tuples, which are made for one rank at a time.
"""

import functools
import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import polars as pl

from mpiscope.analysis.finding import CallSite
from mpiscope.recording.schema import Flag, Op

_POLLS = r"^MPI_(Test.*|Im?probe|Request_get_status.*|Win_test|Parrived)$"
# These wait for their operations, and so do the collectives that do not merely post one.
_BLOCKS = re.compile(r"MPI_(Wait.*|Send|[BRS]send|Sendrecv(_replace)?|Recv|Mrecv|Probe|Mprobe)")
_ONLY_POSTS = re.compile(r"MPI_(I(?!ntercomm_).*|Comm_idup.*|.*_init)")
_ANY_OF = ("MPI_Waitany", "MPI_Waitsome")

Sites = Mapping[int | None, CallSite]


class Operation(NamedTuple):
    """A send, receive, probe or collective that has been posted and is not complete."""

    rank: int
    function: str
    site: CallSite | None
    op: int
    flags: int
    comm: int | None
    peer: int | None
    tag: int | None
    ordinal: int | None
    request: int | None
    bytes: int

    def has(self, flag: Flag) -> bool:
        return bool(self.flags & int(flag))


class Wait(NamedTuple):
    """A thread's blocking call, or its run of polls."""

    rank: int
    tid: int
    function: str
    site: CallSite | None
    comm: int | None
    since_ns: int
    waited_ns: int
    polling: bool
    # It ends with any one of its operations, rather than with all.
    any_of: bool
    operations: tuple[Operation, ...]

    @property
    def place(self) -> Hashable:
        """Equal for waits that are described alike. Sites on one line may differ in their paths."""
        return self.function, self.polling, self.site and self.site.number


class Pending(NamedTuple):
    """A row of `pending`."""

    operation: Operation
    waiter: int | None
    polled_ns: int | None


class Thread(NamedTuple):
    """A row of `threads`."""

    # Its call in flight, or else its last one.
    call: Operation
    thread: int
    tid: int
    alive: bool
    start_ns: int | None
    last_end_ns: int | None
    polling: bool
    # When its call in flight, or its run of polls, began.
    since_ns: int | None
    polls: int | None
    polled_ns: int
    file: str | None
    line: int | None


T = TypeVar("T", Pending, Thread)


def with_since(threads: pl.DataFrame) -> pl.DataFrame:
    """Adds `polling` and `since_ns` to rows of `threads` whose functions have their names."""
    polling = pl.col("function").str.contains(_POLLS).fill_null(False)
    since_ns = pl.when("polling").then("polling_since_ns").otherwise("start_ns")
    return threads.with_columns(polling=polling).with_columns(since_ns=since_ns)


def rows_of_each(
    kind: type[T], rows: pl.DataFrame, ranks: pl.Series, sites: Sites
) -> Iterator[list[T]]:
    """For each of the distinct `ranks` in turn, its rows in their order."""
    wanted = ranks.to_frame("rank")
    rows = wanted.join(rows, on="rank", maintain_order="left_right")
    counts = wanted.join(rows.group_by("rank").len(), on="rank", how="left", maintain_order="left")
    others = (rows[name].to_list() for name in kind._fields[1:])
    made = map(kind._make, zip(_operations(rows, sites), *others, strict=True))
    return (list(itertools.islice(made, count or 0)) for count in counts["len"].to_list())


def _operations(rows: pl.DataFrame, sites: Sites) -> Iterator[Operation]:
    rows = rows.with_columns(
        pl.col("function").fill_null(""), pl.col("op", "flags", "bytes").fill_null(0)
    )
    columns = {name: rows[name].to_list() for name in Operation._fields}
    columns["site"] = list(map(sites.get, columns["site"]))
    return map(Operation._make, zip(*columns.values(), strict=True))


def wait_of(thread: Thread, pending: Sequence[Pending], seen_ns: int) -> Wait | None:
    """Its call in flight or its run of polls, if it has one."""
    call, since_ns, polling = thread.call, thread.since_ns, thread.polling
    if since_ns is None:
        return None
    if not polling and (thread.last_end_ns or 0) > since_ns:
        # MPI has returned, and the process was stopped before the probe was done with the call.
        return None
    blocks, own, any_of = _way_of_waiting(call.function, call.op, polling)
    if not blocks:
        # Whatever keeps it is not the other side of an operation.
        operations = []
    elif polling:
        operations = [row.operation for row in pending if (row.polled_ns or -1) >= since_ns]
    else:
        operations = [row.operation for row in pending if row.waiter == thread.thread]
    if blocks and own and call.op not in [each.op for each in operations]:
        operations.append(call)
    return Wait(
        call.rank,
        thread.tid,
        call.function,
        call.site,
        call.comm,
        since_ns,
        seen_ns - since_ns,
        polling,
        any_of,
        tuple(operations),
    )


@functools.cache
def _way_of_waiting(function: str, op: int, polling: bool) -> tuple[bool, bool, bool]:
    """Whether a call waits for operations, has one of its own, and ends with any one of them."""
    collective = op == Op.COLLECTIVE and not _ONLY_POSTS.fullmatch(function)
    # A call that completes requests has an operation of its own only for those that are unknown.
    own = op == Op.OTHER or not function.startswith(("MPI_Wait", "MPI_Test"))
    return (
        bool(polling or collective or _BLOCKS.fullmatch(function)),
        bool(op and own),
        function in _ANY_OF or (polling and function != "MPI_Testall"),
    )
