"""MPI_T's constants in each ABI. A test compares every one with the real mpi.h.

An ABI fixes numbers, and a vendor behaviour. Each vendor also has a library with the standard ABI.
"""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# In the standard's order. All but the verbosities have consecutive values in every ABI.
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

# The C type of each datatype that variables and events use, its handle in the MPICH family, the
# end of the name of its object in Open MPI, and its handle in the standard ABI.
DATATYPES: dict[str, tuple[type, int, str, int]] = {
    "MPI_CHAR": (ctypes.c_char, 0x4C000101, "char", 0x243),
    "MPI_INT": (ctypes.c_int, 0x4C000405, "int", 0x209),
    "MPI_UNSIGNED": (ctypes.c_uint, 0x4C000406, "unsigned", 0x20D),
    "MPI_LONG": (ctypes.c_long, 0x4C000807, "long", 0x20A),
    "MPI_UNSIGNED_LONG": (ctypes.c_ulong, 0x4C000808, "unsigned_long", 0x20E),
    "MPI_LONG_LONG": (ctypes.c_longlong, 0x4C000809, "long_long_int", 0x20B),
    "MPI_UNSIGNED_LONG_LONG": (ctypes.c_ulonglong, 0x4C000819, "unsigned_long_long", 0x20F),
    "MPI_DOUBLE": (ctypes.c_double, 0x4C00080B, "double", 0x214),
    "MPI_C_BOOL": (ctypes.c_bool, 0x4C00013F, "c_bool", 0x238),
    "MPI_INT32_T": (ctypes.c_int32, 0x4C000439, "int32_t", 0x250),
    "MPI_INT64_T": (ctypes.c_int64, 0x4C00083A, "int64_t", 0x258),
    "MPI_UINT32_T": (ctypes.c_uint32, 0x4C00043D, "uint32_t", 0x251),
    "MPI_UINT64_T": (ctypes.c_uint64, 0x4C00083E, "uint64_t", 0x259),
    "MPI_AINT": (ctypes.c_ssize_t, 0x4C000843, "aint", 0x201),
    "MPI_COUNT": (ctypes.c_longlong, 0x4C000845, "count", 0x202),
}


@dataclass(frozen=True)
class Abi:
    name: str
    # The C type of a communicator or any other MPI object.
    handle: type[ctypes.c_uint] | type[ctypes.c_void_p]
    verbosities: Sequence[int]
    first_scope: int
    first_binding: int
    first_class: int
    errors: dict[int, str]
    # Predefined handles: a value, or the symbol whose address it is.
    handles: Mapping[str, int] | Mapping[str, str]
    # From MPI_THREAD_SINGLE on, and from MPI_T_CB_REQUIRE_NONE on.
    thread_levels: Sequence[int] = range(4)
    safety_levels: Sequence[int] = range(4)
    source_ordered: int = 0

    def handles_of(self, vendor: str) -> Mapping[str, int | str]:
        if self is STANDARD and vendor == "Intel MPI":
            # Intel MPI 2021 has exchanged it with MPI_ERRORS_ABORT.
            return {**self.handles, "MPI_ERRORS_RETURN": 0x142}
        return self.handles

    def verbosity(self, value: int) -> str:
        """The name of a verbosity, or its number where the library has one of its own."""
        return dict(zip(self.verbosities, VERBOSITIES, strict=True)).get(value, str(value))


MPICH = Abi(
    name="mpich",
    handle=ctypes.c_uint,
    verbosities=range(221, 230),
    first_scope=60438,
    first_binding=9700,
    first_class=240,
    errors=dict(enumerate(_FIRST_ERRORS, 59))
    | {73: "INVALID_NAME", 74: "INVALID", 78: "NOT_SUPPORTED", 79: "NOT_ACCESSIBLE"},
    handles={name: handle for name, (_, handle, _, _) in DATATYPES.items()}
    | {"MPI_INFO_NULL": 0x1C000000, "MPI_COMM_WORLD": 0x44000000, "MPI_COMM_SELF": 0x44000001}
    | {"MPI_ERRORS_RETURN": 0x54000001},
)

OPENMPI = Abi(
    name="openmpi",
    handle=ctypes.c_void_p,
    verbosities=range(9),
    first_scope=0,
    first_binding=0,
    first_class=0,
    errors=dict(enumerate(_FIRST_ERRORS, 54))
    | {72: "INVALID", 73: "INVALID_NAME", 81: "NOT_ACCESSIBLE", 82: "NOT_SUPPORTED"},
    handles={name: f"ompi_mpi_{symbol}" for name, (_, _, symbol, _) in DATATYPES.items()}
    | {
        name: f"ompi_{name.lower()}"
        for name in ("MPI_INFO_NULL", "MPI_COMM_WORLD", "MPI_COMM_SELF", "MPI_ERRORS_RETURN")
    },
)

_STANDARD_ERRORS = (
    *("CANNOT_INIT", "NOT_ACCESSIBLE", "NOT_INITIALIZED", "NOT_SUPPORTED", "MEMORY", "INVALID"),
    *("INVALID_INDEX", "INVALID_ITEM", "INVALID_SESSION", "INVALID_HANDLE", "INVALID_NAME"),
    *("OUT_OF_HANDLES", "OUT_OF_SESSIONS", "CVAR_SET_NOT_NOW", "CVAR_SET_NEVER", "PVAR_NO_WRITE"),
    *("PVAR_NO_STARTSTOP", "PVAR_NO_ATOMIC"),
)

STANDARD = Abi(
    name="mpi_abi",
    handle=ctypes.c_void_p,
    verbosities=(0x09, 0x0A, 0x0C, 0x11, 0x12, 0x14, 0x21, 0x22, 0x24),
    first_scope=1,
    first_binding=1,
    first_class=1,
    errors=dict(enumerate(_STANDARD_ERRORS, 1001)),
    handles={name: handle for name, (_, _, _, handle) in DATATYPES.items()}
    | {"MPI_INFO_NULL": 0x130, "MPI_COMM_WORLD": 0x101, "MPI_COMM_SELF": 0x102}
    | {"MPI_ERRORS_RETURN": 0x143},
    thread_levels=(0, 1024, 2048, 4096),
    safety_levels=(0x00, 0x03, 0x0F, 0x3F),
    source_ordered=1,
)

# By the name that the probe, its core's file and a recording have for each.
ABIS = {abi.name: abi for abi in (MPICH, OPENMPI, STANDARD)}


def vendor_of(version: str, abi: str = "") -> str:
    """One of `_vendors.VENDORS`, given the text of MPI_Get_library_version.

    A library that derives from another counts as that one. Those that derive from Open MPI need not
    say so, and are then known by the name of their `abi`.
    """
    if abi == OPENMPI.name or version.lstrip().startswith("Open MPI"):
        return "Open MPI"
    return "Intel MPI" if version.lstrip().startswith("Intel") else "MPICH"


def named(names: tuple[str, ...], first: int, value: int) -> str:
    """The name of a constant, or its number where the library has one of its own."""
    return names[value - first] if 0 <= value - first < len(names) else str(value)
