"""What a relay leaves with a rank, so that another can carry on if it is killed.

The rank holds this memory open and hands it over with its segment. Only the hub knows which batches
have arrived, so it keeps each rank's `Mark`, and the ledger keeps what is too large to send along.
"""

import contextlib
import os
import struct
import zlib

import msgspec

# The first byte, which probe/relay.c reads.
_READ, _DISMISSED = b"r", b"x"
# Pages cost nothing until they are written, so the parts lie far apart.
_PRESENT, _DEFINITIONS, *_TOTALS = (part << 32 | 8 for part in range(4))
_HEADER = struct.Struct("QI")


class Mark(msgspec.Struct, array_like=True):
    """How far a rank had been read when a batch was sent."""

    places: list[tuple[int, ...]]
    notes: int
    # The number of whole readings, which says which copy of the totals goes with it.
    readings: int
    lost: list[int]
    looked_ns: int


class Present(msgspec.Struct, array_like=True):
    """Where the notes stand. `lines` are the last of each kind of note that replaces another."""

    tail: int = 0
    notes: int = 0
    definition_bytes: int = 0
    lines: list[str] = []
    idle_ns: int = 0
    is_engine: bool = False


class DamagedLedgerError(Exception):
    """The last relay could not write it, or the program has written over it."""


class Ledger:
    """Takes over the descriptor. A write that fails costs only the chance of a successor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._definition_bytes = 0
        self._write(0, _READ)

    def dismiss(self) -> None:
        """The run is over, so the rank is not to start another relay."""
        self._write(0, _DISMISSED)

    def keep_notes(self, definitions: list[str], present: Present) -> None:
        text = "".join(f"{line}\n" for line in definitions).encode()
        self._write(_DEFINITIONS + self._definition_bytes, text)
        present.definition_bytes = self._definition_bytes = self._definition_bytes + len(text)
        self._put(_PRESENT, present)

    def notes(self) -> tuple[list[str], Present]:
        if not any(os.pread(self._descriptor, _HEADER.size, _PRESENT)):
            return [], Present()
        present = msgspec.msgpack.decode(self._get(_PRESENT), type=Present)
        self._definition_bytes = present.definition_bytes
        text = os.pread(self._descriptor, present.definition_bytes, _DEFINITIONS)
        return text.decode().split("\n")[:-1], present

    def keep_totals(self, readings: int, areas: list[bytes]) -> None:
        """Two copies do, since a relay begins a whole reading only when the hub has the last."""
        self._put(_TOTALS[readings % 2], areas)

    def totals(self, readings: int) -> list[bytes]:
        return msgspec.msgpack.decode(self._get(_TOTALS[readings % 2]), type=list[bytes])

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, offset: int, data: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, data, offset)

    def _put(self, offset: int, value: object) -> None:
        data = msgspec.msgpack.encode(value)
        self._write(offset, _HEADER.pack(len(data), zlib.crc32(data)) + data)

    def _get(self, offset: int) -> bytes:
        header = os.pread(self._descriptor, _HEADER.size, offset)
        size, check = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        data = os.pread(self._descriptor, size, offset + _HEADER.size) if size < 1 << 31 else b""
        if not data or zlib.crc32(data) != check:
            raise DamagedLedgerError
        return data
