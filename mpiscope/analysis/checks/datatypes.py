"""Comparing the sequences of basic types that two sides have declared."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from mpiscope.analysis.finding import Severity

_KINDS = {
    "packed": "PACKED",
    "byte": "BYTE",
    "complex": "COMPLEX",
    "float": "FLOAT|DOUBLE|REAL",
    "bool": "BOOL|LOGICAL",
    "uint": "UNSIGNED|UINT",
    "char": "MPI_W?CHAR",
    "int": "",
}
_INTEGERS = {"int", "uint", "char", "bool"}
_PAIR_WITH_INT = re.compile(r"(MPI_(?:FLOAT|DOUBLE|LONG|SHORT|LONG_DOUBLE))_INT")
_RUN = re.compile(r"(\w+):([1-9]\d{0,9}):([1-9]\d{0,17})")
_ENDLESS = 2**62


class Basic(NamedTuple):
    """Two with the same `kind` and `size` hold the same values, as MPI_LONG and MPI_INT64_T do."""

    name: str
    kind: str
    size: int

    def text(self, in_python: bool) -> str:
        if not in_python:
            return self.name
        plain = {"byte": "bytes", "packed": "packed data", "bool": "bool", "char": "characters"}
        return plain.get(self.kind) or f"{self.kind}{8 * self.size}"


class Difference(NamedTuple):
    severity: Severity
    sent: Basic
    received: Basic
    offset_bytes: int


def _basic(name: str, size: int) -> Basic:
    return Basic(name, next(kind for kind, part in _KINDS.items() if re.search(part, name)), size)


@functools.lru_cache(maxsize=4096)
def runs_of(sequence: str) -> tuple[tuple[Basic, int], ...]:
    """Each basic type in turn, with its count. There are none if the sequence is not known."""
    runs: list[tuple[Basic, int]] = []
    found = _RUN.findall(sequence)
    for name, size, count in ((name, int(size), int(count)) for name, size, count in found):
        if name.startswith("MPI_2") and size > 1:
            runs.append((_basic(name.replace("_2", "_"), size // 2), 2 * count))
        elif (pair := _PAIR_WITH_INT.fullmatch(name)) and size > 4:
            if count > 64:
                return ()
            runs += [(_basic(pair[1], size - 4), 1), (_basic("MPI_INT", 4), 1)] * count
        else:
            runs.append((_basic(name, size), count))
    return tuple(runs)


def is_raw(basic: Basic) -> bool:
    """mpi4py sends a bytearray as unsigned chars."""
    return basic.kind == "byte" or basic.name == "MPI_UNSIGNED_CHAR"


def _severity(sent: Basic, received: Basic) -> Severity | None:
    """A warning where the bytes most likely mean what the program wants them to."""
    kinds = {sent.kind, received.kind}
    if sent[1:] == received[1:] or "packed" in kinds:
        return None
    if kinds <= {"byte", *_INTEGERS} and sent.size == received.size == 1:
        return None
    parts = {each.size // (2 if each.kind == "complex" else 1) for each in (sent, received)}
    same_bits = len(parts) == 1 and (kinds <= _INTEGERS or kinds == {"complex", "float"})
    return "warning" if same_bits or is_raw(sent) or is_raw(received) else "error"


def _ends(runs: tuple[tuple[Basic, int], ...]) -> Iterator[tuple[Basic, int]]:
    """Each run without end, with the offset at which it ends."""
    end = 0
    for basic, count in itertools.cycle(runs):
        end += basic.size * count if runs[1:] else _ENDLESS
        yield basic, end


@functools.lru_cache(maxsize=4096)
def first_difference(sent: str, received: str, length_bytes: int) -> Difference | None:
    """The first of the gravest differences within that length."""
    ours, theirs = runs_of(sent), runs_of(received)
    if sent == received or not ours or not theirs:
        return None
    periods = sum(basic.size * count for basic, count in (*ours, *theirs))
    sending, receiving = _ends(ours), _ends(theirs)
    (one, one_end), (other, other_end) = next(sending), next(receiving)
    found, at = None, 0
    for _ in range(4096):
        if at >= min(length_bytes, periods):
            break
        if severity := _severity(one, other):
            if severity == "error":
                return Difference(severity, one, other, at)
            found = found or Difference(severity, one, other, at)
        at = min(one_end, other_end)
        if one_end == at:
            one, one_end = next(sending)
        if other_end == at:
            other, other_end = next(receiving)
    return found


def amount_text(sequence: str, size_bytes: int, in_python: bool) -> str:
    """As in "4 of float64", or else in bytes."""
    runs = runs_of(sequence)
    if len(runs) != 1 or is_raw(basic := runs[0][0]) or not size_bytes:
        return f"{size_bytes:,} byte{'' if size_bytes == 1 else 's'}"
    return f"{size_bytes // basic.size:,} \u00d7 {basic.text(in_python)}"
