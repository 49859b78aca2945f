"""Turns the words of a call's arguments, and its error class, into the names that MPI has."""

import re
from typing import Any, NamedTuple

from mpiscope.collect.relay.segment import Array
from mpiscope.probe import files
from mpiscope.recording import Row
from mpiscope.recording.error_classes import error_class_name

_HANDLE = re.compile(
    "MPI_(Comm|Datatype|Errhandler|File|Group|Info|Message|Op|Request|Session|Win)"
)
_RANKS = ("source", "dest", "root", "target_rank")


class _Constants(NamedTuple):
    ranks: dict[int, str]
    any_tag: int
    in_place: int
    status_ignore: int
    # Of any handle but a file's, which is always a pointer.
    handle_bits: int = 64


_CONSTANTS = {
    "mpich": _Constants({-1: "MPI_PROC_NULL", -2: "MPI_ANY_SOURCE", -3: "MPI_ROOT"}, -1, -1, 1, 32),
    "openmpi": _Constants({-1: "MPI_ANY_SOURCE", -2: "MPI_PROC_NULL", -4: "MPI_ROOT"}, -1, 1, 0),
    "mpi_abi": _Constants({-1: "MPI_ANY_SOURCE", -3: "MPI_PROC_NULL", -4: "MPI_ROOT"}, -2, 1, 0),
}


class ArgumentNames:
    """For one rank, which tells its ABI and its predefined handles in notes."""

    def __init__(self) -> None:
        self.abi: str | None = None
        self._handles: dict[int, str] = {}
        self._named_errors: set[int] = set()

    def name_handle(self, handle: int, name: str) -> None:
        self._handles[handle] = name

    def error(self, number: int) -> str:
        return error_class_name(self.abi, number)

    def new_error_classes(self, errors: Array) -> list[Row]:
        """Names those numbers in a column of records that it has not named before."""
        # A column that has one value only repeats it, and is not worth going through.
        values = errors[:1] if errors.strides == (0,) else errors
        new = set(values[values != 0].tolist()) - self._named_errors
        self._named_errors |= new
        return [{"error": number, "error_class": self.error(number)} for number in sorted(new)]

    def describe(self, arguments: Any) -> list[str] | None:
        """Each as "name=value", given the structure `arguments` of the segment."""
        key = int(arguments["key"])
        constants = _CONSTANTS.get(self.abi or "")
        if not key or key & 0xFFFF >= len(files.functions()) or constants is None:
            return None
        pairs = zip(files.functions()[key & 0xFFFF].parameters, arguments["words"], strict=False)
        return [
            f"{name}={self._value(constants, name, kind, int(word))}"
            for (name, kind), word in pairs
        ]

    def _value(self, constants: _Constants, name: str, kind: str, word: int) -> str:
        if _HANDLE.fullmatch(kind):
            bits = 64 if kind == "MPI_File" else constants.handle_bits
            is_null = word == 0 and kind != "MPI_File"
            return "NULL" if is_null else self._handles.get(word, f"{word % 2**bits:#x}")
        if "*" in kind:
            if word == constants.in_place and name.endswith("buf"):
                return "MPI_IN_PLACE"
            if word == constants.status_ignore and "status" in name:
                return "MPI_STATUS_IGNORE"
            return f"{word % 2**64:#x}" if word else "NULL"
        if name in _RANKS and word in constants.ranks:
            return f"{word} ({constants.ranks[word]})"
        is_any_tag = word == constants.any_tag and name.endswith("tag")
        return f"{word} (MPI_ANY_TAG)" if is_any_tag else str(word)
