"""Encoding rows as the bytes of a chunk, and decoding them.

A commit's few rows go into Arrow streams, which cost next to nothing to write. Many rows, and
merged chunks, go into Parquet, where `records` holds differences so that it compresses, and
leaves out the columns that have one value, which would take as long to write as any other.
"""

import io
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.recording.manifest import Chunk, read_file
from mpiscope.recording.schema import TABLES
from mpiscope.recording.table import COMMIT

_RISING = ("seq", "ordinal", "request")
_TIMES = ("start_ns", "end_ns")
# The key in Parquet's metadata under which the columns left out have their values, as JSON.
_CONSTANTS = "constants"
# The key under which a relay's chunk has its calls summed up by thread, in these columns.
_CALLS = "calls"
_CALL_SUMS = ("generation", "rank", "thread", "repeats", "start_ns", "end_ns")
# A chunk that unpacks to more than this many times its size is not read.
_MOST_EXPANSION = 1024
_VALUE_BYTES = 8
# Format 1 lets a reader also count Parquet's pages, which come to less than this many times more.
_PADDING_FACTOR = 5
# The last three come of a constant that is no number of its column's type.
_PARSE_ERRORS = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    OSError,
    msgspec.DecodeError,
    TypeError,
    OverflowError,
)


class DamagedError(Exception):
    """A chunk is not what the manifest says, or not what its table's definition says."""


def with_commit(frame: pl.DataFrame, version: int) -> pl.DataFrame:
    """The rows as they are stored, with the commit that adds them."""
    return frame.hstack([_constant(COMMIT, version, pl.Int64(), frame.height)])


def without_commit(stored: pl.DataFrame) -> pl.DataFrame:
    """Unlike `drop`, this plans no query."""
    frame = stored.clone()
    frame.drop_in_place(COMMIT)
    return frame


