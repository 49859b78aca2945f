"""The threads and pending operations of a snapshot, and what a thread waits for.

A large job has so many rows that Python code for each takes seconds. So all is decided by column,
and the tuples are then made from whole columns.
"""

import itertools
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from mpiscope.analysis.finding import CallSite
from mpiscope.recording.schema import Flag, Op

_POLLS = r"^MPI_(Test.*|Im?probe|Request_get_status.*|Win_test|Parrived)$"
# These wait for their operations, and so do the collectives that do not merely post one.
_BLOCKS = r"^MPI_(Wait.*|Send|[BRS]send|Sendrecv(_replace)?|Recv|Mrecv|Probe|Mprobe)$"
_STARTS = r"^MPI_(I.*|Comm_idup.*|.*_init)$"
_COMPLETES = r"^MPI_(Wait|Test)"
_ANY_OF = ("MPI_Waitany", "MPI_Waitsome")

Sites = Mapping[int | None, CallSite]
T = TypeVar("T")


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


Fields = TypeVar("Fields", Operation, Wait)


def with_since(threads: pl.DataFrame) -> pl.DataFrame:
    """Adds `polling` and `since_ns` to rows of `threads` whose functions have their names."""
    polling = pl.col("function").str.contains(_POLLS).fill_null(False)
    since_ns = pl.when("polling").then("polling_since_ns").otherwise("start_ns")
    return threads.with_columns(polling=polling).with_columns(since_ns=since_ns)


def are_waiting(threads: pl.DataFrame, shortest_ns: int) -> pl.DataFrame:
    """The rows of `with_since` whose call or run of polls has lasted so long by their `seen_ns`."""
    # MPI has returned, and the process was stopped before the probe was done with the call.
    returned = ~pl.col("polling") & (pl.col("last_end_ns").fill_null(0) > pl.col("since_ns"))
    return threads.filter(~returned, pl.col("seen_ns") - pl.col("since_ns") >= shortest_ns)


def operations_of(rows: pl.DataFrame, sites: Sites) -> list[Operation]:
    """One for each row of `pending`, or for the call of each row of `threads`."""
    numbers = (rows[name].fill_null(0) for name in ("op", "flags", "bytes"))
    return _from_columns(Operation, rows, sites, **{each.name: each.to_list() for each in numbers})


def waits_of(
    waiting: pl.DataFrame, pending: pl.DataFrame, posted: Sequence[Operation], sites: Sites
) -> list[Wait]:
    """One for each row of `are_waiting`. `posted` are the operations of `pending`."""
    waiting = _with_way_of_waiting(waiting).with_row_index("wait")
    polled_ns = pl.when(pl.col("polled_ns") != 0).then("polled_ns").otherwise(-1)
    theirs = pending.select("rank", "waiter", polled_ns, posted_op="op").with_row_index("posted")
    awaited = (
        waiting.lazy()
        .filter("blocks")
        .select("wait", "rank", "thread", "op", "polling", "since_ns")
        .join(theirs.lazy(), on="rank", maintain_order="left_right")
        .filter(
            pl.when("polling")
            .then(pl.col("polled_ns") >= pl.col("since_ns"))
            .otherwise(pl.col("waiter").eq_missing(pl.col("thread")))
        )
        .collect(engine="in-memory")
    )
    listed = awaited["wait"].filter(awaited["op"] == awaited["posted_op"])
    own = waiting.filter("blocks", "has_own", ~pl.col("wait").is_in(listed.implode()))
    operations = [*map(posted.__getitem__, awaited["posted"].to_list()), *operations_of(own, sites)]
    owners = pl.concat([awaited["wait"], own["wait"]])
    shared_out = split(operations, owners, waiting.height)
    return _from_columns(Wait, waiting, sites, operations=shared_out)


def _with_way_of_waiting(threads: pl.DataFrame) -> pl.DataFrame:
    """Adds whether a call `blocks` for operations, `has_own` one, and ends with `any_of` them."""
    function, op, polling = (
        pl.col("function").fill_null(""),
        pl.col("op").fill_null(0),
        pl.col("polling"),
    )
    only_posts = function.str.contains(_STARTS) & ~function.str.starts_with("MPI_Intercomm_")
    return threads.with_columns(
        waited_ns=pl.col("seen_ns") - pl.col("since_ns"),
        blocks=polling
        | ((op == int(Op.COLLECTIVE)) & ~only_posts)
        | function.str.contains(_BLOCKS),
        # A call that completes requests has an operation of its own only for unknown ones.
        has_own=(op == int(Op.OTHER)) | ((op != 0) & ~function.str.contains(_COMPLETES)),
        any_of=function.is_in(_ANY_OF) | (polling & (function != "MPI_Testall")),
    )


def _from_columns(
    kind: type[Fields], rows: pl.DataFrame, sites: Sites, **given: Iterable[Any]
) -> list[Fields]:
    """A tuple for each row, from the columns that are named as its fields and are not `given`."""
    given["site"] = map(sites.get, rows["site"].to_list())
    # Equal names become one string.
    given["function"] = map(sys.intern, rows["function"].fill_null("").to_list())
    columns = (given[name] if name in given else rows[name].to_list() for name in kind._fields)
    # Unlike `_make`, this runs no Python code for each.
    return list(map(tuple.__new__, itertools.repeat(kind), zip(*columns, strict=True)))


def split(items: Sequence[T], owners: pl.Series, count: int) -> Iterator[tuple[T, ...]]:
    """For each owner from 0 up to `count`, its items in their order."""
    numbers = owners.to_numpy()
    ordered = tuple(map(items.__getitem__, np.argsort(numbers, kind="stable").tolist()))
    ends = np.bincount(numbers, minlength=count).cumsum().tolist()
    return map(ordered.__getitem__, map(slice, [0, *ends], ends))
