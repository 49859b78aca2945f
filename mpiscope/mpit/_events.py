"""Types of events, their sources, and the callbacks for their occurrences and for their loss."""

import atexit
import ctypes
import itertools
import warnings
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, byref, c_int, c_longlong, c_void_p
from dataclasses import dataclass, field
from typing import Any

from mpiscope.mpit import _abi, _vendors
from mpiscope.mpit._errors import DropWarning
from mpiscope.mpit._library import DESCRIPTION_BYTES, NAME_BYTES, Library, StringOut, library
from mpiscope.mpit._objects import BoundObject, Freeable, MpiObject
from mpiscope.mpit._safety import Safety, python_safety
from mpiscope.mpit._values import Codec, Value, read_enum

_MOST_FIELDS = 256


@dataclass(frozen=True)
class Event:
    """A type of event.

    - `name`, `description`, `index`, `verbosity`: as MPI_T lists it.
    - `fields`: the name of each field's MPI datatype, by the field's name.
    - `binding`: the kind of MPI object that a registration needs, such as "comm", or "none".
    - `demands`: the lowest `Safety` that an occurrence is known to demand of a callback.
    - `provider`: the library's vendor, or the tool that added it.
    """

    name: str
    index: int = field(repr=False)
    fields: Mapping[str, str] = field(hash=False)
    binding: str = field(repr=False)
    verbosity: str = field(repr=False)
    demands: Safety = field(repr=False)
    provider: str
    description: str = field(repr=False)

    def register(self, target: MpiObject | None = None) -> "Registration":
        """Returns a registration with no callback yet. `target` is the object to bind it to."""
        return Registration(self, target)


def describe(library: Library, index: int) -> Event:
    name, description = StringOut(NAME_BYTES), StringOut(DESCRIPTION_BYTES)
    verbosity, binding, count, enum = c_int(), c_int(), c_int(_MOST_FIELDS), c_void_p()
    abi, tool = library.abi, library.added_by("event", index)
    datatypes, offsets = (abi.handle * _MOST_FIELDS)(), (ctypes.c_ssize_t * _MOST_FIELDS)()
    library.call(
        "event_get_info",
        *(index, *name.args, byref(verbosity), datatypes, offsets, byref(count)),
        *(byref(enum), None, *description.args, byref(binding)),
    )
    if not tool and library.vendor != "Open MPI":
        # MPICH refuses a null argument here, and returns an enumeration that it never set.
        enum = c_void_p()
    names = {number: item for item, number in read_enum(library, enum).items()}
    if tool:
        assert library.registry is not None
        demands = Safety(library.registry.mpiscope_T_event_demand(index))
    else:
        demands = _vendors.least_demand(library.vendor)
    return Event(
        name=str(name),
        index=index,
        fields={
            names.get(element, str(element)): library.datatype(datatype)
            for element, datatype in enumerate(datatypes[: count.value])
        },
        binding=_abi.named(_abi.BINDINGS, abi.first_binding, binding.value),
        verbosity=abi.verbosity(verbosity.value),
        demands=demands,
        provider=tool or library.vendor,
        description=str(description),
    )


def events() -> list[Event]:
    """Lists the types of events. Most libraries have none, unless tools have added some."""
    return library().listed("event", describe)


def event(name: str) -> Event:
    """Returns the type of event with this name, or raises `UnknownNameError`."""
    return library().find("event", name, describe)


@dataclass(frozen=True)
class Source:
    """A source of events, which has a clock of its own.

    - `name`, `description`, `index`: as MPI_T lists it.
    - `ordered`: whether its events are delivered in the order of their timestamps.
    - `ticks_per_second`, `max_ticks`: its clock's rate, and the value after which it wraps round.
    - `provider`: the library's vendor, or the tool that added it.
    """

    name: str
    index: int = field(repr=False)
    ordered: bool
    ticks_per_second: int = field(repr=False)
    max_ticks: int = field(repr=False)
    provider: str
    description: str = field(repr=False)

    def ticks(self) -> int:
        """Returns the present time on this source's clock."""
        now = c_longlong()
        library().call("source_get_timestamp", self.index, byref(now), on=self.name)
        return now.value


def describe_source(library: Library, index: int) -> Source:
    name, description = StringOut(NAME_BYTES), StringOut(DESCRIPTION_BYTES)
    ordering, per_second, most = c_int(), c_longlong(), c_longlong()
    library.call(
        "source_get_info",
        *(index, *name.args, *description.args, byref(ordering), byref(per_second), byref(most)),
        None,
    )
    return Source(
        name=str(name),
        index=index,
        ordered=ordering.value == library.abi.source_ordered,
        ticks_per_second=per_second.value,
        max_ticks=most.value,
        provider=library.added_by("source", index) or library.vendor,
        description=str(description),
    )


def sources() -> list[Source]:
    """Lists the sources of events."""
    return library().listed("source", describe_source)


@dataclass(frozen=True)
class Occurrence:
    """One event that has happened, as a callback receives it.

    - `event`, `source`: its type, and where it came from.
    - `ticks`: when it happened, on the source's clock.
    - `safety`: what the context in which it was raised demands of the callback.
    - `fields`: its data, by name.
    """

    event: Event
    source: Source
    ticks: int
    safety: Safety
    fields: Mapping[str, Value]


Callback = Callable[[Occurrence, Any], object]
DroppedHandler = Callable[[int, Source, Safety, Any], object]

# MPI is given a key into this as user data. A callback that was replaced may still be running or
# about to, so its entry stays until MPI says that the registration is free.
_callbacks: dict[int, tuple["Registration", Callback, Any]] = {}
_registrations: dict[int, "Registration"] = {}
_keys = itertools.count(1)


