"""MPI_T's constants in each ABI. A test compares every one with the real mpi.h."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

# Each of these runs through consecutive values, in the standard's order, from the ABI's first.
VERBOSITIES = tuple(
    f"{audience}_{detail}"
    for audience in ("user", "tuner", "mpidev")
    for detail in ("basic", "detail", "all")
)
SCOPES = ("constant", "readonly", "local", "group", "group_eq", "all", "all_eq")
BINDINGS = (
    *("none", "comm", "datatype", "errhandler", "file", "group"),
    *("op", "request", "win", "message", "info", "session"),
)
CLASSES = (
    *("state", "level", "size", "percentage", "highwatermark", "lowwatermark"),
    *("counter", "aggregate", "timer", "generic"),
)

_FIRST_ERRORS = (
    *("MEMORY", "NOT_INITIALIZED", "CANNOT_INIT", "INVALID_INDEX", "INVALID_ITEM"),
    *("INVALID_HANDLE", "OUT_OF_HANDLES", "OUT_OF_SESSIONS", "INVALID_SESSION"),
    *("CVAR_SET_NOT_NOW", "CVAR_SET_NEVER", "PVAR_NO_STARTSTOP", "PVAR_NO_WRITE", "PVAR_NO_ATOMIC"),
)

# The C type of each datatype that variables and events use, its handle in the MPICH family, and
# the end of the name of its object in Open MPI.
DATATYPES: dict[str, tuple[type, int, str]] = {
    "MPI_CHAR": (ctypes.c_char, 0x4C000101, "char"),
    "MPI_INT": (ctypes.c_int, 0x4C000405, "int"),
    "MPI_UNSIGNED": (ctypes.c_uint, 0x4C000406, "unsigned"),
    "MPI_LONG": (ctypes.c_long, 0x4C000807, "long"),
    "MPI_UNSIGNED_LONG": (ctypes.c_ulong, 0x4C000808, "unsigned_long"),
    "MPI_LONG_LONG": (ctypes.c_longlong, 0x4C000809, "long_long_int"),
    "MPI_UNSIGNED_LONG_LONG": (ctypes.c_ulonglong, 0x4C000819, "unsigned_long_long"),
    "MPI_DOUBLE": (ctypes.c_double, 0x4C00080B, "double"),
    "MPI_C_BOOL": (ctypes.c_bool, 0x4C00013F, "c_bool"),
    "MPI_INT32_T": (ctypes.c_int32, 0x4C000439, "int32_t"),
    "MPI_INT64_T": (ctypes.c_int64, 0x4C00083A, "int64_t"),
    "MPI_UINT32_T": (ctypes.c_uint32, 0x4C00043D, "uint32_t"),
    "MPI_UINT64_T": (ctypes.c_uint64, 0x4C00083E, "uint64_t"),
    "MPI_AINT": (ctypes.c_ssize_t, 0x4C000843, "aint"),
    "MPI_COUNT": (ctypes.c_longlong, 0x4C000845, "count"),
}


@dataclass(frozen=True)
class Abi:
    name: str
    # The C type of a communicator or any other MPI object.
    handle: type[ctypes.c_uint] | type[ctypes.c_void_p]
    first_verbosity: int
    first_scope: int
    first_binding: int
    first_class: int
    errors: dict[int, str]
    # Predefined handles: a value, or the symbol whose address it is.
    handles: Mapping[str, int] | Mapping[str, str]


MPICH = Abi(
    name="mpich",
    handle=ctypes.c_uint,
    first_verbosity=221,
    first_scope=60438,
    first_binding=9700,
    first_class=240,
    errors=dict(enumerate(_FIRST_ERRORS, 59))
    | {73: "INVALID_NAME", 74: "INVALID", 78: "NOT_SUPPORTED", 79: "NOT_ACCESSIBLE"},
    handles={name: handle for name, (_, handle, _) in DATATYPES.items()}
    | {"MPI_INFO_NULL": 0x1C000000, "MPI_COMM_WORLD": 0x44000000, "MPI_COMM_SELF": 0x44000001}
    | {"MPI_ERRORS_RETURN": 0x54000001},
)

OPENMPI = Abi(
    name="openmpi",
    handle=ctypes.c_void_p,
    first_verbosity=0,
    first_scope=0,
    first_binding=0,
    first_class=0,
    errors=dict(enumerate(_FIRST_ERRORS, 54)) | {72: "INVALID", 73: "INVALID_NAME"},
    handles={name: f"ompi_mpi_{symbol}" for name, (_, _, symbol) in DATATYPES.items()}
    | {
        name: f"ompi_{name.lower()}"
        for name in ("MPI_INFO_NULL", "MPI_COMM_WORLD", "MPI_COMM_SELF", "MPI_ERRORS_RETURN")
    },
)


def named(names: tuple[str, ...], first: int, value: int) -> str:
    """The name of a constant, or its number where the library has one of its own."""
    return names[value - first] if 0 <= value - first < len(names) else str(value)
