"""Joining and grouping by whole numbers, for the many rows of the stream.

Requests and ordinals count up, so the keys of a batch lie close together and can index an array.
Polars encodes and hashes every row's keys, which takes many times as long.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

# Keys index an array if that needs at most this many places for each row.
_MOST_PLACES_A_ROW = 16
_MOST_KEYS = 2**62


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
    keys, count = _keys([frame], by)
    return keys if count <= _MOST_PLACES_A_ROW * len(keys) else _renumbered(keys)[0]


def group_sizes(frame: pl.DataFrame, by: Sequence[str]) -> NDArray[np.int64]:
    """For each row, how many rows its group has."""
    groups = group_numbers(frame, by)
    return np.bincount(groups)[groups]


def _with_rows(
    left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str], rows: NDArray[np.int32]
) -> pl.DataFrame:
    others = pl.DataFrame([column for column in right if column.name not in on])
    # The cast makes a null of -1.
    return left.hstack(others[pl.Series(rows).cast(pl.UInt32, strict=False)])


def _first_rows(
    left: pl.DataFrame, right: pl.DataFrame, on: Sequence[str]
) -> tuple[NDArray[np.int32], bool]:
    """The first row of `right` with each row's key, or -1, and whether none that is found has a
    second."""
    if left.is_empty() or right.is_empty():
        return np.full(left.height, -1, np.int32), True
    keys, count = _keys([left, right], on)
    if count > _MOST_PLACES_A_ROW * len(keys):
        keys, count = _renumbered(keys)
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


def _keys(frames: Sequence[pl.DataFrame], on: Sequence[str]) -> tuple[NDArray[np.int64], int]:
    """One number for the key of each row of all the tables, and a count that they lie below."""
    keys, count = np.zeros(sum(frame.height for frame in frames), np.int64), 1
    for name in on if len(keys) else ():
        values = np.concatenate([_values(frame[name]) for frame in frames])
        least = int(values.min())
        spread = int(values.max()) - least + 1
        if any(frame[name].has_nulls() for frame in frames):
            nulls = np.concatenate([frame[name].is_null().to_numpy() for frame in frames])
            if nulls.all():
                continue
            least = int(values[~nulls].min())
            spread = int(values[~nulls].max()) - least + 1
            keys, count = keys * 2 + nulls, count * 2
            values[nulls] = least
        if count * spread > _MOST_KEYS // 2:
            (keys, count), (values, spread), least = _renumbered(keys), _renumbered(values), 0
        if spread > 1:
            keys *= spread
            keys += values
            keys -= least
            count *= spread
    return keys, count


def _values(column: pl.Series) -> NDArray[np.int64]:
    if column.dtype == pl.Boolean:
        column = column.cast(pl.Int8)
    return (column.fill_null(0) if column.has_nulls() else column).to_numpy()


def _renumbered(keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], int]:
    """The keys numbered from 0 with no gaps, and their count. They mostly come in sorted runs."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    numbers = np.zeros(len(keys), np.int64)
    numbers[order[1:]] = np.cumsum(ordered[1:] != ordered[:-1])
    return numbers, int(numbers.max(initial=0)) + 1
