"""The sampler, which is C in `probe/sampler/remote`. It runs on a thread of its own, without the
GIL, so that the relay's rounds do not delay it."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from mpiscope import _processes
from mpiscope.probe import files, layout

_CODES = {"u1": "B", "u2": "H", "u4": "I", "i4": "i", "u8": "Q"}
_HEAD = struct.Struct("=" + "".join(_CODES[field[1]] for field in layout.STRUCTURES["message"]))


class Message(NamedTuple):
    """The structure `message` of layout.py, and its data."""

    kind: int
    state: int
    main: int
    size: int
    id: int
    tid: int
    function: int
    context: int
    samples: int
    start_ns: int
    time_ns: int
    data: bytes


@functools.cache
def _library() -> ctypes.CDLL:
    path = str(files.sampler_library())
    library = ctypes.PyDLL(path)
    library.mpiscope_add_process.restype = c_void_p
    library.mpiscope_remove_process.argtypes = (c_void_p,)
    library.mpiscope_ignore_thread.argtypes = (c_void_p, c_int)
    library.mpiscope_take_messages.argtypes = (c_void_p, c_char_p, c_size_t, c_void_p)
    library.mpiscope_take_messages.restype = c_size_t
    with _processes.signals_blocked():
        threading.Thread(target=ctypes.CDLL(path).mpiscope_run_sampler, daemon=True).start()
    return library


def _messages(data: bytes) -> Iterator[Message]:
    end = 0
    while end < len(data):
        head, start = _HEAD.unpack_from(data, end), end + _HEAD.size
        end = start + (head[3] + 7 & ~7)
        yield Message._make((*head, data[start : start + head[3]]))


class SampledProcess:
    """It is sampled until it is closed. The descriptors stay the caller's."""

    def __init__(self, pid: int, segment: int, memory: int | None) -> None:
        memory = -1 if memory is None else memory
        self._handle: int | None = _library().mpiscope_add_process(pid, segment, memory)
        self._lost = c_uint64()
        self._last: list[Message] = []

    @property
    def lost(self) -> int:
        """The samples so far for which there was no room, since nobody took the earlier ones."""
        return self._lost.value

    def wake(self) -> None:
        """The sampler sleeps while all engines are between cells."""
        _library().mpiscope_wake_sampler()

    def take(self) -> list[Message]:
        if self._handle is None:
            messages, self._last = self._last, []
            return messages
        take, size, buffer = _library().mpiscope_take_messages, 0, None
        while buffer is None or size > len(buffer):
            buffer = ctypes.create_string_buffer(2 * size + 8192)
            size = take(self._handle, buffer, len(buffer), ctypes.byref(self._lost))
        return list(_messages(ctypes.string_at(buffer, size)))

    def ignore(self, tid: int) -> None:
        """Stops sampling a thread, unless it calls MPI."""
        if self._handle is not None:
            _library().mpiscope_ignore_thread(self._handle, tid)

    def close(self) -> None:
        """What was not taken yet can still be taken."""
        if self._handle is not None:
            self._last = self.take()
            _library().mpiscope_remove_process(self._handle)
            self._handle = None
