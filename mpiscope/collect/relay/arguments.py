"""Turns the words of a call's arguments, and its error class, into the names that MPI has."""

import re
from typing import Any, NamedTuple

from mpiscope.probe import files

_MPICH_WORLD = 0x44000000
_HANDLE = re.compile(
    "MPI_(Comm|Datatype|Errhandler|File|Group|Info|Message|Op|Request|Session|Win)"
)
_RANKS = ("source", "dest", "root", "target_rank")


class _Abi(NamedTuple):
    ranks: dict[int, str]
    in_place: int
    # Without MPI_ERR_, from class 1 on.
    errors: list[str]


_MPICH = _Abi(
    {-1: "MPI_PROC_NULL", -2: "MPI_ANY_SOURCE", -3: "MPI_ROOT"},
    -1,
    re.findall(
        r"\w+",
        """BUFFER COUNT TYPE TAG COMM RANK ROOT GROUP OP TOPOLOGY DIMS ARG UNKNOWN TRUNCATE OTHER
        INTERN IN_STATUS PENDING REQUEST ACCESS AMODE BAD_FILE CONVERSION DUP_DATAREP FILE_EXISTS
        FILE_IN_USE FILE INFO INFO_KEY INFO_VALUE INFO_NOKEY IO NAME NO_MEM NOT_SAME NO_SPACE
        NO_SUCH_FILE PORT QUOTA READ_ONLY SERVICE SPAWN UNSUPPORTED_DATAREP UNSUPPORTED_OPERATION
        WIN BASE LOCKTYPE KEYVAL RMA_CONFLICT RMA_SYNC SIZE DISP ASSERT _ RMA_RANGE RMA_ATTACH
        RMA_SHARED RMA_FLAVOR""",
    ),
)
_OPEN_MPI = _Abi(
    {-1: "MPI_ANY_SOURCE", -2: "MPI_PROC_NULL", -4: "MPI_ROOT"},
    1,
    re.findall(
        r"\w+",
        """BUFFER COUNT TYPE TAG COMM RANK REQUEST ROOT GROUP OP TOPOLOGY DIMS ARG UNKNOWN TRUNCATE
        OTHER INTERN IN_STATUS PENDING ACCESS AMODE ASSERT BAD_FILE BASE CONVERSION DISP DUP_DATAREP
        FILE_EXISTS FILE_IN_USE FILE INFO_KEY INFO_NOKEY INFO_VALUE INFO IO KEYVAL LOCKTYPE NAME
        NO_MEM NOT_SAME NO_SPACE NO_SUCH_FILE PORT QUOTA READ_ONLY RMA_CONFLICT RMA_SYNC SERVICE
        SIZE SPAWN UNSUPPORTED_DATAREP UNSUPPORTED_OPERATION WIN _ _ _ _ _ _ _ _ _ _ _ _ _ _
        RMA_RANGE RMA_ATTACH RMA_FLAVOR RMA_SHARED""",
    ),
)


class ArgumentNames:
    """For one rank, which tells its predefined handles in notes."""

    def __init__(self) -> None:
        self._handles: dict[int, str] = {}

    def name_handle(self, handle: int, name: str) -> None:
        self._handles[handle] = name

    @property
    def _abi(self) -> _Abi:
        return _MPICH if _MPICH_WORLD in self._handles else _OPEN_MPI

    def error(self, number: int) -> str:
        name = self._abi.errors[number - 1] if 0 < number <= len(self._abi.errors) else "_"
        return f"error class {number}" if name == "_" else f"MPI_ERR_{name}"

    def describe(self, arguments: Any) -> list[str] | None:
        """Each as "name=value", given the structure `arguments` of the segment."""
        key = int(arguments["key"])
        if not key or key & 0xFFFF >= len(files.functions()):
            return None
        pairs = zip(files.functions()[key & 0xFFFF].parameters, arguments["words"], strict=False)
        return [f"{name}={self._value(name, kind, int(word))}" for (name, kind), word in pairs]

    def _value(self, name: str, kind: str, word: int) -> str:
        if _HANDLE.fullmatch(kind):
            bits = 0xFFFFFFFF if self._abi is _MPICH and kind != "MPI_File" else 2**64 - 1
            is_null = word == 0 and kind != "MPI_File"
            return "NULL" if is_null else self._handles.get(word, f"{word & bits:#x}")
        if "*" in kind:
            if word == self._abi.in_place and name.endswith("buf"):
                return "MPI_IN_PLACE"
            if word == int(self._abi is _MPICH) and "status" in name:
                return "MPI_STATUS_IGNORE"
            return f"{word % 2**64:#x}" if word else "NULL"
        if name in _RANKS and word in self._abi.ranks:
            return f"{word} ({self._abi.ranks[word]})"
        return "-1 (MPI_ANY_TAG)" if word == -1 and name.endswith("tag") else str(word)
