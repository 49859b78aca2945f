"""Sums up calls by rank, function, site and bin of time, for the table `coverage`.

This runs on every record, so it is written in NumPy, which takes a quarter of Polars' time here.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.recording.schema import TABLES

Integers = NDArray[np.int64]

_KEY = ("rank", "ranks", "function", "site", "context")
_MOST_GROUPS = 128
_RECORDS_A_ROW = 48
_MOST_LENGTHS = 2**20


def group_size(ranks: int, most_groups: int = _MOST_GROUPS) -> int:
    """How many ranks share a row. A power of two, so that a small group lies within a large one."""
    return 1 << max((ranks - 1) // most_groups, 0).bit_length()


def of_records(records: pl.DataFrame, job_size: int, most_rows: int = 2**62) -> pl.DataFrame:
    """The rows of `coverage` that stand for these records. Bins widen to keep near `most_rows`."""
    size = group_size(job_size)
    columns = _arrays(records, "rank", "function", "site", "context", "start_ns", "end_ns")
    repeats, outside_ns = _arrays(records, "repeats", "outside_ns").values()
    spent_ns = columns["end_ns"] - columns["start_ns"]
    spent_ns -= outside_ns
    # The other rows of a call repeat its times.
    spent_ns *= repeats > 0
    columns |= {"calls": repeats, "mpi_ns": spent_ns, "rank": columns["rank"] & -size}
    columns["ranks"] = np.full(records.height, size, np.int32)
    return _bin(columns, max(_RECORDS_A_ROW, records.height // most_rows))


def coarsen(rows: pl.DataFrame, factor: int) -> pl.DataFrame:
    return _bin(_arrays(rows, *TABLES["coverage"].columns), factor)


def _arrays(frame: pl.DataFrame, *names: str) -> dict[str, Integers]:
    columns = map(frame.get_column, names)
    return {c.name: (c.fill_null(0) if c.has_nulls() else c).to_numpy() for c in columns}


def _bin(columns: dict[str, Integers], factor: int) -> pl.DataFrame:
    """Joins the rows of one key that begin in the same bin of time and are about as long."""
    start_ns, end_ns = columns["start_ns"], columns["end_ns"]
    groups, count = _split_groups(
        np.zeros(len(start_ns), np.int64), 1, *map(columns.__getitem__, _KEY)
    )
    bins = max(len(groups) // (factor * count), 1)
    # Clipped, since the times of a spoiled segment may be any numbers.
    offsets_ns = (start_ns - start_ns.min()).clip(0, 2**61)
    width_ns = int(offsets_ns.max()) // bins + 1
    lengths = ((end_ns - start_ns) // (2 * width_ns)).clip(0, _MOST_LENGTHS)
    cells, count = _split_groups(groups, count, offsets_ns // width_ns, lengths)

    example = np.empty(count, np.int64)
    example[cells] = np.arange(len(cells))
    joined = {name: columns[name][example] for name in (*_KEY, "start_ns", "end_ns")}
    np.minimum.at(joined["start_ns"], cells, start_ns)
    np.maximum.at(joined["end_ns"], cells, end_ns)
    for name in ("calls", "mpi_ns"):
        joined[name] = np.zeros(count, np.int64)
        np.add.at(joined[name], cells, columns[name])
    called = joined["calls"] > 0
    return pl.DataFrame([pl.Series(name, values[called]) for name, values in joined.items()])


def _split_groups(numbers: Integers, count: int, *keys: Integers) -> tuple[Integers, int]:
    """Splits `count` numbered groups by further keys, in place, and numbers the parts from 0."""
    for key in keys:
        least = int(key.min())
        if (spread := int(key.max()) - least + 1) > 1:
            if count * spread >= 2**62:
                numbers, count = _renumber(numbers, count)
            numbers *= spread
            numbers += key
            numbers -= least
            count *= spread
    return _renumber(numbers, count)


def _renumber(numbers: Integers, count: int) -> tuple[Integers, int]:
    """Numbers the groups that occur from 0, without gaps, and says how many there are."""
    if count > 8 * len(numbers):
        used, closed = np.unique(numbers, return_inverse=True)
        return closed, len(used)
    occurs = np.zeros(count, np.bool_)
    occurs[numbers] = True
    before = occurs.cumsum() - 1
    return before.take(numbers), int(before[-1]) + 1
