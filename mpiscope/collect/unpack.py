"""Turns the packed rows of relays into frames with the recording's columns and numbers.

Making a Polars column costs as much as filling it with a thousand values. So each batch is only
checked and renumbered, and one frame is made of all the batches of a commit.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.collect.numbering import RunTranslation, Translation
from mpiscope.protocol.batch import NULLS, PackedArray, PackedRows
from mpiscope.recording.schema import TABLES

Values = NDArray[Any] | list[Any]

_ARRAY_TYPES = {np.dtype(code).str for code in "?bhiqBHIQ"}
_PYTHON_TYPES: dict[str, list[type]] = {"Boolean": [bool], "String": [str], "Float64": [float]}


class BadBatchError(Exception):
    """A relay has sent what no relay of ours would."""


@dataclass(frozen=True, slots=True)
class Rows:
    """Checked rows of one table. A column that they lack is null.

    An array has the values of `NULLS` for null, and may have a single value for all rows.
    """

    height: int
    columns: dict[str, Values]

    def only(self, places: list[int]) -> "Rows":
        def taken(values: Values) -> Values:
            return [values[at] for at in places] if isinstance(values, list) else values[places]

        return Rows(len(places), {name: taken(values) for name, values in self.columns.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """For the journal. Pickling each value of a list takes ten times as long."""
        lists = {name: each for name, each in self.columns.items() if isinstance(each, list)}
        arrays = {name: each for name, each in self.columns.items() if name not in lists}
        return _restore_rows, (self.height, msgspec.msgpack.encode(lists), arrays)


def _restore_rows(height: int, lists: bytes, arrays: dict[str, Values]) -> Rows:
    return Rows(height, msgspec.msgpack.decode(lists) | arrays)


def new_numbers() -> dict[str, Translation | RunTranslation]:
    """For one relay: what leads from its numbers to the recording's, by the name of the column."""
    sites = Translation()
    plain = {"path": Translation(), "member_list": Translation(), "context": Translation(-1)}
    return {**plain, "site": sites, "other_site": sites, "comm": RunTranslation()}


class Unpacker:
    """Checks one relay's rows, and changes the values of the columns in `numbers`."""

    def __init__(self, numbers: dict[str, Translation | RunTranslation]) -> None:
        self.numbers = numbers

    def unpack(self, table: str, part: PackedRows) -> Rows:
        """Raises for rows of which `join` could make no frame."""
        columns: dict[str, Values]
        if part.arrays:
            types = _array_types(table).items()
            columns = {name: self._array(name, part.arrays[name], dtype) for name, dtype in types}
        elif table == "records":
            raise BadBatchError("records must come as arrays")
        else:
            given = part.lists.keys() & TABLES[table].fields.keys()
            columns = {name: self._list(table, name, part.lists[name]) for name in given}
        lengths = set(map(len, columns.values()))
        height = len(columns["start_ns"]) if table == "records" else max(lengths, default=0)
        if lengths - {height} - ({1} if table == "records" else set()):
            raise BadBatchError("its columns differ in length")
        return Rows(height, columns)

    def _list(self, table: str, name: str, values: list[Any]) -> list[Any]:
        if name in self.numbers:
            one = self.numbers[name].one
            shared = {number: number and one(number) for number in set(values)}
            values = list(map(shared.__getitem__, values))
        plain, items = _python_types(table)[name]
        if plain.issuperset(map(type, values)):
            inner = itertools.chain.from_iterable(filter(None, values)) if items else ()
            if items.issuperset(map(type, inner)):
                return values
        dtype = TABLES[table].columns[name]
        return pl.Series(name, values, dtype, strict=False).cast(dtype).to_list()

    def _array(self, name: str, array: PackedArray, dtype: np.dtype[Any]) -> NDArray[Any]:
        if array.dtype not in _ARRAY_TYPES:
            raise BadBatchError(f"the column {name} is not of whole numbers")
        values = np.frombuffer(array.data, array.dtype)
        if name in self.numbers:
            shared = self.numbers[name].many(values)
            values = np.where(values < 0, values, shared) if name == "context" else shared
        if values.dtype == dtype:
            return values
        cast = values.astype(dtype)
        if not (dtype == np.bool_ or np.can_cast(values.dtype, dtype) or (cast == values).all()):
            raise BadBatchError(f"the column {name} has a value that is out of its range")
        return cast


