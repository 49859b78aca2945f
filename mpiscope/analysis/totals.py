"""The exact tables, which come from counters and so survive the loss of records.

A span takes whole rows of counters where it can. For a row that its edge cuts, it takes the
calls from the stream, and says so if they are not all there.
"""

from collections.abc import Callable

import polars as pl

from mpiscope.analysis import loss
from mpiscope.analysis.answer import Answer
from mpiscope.analysis.names import with_names
from mpiscope.analysis.operations import IS_CALL, flagged, posted_sends
from mpiscope.analysis.selection import EVERYTHING, RANK, THREAD, Extent, Selection
from mpiscope.analysis.wording import ranks_text
from mpiscope.recording.reader import Snapshot
from mpiscope.recording.schema import Flag

_CALL_KEY = [*THREAD, "function", "site", "context"]
_CALL_SUMS = ["calls", "total_ns", "sent_bytes", "received_bytes"]
_SEND_KEY = [*THREAD, "peer", "size_class", "context"]
_SEND_SUMS = ["messages", "bytes"]

_WHOLE = (pl.col("after_ns") + 1 >= pl.col("from_ns")) & (pl.col("last_ns") < pl.col("to_ns"))

# Turns records into rows shaped like a table of counters, with `start_ns`, `until_ns` (before
# which all its calls began) and `longest_ns`.
_Counter = Callable[[pl.DataFrame], pl.DataFrame]


def profile(snapshot: Snapshot, selection: Selection = EVERYTHING) -> Answer:
    """Calls, time and bytes by rank, function and line."""
    extent = Extent(snapshot, selection)
    rows, gaps = call_totals(snapshot, extent)
    # A sum over untimed queries, or a maximum that is not known, is null rather than 0.
    by_site = rows.group_by(*RANK, "function", "site").agg(
        pl.sum(*_CALL_SUMS),
        pl.max("max_ns"),
        timed=pl.col("total_ns").is_not_null().any(),
        ceiling_ns=pl.max("ceiling_ns"),
    )
    known = pl.max("ceiling_ns").fill_null(0) <= pl.max("max_ns")
    table = (
        with_names(snapshot, by_site)
        .group_by(*RANK, "function", "family", "file", "line", "code")
        .agg(
            pl.sum("calls"),
            pl.when(pl.col("timed").any()).then(pl.sum("total_ns")),
            pl.when(known).then(pl.max("max_ns")),
            pl.sum("sent_bytes", "received_bytes"),
            pl.min("caller"),
        )
        .sort(
            ["total_ns", *RANK, "function", "file", "line"],
            descending=[True] + [False] * 5,
            nulls_last=True,
        )
    )
    limits = loss.dropped(snapshot, extent, ["sites"])
    return Answer(table, (*gaps, *limits, *loss.damaged(snapshot, "functions", "sites")))


def comm_matrix(snapshot: Snapshot, selection: Selection = EVERYTHING) -> Answer:
    """Point-to-point messages by sender and receiver. The selection applies to the sender."""
    rows, gaps = _traffic(snapshot, Extent(snapshot, selection))
    pairs = rows.group_by("generation", source="rank", dest="peer").agg(pl.sum(*_SEND_SUMS))
    return Answer(pairs.sort("generation", "source", "dest"), gaps)


