"""Limiting the rows of `totals` and `traffic` to a span of time.

A row sums the calls that began in (after_ns, last_ns]. Where an edge of the span falls inside that
interval, the row's calls are looked up in the stream and counted one by one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from mpiscope._wording import ranks_text
from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.operations import IS_CALL, flagged, is_op, with_own_bytes
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot, Span

# The most records that a view reads. Nearly all of a row's calls began within one round of the
# relay before its last call, so a view that must read less reads only that round.
_VIEWED_RECORDS = 1_600_000
_ROUND_NS = 1_200_000_000
_MOST_SPANS = 8


@dataclass(frozen=True)
class CounterTable:
    """The shape of `totals` or `traffic`. The first of its `sums` is a count."""

    key: list[str]
    sums: list[str]
    # Turns records into rows of this shape, with `start_ns`, `until_ns` (before which all the
    # row's calls began) and `longest_ns`.
    count: Callable[[pl.DataFrame], pl.DataFrame]


def cut_to_span(
    snapshot: Snapshot, rows: pl.DataFrame, wanted: pl.Expr, counter: CounterTable, bounded: bool
) -> QueryResult:
    """Look in the stream for the calls of the `wanted` rows, and cut the sums to the span.

    Rows with no call in the span are left out. `measured` says that `longest_ns` is that of all
    the row's calls in the span.
    """
    rows = rows.with_row_index("row")
    sought = rows.filter(wanted)
    spans = _spans(snapshot, sought, bounded)
    found = _find_calls(snapshot, sought, spans, counter)
    read = (
        (pl.col("after_ns") >= start_ns) & (pl.col("last_ns") <= end_ns)
        for start_ns, end_ns in spans
    )
    rows = rows.join(found, on="row", how="left").with_columns(read=pl.any_horizontal(False, *read))
    rows = _with_losses(snapshot, rows)
    count, merged = counter.sums[0], pl.col("merged").fill_null(False)
    seen_all = pl.col(f"{count}_seen").fill_null(0) == pl.col(count)
    no_straddling = ~pl.col("straddles").fill_null(False)
    # Failing that, the stream may still be unbroken on one side of the edge.
    single = ~merged & pl.col("seen_last").fill_null(False)
    inside_known = (seen_all & no_straddling) | (single & ~pl.col("hole_inside"))
    outside_known = ~merged & ~pl.col("hole_outside") & pl.col("lossy")

    def cut(name: str) -> pl.Expr:
        inside = pl.col(f"{name}_inside").fill_null(0)
        outside = pl.col(f"{name}_seen").fill_null(0) - inside
        by_difference = pl.when(~inside_known & outside_known).then(pl.col(name) - outside)
        return pl.when("whole").then(name).otherwise(by_difference.otherwise(inside))

    rows = rows.with_columns(
        *(cut(name) for name in counter.sums),
        exact=pl.col("whole") | inside_known | outside_known,
        measured=inside_known & ~merged,
    )
    gaps = []
    inexact = rows.filter(~pl.col("exact"))
    if (unread := inexact.filter(~pl.col("read"))).height:
        gaps.append(
            "Too many records lie at the edges of the span to count for a view, so calls of "
            f"{ranks_text(unread['rank'])} near them are missing. The tables in Python have them."
        )
    inexact = inexact.filter("read")
    if (polling := inexact.filter(merged)).height:
        gaps.append(
            f"An edge of the span cuts a run of polls on {ranks_text(polling['rank'])}, which "
            "share one record: polls near that edge may be miscounted."
        )
    if (lost := inexact.filter(~merged)).height:
        gaps.append(
            f"Records of {ranks_text(lost['rank'])} were lost at an edge of the span, so calls "
            "near it are missing. A region, selected by name, is exact."
        )
    gaps += incomplete.damaged(snapshot, "records") if gaps else ()
    return QueryResult(rows.filter(pl.col(count) > 0), tuple(gaps))


def can_view(snapshot: Snapshot, spans: Sequence[Span]) -> bool:
    """Whether the stream has few enough records in these spans for a view to read them."""
    return snapshot.count_in(spans) <= _VIEWED_RECORDS


def _spans(snapshot: Snapshot, sought: pl.DataFrame, bounded: bool) -> list[Span]:
    """The parts of the stream to read: those with these rows' calls, or as much as a view may."""
    recent = pl.max_horizontal("after_ns", pl.col("last_ns") - _ROUND_NS)
    for start in (pl.col("after_ns"), recent):
        ordered = sought.select(start_ns=start, end_ns="last_ns").sort("start_ns")
        pause = pl.col("start_ns") - pl.col("end_ns").cum_max().shift()
        among_longest = pause.rank("ordinal", descending=True) < _MOST_SPANS
        apart = ((pause > 0) & among_longest).fill_null(False)
        joined = ordered.group_by(span=apart.cum_sum()).agg(pl.min("start_ns"), pl.max("end_ns"))
        spans: list[Span] = joined.drop("span").rows()
        if not bounded or can_view(snapshot, spans):
            return spans
    return []


