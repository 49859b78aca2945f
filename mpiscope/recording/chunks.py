"""Rows to files and back.

A commit's few rows go into Arrow files, which cost next to nothing to write. Many rows, and
merged chunks, go into Parquet, where `records` holds differences so that it compresses.
"""

import io
import zlib
from pathlib import Path

import polars as pl

from mpiscope.recording.manifest import Chunk, read_file
from mpiscope.recording.schema import TABLES

# Every stored row says which commit added it, so a snapshot can outlive a merge of its chunks.
COMMIT = "commit"

_RISING = ("seq", "ordinal", "request")


class DamagedError(Exception):
    """A chunk is not what the manifest says."""


def stored_schema(table: str) -> pl.Schema:
    return pl.Schema([*TABLES[table].columns.items(), (COMMIT, pl.Int64())])


def encode(table: str, frame: pl.DataFrame, suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == "arrow":
        frame.write_ipc(buffer, compression="uncompressed")
    else:
        coded = _to_differences(frame) if table == "records" else frame
        coded.write_parquet(buffer, compression="zstd", compression_level=1, statistics=False)
    return buffer.getvalue()


def decode(table: str, chunk: Chunk, data: bytes) -> pl.DataFrame:
    if len(data) != chunk.bytes:
        raise DamagedError(f"it has {len(data)} bytes, not {chunk.bytes}")
    if zlib.crc32(data) != chunk.crc32:
        raise DamagedError("its checksum is wrong")
    parquet = chunk.file.endswith(".parquet")
    try:
        frame = pl.read_parquet(io.BytesIO(data)) if parquet else pl.read_ipc(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DamagedError(f"it does not parse: {error}") from None
    if frame.schema != stored_schema(table) or frame.height != chunk.rows:
        raise DamagedError(f"it does not hold {chunk.rows} rows of the table {table}")
    return _from_differences(frame) if parquet and table == "records" else frame


def load(directory: Path, table: str, chunk: Chunk) -> pl.DataFrame:
    """Read a chunk. Raises FileNotFoundError if it has gone, else DamagedError on any fault."""
    try:
        return decode(table, chunk, read_file(directory / chunk.file))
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
