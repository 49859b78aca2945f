"""The sums that views show: MPI's time by site, and its traffic between ranks."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import polars as pl

from mpiscope.analysis.query import QueryResult, activity, clipping, incomplete, methods, totals
from mpiscope.analysis.query.activity import Floats
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.analysis.query.span_edges import CALLS, SENDS
from mpiscope.recording.snapshot import Snapshot

_SITE = ["call", "file", "line", "code"]
_MOST_CELLS_A_SIDE = 128


def overall(snapshot: Snapshot, selection: Selection) -> tuple[dict[str, int], tuple[str, ...]]:
    """The selection's calls, time and bytes, and why they are incomplete.

    `in_flight_ns` is the time in calls that have not returned, which the other sums lack.
    """
    selected = BoundSelection(snapshot, selection)
    rows, gaps = clipping.call_totals(snapshot, selected)
    sums = {name: int(rows[name].sum()) for name in CALLS.sums}
    return sums | {"in_flight_ns": clipping.in_flight_ns(snapshot, selected)}, gaps


def by_site(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """The profile over all ranks, with the spread of time among the ranks that ran each line.

    A row is a `call`: a method where that is known, with the `functions` that it called. `calls`
    counts those, but not the trivial queries that come with timed ones.
    """
    selected = BoundSelection(snapshot, selection)
    rows, gaps = clipping.call_totals(snapshot, selected)
    timed = pl.col("total_ns").count() > 0
    counts = pl.sum("calls", "sent_bytes", "received_bytes")
    sums = [counts, pl.when(timed).then(pl.sum("total_ns"))]
    functions = pl.col("functions").explode(empty_as_null=False).unique().sort()
    table = (
        with_names(snapshot, rows.group_by("rank", "function", "site").agg(sums))
        .lazy()
        .with_columns(methods.CALL, methods.FAMILY)
        .filter(pl.col("total_ns").is_not_null() | ~timed.over(_SITE))
        .group_by("rank", *_SITE)
        .agg(*sums, pl.min("family"), functions="function")
        .group_by(_SITE)
        .agg(
            *sums,
            pl.min("family"),
            functions,
            ranks=pl.len(),
            least_ns=pl.min("total_ns"),
            mean_ns=pl.mean("total_ns"),
            most_ns=pl.max("total_ns"),
            most_rank=pl.col("rank").sort_by("total_ns", "rank").last(),
        )
        .with_columns(
            share=(pl.col("total_ns") / pl.sum("total_ns")).fill_nan(0),
            bytes=pl.col("sent_bytes") + pl.col("received_bytes"),
        )
        .collect(engine="in-memory")
    )
    limits = incomplete.dropped(snapshot, selected, ["sites"])
    return QueryResult(table, (*gaps, *limits, *incomplete.damaged(snapshot, "functions", "sites")))


@dataclass(frozen=True)
class Matrix:
    """Point-to-point traffic by (sender, receiver), in cells that large jobs share among ranks."""

    ranks: int
    messages: Floats
    bytes: Floats
    # size_class, min_bytes, max_bytes, messages, bytes: in classes that double.
    sizes: pl.DataFrame
    gaps: tuple[str, ...]


def matrix(snapshot: Snapshot, selection: Selection) -> Matrix:
    """The cells are those of all ranks, and the sizes those that the selected ranks sent."""
    everyone = BoundSelection(snapshot, replace(selection, ranks=None))
    rows, gaps = totals.send_totals(snapshot, everyone, bounded=True)
    sizes = _sizes(rows.filter(selection.has_rank()))
    pairs = rows.select(*SENDS.sums, source="rank", dest="peer").drop_nulls(["source", "dest"])
    highest = pairs.select(pl.max_horizontal("source", "dest").max()).item() or 0
    ranks = max(activity.rank_count(snapshot), highest + 1)
    per_cell = ceil(ranks / _MOST_CELLS_A_SIDE)
    side = ceil(ranks / per_cell)
    cells = pairs["source"].to_numpy() // per_cell * side + pairs["dest"].to_numpy() // per_cell

    def grid(column: str) -> Floats:
        sums = np.bincount(cells, pairs[column].to_numpy(), side * side)
        return sums.astype(np.float64).reshape(side, side)

    return Matrix(ranks, grid("messages"), grid("bytes"), sizes, gaps)


def _sizes(rows: pl.DataFrame) -> pl.DataFrame:
    limit = pl.lit(2, pl.UInt64).pow(pl.col("size_class"))
    table = rows.group_by("size_class").agg(pl.sum(*SENDS.sums)).sort("size_class")
    bounds = {"min_bytes": (limit // 2).cast(pl.Int64), "max_bytes": (limit - 1).cast(pl.Int64)}
    return table.select("size_class", **bounds, messages="messages", bytes="bytes")
