"""A rank's segment as NumPy arrays. The rank goes on writing to it while we read."""

import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiscope.probe import layout

Array = NDArray[Any]


class BadSegmentError(Exception):
    """The memory is not what this version of the probe writes."""


def dtype_of(kind: str) -> np.dtype[Any]:
    if kind not in layout.STRUCTURES:
        return np.dtype(kind)
    fields = layout.STRUCTURES[kind]
    return np.dtype([(field[0], dtype_of(field[1]), field[2:]) for field in fields])


def copy_of(array: Array) -> Array:
    """In one pass over the bytes. NumPy copies a structured array field by field."""
    return array.view(np.uint8).copy().view(array.dtype)


def _array(memory: mmap.mmap, offset: int, kind: str, count: int) -> Array:
    if offset + count * layout.size_of(kind) > len(memory):
        raise BadSegmentError(f"its {kind} table does not fit in it")
    return np.frombuffer(memory, dtype_of(kind), count, offset)


@dataclass(frozen=True)
class ThreadArea:
    header: Array
    layers: Array
    slots: Array
    ring: Array


class Segment:
    """Takes over the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        try:
            memory = self._map(0, layout.AREAS_OFFSET)
            self.header: Any = _array(memory, 0, "header", 1)[0]
            if (self.header["magic"], self.header["version"]) != (layout.MAGIC, layout.VERSION):
                raise BadSegmentError("it was written by another version of mpiscope")
        except BadSegmentError:
            self.close()
            raise
        self._notes = _array(memory, layout.NOTES_OFFSET, "u1", layout.NOTES_BYTES)
        self._pending = _array(memory, layout.PENDING_OFFSET, "pending", layout.MAX_PENDING)
        self._channels = _array(
            memory, layout.CHANNELS_OFFSET, "channel_counts", layout.MAX_CHANNELS
        )
        # By the header's count of the rows that each has.
        self._check_tables = {
            "faults_used": _array(memory, layout.FAULTS_OFFSET, "fault", layout.MAX_FAULTS),
            "uses_used": _array(memory, layout.USES_OFFSET, "use", layout.MAX_USES),
            "reaches_used": _array(memory, layout.REACHES_OFFSET, "reach", layout.MAX_REACHES),
            "object_sites_used": _array(
                memory, layout.OBJECT_SITES_OFFSET, "object_site", layout.MAX_OBJECT_SITES
            ),
        }
        self._ending = _array(memory, layout.ENDING_OFFSET, "ending", 1)

    def _map(self, offset: int, size: int) -> mmap.mmap:
        if size <= 0 or offset + size > os.fstat(self._descriptor).st_size:
            raise BadSegmentError("it is shorter than its header says")
        return mmap.mmap(self._descriptor, size, offset=offset)

    def area(self, number: int) -> ThreadArea:
        size = int(self.header["area_bytes"])
        if size % layout.PAGE_BYTES:
            raise BadSegmentError("its areas are not whole pages")
        memory = self._map(layout.AREAS_OFFSET + number * size, size)
        header = _array(memory, 0, "thread_area", 1)
        if header["ring_records"][0] == 0:
            raise BadSegmentError("an area has no ring")
        return ThreadArea(
            header,
            _array(memory, layout.LAYERS_OFFSET, "layer_counts", layout.MAX_TOOLS),
            _array(memory, layout.SLOTS_OFFSET, "slot", layout.MAX_SLOTS),
            _array(memory, layout.RING_OFFSET, "record", int(header["ring_records"][0])),
        )

    def notes(self) -> tuple[list[str], int]:
        """The notes that have not been released, and the position after them."""
        head, tail = int(self.header["notes_head"]), int(self.header["notes_tail"])
        if not 0 <= head - tail <= layout.NOTES_BYTES:
            raise BadSegmentError("its notes are longer than their space")
        if head == tail:
            return [], head
        text = copy_ring(self._notes, tail, head).tobytes()
        # Names come from the program as bytes.
        return text.decode(errors="replace").split("\n")[:-1], head

    def release_notes(self, position: int) -> None:
        self.header["notes_tail"] = position

    def pending(self, if_more_than: int = 0) -> Array:
        """Nothing, unless there have ever been more at once."""
        used = int(self.header["pending_used"])
        rows = copy_of(self._pending[: used if used > if_more_than else 0])
        return rows[rows["operation"]["op"] != 0]  # type: ignore[no-any-return]

    def channels(self) -> Array:
        rows = copy_of(self._channels[: self.header["channels_used"]])
        return rows[rows["comm"] != 0]  # type: ignore[no-any-return]

    def check_rows(self) -> list[int]:
        return [int(self.header[used]) for used in self._check_tables]

    def check_tables(self) -> list[Array]:
        """The faults, the uses, the reaches and the sites of objects."""
        return [copy_of(rows[: self.header[used]]) for used, rows in self._check_tables.items()]

    def ending(self) -> Any:
        return copy_of(self._ending)[0]

    def close(self) -> None:
        """The mappings go with the last array that uses them."""
        os.close(self._descriptor)


def copy_ring(ring: Array, first: int, end: int) -> Array:
    """Items `first` to `end`, counted from the ring's start. No more than it holds."""
    data, size = ring.view(np.uint8), ring.dtype.itemsize
    start = first % len(ring)
    stop = start + end - first
    parts = [data[start * size : stop * size], data[: max(stop - len(ring), 0) * size]]
    return np.concatenate(parts).view(ring.dtype)
