"""Rows to files and back.

A commit's few rows go into Arrow streams, which cost next to nothing to write. Many rows, and
merged chunks, go into Parquet, where `records` holds differences so that it compresses, and
leaves out the columns that have one value, which would take as long to write as any other.
"""

import functools
import io
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
import polars as pl

from mpiscope.recording import unpacking
from mpiscope.recording.manifest import Chunk, read_file
from mpiscope.recording.schema import TABLES

# Every stored row says which commit added it, so a snapshot can outlive a merge of its chunks.
COMMIT = "commit"

_RISING = ("seq", "ordinal", "request")
_TIMES = ("start_ns", "end_ns")
# The key in Parquet's metadata under which the columns left out have their values, as JSON.
_CONSTANTS = "constants"
# The most that the check of headers can charge for an integer.
_CHARGED_BYTES = 32
# A chunk that unpacks to more than this many times its size is not read.
_MOST_EXPANSION = 1024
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
    """A chunk is not what the manifest says."""


@functools.cache
def stored_schema(table: str) -> pl.Schema:
    return pl.Schema([*TABLES[table].columns.items(), (COMMIT, pl.Int64())])


def encode(table: str, frame: pl.DataFrame, suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == "arrow":
        frame.write_ipc_stream(buffer, compression="uncompressed")
        return buffer.getvalue()
    constants: dict[str, object] = {}
    if table == "records":
        frame = _to_differences(frame)
        constants = {c.name: c[0] for c in frame if c.name not in _TIMES and _is_constant(c)}
        frame = pl.DataFrame([column for column in frame if column.name not in constants])
    frame.write_parquet(
        buffer,
        compression="zstd",
        compression_level=1,
        statistics=False,
        row_group_size=1 << 20,
        data_page_size=1 << 24,
        metadata={_CONSTANTS: msgspec.json.encode(constants).decode()} if constants else None,
    )
    return _padded(buffer.getvalue(), frame, len(constants))


def _is_constant(column: pl.Series) -> bool:
    if nulls := column.null_count():
        return nulls == len(column)
    return bool(column[0] == column[-1] and column.min() == column.max())


def _padded(parquet: bytes, frame: pl.DataFrame, constants: int = 0) -> bytes:
    """Rows that are nearly all alike would pass for a decompression bomb. Parquet allows a gap."""
    ceiling = frame.height * (frame.width + constants) * _CHARGED_BYTES
    if ceiling < _MOST_EXPANSION * len(parquet) and all(t.is_integer() for t in frame.dtypes):
        return parquet
    needed = max(
        unpacking.unpacked_bytes(parquet, frame.height, parquet=True),
        _text_bytes(frame),
        _restored_bytes(frame.height, frame.width + constants),
    )
    gap = bytes(max(needed // _MOST_EXPANSION + 1 - len(parquet), 0))
    footer = unpacking.parquet_footer_start(parquet)
    return parquet[:footer] + gap + parquet[footer:] if gap else parquet


def _restored_bytes(rows: int, columns: int) -> int:
    return rows * columns * 8


def _text_bytes(frame: pl.DataFrame) -> int:
    """Rows can share one long string in a file, and no longer do once they are used."""
    columns = [c.explode() if c.dtype == pl.List(pl.String) else c for c in frame.iter_columns()]
    lengths = [c.str.len_bytes().cast(pl.Int64) for c in columns if c.dtype == pl.String]
    return sum(int(each.sum()) for each in lengths)


def decode(table: str, chunk: Chunk, data: bytes) -> pl.DataFrame:
    """Trusts nothing: whoever made the file also made its checksum."""
    if len(data) != chunk.bytes:
        raise DamagedError(f"it has {len(data)} bytes, not {chunk.bytes}")
    if zlib.crc32(data) != chunk.crc32:
        raise DamagedError("its checksum is wrong")
    parquet = chunk.file.endswith(".parquet")
    try:
        _check_expansion(unpacking.unpacked_bytes(data, chunk.rows, parquet), data)
        frame = _parse(table, data, parquet)
    except unpacking.HeaderError as error:
        raise DamagedError(str(error)) from None
    except _PARSE_ERRORS as error:
        raise DamagedError(f"it does not parse: {error}") from None
    if frame.height != chunk.rows:
        raise DamagedError(f"it has not {chunk.rows} rows")
    if not parquet:
        return frame
    _check_expansion(_text_bytes(frame), data)
    return _from_differences(frame) if table == "records" else frame


def _check_expansion(unpacked_bytes: int, data: bytes) -> None:
    if unpacked_bytes > _MOST_EXPANSION * len(data):
        raise DamagedError(f"it unpacks to over {_MOST_EXPANSION:,} times its size")


def _parse(table: str, data: bytes, parquet: bool) -> pl.DataFrame:
    # From memory: Polars would take a path for a glob or a URL.
    schema = stored_schema(table)
    if not parquet:
        frame = pl.read_ipc_stream(io.BytesIO(data))
        _check_schema(table, frame.schema.items(), schema.items())
        return frame
    constants = _constants(data) if table == "records" else {}
    # Before any value is read, because the size of one depends on its type.
    stored = [(name, dtype) for name, dtype in schema.items() if name not in constants]
    _check_schema(table, pl.read_parquet_schema(io.BytesIO(data)).items(), stored)
    frame = pl.read_parquet(io.BytesIO(data))
    if not constants:
        return frame
    _check_expansion(_restored_bytes(frame.height, len(schema)), data)
    return pl.DataFrame(
        [
            pl.Series(name, [constants[name]], dtype).new_from_index(0, frame.height)
            if name in constants
            else frame[name]
            for name, dtype in schema.items()
        ]
    )


def _constants(data: bytes) -> dict[str, int | None]:
    text = pl.read_parquet_metadata(io.BytesIO(data)).get(_CONSTANTS, "{}")
    return msgspec.json.decode(text, type=dict[str, int | None])


def _check_schema(table: str, found: Iterable[object], expected: Iterable[object]) -> None:
    if list(found) != list(expected):
        raise DamagedError(f"it has not the columns of the table {table}")


def load(directory: Path, table: str, chunk: Chunk) -> pl.DataFrame:
    """Read a chunk. Raises FileNotFoundError if it has gone, else DamagedError on any fault."""
    try:
        return decode(table, chunk, read_file(directory / chunk.file, chunk.bytes))
    except FileNotFoundError:
        raise
    except OSError as error:
        raise DamagedError(f"it cannot be read: {error.strerror}") from None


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
    end = _running_sum(coded["start_ns"] + coded["end_ns"]).alias("end_ns")
    start = (end - coded["end_ns"].forward_fill()).alias("start_ns")
    rising = (coded[name] for name in _RISING if coded[name].null_count() < coded.height)
    # Multiplying by 0 keeps the nulls.
    sums = [_running_sum(c) + c * 0 if c.has_nulls() else _running_sum(c) for c in rising]
    return coded.with_columns(*sums, start, end)


def _running_sum(column: pl.Series) -> pl.Series:
    """Nulls count as 0. NumPy takes a sixth of Polars' time for this."""
    return pl.Series(column.name, column.fill_null(0).to_numpy().cumsum())