def conform(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """The frame in these columns and types. A column that it lacks is null."""
    # `frame.schema` would take several times as long.
    if frame.columns == schema.names() and frame.dtypes == schema.dtypes():
        return frame
    return _completed(frame, schema, {}).cast(schema)


def calls_by_thread(records: pl.DataFrame) -> pl.DataFrame:
    """A row that stands for each thread's records, as far as `drops` would count them."""
    sums = pl.sum("repeats"), pl.min("start_ns"), pl.max("end_ns")
    return records.group_by(_CALL_SUMS[:3], maintain_order=True).agg(sums)


def encode(
    table: str, frame: pl.DataFrame, suffix: str, calls: pl.DataFrame | None = None
) -> bytes:
    """`calls` are from `calls_by_thread`."""
    buffer = io.BytesIO()
    if suffix == "arrow":
        frame.write_ipc_stream(buffer, compression="uncompressed")
        return buffer.getvalue()
    constants: dict[str, object] = {}
    if table == "records":
        frame = _to_differences(frame)
        constants = {c.name: c[0] for c in frame if c.name not in _TIMES and _is_constant(c)}
        frame = pl.DataFrame([column for column in frame if column.name not in constants])
    metadata = {_CONSTANTS: constants, _CALLS: None if calls is None else calls.rows()}
    frame.write_parquet(
        buffer,
        compression="zstd",
        compression_level=1,
        statistics=False,
        row_group_size=1 << 20,
        data_page_size=1 << 24,
        metadata={key: msgspec.json.encode(each).decode() for key, each in metadata.items() if each}
        or None,
    )
    restored_bytes = frame.height * (frame.width + len(constants)) * _VALUE_BYTES
    unpacked_bytes = max(_PADDING_FACTOR * _unpacked_bytes(frame), restored_bytes)
    return _padded(buffer.getvalue(), unpacked_bytes // _MOST_EXPANSION + 1)


def _is_constant(column: pl.Series) -> bool:
    if nulls := column.null_count():
        return nulls == len(column)
    return bool(column[0] == column[-1] and column.min() == column.max())


def _padded(parquet: bytes, least_bytes: int) -> bytes:
    """Rows that are nearly all alike would pass for a decompression bomb. Parquet allows a gap."""
    if len(parquet) >= least_bytes:
        return parquet
    # The file ends with its footer, the footer's length and "PAR1".
    footer = len(parquet) - 8 - int.from_bytes(parquet[-8:-4], "little")
    return parquet[:footer] + bytes(least_bytes - len(parquet)) + parquet[footer:]


def _unpacked_bytes(frame: pl.DataFrame) -> int:
    """Rows can share one long string in a file, and no longer do once they are used."""
    columns = [c.explode() if c.dtype == pl.List else c for c in frame.iter_columns()]
    lengths = [c.str.len_bytes().cast(pl.Int64) for c in columns if c.dtype == pl.String]
    return max(sum(map(len, columns)) * _VALUE_BYTES, sum(int(each.sum()) for each in lengths))


def load(directory: Path, table: str, chunk: Chunk) -> pl.DataFrame:
    """Reads a chunk. Raises FileNotFoundError if it has gone, else DamagedError on any fault."""
    return decode(table, chunk, _read(directory, chunk))


def load_calls(directory: Path, chunk: Chunk) -> pl.DataFrame:
    """The `calls_by_thread` of a relay's chunk, without decoding its rows. Raises as `load`."""
    _check_bytes(chunk, data := _read(directory, chunk))
    schema = {name: TABLES["records"].columns[name] for name in _CALL_SUMS}
    try:
        text = pl.read_parquet_metadata(io.BytesIO(data)).get(_CALLS, "")
        return pl.DataFrame(msgspec.json.decode(text, type=list[list[int]]), schema, orient="row")
    except _PARSE_ERRORS as error:
        raise DamagedError(f"it does not parse: {error}") from None


def _read(directory: Path, chunk: Chunk) -> bytes:
    try:
        return read_file(directory / chunk.file, chunk.bytes)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise DamagedError(f"it cannot be read: {error.strerror}") from None


def _check_bytes(chunk: Chunk, data: bytes) -> None:
    """The checksum only shows accidents: whoever forges a file also makes its checksum."""
    if len(data) != chunk.bytes:
        raise DamagedError(f"it has {len(data)} bytes, not {chunk.bytes}")
    if zlib.crc32(data) != chunk.crc32:
        raise DamagedError("its checksum is wrong")


def decode(table: str, chunk: Chunk, data: bytes) -> pl.DataFrame:
    """The chunk's rows in the table's stored columns, which are found by name."""
    _check_bytes(chunk, data)
    is_parquet = chunk.file.endswith(".parquet")
    try:
        # From memory: Polars would take a path for a glob or a URL.
        frame = (_parse_parquet if is_parquet else _parse_arrow)(table, chunk.rows, data)
    except _PARSE_ERRORS as error:
        raise DamagedError(f"it does not parse: {error}") from None
    for column, values in zip(TABLES[table].fields.values(), frame.get_columns(), strict=False):
        if column.required and values.null_count() == chunk.rows > 0:
            raise DamagedError(f"its column {values.name} has no values")
    return _from_differences(frame) if is_parquet and table == "records" else frame


def _parse_arrow(table: str, rows: int, data: bytes) -> pl.DataFrame:
    frame = pl.read_ipc_stream(io.BytesIO(data))
    _check_layout(table, frame.schema, {}, rows, data)
    _check_rows(frame.height, rows)
    return conform(frame, TABLES[table].stored_columns)


def _parse_parquet(table: str, rows: int, data: bytes) -> pl.DataFrame:
    schema = TABLES[table].stored_columns
    metadata = pl.read_parquet_metadata(io.BytesIO(data)) if table == "records" else {}
    constants = msgspec.json.decode(metadata.get(_CONSTANTS, "{}"), type=dict[str, int | None])
    # What the footer alone tells is checked before any value is read.
    scan = pl.scan_parquet(io.BytesIO(data))
    _check_layout(table, found := scan.collect_schema(), constants, rows, data)
    _check_rows(scan.select(pl.len()).collect().item(), rows)
    frame = scan.select(name for name in schema if name in found).collect(engine="in-memory")
    _check_rows(frame.height, rows)
    _check_expansion(_unpacked_bytes(frame), data)
    return _completed(frame, schema, constants)


def _check_layout(
    table: str, found: pl.Schema, constants: Collection[str], rows: int, data: bytes
) -> None:
    """Checks the columns that a chunk has, and the room that they need. Others are ignored."""
    schema, fields = TABLES[table].stored_columns, TABLES[table].fields
    for name, dtype in schema.items():
        if name in found and found[name] != dtype:
            raise DamagedError(f"its column {name} is not of the type {dtype}")
    absent = [name for name in schema if name not in found and name not in constants]
    if needed := [name for name in absent if name == COMMIT or not fields[name].optional]:
        raise DamagedError(f"it lacks the column {needed[0]}")
    _check_expansion(rows * (len(schema) - len(absent)) * _VALUE_BYTES, data)


def _check_rows(found: int, rows: int) -> None:
    if found != rows:
        raise DamagedError(f"it has not {rows} rows")


def _check_expansion(unpacked_bytes: int, data: bytes) -> None:
    if unpacked_bytes > _MOST_EXPANSION * len(data):
        raise DamagedError(f"it unpacks to over {_MOST_EXPANSION:,} times its size")


def _completed(
    frame: pl.DataFrame, schema: pl.Schema, constants: Mapping[str, int | None]
) -> pl.DataFrame:
    """The columns of `schema`. Each that the frame lacks holds its constant, or else null."""
    given = {column.name: column for column in frame.get_columns()}
    for name in schema.keys() - given.keys():
        given[name] = _constant(name, constants.get(name), schema[name], frame.height)
    return pl.DataFrame([given[name] for name in schema])


def _constant(name: str, value: int | None, dtype: pl.DataType, rows: int) -> pl.Series:
    return pl.Series(name, [value], dtype).new_from_index(0, rows)


def _to_differences(records: pl.DataFrame) -> pl.DataFrame:
    start, end = pl.col("start_ns"), pl.col("end_ns")
    # The rows of one call share its times, and nulls cost a bit each.
    fresh = start.ne_missing(start.shift()) | end.ne_missing(end.shift())
    rising = [name for name in _RISING if records[name].null_count() < records.height]
    return records.with_columns(
        *(pl.col(name) - pl.col(name).forward_fill().shift().fill_null(0) for name in rising),
        start_ns=pl.when(fresh).then(start - end.shift(fill_value=0)),
        end_ns=pl.when(fresh).then(end - start),
    )


def _from_differences(coded: pl.DataFrame) -> pl.DataFrame:
    """NumPy takes a sixth of Polars' time for a running sum."""
    fresh = coded["end_ns"].is_not_null()
    pauses, lengths = (_filled(coded[name].filter(fresh)) for name in _TIMES)
    ends = (pauses + lengths).cumsum()
    calls = fresh.to_numpy().cumsum() - 1
    columns = {column.name: column for column in coded.get_columns()}
    for name, values in zip(_TIMES, (ends - lengths, ends), strict=True):
        columns[name] = pl.Series(name, values.take(calls))
    for name in _RISING:
        if (column := columns[name]).null_count() < coded.height:
            sums = pl.Series(name, _filled(column).cumsum())
            columns[name] = (
                sums.zip_with(column.is_not_null(), column) if column.has_nulls() else sums
            )
    return pl.DataFrame(list(columns.values()))


def _filled(column: pl.Series) -> NDArray[np.int64]:
    """Nulls count as 0. Unlike `fill_null`, this plans no query."""
    if column.has_nulls():
        column = column.zip_with(column.is_not_null(), pl.Series([0], dtype=column.dtype))
    return column.to_numpy()
