"""Loads MPI in a process that no launcher has started. Run as a script, it also initializes it."""

import ctypes
import os
from ctypes import byref, c_int

from mpiscope.mpit import _library


def open_library(initialize: bool) -> _library.Library:
    """The library that MPI4PY_LIBMPI names, else mpi4py's. The caller finalizes MPI."""
    path = os.environ.get("MPI4PY_LIBMPI", "")
    if "mpi_abi" in os.path.basename(path):
        # mpi4py's wheel has no module for the standard ABI.
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    else:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI

        path = MPI.__file__
    library = _library.load(path)
    if initialize:
        multiple = library.abi.thread_levels[-1]
        if library.c.MPI_Init_thread(None, None, multiple, byref(c_int())):
            raise SystemExit("MPI_Init_thread failed.")
    return library


if __name__ == "__main__":
    open_library(initialize=True).c.MPI_Finalize()
