"""Turns the packed rows of one relay into frames with the recording's columns and numbers."""

import functools
from typing import Any

import numpy as np
import polars as pl

from mpiscope.collect.numbering import Translation
from mpiscope.protocol.batch import NULLS, PackedArray, PackedRows
from mpiscope.recording.schema import TABLES

_ARRAY_TYPES = {np.dtype(code).str for code in "?bhiqBHIQ"}


class BadBatchError(Exception):
    """A relay has sent what no relay of ours would."""


@functools.lru_cache(maxsize=64)
def _constant_column(name: str, value: int | None, height: int) -> pl.Series:
    """A column of `records` with the same value in each row."""
    return pl.Series(name, [value], TABLES["records"].columns[name]).new_from_index(0, height)


class NodeTables:
    """One relay's numbers, and its part of each table of the present."""

    def __init__(self, number: int = 0) -> None:
        # What the column `node` has in its rows.
        self.number = number
        self.numbers = {name: Translation() for name in ("path", "site", "comm")}
        self.numbers |= {"context": Translation(-1), "other_site": self.numbers["site"]}
        self.latest: dict[str, pl.DataFrame] = {}
        self.reachable = True
        # Those of dead relays whose ranks this one takes over.
        self.predecessors: set[NodeTables] = set()

    def unpack(self, table: str, part: PackedRows) -> pl.DataFrame:
        schema = TABLES[table].columns
        if part.arrays:
            # In records, a single value stands for that value in every row.
            height = len(part.arrays["start_ns"].data) // 8 if table == "records" else None
            return pl.DataFrame(
                [self._array(name, part.arrays[name], schema[name], height) for name in schema]
            )
        if table == "records":
            raise BadBatchError("records must come as arrays")
        given = {
            name: self._list(name, values, schema[name])
            for name, values in part.lists.items()
            if name in schema
        }
        if part.is_delta:
            before = self.latest[table]
            if any(len(series) != before.height for series in given.values()):
                raise BadBatchError("its columns differ in length")
            return pl.DataFrame([given.get(each.name, each) for each in before.get_columns()])
        height = max(map(len, given.values()), default=0)
        if "node" in schema:
            given["node"] = pl.Series("node", [self.number] * height, schema["node"])
        return pl.DataFrame(
            [
                given[name] if name in given else pl.Series(name, [None] * height, dtype)
                for name, dtype in schema.items()
            ]
        )

    def _list(self, name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
        if name in self.numbers:
            values = [number and self.numbers[name].one(number) for number in values]
        series = pl.Series(name, values, dtype, strict=False)
        return series if series.dtype == dtype else series.cast(dtype)

    def _array(
        self, name: str, array: PackedArray, dtype: pl.DataType, height: int | None
    ) -> pl.Series:
        if array.dtype not in _ARRAY_TYPES:
            raise BadBatchError(f"the column {name} is not of whole numbers")
        values = np.frombuffer(array.data, array.dtype)
        if name in self.numbers:
            shared = self.numbers[name].many(values)
            values = np.where(values < 0, values, shared) if name == "context" else shared
        if height is not None and len(values) == 1:
            value = None if int(values[0]) == NULLS.get(name) else int(values[0])
            # A power of two, so that batches of like size can share a cached column.
            return _constant_column(name, value, 1 << (height - 1).bit_length())[:height]
        series = pl.Series(name, values)
        if name in NULLS and (absent := values == NULLS[name]).any():
            series.scatter(np.flatnonzero(absent).astype(np.uint32), None)
        return series if series.dtype == dtype else series.cast(dtype)
