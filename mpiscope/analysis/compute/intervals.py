"""Tables of intervals of time, whose rows have `generation`, `rank`, `start_ns` and `end_ns`."""

import functools
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis.query import ordering
from mpiscope.analysis.query.selection import EARLIEST, RANK

INTERVAL = [*RANK, "start_ns", "end_ns"]
START, END = pl.col("start_ns"), pl.col("end_ns")


class Intervals:
    """Intervals that do not overlap on any one rank, to which other tables can be cut."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self._given = rows

    @functools.cached_property
    def _rows(self) -> pl.DataFrame:
        return self._given[ordering.order(self._given, *RANK, "start_ns")]

    @functools.cached_property
    def _edges(self) -> tuple[NDArray[np.complex128], NDArray[np.complex128]]:
        return _keys(self._rows, "start_ns"), _keys(self._rows, "end_ns")

    def cut(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Each part of a row that lies within one of the intervals of its rank."""
        if rows.is_empty():
            return rows.cast(dict.fromkeys(("start_ns", "end_ns"), pl.Int64))
        starts, ends = self._edges
        firsts = np.searchsorted(ends, _keys(rows, "start_ns"), side="right")
        counts = (np.searchsorted(starts, _keys(rows, "end_ns")) - firsts).clip(0)
        theirs = np.arange(rows.height).repeat(counts)
        ours = np.arange(len(theirs)) + (firsts - counts.cumsum() + counts)[theirs]
        return rows[theirs].with_columns(
            start_ns=pl.max_horizontal(START, pl.lit(self._rows["start_ns"][ours])),
            end_ns=pl.min_horizontal(END, pl.lit(self._rows["end_ns"][ours])),
        )

    def overlap_ns(self, rows: pl.DataFrame, weight: str | None = None) -> pl.Series:
        """How much of each row lies in the intervals of its rank, each times its `weight`."""
        weights = np.ones(self._rows.height) if weight is None else self._rows[weight].to_numpy()
        starts, ends = self._edges
        sums = np.append(0, np.cumsum((ends - starts).imag * weights))
        starts, weights = np.append(starts, -1), np.append(weights, 0)

        def split(time: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
            """The intervals that had ended by then, and the part of the next."""
            keys = _keys(rows, time)
            ended = np.searchsorted(ends, keys, side="right")
            since = keys - starts[ended]
            return sums[ended], (since.real == 0) * since.imag.clip(0) * weights[ended]

        (to_start, first), (to_end, last) = split("start_ns"), split("end_ns")
        return pl.Series(to_end - to_start + (last - first))


def merged(rows: pl.DataFrame, by: Sequence[str] = RANK) -> pl.DataFrame:
    """The time that the rows cover, as intervals that lie apart if they agree in `by`."""
    reach = END.cum_max().shift()
    apart = (reach.over(by) if by else reach) < START
    return (
        rows[ordering.order(rows, *by, "start_ns")]
        .group_by(apart.fill_null(True).cum_sum().alias("number"), maintain_order=True)
        .agg(*map(pl.first, by), START.min(), END.max())
        .drop("number")
    )


def clipped(rows: pl.DataFrame, start_ns: int | pl.Expr, end_ns: int | pl.Expr) -> pl.DataFrame:
    """The part of each row that lies between two times."""
    inside = rows.with_columns(START.clip(lower_bound=start_ns), END.clip(upper_bound=end_ns))
    return inside.filter(START < END)


def covered_ns(rows: pl.DataFrame) -> int:
    """For how long any rank is in one of the intervals."""
    order = np.argsort(starts := rows["start_ns"].to_numpy())
    reach = np.maximum.accumulate(rows["end_ns"].to_numpy()[order])
    # Each adds what it reaches beyond its own start and all that began before it.
    return int((reach - np.maximum(starts[order], np.append(EARLIEST, reach[:-1]))).sum())


def rank_number(rank: str = "rank") -> pl.Expr:
    """One number for a generation and a rank, which sorts as they do."""
    return pl.col("generation").cast(pl.Int64) * 2**32 + pl.col(rank)


def _keys(rows: pl.DataFrame, time: str) -> NDArray[np.complex128]:
    """NumPy orders complex numbers part by part, so that one search serves all ranks."""
    keys = np.empty(rows.height, np.complex128)
    keys.real = rows["generation"].to_numpy() * 2.0**32 + rows["rank"].to_numpy()
    keys.imag = rows[time].to_numpy()
    return keys
