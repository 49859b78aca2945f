"""Callbacks for events and for their loss."""

import atexit
import ctypes
import itertools
import warnings
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, byref, c_int, c_longlong, c_void_p
from dataclasses import dataclass
from typing import Any

from mpiscope.mpit._errors import DropWarning, InvalidHandleError
from mpiscope.mpit._events import Event, Source, describe_source
from mpiscope.mpit._library import library
from mpiscope.mpit._objects import Bound, Freeable, MpiObject
from mpiscope.mpit._safety import Safety, python_level
from mpiscope.mpit._values import Codec, Value


@dataclass(frozen=True)
class Occurrence:
    """One event, copied out of MPI. `safety` is what its context demands of the callback."""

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
    """An interest in one type of event, with at most one callback for each safety level."""

    def __init__(self, event: Event, target: MpiObject | None) -> None:
        self.event = event
        self._library = library()
        self._bound = Bound(self._library, event.name, event.binding, target)
        self._no_info = self._library.predefined("MPI_INFO_NULL")
        self._codecs = [Codec(name, datatype) for name, datatype in event.fields.items()]
        self._sources: dict[int, Source] = {}
        self._levels: set[Safety] = set()
        self._callback_keys: list[int] = []
        self._dropped: DroppedHandler | None = None
        handle = c_void_p()
        self._call("handle_alloc", event.index, self._bound.argument, self._no_info, byref(handle))
        self._handle: c_void_p | None = handle
        self._key = next(_keys)
        _registrations[self._key] = self
        if self._library.registry:
            self._library.registry.mpiscope_T_event_warns_itself(handle)

    def _call(self, name: str, *args: object) -> None:
        self._library.call(f"event_{name}", *args, on=self.event.name)

    def _live(self) -> c_void_p:
        if self._handle is None:
            raise InvalidHandleError(f"This registration for {self.event.name} has been freed.")
        return self._handle

    def set_callback(
        self,
        callback: Callback | None,
        safety: Safety | str = Safety.THREAD_SAFE,
        user_data: Any = None,
    ) -> None:
        """Has `callback(occurrence, user_data)` serve this level, or with None removes one.

        An event goes to the lowest callback at or above the level that it demands.
        """
        level, handle = python_level(safety), self._live()
        if callback is None:
            self._call("register_callback", handle, level, self._no_info, None, None)
            self._levels.discard(level)
            return
        if not callable(callback):
            raise TypeError(f"A callback is a function, not {callback!r}.")
        if max(self._levels | {level}) < self.event.demands:
            warnings.warn(silence(self.event, level), DropWarning, stacklevel=2)
        self._install(callback, level, user_data)

    def _install(self, callback: Callback, level: Safety, user_data: Any) -> None:
        handle, key = self._live(), next(_keys)
        _callbacks[key] = self, callback, user_data
        self._callback_keys.append(key)
        self._call("register_callback", handle, level, self._no_info, c_void_p(key), _on_event)
        self._levels.add(level)

    def set_dropped_handler(self, handler: DroppedHandler | None) -> None:
        """Has `handler(count, source, safety, user_data)` told of events dropped from now on.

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
        handle, self._handle = self._handle, None
        if handle is not None:
            self._call("handle_free", handle, c_void_p(self._key), _on_free)

    def _source(self, index: int) -> Source:
        if index not in self._sources:
            self._sources[index] = describe_source(self._library, index)
        return self._sources[index]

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
        return Occurrence(self.event, origin, ticks.value, Safety(safety), fields)


def silence(event: Event, level: Safety) -> str:
    """Why a callback at `level` will hear nothing of `event`."""
    return (
        f"{event.name} demands {event.demands.name}, and the callback is at {level.name}. Its "
        "events are dropped, and the dropped handler is not called, until a callback at "
        f"{event.demands.name} or above is registered."
    )


def _deliver(instance: int, _: int, safety: int, key: int) -> None:
    registration, callback, user_data = _callbacks[key]
    callback(registration._copy(c_void_p(instance), safety), user_data)


def _report(count: int, _: int, source: int, safety: int, key: int) -> None:
    registration, _callback, user_data = _callbacks[key]
    if handler := registration._dropped:
        handler(count, registration._source(source), Safety(safety), user_data)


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