class Registration(Freeable):
    """The callbacks for one type of `event`, at most one for each safety level.

    `Event.register` makes one. It is a context manager, which frees it.
    """

    def __init__(self, event: Event, target: MpiObject | None) -> None:
        self.event = event
        self._library = library()
        self._bound = BoundObject(self._library, event.name, event.binding, target)
        self._no_info = self._library.predefined("MPI_INFO_NULL")
        self._codecs = [Codec(name, datatype) for name, datatype in event.fields.items()]
        self._sources: dict[int, Source] = {}
        self._levels: set[Safety] = set()
        self._callback_keys: list[int] = []
        self._dropped: DroppedHandler | None = None
        handle = c_void_p()
        self._call("handle_alloc", event.index, self._bound.argument, self._no_info, byref(handle))
        self._handle, self._what = handle, f"registration for {event.name}"
        self._key, self._address = next(_keys), handle.value
        _registrations[self._key] = self
        if self._library.registry:
            self._library.registry.mpiscope_T_event_warns_itself(handle)

    def _call(self, name: str, *args: object) -> None:
        self._library.call(f"event_{name}", *args, on=self.event.name)

    def set_callback(
        self,
        callback: Callback | None,
        safety: Safety | str = Safety.THREAD_SAFE,
        user_data: Any = None,
    ) -> None:
        """Sets `callback(occurrence, user_data)` for one safety level, or removes it with None.

        An event goes to the lowest callback at or above the level that it demands.
        """
        level, handle = python_safety(safety), self._live()
        number = self._library.abi.safety_levels[level]
        if callback is None:
            self._call("register_callback", handle, number, self._no_info, None, None)
            self._levels.discard(level)
            return
        if not callable(callback):
            raise TypeError(f"A callback is a function, not {callback!r}.")
        if max(self._levels | {level}) < self.event.demands:
            warnings.warn(drop_warning(self.event, level), DropWarning, stacklevel=2)
        key = next(_keys)
        _callbacks[key] = self, callback, user_data
        self._callback_keys.append(key)
        self._call("register_callback", handle, number, self._no_info, c_void_p(key), _on_event)
        self._levels.add(level)

    def set_dropped_handler(self, handler: DroppedHandler | None) -> None:
        """Sets `handler(count, source, safety, user_data)`, which is told of dropped events.

        It runs just before the next event that a callback gets from that source, with that
        callback's user data. While no callback qualifies, it never runs.
        """
        if handler is not None and not callable(handler):
            raise TypeError(f"A dropped handler is a function, not {handler!r}.")
        self._dropped = handler
        # MPICH would call a null handler for drops that it has already counted.
        if handler is not None or self.event.provider != "MPICH":
            self._call("set_dropped_handler", self._live(), _on_dropped if handler else None)

    def free(self) -> None:
        """Ends the registration. A second call does nothing."""
        handle, self._handle = self._handle, None
        if handle is not None:
            self._call("handle_free", handle, c_void_p(self._key), _on_free)

    def _source(self, index: int) -> Source:
        if index not in self._sources:
            self._sources[index] = describe_source(self._library, index)
        return self._sources[index]

    def _safety(self, number: int) -> Safety:
        # Open MPI's libmpi_abi gives callbacks the numbers of its own ABI.
        levels = self._library.abi.safety_levels
        return Safety(levels.index(number) if number in levels else number)

    def _copy(self, instance: c_void_p, safety: int) -> Occurrence:
        source, ticks = c_int(), c_longlong()
        self._call("get_source", instance, byref(source))
        self._call("get_timestamp", instance, byref(ticks))
        fields = {}
        for element, codec in enumerate(self._codecs):
            buffer = codec.buffer(1)
            self._call("read", instance, element, buffer)
            fields[codec.name] = codec.decode(buffer, 1)
        origin = self._source(source.value)
        return Occurrence(self.event, origin, ticks.value, self._safety(safety), fields)


def drop_warning(event: Event, level: Safety) -> str:
    """The warning that a callback at `level` will never be called for `event`."""
    return (
        f"{event.name} demands {event.demands.name}, and the callback is at {level.name}. Its "
        "events are dropped, and the dropped handler is not called, until a callback at "
        f"{event.demands.name} or above is registered."
    )


def _deliver(instance: int, _: int, safety: int, key: int) -> None:
    registration, callback, user_data = _callbacks[key]
    callback(registration._copy(c_void_p(instance), safety), user_data)


def _report(count: int, address: int, source: int, safety: int, key: int) -> None:
    # Open MPI gives the handler no user data, so it gets that of the newest callback.
    keys = (each for each, (owner, *_) in list(_callbacks.items()) if owner._address == address)
    if not (key := key or max(keys, default=0)):
        return
    registration, _callback, user_data = _callbacks[key]
    if handler := registration._dropped:
        handler(count, registration._source(source), registration._safety(safety), user_data)


def _forget(_: int, _safety: int, key: int) -> None:
    for callback_key in _registrations.pop(key)._callback_keys:
        del _callbacks[callback_key]


# ctypes reports an exception in these through sys.unraisablehook, and MPI carries on.
_on_event = CFUNCTYPE(None, c_void_p, c_void_p, c_int, ctypes.c_size_t)(_deliver)
_on_dropped = CFUNCTYPE(None, c_longlong, c_void_p, c_int, c_int, ctypes.c_size_t)(_report)
_on_free = CFUNCTYPE(None, c_void_p, c_int, ctypes.c_size_t)(_forget)


@atexit.register
def _free_all() -> None:
    """mpi4py finalizes MPI after Python has gone, when a callback would crash."""
    for registration in list(_registrations.values()):
        registration.free()
