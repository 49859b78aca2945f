"""The variables and events that a Python tool adds to MPI_T.

A variable's value is a C object that the probe reaches by its address, without the GIL.
"""

import contextlib
import ctypes
import os
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_ulonglong, c_void_p
from typing import Any

from mpiscope._errors import Error
from mpiscope.mpit._abi import CLASSES
from mpiscope.mpit._safety import parse_safety

# mpiscope_type in the tool header.
_INT, _UNSIGNED, _DOUBLE, _TEXT = range(4)
_C_TYPES = {_INT: c_int, _UNSIGNED: c_ulonglong, _DOUBLE: c_double}
_TEXT_BYTES = 256
_MOST_FIELDS = 32

# The probe may use a value until its tool is removed, whatever has become of the tool's object.
_published: list["Addition"] = []


class _Cvar(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p), ("type", c_int), ("address", c_void_p)),
        *(("length", c_int), ("choices", c_void_p), ("all_equal", c_int)),
        *(("accept", c_void_p), ("data", c_void_p)),
    )


class _Pvar(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p), ("var_class", c_int), ("type", c_int)),
        *(("address", c_void_p), ("read", c_void_p), ("data", c_void_p)),
    )


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_int))


class _Event(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("description", c_char_p), ("demands", c_int)),
        ("fields", c_void_p),
    )


class _Value(ctypes.Union):
    _fields_ = (("as_int", c_int), ("as_unsigned", c_ulonglong), ("as_double", c_double))


class Addition:
    def __init__(self, name: str, description: str) -> None:
        if not (
            isinstance(name, str) and name.isascii() and name.isidentifier() and len(name) < 256
        ):
            raise Error(f"{name!r} cannot be a name in MPI_T: use letters, digits and underscores.")
        self.name, self.description = name, str(description)

    def _texts(self) -> tuple[bytes, bytes]:
        return self.name.encode(), self.description.encode(errors="replace")

    def _provide(self, core: Any, provider: bytes) -> int:
        raise NotImplementedError


def publish(addition: Addition, core: Any, provider: str) -> None:
    if addition._provide(core, os.fsencode(provider)):
        raise Error(
            f"The tool {provider} cannot add {addition.name}: the name is taken, or tools have "
            "added too many. Give each instance's variables and events names of their own."
        )
    _published.append(addition)


def _checked_value(name: str, c_type: Any, value: Any) -> Any:
    """The value, if the C type can hold it. ctypes itself would let an integer overflow."""
    with contextlib.suppress(TypeError):
        converted = c_type(value).value
        if c_type is c_double or converted == value:
            return converted
    kind = {c_int: "a 32-bit integer", c_ulonglong: "an integer, 0 or more"}.get(c_type, "a number")
    raise Error(f"{name} takes {kind}, not {value!r}.")


class AddedCvar(Addition):
    """A tool's control variable, with its `name` and `description`. `Tool.add_cvar` makes one."""

    def __init__(
        self,
        name: str,
        default: bool | int | float | str,
        description: str,
        choices: Sequence[str] | None,
        all_equal: bool,
    ) -> None:
        super().__init__(name, description)
        self._is_bool = isinstance(default, bool)
        self._choices = ("false", "true") if self._is_bool else tuple(map(str, choices or ()))
        self._all_equal = bool(all_equal)
        self._storage: Any
        if self._choices or isinstance(default, int):
            self._type, self._storage = _INT, c_int()
        elif isinstance(default, str):
            self._type, self._storage = _TEXT, bytearray(_TEXT_BYTES)
        else:
            self._type, self._storage = _DOUBLE, c_double()
        self.value = default

    @property
    def value(self) -> Any:
        """The present value, which the tool or any user of MPI_T may have written."""
        if self._type == _TEXT:
            return self._storage.partition(b"\0")[0].decode(errors="replace")
        number = self._storage.value
        return bool(number) if self._is_bool else self._choices[number] if self._choices else number

    @value.setter
    def value(self, value: Any) -> None:
        if self._type == _TEXT:
            if len(text := str(value).encode(errors="replace")) >= _TEXT_BYTES:
                raise Error(f"{self.name} holds at most {_TEXT_BYTES - 1} bytes.")
            self._storage[:] = text.ljust(_TEXT_BYTES, b"\0")
        elif self._is_bool:
            self._storage.value = bool(value)
        elif not self._choices:
            self._storage.value = _checked_value(self.name, type(self._storage), value)
        elif value in self._choices:
            self._storage.value = self._choices.index(value)
        else:
            raise Error(f"{self.name} takes one of {', '.join(self._choices)}, not {value!r}.")

    def _provide(self, core: Any, provider: bytes) -> int:
        storage = ctypes.c_char.from_buffer(self._storage) if self._type == _TEXT else self._storage
        names = (c_char_p * (len(self._choices) + 1))(*(name.encode() for name in self._choices))
        choices = ctypes.addressof(names) if self._choices else None
        address = ctypes.addressof(storage)
        cvar = _Cvar(*self._texts(), self._type, address, _TEXT_BYTES, choices, self._all_equal)
        return int(core.mpiscope_provide_cvar(provider, byref(cvar)))


