"""Types of events, and their sources."""

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_int, c_longlong, c_void_p
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mpiscope.mpit import _abi
from mpiscope.mpit._library import DESCRIPTION_BYTES, NAME_BYTES, Library, Text, library
from mpiscope.mpit._objects import MpiObject
from mpiscope.mpit._safety import Safety
from mpiscope.mpit._values import read_enum

if TYPE_CHECKING:
    from mpiscope.mpit._registrations import Registration

_MOST_FIELDS = 256


@dataclass(frozen=True)
class Source:
    """Where events come from, with a clock of its own."""

    name: str
    index: int = field(repr=False)
    ordered: bool
    ticks_per_second: int = field(repr=False)
    max_ticks: int = field(repr=False)
    provider: str
    description: str = field(repr=False)

    def ticks(self) -> int:
        """The present time on this source's clock."""
        now = c_longlong()
        library().call("source_get_timestamp", self.index, byref(now), on=self.name)
        return now.value


@dataclass(frozen=True)
class Event:
    """A type of event. `fields` gives each element's datatype, and `demands` the least safety
    level that an occurrence is known to demand."""

    name: str
    index: int = field(repr=False)
    fields: Mapping[str, str] = field(hash=False)
    binding: str = field(repr=False)
    verbosity: str = field(repr=False)
    demands: Safety = field(repr=False)
    provider: str
    description: str = field(repr=False)

    def register(self, target: MpiObject | None = None) -> "Registration":
        """A registration with no callback yet."""
        from mpiscope.mpit._registrations import Registration

        return Registration(self, target)


def describe(library: Library, index: int) -> Event:
    name, description = Text(NAME_BYTES), Text(DESCRIPTION_BYTES)
    verbosity, binding, count, enum = c_int(), c_int(), c_int(_MOST_FIELDS), c_void_p()
    abi, tool = library.abi, library.added_by("event", index)
    datatypes, offsets = (abi.handle * _MOST_FIELDS)(), (ctypes.c_ssize_t * _MOST_FIELDS)()
    library.call(
        "event_get_info",
        *(index, *name.args, byref(verbosity), datatypes, offsets, byref(count)),
        *(byref(enum), None, *description.args, byref(binding)),
    )
    if not tool and abi is _abi.MPICH:
        # MPICH refuses a null argument here, and returns an enumeration that it never set.
        enum = c_void_p()
    names = {number: item for item, number in read_enum(library, enum).items()}
    if tool:
        assert library.registry is not None
        demands = Safety(library.registry.mpiscope_T_event_demand(index))
    else:
        demands = Safety.MPI_RESTRICTED if library.vendor == "MPICH" else Safety.NONE
    return Event(
        name=str(name),
        index=index,
        fields={
            names.get(element, str(element)): library.datatype(datatype)
            for element, datatype in enumerate(datatypes[: count.value])
        },
        binding=_abi.named(_abi.BINDINGS, abi.first_binding, binding.value),
        verbosity=_abi.named(_abi.VERBOSITIES, abi.first_verbosity, verbosity.value),
        demands=demands,
        provider=tool or library.vendor,
        description=str(description),
    )


def describe_source(library: Library, index: int) -> Source:
    name, description = Text(NAME_BYTES), Text(DESCRIPTION_BYTES)
    unordered, per_second, most = c_int(), c_longlong(), c_longlong()
    library.call(
        "source_get_info",
        *(index, *name.args, *description.args, byref(unordered), byref(per_second), byref(most)),
        None,
    )
    return Source(
        name=str(name),
        index=index,
        ordered=not unordered,
        ticks_per_second=per_second.value,
        max_ticks=most.value,
        provider=library.added_by("source", index) or library.vendor,
        description=str(description),
    )


def events() -> list[Event]:
    """Empty on a library that has no event functions, unless tools have added some."""
    return library().listed("event", describe)


def event(name: str) -> Event:
    return library().find("event", name, describe)


def sources() -> list[Source]:
    return library().listed("source", describe_source)