def _find_calls(
    snapshot: Snapshot, rows: pl.DataFrame, spans: Sequence[Span], counter: CounterTable
) -> pl.DataFrame:
    """What the stream holds of each row: in all, and inside the span."""
    key, sums = counter.key, counter.sums
    sought = rows.select(*key, "row", "after_ns", "last_ns", "from_ns", "to_ns").sort("last_ns")
    start, until = pl.col("start_ns"), pl.col("until_ns")
    inside = start.is_between("from_ns", "to_ns", closed="left")
    began = start > pl.col("after_ns")
    straddles = pl.any_horizontal(
        (start < pl.col(edge)) & (until > pl.col(edge)) for edge in ("from_ns", "to_ns")
    )
    ranks = sought["rank"].unique()
    every_rank = len(ranks) >= snapshot.table("ranks").height
    counted = pl.concat(
        counter.count(batch if every_rank else batch.filter(pl.col("rank").is_in(ranks.implode())))
        for batch in snapshot.records_in(spans)
    )
    matched = (
        counted.sort("start_ns")
        .join_asof(
            sought,
            left_on="start_ns",
            right_on="last_ns",
            by=key,
            strategy="forward",
            check_sortedness=False,
            coalesce=False,
        )
        .filter(began)
    )
    found = matched.group_by("row").agg(
        *(pl.sum(name).alias(f"{name}_seen") for name in sums),
        *(pl.col(name).filter(inside).sum().alias(f"{name}_inside") for name in sums),
        longest_ns=pl.col("longest_ns").filter(inside).max(),
        seen_last=(start == pl.col("last_ns")).any(),
    )
    # A record of many polls can reach into rows other than the one that it began in.
    polls = (
        counted.filter(until > start + 1)
        .join(sought, on=key)
        .filter(start <= pl.col("last_ns"), until > pl.col("after_ns") + 1)
        .group_by("row")
        .agg(merged=pl.lit(True), straddles=(straddles | ~began).any())
    )
    return found.join(polls, on="row", how="full", coalesce=True)


def _with_losses(snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
    """Add whether lost records fall in a cut row's interval: inside the span, or outside it."""
    cut = rows.filter(~pl.col("whole")).select(
        *THREAD, "row", "after_ns", "last_ns", "from_ns", "to_ns"
    )
    start = pl.max_horizontal("start_ns", pl.col("after_ns") + 1)
    end = pl.min_horizontal("end_ns", "last_ns")
    holes = (
        cut.join(snapshot.table("drops").filter(name="calls"), on=RANK, suffix="_lost")
        .filter(start <= end, pl.col("thread_lost").fill_null(pl.col("thread")) == pl.col("thread"))
        .group_by("row")
        .agg(
            lossy=pl.lit(True),
            hole_inside=((start < pl.col("to_ns")) & (end >= pl.col("from_ns"))).any(),
            hole_outside=((start < pl.col("from_ns")) | (end >= pl.col("to_ns"))).any(),
        )
    )
    unreadable = bool(snapshot.damage("records", "drops"))
    return rows.join(holes, on="row", how="left").with_columns(
        pl.col("lossy").fill_null(False),
        pl.col("hole_inside", "hole_outside").fill_null(False) | unreadable | ~pl.col("read"),
    )


def _count_calls(records: pl.DataFrame) -> pl.DataFrame:
    time_ns = pl.col("end_ns") - pl.col("start_ns") - pl.col("outside_ns")
    merged = flagged(Flag.POLL) & (pl.col("repeats") > 1)
    return records.filter(IS_CALL).select(
        *CALLS.key,
        "start_ns",
        "sent_bytes",
        "received_bytes",
        calls="repeats",
        total_ns=time_ns,
        until_ns=pl.when(merged).then("end_ns").otherwise(pl.col("start_ns") + 1),
        longest_ns=pl.when(~merged).then(time_ns),
    )


def _count_sends(records: pl.DataFrame) -> pl.DataFrame:
    sends = with_own_bytes(records.filter(is_op(Op.SEND)))
    return sends.filter(flagged(Flag.POSTS), pl.col("peer").is_not_null()).select(
        *THREAD,
        "peer",
        "context",
        "start_ns",
        "bytes",
        messages=pl.lit(1, pl.Int64),
        size_class=(64 - pl.col("bytes").bitwise_leading_zeros()).cast(pl.UInt8),
        until_ns=pl.col("start_ns") + 1,
        longest_ns=pl.lit(None, pl.Int64),
    )


CALLS = CounterTable(
    [*THREAD, "function", "site", "context"],
    ["calls", "total_ns", "sent_bytes", "received_bytes"],
    _count_calls,
)
SENDS = CounterTable(
    [*THREAD, "peer", "size_class", "context"], ["messages", "bytes"], _count_sends
)