@functools.cache
def _python_types(table: str) -> dict[str, tuple[set[type], set[type]]]:
    """By column, the types of its values and, if those are lists, of their items."""
    types: dict[str, tuple[set[type], set[type]]] = {}
    for name, column in TABLES[table].fields.items():
        plain = {*_PYTHON_TYPES.get(column.dtype, [int]), NoneType}
        types[name] = ({list, NoneType}, plain) if column.is_list else (plain, set())
    return types


@functools.cache
def _array_types(table: str) -> dict[str, np.dtype[Any]]:
    """By column, a type that also holds what stands for null."""
    types = {}
    for name, column in TABLES[table].fields.items():
        if column.is_list or column.dtype in ("String", "Float64"):
            raise BadBatchError(f"{table} cannot come as arrays")
        dtype = np.dtype("?" if column.dtype == "Boolean" else column.dtype.lower())
        types[name] = np.dtype(np.int32) if dtype.kind == "u" and name in NULLS else dtype
    return types


def join(table: str, parts: Sequence[Rows]) -> pl.DataFrame:
    """One frame of them all."""
    return pl.DataFrame(list(join_columns(table, parts, TABLES[table].fields).values()))


def join_columns(
    table: str, parts: Sequence[Rows], names: Iterable[str]
) -> Mapping[str, pl.Series]:
    schema, parts = TABLES[table].columns, [part for part in parts if part.height]

    def column(name: str) -> pl.Series:
        runs = itertools.groupby(parts, lambda part: isinstance(part.columns.get(name), np.ndarray))
        pieces = [
            (_of_arrays if are_arrays else _of_lists)(name, list(run), schema[name])
            for are_arrays, run in runs
        ] or [pl.Series(name, [], schema[name])]
        return pieces[0] if len(pieces) == 1 else pl.concat(pieces, rechunk=True)

    return {name: column(name) for name in names}


def _of_lists(name: str, parts: list[Rows], dtype: pl.DataType) -> pl.Series:
    if not any(name in part.columns for part in parts):
        return _constant(name, None, dtype, sum(part.height for part in parts))
    values: list[Any] = []
    for part in parts:
        values += part.columns.get(name) or [None] * part.height
    if isinstance(dtype, pl.List):
        return _of_nested(name, values, dtype)
    series = pl.Series(name, values, dtype, strict=False)
    return series if series.dtype == dtype else series.cast(dtype, strict=False)


def _of_nested(name: str, values: list[list[Any] | None], dtype: pl.List) -> pl.Series:
    """Polars is slow to make lists one by one, and quick to group their items."""
    lengths = np.array([-1 if each is None else len(each) for each in values])
    flat = list(itertools.chain.from_iterable(filter(None, values)))
    items = pl.DataFrame(
        {
            "row": np.arange(len(values)).repeat(lengths.clip(0)),
            name: pl.Series(flat, dtype=dtype.inner, strict=False),
        }
    )
    filled = items.group_by("row", maintain_order=True).agg(name)[name]
    places = np.where(lengths > 0, (lengths > 0).cumsum() + 1, lengths + 1)
    lists: pl.Series = pl.concat([pl.Series(name, [None, []], dtype), filled])
    return lists.gather(places.astype(np.uint32))


def _of_arrays(name: str, parts: list[Rows], dtype: pl.DataType) -> pl.Series:
    arrays = [np.asarray(part.columns[name]) for part in parts]
    if all(len(each) == 1 and each[0] == arrays[0][0] for each in arrays):
        value = None if (first := arrays[0].item()) == NULLS.get(name) else first
        return _constant(name, value, dtype, sum(part.height for part in parts))
    whole = [
        each if len(each) == part.height else np.broadcast_to(each, part.height)
        for each, part in zip(arrays, parts, strict=True)
    ]
    values = np.concatenate(whole) if len(whole) > 1 else whole[0]
    series = pl.Series(name, values)
    if name in NULLS and (absent := values == NULLS[name]).any():
        series.scatter(np.flatnonzero(absent).astype(np.uint32), None)
    return series if series.dtype == dtype else series.cast(dtype, strict=False)


def _constant(name: str, value: int | None, dtype: pl.DataType, height: int) -> pl.Series:
    # A power of two, so that commits of like size can share a cached column.
    return _cached_constant(name, value, dtype, 1 << (height - 1).bit_length())[:height]


@functools.lru_cache(maxsize=64)
def _cached_constant(name: str, value: int | None, dtype: pl.DataType, height: int) -> pl.Series:
    return pl.Series(name, [value], dtype, strict=False).new_from_index(0, height)
