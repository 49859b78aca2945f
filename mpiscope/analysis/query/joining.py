"""Joining many rows by whole numbers, whose `small_keys` index an array."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.recording.grouping import small_keys

# Numbers of rows, in which -1 stands for none.
Rows = NDArray[np.intp]


def join(
    left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str], how: Literal["inner", "left"]
) -> pl.DataFrame:
    """As Polars' join, in the order of `left`. The tables have no other column in common."""
    rows, is_unique = _first_rows(left, right, on)
    if not is_unique:
        return left.join(right, on=on, how=how, maintain_order="left")
    if how == "inner" and not (found := rows >= 0).all():
        left, rows = left.filter(pl.Series(found)), rows[found]
    return _with_rows(left, right, on, rows)


def join_first(left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """A left join with the first row of `right` that has each key."""
    return _with_rows(left, right, on, _first_rows(left, right, on)[0])


def is_in(left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str]) -> pl.Series:
    """Whether `right` has each row's key. A key with a null is never found."""
    return pl.Series(_first_rows(left, right, on)[0] >= 0)


def group_numbers(frame: pl.DataFrame, by: Sequence[str]) -> NDArray[np.int64]:
    """For each row, a number that it shares with its group, small enough to index an array."""
    return small_keys([frame], by)[0]


def group_sizes(frame: pl.DataFrame, by: Sequence[str]) -> NDArray[np.int64]:
    """For each row, how many rows its group has."""
    groups = group_numbers(frame, by)
    return np.bincount(groups)[groups]


def take(frame: pl.DataFrame, columns: Sequence[str], rows: NDArray[np.integer]) -> pl.DataFrame:
    """Some columns of some rows. The row -1 has only nulls."""
    # The cast makes a null of -1.
    numbers = pl.Series(rows).cast(pl.UInt32, strict=False)
    return pl.DataFrame([frame[name] for name in columns])[numbers]


def where(frame: pl.DataFrame, mask: pl.Series) -> pl.DataFrame:
    """As `filter`, but it plans no query if that keeps every row or none, as it mostly does."""
    if (kept := mask.sum()) == frame.height:
        return frame
    return frame.filter(mask) if kept else frame.clear()


def _with_rows(
    left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str], rows: NDArray[np.int32]
) -> pl.DataFrame:
    return left.hstack(take(right, [name for name in right.columns if name not in on], rows))


def _first_rows(
    left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str]
) -> tuple[NDArray[np.int32], bool]:
    """The first row of `right` with each row's key, or -1, and whether none that is found has a
    second."""
    if left.is_empty() or right.is_empty():
        return np.full(left.height, -1, np.int32), True
    keys, count = small_keys([left, right], on)
    wanted, known = keys[: left.height], keys[left.height :]
    places = np.full(count, -1, np.int32)
    numbers = np.arange(right.height, dtype=np.int32)
    places[known] = numbers
    repeated = known[places[known] != numbers]
    if len(repeated):
        np.minimum.at(places, known, numbers)
    rows = places[wanted]
    for name in on:
        if left[name].has_nulls():
            rows[left[name].is_null().to_numpy()] = -1
    return rows, not (len(repeated) and np.isin(places[repeated], rows).any())
