"""Run as a script: describe the MPI library that is named, else the one that mpi4py loads.

MPI is not initialized. The interpreter may be the watched program's, which need not have mpiscope,
so this file imports none of it and defines its own output.
"""

import ctypes
import json
import os
import re
import sys
from typing import NamedTuple

# MPI_MAX_LIBRARY_VERSION_STRING in the ABI where it is largest.
_VERSION_BYTES = 8192


class Identity(NamedTuple):
    """What this script prints, as a JSON object."""

    library: str
    abi: str
    # What the library calls itself, such as "MVAPICH".
    product: str
    version: tuple[int, ...]


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _load_by_mpi4py() -> tuple[ctypes.CDLL, str, tuple[int, ...]]:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    return ctypes.CDLL(MPI.__file__), *MPI.get_vendor()


def _load(path: str) -> tuple[ctypes.CDLL, str, tuple[int, ...]]:
    library = ctypes.CDLL(path)
    text = ctypes.create_string_buffer(_VERSION_BYTES)
    library.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    return library, *parse_version(text.value.decode(errors="replace"))


def parse_version(said: str) -> tuple[str, tuple[int, ...]]:
    """The product and the version, from what MPI_Get_library_version gives."""
    # Cray's begins with "MPI VERSION    : CRAY MPICH version 8.1.28.2".
    said = re.sub(r"^MPI VERSION\s*:|\(R\)", "", said)
    match = re.match(r"\s*(.*?)(?:\s+Library|\s+[Vv]ersion\s*:?)?\s+v?(\d+(?:\.\d+)+)", said)
    if match is None:
        return "an MPI of unknown make", (0,)
    return match[1], tuple(map(int, match[2].split(".")))


def _abi_of(library: ctypes.CDLL, path: str) -> str:
    """The probe tells them apart in the same way, in loader/libmpi.c."""
    # The search goes on in the libraries that this one needs, such as Open MPI 6's libopen_mpi.
    is_open_mpi = hasattr(library, "ompi_mpi_comm_self")
    if "mpi_abi" in os.path.basename(path):
        return "mpi_abi" if is_open_mpi or hasattr(library, "MPIR_Err_create_code") else "unknown"
    if is_open_mpi:
        return "openmpi"
    return "mpich" if hasattr(library, "MPIR_Dup_fn") else "unknown"


def main() -> None:
    try:
        library, product, version = _load(sys.argv[1]) if sys.argv[1:] else _load_by_mpi4py()
    except (ImportError, RuntimeError, OSError, AttributeError) as error:
        sys.exit(str(error))

    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(library.PMPI_Get_version, ctypes.byref(info))
    path = os.fsdecode(info.file)
    print(json.dumps(Identity(path, _abi_of(library, path), product, version)._asdict()))


if __name__ == "__main__":
    main()
