"""Where MPI's time and traffic go: by line, and between ranks."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import polars as pl

from mpiscope.analysis import activity, tables
from mpiscope.analysis.activity import Floats
from mpiscope.analysis.answer import Answer
from mpiscope.analysis.selection import Selection
from mpiscope.recording.reader import Snapshot

_SITE = ["function", "family", "file", "line", "code"]
_SUMS = ["calls", "total_ns", "sent_bytes", "received_bytes"]
_MOST_CELLS_A_SIDE = 128


def by_site(snapshot: Snapshot, selection: Selection) -> Answer:
    """The profile over all ranks, with the spread of time among the ranks that ran each line."""
    profile = tables.profile(snapshot, selection)
    timed = pl.col("total_ns").is_not_null().any()

    def sums() -> list[pl.Expr]:
        return [pl.sum(name) if name != "total_ns" else pl.when(timed).then(pl.sum(name))
                for name in _SUMS]  # fmt: skip

    table = (
        profile.table.group_by("rank", *_SITE)
        .agg(sums())
        .group_by(_SITE)
        .agg(
            *sums(),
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
    )
    return Answer(table, profile.gaps)


@dataclass(frozen=True)
class Matrix:
    """Point-to-point traffic by (sender, receiver), in cells of `ranks_per_cell` ranks a side."""

    ranks: int
    ranks_per_cell: int
    messages: Floats
    bytes: Floats
    gaps: tuple[str, ...]


def matrix(snapshot: Snapshot, selection: Selection) -> Matrix:
    answer = tables.comm_matrix(snapshot, selection)
    pairs = answer.table.drop_nulls(["source", "dest"])
    highest = pairs.select(pl.max_horizontal("source", "dest").max()).item() or 0
    ranks = max(activity.rank_count(snapshot), highest + 1)
    per_cell = ceil(ranks / _MOST_CELLS_A_SIDE)
    side = ceil(ranks / per_cell)
    cells = (pairs["source"].to_numpy() // per_cell, pairs["dest"].to_numpy() // per_cell)

    def grid(column: str) -> Floats:
        sums = np.zeros((side, side))
        np.add.at(sums, cells, pairs[column].to_numpy())
        return sums

    return Matrix(ranks, per_cell, grid("messages"), grid("bytes"), answer.gaps)
