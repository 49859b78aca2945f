"""Converts variables' values between C buffers, Python and an environment variable's text."""

import ctypes
import math
import operator
from collections.abc import Mapping
from ctypes import byref, c_int, c_void_p
from dataclasses import dataclass, field
from typing import Any

from mpiscope.mpit import _abi
from mpiscope.mpit._errors import InvalidValueError, NotSupportedError
from mpiscope.mpit._library import NAME_BYTES, Library, StringOut

Scalar = bool | int | float | str
Value = Scalar | tuple[Scalar, ...]

_TRUTHS = dict.fromkeys(("true", "yes", "on", "enable", "enabled", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "disable", "disabled", "0"), False
)


def read_enum(library: Library, enum: c_void_p) -> dict[str, int]:
    if not enum.value:
        return {}
    count = c_int()
    library.call("enum_get_info", enum, byref(count), *StringOut(NAME_BYTES).args)
    items = {}
    for index in range(count.value):
        value, name = c_int(), StringOut(NAME_BYTES)
        library.call("enum_get_item", enum, index, byref(value), *name.args)
        items[str(name)] = value.value
    return items


@dataclass(frozen=True)
class Codec:
    """Converts and checks the values of one variable."""

    name: str
    datatype: str
    choices: Mapping[str, int] = field(default_factory=dict)
    # "closed": only the choices. "open": any number. "flags": any sum of the choices.
    style: str = "closed"
    # Whether words such as "yes" stand for the integers 0 and 1.
    is_switch: bool = False

    @property
    def c_type(self) -> Any:
        if self.datatype not in _abi.DATATYPES:
            raise NotSupportedError(f"{self.name} has a datatype that MPI_T does not allow.")
        return _abi.DATATYPES[self.datatype][0]

    def buffer(self, count: int) -> Any:
        return (self.c_type * max(count, 1))()

    def decode(self, buffer: Any, count: int) -> Value:
        if self.datatype == "MPI_CHAR":
            return str(buffer.value.decode(errors="replace"))
        values = tuple(map(self._named, buffer[:count])) if self.choices else tuple(buffer[:count])
        return values[0] if count == 1 else values

    def decode_bytes(self, raw: bytes) -> Value:
        if self.datatype == "MPI_CHAR":
            return raw.decode(errors="replace")
        count = len(raw) // ctypes.sizeof(self.c_type)
        return self.decode((self.c_type * count).from_buffer_copy(raw), count)

    def _named(self, number: int) -> Scalar:
        if self.datatype == "MPI_C_BOOL":
            return number
        if self.style == "flags":
            names = [name for name, bit in self.choices.items() if number & bit == bit]
            exact = sum(self.choices[name] for name in names) == number
            return ",".join(names) if names and exact else number
        return next((name for name, value in self.choices.items() if value == number), number)

    def encode(self, value: object, count: int) -> Any:
        """A buffer that holds `value`, which may also be given as text."""
        if self.datatype == "MPI_CHAR":
            return self._encode_text(value, count)
        items: Any = [value]
        if count != 1:
            items = value.split(":") if isinstance(value, str) else value
            if not isinstance(items, list | tuple) or len(items) != count:
                raise self._refusal(f"{count} numbers, as a tuple or joined by colons", value)
        return (self.c_type * count)(*map(self._number, items))

    def _encode_text(self, value: object, count: int) -> Any:
        if not isinstance(value, str) or "\0" in value:
            raise self._refusal("a string with no NUL in it", value)
        encoded = value.encode(errors="replace")
        if len(encoded) >= count:
            raise InvalidValueError(
                f"{self.name} holds at most {count - 1} bytes, and the value has {len(encoded)}."
            )
        return ctypes.create_string_buffer(encoded, count)

    def _number(self, value: Any) -> bool | int | float:
        if self.datatype == "MPI_C_BOOL":
            truth = _TRUTHS.get(str(value).strip().lower())
            if truth is None:
                raise self._refusal("true or false", value)
            return truth
        if self.datatype == "MPI_DOUBLE":
            try:
                if math.isfinite(real := float(value)) and not isinstance(value, bool):
                    return real
            except (TypeError, ValueError, OverflowError):
                pass
            raise self._refusal("a finite number", value)
        number = self._choice(value) if self.choices else self._integer(value, "an integer")
        bits = 8 * ctypes.sizeof(self.c_type)
        low = -(1 << bits - 1) if self.c_type(-1).value < 0 else 0
        if not low <= number < low + (1 << bits):
            raise self._refusal(f"an integer from {low} to {low + (1 << bits) - 1}", value)
        return number

    def _choice(self, value: object) -> int:
        wanted = f"one of {', '.join(self.choices)}"
        by_name = {name.lower(): number for name, number in self.choices.items()}
        if isinstance(value, str):
            names = [name.strip() for name in value.lower().split(",")]
            if all(name in by_name for name in names) and (self.style == "flags" or not names[1:]):
                return sum({by_name[name] for name in names})
        number = self._integer(value, wanted)
        if self.style == "closed" and number not in by_name.values():
            raise self._refusal(wanted, value)
        if self.style == "flags" and number & ~sum(set(by_name.values())):
            raise self._refusal(f"any of {', '.join(self.choices)}, joined by commas", value)
        return number

    def _integer(self, value: Any, wanted: str) -> int:
        try:
            if not isinstance(value, str):
                return operator.index(value)
            return int(_TRUTHS.get(value.strip().lower(), value) if self.is_switch else value)
        except (TypeError, ValueError):
            raise self._refusal(wanted, value) from None

    def _refusal(self, wanted: str, value: object) -> InvalidValueError:
        return InvalidValueError(f"{self.name} takes {wanted}, not {value!r}.")


def spell(value: Value) -> str:
    """A value as an environment variable would spell it."""
    if isinstance(value, tuple):
        return ":".join(map(spell, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
