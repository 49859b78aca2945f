"""Sorting and grouping by whole numbers, for tables that are mostly in order already.

The stream comes a thread at a time. NumPy's stable sort takes such runs as they are, while Polars
encodes every row and starts afresh, which takes several times as long.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.recording.grouping import as_numbers


def order(frame: pl.DataFrame, *by: str) -> NDArray[np.uint32]:
    """The row numbers in the stable order of some columns, which have no nulls."""
    keys: list[NDArray[np.int64]] = []
    room = 0
    for name in by if frame.height else ():
        narrow = as_numbers(frame[name]).to_numpy()
        least = int(narrow.min())
        if (spread := int(narrow.max()) - least + 1) == 1:
            continue
        values = narrow.astype(np.int64)
        # Neighbouring columns share a key for as long as it has room for them.
        if spread <= room:
            keys[-1] *= spread
            keys[-1] += np.subtract(values, least, out=values)
            room //= spread
        else:
            room = 2**62 // spread
            keys.append(np.subtract(values, least, out=values) if room else values)
    return (
        np.lexsort(keys[::-1]).astype(np.uint32)
        if keys
        else np.arange(frame.height, dtype=np.uint32)
    )


def firsts(frame: pl.DataFrame, *by: str) -> pl.Series:
    """Whether each row differs from the one before it in some columns, which have no nulls."""
    differs = np.zeros(frame.height, np.bool_)
    differs[:1] = True
    for name in by:
        values = as_numbers(frame[name]).to_numpy()
        differs[1:] |= values[1:] != values[:-1]
    return pl.Series(differs)


def lasts(frame: pl.DataFrame, *by: str) -> pl.Series:
    return firsts(frame, *by).shift(-1, fill_value=True)