class AddedPvar(Addition):
    """A tool's performance variable, with its `name` and `description`. See `Tool.add_pvar`."""

    def __init__(self, name: str, var_class: str, description: str) -> None:
        super().__init__(name, description)
        if var_class not in CLASSES:
            raise Error(f"The class of {name} is one of {', '.join(CLASSES)}, not {var_class!r}.")
        self._class = CLASSES.index(var_class)
        self._type = {"state": _INT, "counter": _UNSIGNED}.get(var_class, _DOUBLE)
        self._storage: Any = _C_TYPES[self._type]()

    @property
    def value(self) -> Any:
        """The present value. The tool sets it, or adds to it."""
        return self._storage.value

    @value.setter
    def value(self, value: float) -> None:
        self._storage.value = _checked_value(self.name, _C_TYPES[self._type], value)

    def _provide(self, core: Any, provider: bytes) -> int:
        pvar = _Pvar(*self._texts(), self._class, self._type, ctypes.addressof(self._storage))
        return int(core.mpiscope_provide_pvar(provider, byref(pvar)))


class AddedEvent(Addition):
    """A tool's type of event, with its `name` and `description`. The tool is its source."""

    def __init__(
        self, name: str, fields: Mapping[str, type], description: str, demands: object
    ) -> None:
        super().__init__(name, description)
        if len(fields) > _MOST_FIELDS or not set(fields.values()) <= {int, float}:
            raise Error(f"{name} may have up to {_MOST_FIELDS} fields, each an int or a float.")
        self._types = {field: _INT if kind is int else _DOUBLE for field, kind in fields.items()}
        self._demands = parse_safety(demands)
        self._raise: Any = None

    def emit(self, demands: object = None, /, **fields: float) -> None:
        """Raises an event with these fields, and runs its callbacks now, on this thread.

        `demands` is a safety level that this one occurrence needs, on top of its type's.
        """
        if fields.keys() != self._types.keys():
            raise Error(f"{self.name} has the fields {list(self._types)}, not {list(fields)}.")
        values = (_Value * len(fields))()
        for value, (field, kind) in zip(values, self._types.items(), strict=True):
            converted = _checked_value(f"{field} of {self.name}", _C_TYPES[kind], fields[field])
            setattr(value, "as_int" if kind == _INT else "as_double", converted)
        if self._raise is not None:
            core, handle, source = self._raise
            level = self._demands if demands is None else parse_safety(demands)
            core.mpiscope_T_raise_event(handle, source, core.mpiscope_safety_at(level), values)

    def _provide(self, core: Any, provider: bytes) -> int:
        fields = (_Field * (len(self._types) + 1))(
            *(_Field(field.encode(), kind) for field, kind in self._types.items())
        )
        demands = core.mpiscope_safety_at(self._demands)
        event = _Event(*self._texts(), demands, ctypes.addressof(fields))
        handle, source = c_void_p(), c_int()
        name = bytes(byte if bytes([byte]).isalnum() else ord("_") for byte in provider)
        failed = core.mpiscope_provide_source(
            provider, name, b"The tool of this name.", byref(source)
        ) or core.mpiscope_provide_event(provider, byref(event), byref(handle))
        if not failed:
            self._raise = core, handle, source
        return int(failed)
