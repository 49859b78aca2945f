"""Native stacks, from the libdw of elfutils that comes with pystack.

pystack itself unwinds only Python processes. Given any other, it runs that program with --version.
"""

import ctypes
import os
import zlib
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import pystack._pystack

_MOST_FRAMES = 2048
_MOST_FRAME_BYTES = 1 << 20
# DWARF's numbers for the stack pointer, and for the registers that a call preserves.
_STACK_POINTER, *_PRESERVED = {"aarch64": (31, *range(19, 30))}.get(
    os.uname().machine, (7, 3, 6, 12, 13, 14, 15)
)
_GO_ON, _ABORT = 0, 1
_OnFrame = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)

# A library's handle also finds the symbols of those that it is linked to.
_libdw = ctypes.CDLL(pystack._pystack.__file__)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((f"dwfl_{name}", _libdw))


_begin = _function("begin", c_void_p, c_void_p)
_report = _function("linux_proc_report", c_int, c_void_p, c_int)
_report_end = _function("report_end", c_int, c_void_p, c_void_p, c_void_p)
_attach = _function("linux_proc_attach", c_int, c_void_p, c_int, c_bool)
_each_frame = _function("getthread_frames", c_int, c_void_p, c_int, _OnFrame, c_void_p)
_pc = _function("frame_pc", c_bool, c_void_p, POINTER(c_uint64), POINTER(c_bool))
_register = _function("frame_reg", c_int, c_void_p, c_uint, POINTER(c_uint64))
_module_at = _function("addrmodule", c_void_p, c_void_p, c_uint64)
_module_name = _function("module_info", c_char_p, *[c_void_p] * 8)
_module_elf = _function("module_getelf", c_void_p, c_void_p, POINTER(c_uint64))
_CALLBACKS = (c_void_p * 4)(
    ctypes.cast(_libdw.dwfl_linux_proc_find_elf, c_void_p),
    ctypes.cast(_libdw.dwfl_build_id_find_debuginfo, c_void_p),
)


class Unwound(NamedTuple):
    """A return address as an offset in its binary, and a checksum of its frame's variables."""

    binary: str
    offset: int
    checksum: int


class Unwinder:
    """For one process, whose threads the caller stops. Raises OSError if that cannot be read."""

    def __init__(self, pid: int, memory_fd: int) -> None:
        self._memory_fd = memory_fd
        self._dwfl = _begin(_CALLBACKS)
        if (
            _report(self._dwfl, pid)
            or _report_end(self._dwfl, None, None)
            or _attach(self._dwfl, pid, True)
        ):
            raise OSError("libdw cannot read the process")

    def stack(self, tid: int) -> list[Unwound]:
        """Outermost first."""
        frames: list[tuple[int, int, list[int]]] = []

        def take(frame: int, _: int) -> int:
            pc, is_next_to_run = c_uint64(), c_bool()
            if not _pc(frame, byref(pc), byref(is_next_to_run)):
                return _ABORT
            pointer, *preserved = (_value(frame, n) for n in (_STACK_POINTER, *_PRESERVED))
            frames.append((pc.value + is_next_to_run.value, pointer, preserved))
            return _GO_ON if len(frames) < _MOST_FRAMES else _ABORT

        # It also reports an error at the regular end of some stacks.
        _each_frame(self._dwfl, tid, _OnFrame(take), None)
        stack, end = [], 0
        for address, start, preserved in reversed(frames):
            size = end - start if start and 0 < end - start <= _MOST_FRAME_BYTES else 0
            variables = os.pread(self._memory_fd, size, start) + repr([address, preserved]).encode()
            stack.append(Unwound(*self._locate(address), zlib.crc32(variables)))
            end = start
        return stack

    def _locate(self, address: int) -> tuple[str, int]:
        if not (module := _module_at(self._dwfl, address - 1)):
            return "", 0
        bias = c_uint64()
        name = _module_name(module, *[None] * 7).decode(errors="replace")
        return name, address - bias.value if _module_elf(module, byref(bias)) else 0


def _value(frame: int, register: int) -> int:
    value = c_uint64()
    return value.value if _register(frame, register, byref(value)) == 0 else 0
