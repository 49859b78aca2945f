"""Run as a script: print which MPI library mpi4py loads, without initializing it."""

import ctypes
import json
import sys


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def main() -> None:
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))

    extension = ctypes.CDLL(MPI.__file__)
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(extension.PMPI_Get_version, ctypes.byref(info))
    vendor, version = MPI.get_vendor()
    answer = {
        "library": info.file.decode(errors="surrogateescape"),
        "abi": "openmpi" if hasattr(extension, "ompi_mpi_comm_self") else "mpich",
        "vendor": vendor,
        "version": version,
    }
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
