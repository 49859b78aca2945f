"""The MPI library of this process, and calls to its MPI_T functions."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable
from ctypes import byref, c_int
from typing import Any, TypeVar

from mpiscope.mpit import _abi
from mpiscope.mpit._errors import (
    InvalidValueError,
    NotSupportedError,
    UnknownNameError,
    from_code,
    unknown_name,
)
from mpiscope.recording.codes import THREAD_LEVELS

T = TypeVar("T")

# MPI_MAX_LIBRARY_VERSION_STRING in the ABI where it is largest.
_VERSION_BYTES = 8192
# What an index that is not in use raises. Open MPI answers MPI_T_ERR_INVALID for some.
_UNUSED_INDEX = (UnknownNameError, InvalidValueError)


class Library:
    """An MPI library, whose functions are called with the GIL held.

    The calls are short and local. Holding it keeps Python's threads apart in libraries whose MPI_T
    has no lock, and each release could cost a switch interval.
    """

    def __init__(self, path: str) -> None:
        self.c = ctypes.PyDLL(path)
        version = ctypes.create_string_buffer(_VERSION_BYTES)
        self.c.PMPI_Get_library_version(version, byref(c_int()))
        self.version = version.value.decode(errors="replace")
        self.abi = self._find_abi()
        self.vendor = _abi.vendor_of(self.version, self.abi.name)
        self.handles = {
            name: ctypes.addressof(ctypes.c_char.in_dll(self.c, at)) if isinstance(at, str) else at
            for name, at in self.abi.handles_of(self.vendor).items()
        }
        self._datatypes = {self.handles[name]: name for name in _abi.DATATYPES}
        # In a watched process, the probe's core, which keeps what tools have added to MPI_T.
        self.registry: ctypes.PyDLL | None = None
        self._pid = 0
        self.is_ready = False

    def _find_abi(self) -> _abi.Abi:
        major = c_int(-1)
        if hasattr(self.c, "PMPI_Abi_get_version"):
            self.c.PMPI_Abi_get_version(byref(major), byref(c_int()))
        if major.value > 0:
            return _abi.STANDARD
        # The search goes on in the libraries that this one needs, such as Open MPI 6's libopen_mpi.
        return _abi.OPENMPI if hasattr(self.c, "ompi_mpi_comm_self") else _abi.MPICH

    def use_registry(self, probe_path: str) -> None:
        """From now on call the probe's functions, which list what tools have added too."""
        self.registry = ctypes.PyDLL(probe_path)
        self.registry.mpiscope_T_provider.restype = ctypes.c_char_p

    def function(self, name: str) -> Any:
        """MPI_T_`name`, or None if the library lacks it."""
        if self.registry:
            return getattr(self.registry, f"mpiscope_T_{name}", None)
        return getattr(self.c, f"MPI_T_{name}", None)

    def call(self, name: str, *args: object, on: str = "") -> None:
        function = self.function(name)
        if function is None:
            raise NotSupportedError(f"This {self.vendor} has no MPI_T_{name}.")
        if result := function(*args):
            raise from_code(f"MPI_T_{name}", on, self.abi.errors.get(result, result))

    def count(self, kind: str) -> int:
        number = c_int()
        if self.function(f"{kind}_get_num"):
            self.call(f"{kind}_get_num", byref(number))
        return number.value

    def describe_each(
        self, indices: Iterable[int], describe: Callable[["Library", int], T]
    ) -> list[T]:
        """Describes the item at each index, and skips the indices that are no longer in use."""
        found = []
        for index in indices:
            with contextlib.suppress(*_UNUSED_INDEX):
                found.append(describe(self, index))
        return found

    def listed(self, kind: str, describe: Callable[["Library", int], T]) -> list[T]:
        return self.describe_each(range(self.count(kind)), describe)

    def find(self, kind: str, name: str, describe: Callable[["Library", int], T]) -> T:
        if not isinstance(name, str):
            raise TypeError(f"The name of a {kind} is a string, not {name!r}.")
        index = c_int()
        with contextlib.suppress(*_UNUSED_INDEX, NotSupportedError):
            if "\0" not in name:
                self.call(f"{kind}_get_index", name.encode(errors="replace"), byref(index))
                return describe(self, index.value)
        everything: list[Any] = self.listed(kind, describe)
        raise unknown_name(kind, name, (item.name for item in everything))

    def added_by(self, kind: str, index: int) -> str | None:
        """The tool that added a cvar, pvar, event, source or category. None for the library's."""
        tool = self.registry and self.registry.mpiscope_T_provider(kind.encode(), index)
        return tool.decode(errors="replace") if tool else None

    def datatype(self, handle: int | None) -> str:
        return self._datatypes.get(handle or 0, "unknown")

    def predefined(self, name: str) -> ctypes.c_uint | ctypes.c_void_p:
        return self.abi.handle(self.handles[name])

    def initialized(self) -> bool:
        return self._flag(self.c.PMPI_Initialized)

    def finalized(self) -> bool:
        return self._flag(self.c.PMPI_Finalized)

    @staticmethod
    def _flag(query: Any) -> bool:
        flag = c_int()
        query(byref(flag))
        return bool(flag.value)

    def initialize(self, thread_level: str) -> None:
        level = c_int(self.abi.thread_levels[THREAD_LEVELS.index(thread_level)])
        # Open MPI makes this MPI's thread level too, so it must be the level that MPI has.
        if self.initialized() and not self.finalized():
            self.c.PMPI_Query_thread(byref(level))
        self.call("init_thread", level, byref(c_int()))
        self._pid = os.getpid()

    def finalize_if_needed(self) -> None:
        """While MPI_T is initialized, Open MPI's MPI_Finalize closes no component, and so writes
        no monitoring files. MPICH's last MPI_T_finalize would free cvars that are still in use."""
        if self.vendor == "Open MPI" and self._pid == os.getpid() and not self.finalized():
            self.function("finalize")()


class StringOut:
    """A buffer for a string that MPI_T returns. `args` are the buffer and its length."""

    def __init__(self, size: int) -> None:
        self.buffer = ctypes.create_string_buffer(size)
        self.args = (self.buffer, byref(c_int(size)))

    def __str__(self) -> str:
        return self.buffer.value.decode(errors="replace")


NAME_BYTES = 512
DESCRIPTION_BYTES = 8192

_lock = threading.RLock()
# A process has one MPI library.
_loaded: Library | None = None


def load(path: str) -> Library:
    """The library that `path` is or depends on, with MPI_T perhaps not yet initialized."""
    global _loaded
    with _lock:
        if _loaded is None:
            _loaded = Library(path)
        return _loaded


def library() -> Library:
    """The library, with MPI_T initialized."""
    loaded = _loaded
    if loaded is None:
        from mpi4py import MPI

        loaded = load(MPI.__file__)
    if not loaded.is_ready:
        with _lock:
            if not loaded.is_ready:
                loaded.initialize(_planned_thread_level())
                atexit.register(loaded.finalize_if_needed)
                loaded.is_ready = True
    return loaded


def _planned_thread_level() -> str:
    """The level at which mpi4py initializes MPI."""
    settings = getattr(sys.modules.get("mpi4py"), "rc", None)
    if not getattr(settings, "threads", True):
        return "single"
    level = getattr(settings, "thread_level", None)
    return str(level) if level in THREAD_LEVELS else "multiple"
