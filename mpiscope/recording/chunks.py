"""Rows to files and back.

A commit's few rows go into Arrow streams, which cost next to nothing to write. Many rows, and
merged chunks, go into Parquet, where `records` holds differences so that it compresses.
"""

import io
import zlib
from pathlib import Path

import polars as pl

from mpiscope.recording import unpacking
from mpiscope.recording.manifest import Chunk, read_file
from mpiscope.recording.schema import TABLES

# Every stored row says which commit added it, so a snapshot can outlive a merge of its chunks.
COMMIT = "commit"

_RISING = ("seq", "ordinal", "request")
# A chunk that unpacks to more than this many times its size is not read.
_MOST_EXPANSION = 1024


class DamagedError(Exception):
    """A chunk is not what the manifest says."""


def stored_schema(table: str) -> pl.Schema:
    return pl.Schema([*TABLES[table].columns.items(), (COMMIT, pl.Int64())])


def encode(table: str, frame: pl.DataFrame, suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == "arrow":
        frame.write_ipc_stream(buffer, compression="uncompressed")
        return buffer.getvalue()
    coded = _to_differences(frame) if table == "records" else frame
    coded.write_parquet(buffer, compression="zstd", compression_level=1, statistics=False)
    return _padded(buffer.getvalue(), coded)


def _padded(parquet: bytes, frame: pl.DataFrame) -> bytes:
    """Rows that are nearly all alike would pass for a decompression bomb. Parquet allows a gap."""
    needed = max(unpacking.unpacked_bytes(parquet, frame.height, parquet=True), _text_bytes(frame))
    gap = bytes(max(needed // _MOST_EXPANSION + 1 - len(parquet), 0))
    footer = unpacking.parquet_footer_start(parquet)
    return parquet[:footer] + gap + parquet[footer:] if gap else parquet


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
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DamagedError(f"it does not parse: {error}") from None
    if frame.height != chunk.rows:
        raise DamagedError(f"it has not {chunk.rows} rows")
    if parquet:
        _check_expansion(_text_bytes(frame), data)
    return _from_differences(frame) if parquet and table == "records" else frame


def _check_expansion(unpacked_bytes: int, data: bytes) -> None:
    if unpacked_bytes > _MOST_EXPANSION * len(data):
        raise DamagedError(f"it unpacks to over {_MOST_EXPANSION:,} times its size")


def _parse(table: str, data: bytes, parquet: bool) -> pl.DataFrame:
    # From memory: Polars would take a path for a glob or a URL.
    if parquet:
        # Before any value is read, because the size of one depends on its type.
        _check_schema(table, pl.Schema(pl.read_parquet_schema(io.BytesIO(data))))
        return pl.read_parquet(io.BytesIO(data))
    frame = pl.read_ipc_stream(io.BytesIO(data))
    _check_schema(table, frame.schema)
    return frame


def _check_schema(table: str, schema: pl.Schema) -> None:
    if schema != stored_schema(table):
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
    return records.with_columns(
        *(pl.col(name) - pl.col(name).forward_fill().shift().fill_null(0) for name in _RISING),
        start_ns=pl.when(fresh).then(start - end.shift(fill_value=0)),
        end_ns=pl.when(fresh).then(end - start),
    )


def _from_differences(coded: pl.DataFrame) -> pl.DataFrame:
    gap, duration = pl.col("start_ns"), pl.col("end_ns")
    return coded.with_columns(
        pl.col(_RISING).cum_sum(),
        start_ns=duration.forward_fill(),
        end_ns=(gap + duration).fill_null(0).cum_sum(),
    ).with_columns(start_ns=pl.col("end_ns") - pl.col("start_ns"))
