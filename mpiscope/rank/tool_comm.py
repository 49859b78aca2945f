"""The communicator between the program's ranks and the reserved ones, for Python tools."""

import ctypes
import functools
import os
from typing import Any

_core: ctypes.CDLL | None = None


def loaded_core() -> ctypes.CDLL | None:
    """The probe's core, if this process has one. A reserved rank has it without being watched."""
    global _core
    if _core is None and hasattr(boot := ctypes.PyDLL(None), "mpiscope_core_path"):
        boot.mpiscope_core_path.restype = ctypes.c_char_p
        if (path := boot.mpiscope_core_path()) is not None:
            _core = ctypes.CDLL(os.fsdecode(path))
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
