"""What a relay leaves with a rank, so that another can carry on if it is killed.

The rank holds this memory open and hands it over with its segment. Only the hub knows which batches
have arrived, so it keeps each rank's `ReadPosition`. The checkpoint has what is too large for that.
"""

import gzip
import os
import struct
import zlib

import msgspec

from mpiscope._log import survive

# The first byte, which the probe's relay.c reads.
_READ, _NO_SUCCESSOR = b"r", b"x"
# Pages cost nothing until they are written, so the parts lie far apart.
_NOTES, _DEFINITIONS, *_TOTALS = (part << 32 | 8 for part in range(4))
_HEADER = struct.Struct("QI")


class ReadPosition(msgspec.Struct, array_like=True):
    """How far a rank had been read when a batch was sent."""

    areas: list[tuple[int, ...]]
    notes: int
    # How often the totals had been saved, which says which copy of them goes with this.
    totals_version: int
    lost: list[int]
    read_ns: int
    # The sums of suspended time outside MPI and inside it.
    suspended_ns: tuple[int, int] = (0, 0)


class SavedNotes(msgspec.Struct, array_like=True):
    """How far the notes have been read, and the last of each kind that replaces an earlier one."""

    tail: int = 0
    count: int = 0
    definition_bytes: int = 0
    last_lines: list[str] = []
    idle_ns: int = 0
    is_engine: bool = False
    # The id and the value of each cvar's deferred write.
    pending_writes: dict[str, tuple[str, str]] = {}


class DamagedCheckpointError(Exception):
    """The last relay could not write it, or the program has written over it."""


class Checkpoint:
    """Takes over the descriptor. A write that fails costs only the chance of a successor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._definition_bytes = 0
        self._write(0, _READ)

    def forbid_successor(self) -> None:
        """Tells the rank not to start another relay when this one has gone."""
        self._write(0, _NO_SUCCESSOR)

    def save_notes(self, new_definitions: list[str], saved: SavedNotes) -> None:
        """Definitions are compressed, since each communicator adds some for good."""
        if new_definitions:
            data = gzip.compress("".join(f"{line}\n" for line in new_definitions).encode(), 1)
            self._write(_DEFINITIONS + self._definition_bytes, data)
            self._definition_bytes += len(data)
        saved.definition_bytes = self._definition_bytes
        self._put(_NOTES, saved)

    def load_notes(self) -> tuple[list[str], SavedNotes]:
        if not any(os.pread(self._descriptor, _HEADER.size, _NOTES)):
            return [], SavedNotes()
        saved = msgspec.msgpack.decode(self._get(_NOTES), type=SavedNotes)
        self._definition_bytes = saved.definition_bytes
        data = os.pread(self._descriptor, saved.definition_bytes, _DEFINITIONS)
        return gzip.decompress(data).decode().split("\n")[:-1], saved

    def save_totals(self, version: int, areas: list[bytes]) -> None:
        """Two copies do, since a relay begins a full round only when the hub has the last."""
        self._put(_TOTALS[version % 2], areas)

    def load_totals(self, version: int) -> list[bytes]:
        return msgspec.msgpack.decode(self._get(_TOTALS[version % 2]), type=list[bytes])

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, offset: int, data: bytes) -> None:
        # Under a limit on the size of files this fails in every round, so it is no warning.
        with survive("writing a checkpoint", OSError):
            os.pwrite(self._descriptor, data, offset)

    def _put(self, offset: int, value: object) -> None:
        data = msgspec.msgpack.encode(value)
        self._write(offset, _HEADER.pack(len(data), zlib.crc32(data)) + data)

    def _get(self, offset: int) -> bytes:
        header = os.pread(self._descriptor, _HEADER.size, offset)
        size, check = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        data = os.pread(self._descriptor, size, offset + _HEADER.size) if size < 1 << 31 else b""
        if not data or zlib.crc32(data) != check:
            raise DamagedCheckpointError
        return data
