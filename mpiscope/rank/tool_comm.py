"""The communicator between the program's ranks and the reserved ones, for Python tools."""

import ctypes
import functools
from typing import Any

from mpiscope.rank.core import core_path

_core: ctypes.CDLL | None = None


def loaded_core() -> ctypes.CDLL | None:
    """The probe's core, if this process has one. A reserved rank has it without being watched."""
    global _core
    if _core is None and (path := core_path(ctypes.PyDLL(None))) is not None:
        _core = ctypes.CDLL(path)
    return _core


def tool_comm() -> Any:
    """An `MPI.Intercomm`, or None if there is none now."""
    core, handle = loaded_core(), ctypes.c_int()
    if core is None or not core.mpiscope_get_tool_comm(ctypes.byref(handle)):
        return None
    from mpi4py import MPI

    # mpi4py calls MPI, and so hooks, while it is being imported.
    return None if getattr(MPI.__spec__, "_initializing", False) else _intercomm(handle.value)


@functools.cache
def _intercomm(fortran_handle: int) -> Any:
    from mpi4py import MPI

    return MPI.Intercomm(MPI.Comm.f2py(fortran_handle))