def message_sizes(snapshot: Snapshot, selection: Selection = EVERYTHING) -> Answer:
    """Point-to-point messages by size, in classes that double."""
    rows, gaps = _traffic(snapshot, Extent(snapshot, selection))
    limit = pl.lit(2, pl.UInt64).pow(pl.col("size_class"))
    table = rows.group_by("size_class").agg(pl.sum(*_SEND_SUMS)).sort("size_class")
    bounds = {"min_bytes": (limit // 2).cast(pl.Int64), "max_bytes": (limit - 1).cast(pl.Int64)}
    return Answer(table.select("size_class", **bounds, messages="messages", bytes="bytes"), gaps)


def call_totals(snapshot: Snapshot, extent: Extent) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Rows of `totals` cut to the selection. `ceiling_ns` bounds a maximum that is not known."""
    rows = extent.candidates(snapshot.table("totals"))
    gaps = _counter_gaps(snapshot, extent, "totals")
    if not extent.selection.by_time:
        return rows.with_columns(ceiling_ns=pl.lit(None, pl.Int64)), gaps
    # A row without a maximum holds no call longer than the longest before it.
    so_far = pl.col("max_ns").forward_fill().over(_CALL_KEY, order_by="last_ns")
    rows = rows.filter(pl.col("total_ns").is_not_null()).with_columns(
        max_ns=pl.when(calls=1).then("total_ns").otherwise("max_ns"),
        ceiling_ns=pl.min_horizontal(so_far, "total_ns"),
    )
    rows = _touching(extent, rows)
    longest = pl.col("max_ns").filter("whole").max().over(*RANK, "function", "site").fill_null(-1)
    wanted = ~pl.col("whole") | (pl.col("ceiling_ns") > longest)
    rows, cut = _recount(snapshot, rows, wanted, _CALL_KEY, _CALL_SUMS, _count_calls)
    rows = rows.with_columns(
        max_ns=pl.when("whole").then(pl.coalesce("max_ns", "longest_ns")).otherwise("longest_ns"),
        ceiling_ns=pl.when(~pl.col("measured")).then("ceiling_ns"),
    )
    return rows.filter(pl.col("calls") > 0), (*gaps, *cut)


def _traffic(snapshot: Snapshot, extent: Extent) -> tuple[pl.DataFrame, tuple[str, ...]]:
    rows = extent.candidates(snapshot.table("traffic"))
    gaps = _counter_gaps(snapshot, extent, "traffic")
    if not extent.selection.by_time:
        return rows, gaps
    rows = _touching(extent, rows)
    rows, cut = _recount(snapshot, rows, ~pl.col("whole"), _SEND_KEY, _SEND_SUMS, _count_sends)
    return rows.filter(pl.col("messages") > 0), (*gaps, *cut)


def _counter_gaps(snapshot: Snapshot, extent: Extent, table: str) -> tuple[str, ...]:
    regions = ("contexts", "regions") if extent.selection.region is not None else ()
    gaps = [
        *loss.dropped(snapshot, extent, ["totals", "threads", "requests", "processes"]),
        *loss.damaged(snapshot, table, *regions),
        *loss.cut_short(snapshot, extent),
    ]
    if regions:
        unplaced = snapshot.table(table).filter(context=-1)
        unplaced = extent.overlapping(
            unplaced.rename({"after_ns": "start_ns", "last_ns": "end_ns"})
        )
        if unplaced.height:
            gaps.append(f"The region of some calls of {ranks_text(unplaced['rank'])} is unknown.")
    return tuple(gaps)


def _touching(extent: Extent, rows: pl.DataFrame) -> pl.DataFrame:
    """The rows that may hold selected calls, with `whole` set where they hold no others."""
    if extent.runs is not None and extent.other_runs is not None:
        # These calls were made in the region, so none began between its runs.
        before = (
            extent.other_runs.join(extent.runs, on=RANK, suffix="_chosen")
            .filter(pl.col("start_ns") <= pl.col("start_ns_chosen"))
            .group_by(RANK)
            .agg(earlier_ns=pl.max("end_ns"))
        )
        starts = extent.runs.join(before, on=RANK, how="left").select(
            *RANK, "earlier_ns", run_ns="start_ns", first=pl.col("index") == 0
        )
        clear = pl.col("first") | (pl.col("after_ns") >= pl.col("earlier_ns"))
        tightened = pl.max_horizontal("after_ns", pl.when(clear).then(pl.col("run_ns") - 1))
        rows = rows.join(starts, on=RANK).with_columns(after_ns=tightened)
    return rows.filter(
        pl.col("last_ns") >= pl.col("from_ns"), pl.col("after_ns") + 1 < pl.col("to_ns")
    ).with_columns(whole=_WHOLE)


def _recount(
    snapshot: Snapshot,
    rows: pl.DataFrame,
    wanted: pl.Expr,
    key: list[str],
    sums: list[str],
    counter: _Counter,
) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Look in the stream for the calls of the `wanted` rows, and cut the sums to the span.

    `measured` says that `longest_ns` is that of all the row's calls in the span.
    """
    rows = rows.with_row_index("row")
    found = _find_calls(snapshot, rows.filter(wanted), key, sums, counter)
    rows = _with_holes(snapshot, rows.join(found, on="row", how="left"))
    count = sums[0]
    seen_all = pl.col(f"{count}_seen").fill_null(0) == pl.col(count)
    tidy = ~pl.col("straddles").fill_null(False)
    # Failing that, the stream may still be unbroken on one side of the edge.
    single = ~pl.col("merged").fill_null(False) & pl.col("seen_last").fill_null(False)
    inside_known = (seen_all & tidy) | (single & ~pl.col("hole_inside"))
    outside_known = ~pl.col("merged").fill_null(False) & ~pl.col("hole_outside") & pl.col("lossy")

    def cut(name: str) -> pl.Expr:
        inside = pl.col(f"{name}_inside").fill_null(0)
        outside = pl.col(f"{name}_seen").fill_null(0) - inside
        by_difference = pl.when(~inside_known & outside_known).then(pl.col(name) - outside)
        return pl.when("whole").then(name).otherwise(by_difference.otherwise(inside))

    rows = rows.with_columns(
        *(cut(name) for name in sums),
        exact=pl.col("whole") | inside_known | outside_known,
        measured=inside_known & ~pl.col("merged").fill_null(False),
    )
    gaps = []
    inexact = rows.filter(~pl.col("exact"))
    if (polling := inexact.filter(pl.col("merged"))).height:
        gaps.append(
            f"An edge of the span cuts a run of polls on {ranks_text(polling['rank'])}, which "
            "share one record: polls near that edge may be miscounted."
        )
    if (lost := inexact.filter(~pl.col("merged").fill_null(False))).height:
        gaps.append(
            f"Records of {ranks_text(lost['rank'])} were lost at an edge of the span, so calls "
            "near it are missing. A region, selected by name, is exact."
        )
    return rows, (*gaps, *(loss.damaged(snapshot, "records") if gaps else ()))


def _find_calls(
    snapshot: Snapshot, rows: pl.DataFrame, key: list[str], sums: list[str], counter: _Counter
) -> pl.DataFrame:
    """What the stream holds of each row: in all, and inside the span."""
    covers = rows.select(*key, "row", "after_ns", "last_ns", "from_ns", "to_ns").sort("last_ns")
    start, until = pl.col("start_ns"), pl.col("until_ns")
    inside = start.is_between("from_ns", "to_ns", closed="left")
    began = start > pl.col("after_ns")
    straddles = pl.any_horizontal(
        (start < pl.col(edge)) & (until > pl.col(edge)) for edge in ("from_ns", "to_ns")
    )
    parts = [counter(snapshot.table("open_polls").clear())]
    start_ns, end_ns = covers.select(pl.min("after_ns"), pl.max("last_ns")).row(0)
    if covers.height:
        parts += _in_covers(snapshot, covers, start_ns, end_ns, counter)
    matched = (
        pl.concat(parts)
        .sort("start_ns")
        .join_asof(
            covers,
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
        pl.concat(parts)
        .filter(until > start + 1)
        .join(covers, on=key)
        .filter(start <= pl.col("last_ns"), until > pl.col("after_ns") + 1)
        .group_by("row")
        .agg(merged=pl.lit(True), straddles=(straddles | ~began).any())
    )
    return found.join(polls, on="row", how="full", coalesce=True)


def _in_covers(
    snapshot: Snapshot, covers: pl.DataFrame, start_ns: int, end_ns: int, counter: _Counter
) -> list[pl.DataFrame]:
    """Counted records of the covers' keys, without holding the rest of a long stream."""
    key = [name for name in covers.columns if not name.endswith("_ns") and name != "row"]
    hulls = covers.group_by(key).agg(pl.min("after_ns"), pl.max("last_ns"))
    near = (pl.col("until_ns") > pl.col("after_ns")) & (pl.col("start_ns") <= pl.col("last_ns"))
    return [
        counter(batch).join(hulls, on=key).filter(near).drop("after_ns", "last_ns")
        for batch in snapshot.record_batches(start_ns, end_ns + 1)
    ]


def _with_holes(snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
    """Add whether lost records fall in a cut row's cover: inside the span, or outside it."""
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
        pl.col("hole_inside", "hole_outside").fill_null(False) | unreadable,
    )


def _count_calls(records: pl.DataFrame) -> pl.DataFrame:
    time_ns = pl.col("end_ns") - pl.col("start_ns") - pl.col("outside_ns")
    merged = flagged(Flag.POLL) & (pl.col("repeats") > 1)
    return records.filter(IS_CALL).select(
        *_CALL_KEY,
        "start_ns",
        "sent_bytes",
        "received_bytes",
        calls="repeats",
        total_ns=time_ns,
        until_ns=pl.when(merged).then("end_ns").otherwise(pl.col("start_ns") + 1),
        longest_ns=pl.when(~merged).then(time_ns),
    )


def _count_sends(records: pl.DataFrame) -> pl.DataFrame:
    return posted_sends(records).select(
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
