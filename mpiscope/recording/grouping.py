"""Grouping many rows by whole numbers.

Ranks, sites, requests and ordinals count up, so the keys of a table lie close together and can
index an array. Polars encodes and hashes every row's keys, which takes many times as long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

# Keys index an array if that needs at most this many places for each row.
_MOST_PLACES_A_ROW = 16
_MOST_KEYS = 2**62


class Groups:
    """The rows of a table that are equal in some columns, in the order of each group's first row.

    A sum, a minimum or a maximum is of whole numbers or truth values. It is null for a group that
    has only nulls.
    """

    def __init__(self, frame: pl.DataFrame, by: Sequence[str]) -> None:
        self._frame, self._by = frame, by
        keys, count = small_keys([frame], by)
        rows = np.arange(frame.height, dtype=np.int32)
        places = np.full(count, frame.height, np.int32)
        np.minimum.at(places, keys, rows)
        firsts = np.flatnonzero(places[keys] == rows)
        places[keys[firsts]] = rows[: len(firsts)]
        # The number of each row's group, and of each group's first row.
        self.numbers, self.firsts = places[keys].astype(np.intp), firsts

    def table(self, *columns: pl.Series, **named: pl.Series) -> pl.DataFrame:
        """A row for each group, with what tells it apart and these columns."""
        keys = pl.DataFrame([self._frame[name] for name in self._by])[self.firsts]
        return keys.hstack([*columns, *(each.alias(name) for name, each in named.items())])

    def sum(self, name: str) -> pl.Series:
        return self._reduce(name, np.add, 0)

    def min(self, name: str) -> pl.Series:
        return self._reduce(name, np.minimum, 2**63 - 1)

    def max(self, name: str) -> pl.Series:
        return self._reduce(name, np.maximum, -(2**63))

    def _reduce(self, name: str, function: np.ufunc, neutral: int) -> pl.Series:
        column, numbers = as_numbers(self._frame[name]), self.numbers
        if has_nulls := column.has_nulls():
            column, numbers = column.drop_nulls(), numbers[column.is_not_null().to_numpy()]
        values = np.full(len(self.firsts), neutral, np.int64)
        function.at(values, numbers, column.to_numpy().astype(np.int64, copy=False))
        result = pl.Series(name, values)
        if has_nulls:
            result = result.set(
                pl.Series(np.bincount(numbers, minlength=len(self.firsts)) == 0), None
            )
        return result.cast(self._frame[name].dtype)


def small_keys(frames: Sequence[pl.DataFrame], on: Sequence[str]) -> tuple[NDArray[np.int64], int]:
    """One number for the key of each row of all the tables, and a count that they lie below, which
    is small enough for the length of an array."""
    keys, count = np.zeros(sum(frame.height for frame in frames), np.int64), 1
    most = _MOST_PLACES_A_ROW * len(keys)
    for name in on if len(keys) else ():
        columns = [as_numbers(frame[name]) for frame in frames]
        bounds: list[Any] = [bound for each in columns for bound in (each.min(), each.max())]
        if not (bounds := [bound for bound in bounds if bound is not None]):
            continue
        least, spread = min(bounds), max(bounds) - min(bounds) + 1
        if any(each.has_nulls() for each in columns):
            keys *= 2
            keys += np.concatenate([each.is_null().to_numpy() for each in columns])
            columns, count = [each.fill_null(least) for each in columns], count * 2
        if spread == 1:
            continue
        values = np.concatenate([each.to_numpy() for each in columns], dtype=np.int64)
        values -= least
        if spread <= len(keys) and count * spread > most:
            values, spread = _renumbered(values, spread)
        if count * spread > _MOST_KEYS // 2:
            (keys, count), (values, spread) = _renumbered(keys, count), _renumbered(values, spread)
        if count > 1:
            keys *= spread
            values += keys
        keys, count = values, count * spread
    return (keys, count) if count <= most else _renumbered(keys, count)


def as_numbers(column: pl.Series) -> pl.Series:
    """Unlike `to_physical`, this plans no query for a column that has numbers already."""
    if column.dtype == pl.Boolean:
        return column.cast(pl.Int8)
    return column if column.dtype.is_integer() else column.to_physical()


def _renumbered(keys: NDArray[np.int64], count: int) -> tuple[NDArray[np.int64], int]:
    """Keys below `count` numbered from 0 with no gaps, and their new count."""
    if count <= len(keys):
        used = np.zeros(count, np.bool_)
        used[keys] = True
        return (used.cumsum() - 1)[keys], int(used.sum())
    # They mostly come in sorted runs.
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    numbers = np.zeros(len(keys), np.int64)
    numbers[order[1:]] = np.cumsum(ordered[1:] != ordered[:-1])
    return numbers, int(numbers.max(initial=0)) + 1
