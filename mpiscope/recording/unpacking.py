"""How much memory a chunk asks for, read from its headers before Polars is given it.

Polars allocates whatever a header claims, and aborts the process if that is too much. So a few
crafted bytes in someone else's recording could take the notebook down, or the node.
"""

import struct
from typing import Any

_VALUE_BYTES = 8
_MOST_FIELDS = 256
_DEEPEST = 8
# Parquet's DELTA_BYTE_ARRAY: each string may repeat the last, so that no header bounds them.
_PREFIX_ENCODING = 7
# Kinds of Arrow's messages.
_SCHEMA, _BATCH = 1, 3


class HeaderError(Exception):
    """The headers contradict each other or the file, or use what no recording does."""


def unpacked_bytes(data: bytes, rows: int, parquet: bool) -> int:
    """About what reading `data` takes. Raises HeaderError unless it claims to hold `rows` rows."""
    try:
        return _parquet_bytes(data, rows) if parquet else _arrow_bytes(data, rows)
    except (LookupError, TypeError, ValueError, AttributeError, struct.error):
        raise HeaderError("its headers are malformed") from None


def parquet_footer_start(data: bytes) -> int:
    return len(data) - 8 - int.from_bytes(data[-8:-4], "little")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise HeaderError(otherwise)


def _parquet_bytes(data: bytes, rows: int) -> int:
    """The numbers are those of the fields in Parquet's FileMetaData and PageHeader."""
    footer_start = parquet_footer_start(data)
    _require(data[-4:] == b"PAR1" and footer_start >= 4, "it is no Parquet file")
    footer = _Thrift(data, footer_start).record()
    schema, claimed, groups = footer[2], footer[3], footer[4]
    _require(len(schema) <= _MOST_FIELDS, "it has too many columns")
    counts = [group[3] for group in groups]
    _require(claimed == rows == sum(map(abs, counts)) == sum(counts), f"it has not {rows} rows")
    total, end = 0, 4
    for group in groups:
        for column in group[1]:
            _require(1 not in column, "it names another file")
            values, length, start = column[3][5], column[3][7], column[3].get(11, column[3][9])
            _require(end <= start <= start + length <= footer_start, "its columns overlap")
            pages, end = _Thrift(data, start), start + length
            paged = 0
            while pages.offset < end:
                header = pages.record()
                # A dictionary, or a data page of either version.
                [(count, encoding)] = [
                    (header[kind][1], header[kind][field])
                    for kind, field in ((7, 2), (5, 2), (8, 4))
                    if kind in header
                ]
                _require(min(header[2], header[3], count) >= 0, "a page has a negative size")
                _require(encoding != _PREFIX_ENCODING, "it has an encoding that is not allowed")
                pages.offset += header[3]
                total += header[2]
                paged += count
            _require(0 <= values <= paged, "its pages lack values")
            total += _VALUE_BYTES * max(paged, group[3])
    return total


class _Thrift:
    """Reads Thrift's compact protocol. A record is a dict by field number; text is skipped."""

    def __init__(self, data: bytes, offset: int) -> None:
        self._data = data
        self.offset = offset

    def record(self, depth: int = 0) -> dict[int, Any]:
        fields: dict[int, Any] = {}
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._value(4, depth)
            _require(number not in fields, "a header repeats a field")
            fields[number] = None if head & 15 in (1, 2) else self._value(head & 15, depth)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (4, 5, 6):
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind in (1, 2, 3, 7, 8):
            length = self._varint() if kind == 8 else 8 if kind == 7 else 1
            self.offset += length
            return None
        _require(kind in (9, 12) and depth < _DEEPEST, "its headers are malformed")
        if kind == 12:
            return self.record(depth + 1)
        head = self._byte()
        count = self._varint() if head >> 4 == 15 else head >> 4
        _require(count <= len(self._data) - self.offset, "a header runs past its end")
        return [self._value(head & 15, depth + 1) for _ in range(count)]

    def _byte(self) -> int:
        self.offset += 1
        return self._data[self.offset - 1]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise HeaderError("a header's number has no end")


def _arrow_bytes(data: bytes, rows: int) -> int:
    """A schema, then batches. The numbers are those of the fields in Message and RecordBatch."""
    total = claimed = start = 0
    while True:
        marker, header_bytes = struct.unpack_from("<iI", data, start)
        _require(marker == -1, "it is no Arrow stream")
        if header_bytes == 0:
            break
        message = _follow(data, start + 8)
        kind, body_bytes = _number(data, message, 1, "<B"), _number(data, message, 3)
        header = _follow(data, _field(data, message, 2))
        if start == 0:
            _require(kind == _SCHEMA and body_bytes == 0, "it has no schema")
            _require(len(_vector(data, header, 1, "<I")) <= _MOST_FIELDS, "it has too many columns")
        else:
            _require(kind == _BATCH, "it holds more than batches of rows")
            claimed += _number(data, header, 0)
            total += _batch_bytes(data, header, body_bytes)
        start += 8 + header_bytes + body_bytes
        _require(start < len(data), "a header runs past its end")
    _require(claimed == rows, f"it has not {rows} rows")
    return total


def _batch_bytes(data: bytes, batch: int, body_bytes: int) -> int:
    _require(_field(data, batch, 3) is None, "it is compressed")
    columns, buffers = _vector(data, batch, 1, "<QQ"), _vector(data, batch, 2, "<QQ")
    _require(all(count <= 8 * body_bytes for count, _ in columns), "a column is too long for it")
    _require(all(at + size <= body_bytes for at, size in buffers), "a buffer lies outside it")
    _require(sum(map(sum, _vector(data, batch, 4, "<Q"))) <= len(buffers), "it lacks buffers")
    return sum(size for _, size in buffers)


def _follow(data: bytes, position: Any) -> int:
    """Where a FlatBuffers offset leads."""
    return int(position + struct.unpack_from("<I", data, position)[0])


def _field(data: bytes, table: int, number: int) -> int | None:
    """Where a FlatBuffers table keeps a field, if it has it."""
    index = table - struct.unpack_from("<i", data, table)[0]
    _require(index >= 0, "its headers are malformed")
    if 6 + 2 * number > struct.unpack_from("<H", data, index)[0]:
        return None
    offset: int = struct.unpack_from("<H", data, index + 4 + 2 * number)[0]
    return table + offset if offset else None


def _number(data: bytes, table: int, number: int, item: str = "<Q") -> int:
    position = _field(data, table, number)
    return 0 if position is None else int(struct.unpack_from(item, data, position)[0])


def _vector(data: bytes, table: int, number: int, item: str) -> list[tuple[int, ...]]:
    if (position := _field(data, table, number)) is None:
        return []
    start = _follow(data, position) + 4
    end = start + struct.unpack_from("<I", data, start - 4)[0] * struct.calcsize(item)
    _require(end <= len(data), "a header runs past its end")
    return list(struct.iter_unpack(item, data[start:end]))
