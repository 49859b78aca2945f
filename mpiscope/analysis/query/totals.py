"""The exact tables, which come from counters and so survive the loss of records.

A span takes whole rows of counters where it can. For a row that its edge cuts, it takes the
calls from the stream, and says so if they are not all there.
"""

import polars as pl

from mpiscope._wording import ranks_text
from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.methods import ONLY_METHOD
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.selection import EVERYTHING, RANK, BoundSelection, Selection
from mpiscope.analysis.query.span_edges import CALLS, SENDS, cut_to_span
from mpiscope.recording.snapshot import Snapshot

_WHOLE = (pl.col("after_ns") + 1 >= pl.col("from_ns")) & (pl.col("last_ns") < pl.col("to_ns"))


def profile(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Calls, time and bytes by rank, function and line."""
    selected = BoundSelection(snapshot, selection)
    rows, gaps = call_totals(snapshot, selected)
    # A sum over untimed queries, or a maximum that is not known, is null rather than 0.
    by_site = rows.group_by(*RANK, "function", "site").agg(
        pl.sum(*CALLS.sums),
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
            ONLY_METHOD,
        )
        .sort(
            ["total_ns", *RANK, "function", "file", "line"],
            descending=[True] + [False] * 5,
            nulls_last=True,
        )
    )
    limits = incomplete.dropped(snapshot, selected, ["sites"])
    return QueryResult(table, (*gaps, *limits, *incomplete.damaged(snapshot, "functions", "sites")))


def comm_matrix(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Point-to-point messages by sender and receiver. The selection applies to the sender."""
    rows, gaps = send_totals(snapshot, BoundSelection(snapshot, selection))
    pairs = rows.group_by("generation", source="rank", dest="peer").agg(pl.sum(*SENDS.sums))
    return QueryResult(pairs.sort("generation", "source", "dest"), gaps)


def call_totals(snapshot: Snapshot, selected: BoundSelection, bounded: bool = False) -> QueryResult:
    """Rows of `totals` cut to the selection. `ceiling_ns` bounds a maximum that is not known.

    `bounded` is for views: its work does not grow with the span, and it gives no maxima.
    """
    if not selected.selection.by_time:
        rows = selected.candidates(snapshot.sums("totals"))
        unbounded = pl.Series("ceiling_ns", [None], pl.Int64).new_from_index(0, rows.height)
        return QueryResult(rows.hstack([unbounded]), _counter_gaps(snapshot, selected, "totals"))
    rows = snapshot.summary("totals", selected.edges if bounded else [selected.bounds])
    rows = selected.candidates(rows).filter(pl.col("total_ns").is_not_null())
    gaps = _counter_gaps(snapshot, selected, "totals")
    if bounded:
        rows = _touching(selected, rows, "calls")
        rows, cut = cut_to_span(snapshot, rows, ~pl.col("whole"), CALLS, bounded)
        return QueryResult(rows.drop("max_ns"), (*gaps, *cut))
    # A row without a maximum holds no call longer than the longest before it.
    so_far = pl.col("max_ns").forward_fill().over(CALLS.key, order_by="last_ns")
    rows = rows.with_columns(
        max_ns=pl.when(calls=1).then("total_ns").otherwise("max_ns"),
        ceiling_ns=pl.min_horizontal(so_far, "total_ns"),
    )
    rows = _touching(selected, rows, "calls")
    longest = pl.col("max_ns").filter("whole").max().over(*RANK, "function", "site").fill_null(-1)
    wanted = ~pl.col("whole") | (pl.col("ceiling_ns") > longest)
    rows, cut = cut_to_span(snapshot, rows, wanted, CALLS, bounded)
    rows = rows.with_columns(
        max_ns=pl.when("whole").then(pl.coalesce("max_ns", "longest_ns")).otherwise("longest_ns"),
        ceiling_ns=pl.when(~pl.col("measured")).then("ceiling_ns"),
    )
    return QueryResult(rows, (*gaps, *cut))


def send_totals(snapshot: Snapshot, selected: BoundSelection, bounded: bool = False) -> QueryResult:
    """Rows of `traffic` cut to the selection."""
    by_time = selected.selection.by_time
    rows = snapshot.summary("traffic", selected.edges) if by_time else snapshot.sums("traffic")
    rows = selected.candidates(rows)
    gaps = _counter_gaps(snapshot, selected, "traffic")
    if not by_time:
        return QueryResult(rows, gaps)
    rows = _touching(selected, rows, "messages")
    rows, cut = cut_to_span(snapshot, rows, ~pl.col("whole"), SENDS, bounded)
    return QueryResult(rows, (*gaps, *cut))


def single_calls(snapshot: Snapshot, wanted: pl.Expr) -> pl.DataFrame:
    """Rows of `totals` for functions that are seldom called, as finely as is quick to read."""
    rows = snapshot.sums("totals").filter(wanted)
    # Only the finer rows may tell the first of several calls.
    return snapshot.summary("totals").filter(wanted) if (rows["calls"] != 1).any() else rows


def _counter_gaps(snapshot: Snapshot, selected: BoundSelection, table: str) -> tuple[str, ...]:
    regions = ("contexts", "regions") if selected.selection.region is not None else ()
    gaps = [
        *incomplete.dropped(snapshot, selected, ["totals", "threads", "requests", "processes"]),
        *incomplete.damaged(snapshot, table, *regions),
        *incomplete.missing_end(snapshot, selected),
    ]
    if regions:
        unplaced = snapshot.summary(table).filter(context=-1)
        unplaced = selected.overlapping(
            unplaced.rename({"after_ns": "start_ns", "last_ns": "end_ns"})
        )
        if unplaced.height:
            gaps.append(f"The region of some calls of {ranks_text(unplaced['rank'])} is unknown.")
    return tuple(gaps)


def _touching(selected: BoundSelection, rows: pl.DataFrame, count: str) -> pl.DataFrame:
    """The rows that may hold selected calls, with `whole` set where they hold no others."""
    alone = pl.when(pl.col(count) == 1).then(pl.col("last_ns") - 1)
    rows = rows.with_columns(after_ns=pl.max_horizontal("after_ns", alone))
    if selected.runs is not None and selected.other_runs is not None:
        # These calls were made in the region, so none began between its runs.
        before = (
            selected.other_runs.join(selected.runs, on=RANK, suffix="_chosen")
            .filter(pl.col("start_ns") <= pl.col("start_ns_chosen"))
            .group_by(RANK)
            .agg(earlier_ns=pl.max("end_ns"))
        )
        starts = selected.runs.join(before, on=RANK, how="left").select(
            *RANK, "earlier_ns", run_ns="start_ns", first=pl.col("index") == 0
        )
        clear = pl.col("first") | (pl.col("after_ns") >= pl.col("earlier_ns"))
        tightened = pl.max_horizontal("after_ns", pl.when(clear).then(pl.col("run_ns") - 1))
        rows = rows.join(starts, on=RANK).with_columns(after_ns=tightened)
    return rows.filter(
        pl.col("last_ns") >= pl.col("from_ns"), pl.col("after_ns") + 1 < pl.col("to_ns")
    ).with_columns(whole=_WHOLE)
