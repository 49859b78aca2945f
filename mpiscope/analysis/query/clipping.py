"""Clipping calls to a span of time, as the views do, so that they agree with the Timeline.

The public tables take a call whole if it began in the span. A view takes every call that overlaps
the span, with the time that lies inside. Bytes stay with the span in which their call began.
"""

import polars as pl

from mpiscope._wording import ranks_text
from mpiscope.analysis.query import QueryResult, incomplete, span_edges, totals
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import EARLIEST, LATEST, RANK, BoundSelection
from mpiscope.analysis.query.span_edges import CALLS
from mpiscope.recording.snapshot import Snapshot, Span

_START, _END = pl.col("start_ns"), pl.col("end_ns")
_TOO_MANY = (
    "Too many records lie at the edges of the span for a view, so a call that crosses one counts "
    "whole if it began in the span, and else not at all."
)


def call_totals(snapshot: Snapshot, selected: BoundSelection) -> QueryResult:
    """The `CALLS` of a selection, clipped to its span. Several rows may have the same key."""
    rows, gaps = totals.call_totals(snapshot, selected, bounded=True)
    if not (edges := _edges(selected)):
        return QueryResult(rows, gaps)
    if not span_edges.can_view(snapshot, edges):
        return QueryResult(rows, (*gaps, _TOO_MANY))
    # The totals divide a run of polls among their rows, and say so where that is inexact.
    crossing = selected.candidates(_crossing(snapshot, edges)).filter(
        pl.col("repeats") == 1, pl.col("to_ns") > _START, pl.col("from_ns") < _END
    )
    earlier = pl.col("from_ns") > _START
    counted_ns = pl.when(earlier).then(0).otherwise(_END - _START)
    changes = crossing.select(
        *CALLS.key,
        calls=earlier.cast(pl.Int64),
        total_ns=overlap_ns(_START, _END) - counted_ns,
    )
    clipped = (
        pl.concat([rows.select(*CALLS.key, *CALLS.sums), changes], how="diagonal")
        .group_by(CALLS.key)
        .agg(pl.sum(*CALLS.sums))
        # Totals that are incomplete may lack a call whose end has been taken off.
        .filter(pl.col("calls") > 0)
        .with_columns(pl.col("total_ns").clip(0))
    )
    return QueryResult(clipped, (*gaps, *_losses(snapshot, selected, edges)))


def overlap_ns(start: pl.Expr, end: pl.Expr) -> pl.Expr:
    """How much of the time from `start` to `end` lies between a row's `from_ns` and `to_ns`."""
    return (pl.min_horizontal(end, "to_ns") - pl.max_horizontal(start, "from_ns")).clip(0)


def reach(snapshot: Snapshot, selected: BoundSelection) -> Span:
    """The selection's bounds, widened to hold the calls of any rank that cross them."""
    start_ns, end_ns = selected.bounds
    if (edges := _edges(selected)) and span_edges.can_view(snapshot, edges):
        calls = _crossing(snapshot, edges)
        start_ns = int(calls["start_ns"].to_numpy().min(initial=start_ns))
        end_ns = int(calls["end_ns"].to_numpy().max(initial=end_ns - 1)) + 1
    return start_ns, end_ns


def in_flight(snapshot: Snapshot, selected: BoundSelection) -> pl.DataFrame:
    """The `threads` that are in a selected call, with when they were last seen as `end_ns`."""
    seen = snapshot.table("ranks").select(*RANK, end_ns="seen_ns")
    calls = snapshot.table("threads").drop_nulls("start_ns").join(seen, on=RANK)
    return selected.overlapping(calls.with_columns(end_ns=pl.max_horizontal(_START, _END)))


def in_flight_ns(snapshot: Snapshot, selected: BoundSelection) -> int:
    """The time within the selection's span of calls that have not returned."""
    span = {
        "from_ns": pl.lit(selected.start_ns, pl.Int64),
        "to_ns": pl.lit(selected.end_ns, pl.Int64),
    }
    calls = in_flight(snapshot, selected).with_columns(**span)
    return int(calls.select(overlap_ns(_START, _END).sum()).item())


def _edges(selected: BoundSelection) -> list[Span]:
    return [(ns, ns) for ns in (selected.start_ns, selected.end_ns) if EARLIEST < ns < LATEST]


def _crossing(snapshot: Snapshot, edges: list[Span]) -> pl.DataFrame:
    columns = [*CALLS.key, "start_ns", "end_ns", "repeats"]
    return pl.concat(snapshot.records_in(edges, columns)).filter(IS_CALL)


def _losses(snapshot: Snapshot, selected: BoundSelection, edges: list[Span]) -> tuple[str, ...]:
    """Why calls that cross the edges may not have been found. Ask after reading them."""
    at_edge = (pl.lit(edge_ns).is_between(_START, _END) for edge_ns, _ in edges)
    lost = snapshot.table("drops").filter(pl.any_horizontal(at_edge), name="calls")
    ranks = lost.filter(selected.selection.has_rank())["rank"].drop_nulls()
    gaps = incomplete.damaged(snapshot, "records")
    if ranks.is_empty():
        return gaps
    whole = "so a call that crosses it may count whole, or not at all"
    return (*gaps, f"Records of {ranks_text(ranks)} were lost at an edge of the span, {whole}.")
