"""The events that a rank's agent records, and the count of those that anyone has missed."""

import ctypes
import json
import math
import struct
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from mpiscope import mpit
from mpiscope.mpit import _abi
from mpiscope.mpit._library import Library
from mpiscope.mpit._registrations import silence
from mpiscope.mpit._safety import python_level
from mpiscope.rank.core import Probe
from mpiscope.rank.reports import send
from mpiscope.recording import Row

# Of one type of event between two reports, which are half a second apart.
MOST_WAITING = 5000


class _Subscription:
    """The probe's callbacks keep the events, and this fetches them."""

    def __init__(self, registry: Any, event: mpit.Event, safety: mpit.Safety) -> None:
        self.event, self._registry = event, registry
        registry.mpiscope_subscribe.restype = c_void_p
        fields = len(event.fields)
        self._handle = c_void_p(
            registry.mpiscope_subscribe(event.index, safety, fields, MOST_WAITING)
        )
        if not self._handle:
            raise mpit.NotSupportedError(f"{event.provider} refused a callback for {event.name}.")
        # Each field has 8 bytes, and its value at their start.
        codes = (_abi.DATATYPES.get(name, (ctypes.c_uint64,))[0] for name in event.fields.values())
        self._entry = struct.Struct("QQ" + "".join(f"{_code(code)}0Q" for code in codes))
        self._buffer = ctypes.create_string_buffer(MOST_WAITING * self._entry.size)

    def set_level(self, safety: mpit.Safety) -> None:
        if self._registry.mpiscope_set_subscription_level(self._handle, safety):
            raise mpit.NotSupportedError(f"{self.event.provider} refused a callback at that level.")

    def take(self, sources: dict[int, str]) -> Iterator[Row]:
        count = self._registry.mpiscope_take_events(self._handle, self._buffer)
        taken = memoryview(self._buffer)[: count * self._entry.size]
        for ticks, source, *values in self._entry.iter_unpack(taken):
            # JSON has no number for "nan" and "inf".
            values = [
                str(v) if isinstance(v, float) and not math.isfinite(v) else v for v in values
            ]
            fields = json.dumps(dict(zip(self.event.fields, values, strict=True)))
            origin = sources.get(source)
            yield {"name": self.event.name, "origin": origin, "time_ticks": ticks, "fields": fields}

    def take_losses(self, sources: dict[int, str]) -> Iterator[Row]:
        counts = (c_uint64 * 3)()
        for index, origin in sources.items():
            demanded = self._registry.mpiscope_take_losses(self._handle, index, counts)
            too_demanding, reported, overflowed = counts
            which = {"name": self.event.name, "origin": origin}
            if too_demanding or reported:
                yield which | _for_safety(demanded, too_demanding, reported)
            if overflowed:
                yield which | {"reason": "buffer", "dropped": overflowed, "reported": 0}

    def stop(self) -> None:
        self._registry.mpiscope_unsubscribe(self._handle)

    def free(self) -> None:
        self._registry.mpiscope_free_subscription(self._handle)


def _code(c_type: Any) -> str:
    """The struct module's code for a C type, with a character as a number."""
    return str(c_type._type_).replace("c", "b")


def _for_safety(demanded: int, dropped: int, reported: int) -> Row:
    level = mpit.Safety(demanded).name
    return {"reason": "safety", "demanded": level, "dropped": dropped, "reported": reported}


class _Drops(ctypes.Structure):
    """struct registry_drops in the probe."""

    _fields_ = (
        ("event", ctypes.c_char_p),
        ("source", ctypes.c_char_p),
        ("dropped", c_uint64),
        ("reported", c_uint64),
        ("demanded", c_int),
    )


class Events:
    def __init__(self, probe: Probe, library: Library) -> None:
        self._probe, self._registry = probe, library.registry
        self._subscriptions: dict[str, _Subscription] = {}
        self._sources: dict[int, str] = {}
        self._since_ticks = probe.ticks()

    def subscribe(self, name: str, safety: str, check_only: bool) -> str | None:
        event, level = mpit.event(name), python_level(safety)
        if event.binding != "none":
            raise mpit.NotSupportedError(
                f"{name} is bound to an MPI object. Register for it with mpiscope.mpit."
            )
        warning = silence(event, level) if level < event.demands else None
        if check_only:
            return warning
        self._sources = {source.index: source.name for source in mpit.sources()}
        if name in self._subscriptions:
            self._subscriptions[name].set_level(level)
        else:
            self._subscriptions[name] = _Subscription(self._registry, event, level)
        self._log(name, True, f"At {level.name}.")
        return warning

    def unsubscribe(self, name: str) -> None:
        if name in self._subscriptions:
            self._end(name, None)
        else:
            mpit.event(name)

    def end_removed(self) -> None:
        """After MPI_T's lists have changed."""
        self._sources = {source.index: source.name for source in mpit.sources()}
        listed = {event.index for event in mpit.events()}
        for name, subscription in list(self._subscriptions.items()):
            if subscription.event.index not in listed:
                self._end(name, "Its tool was removed.")

    def _end(self, name: str, note: str | None) -> None:
        self._subscriptions[name].stop()
        self.report()
        self._subscriptions.pop(name).free()
        self._log(name, False, note)

    def _log(self, name: str, active: bool, note: str | None) -> None:
        row = {"kind": "event", "name": name, "active": active, "note": note}
        self._probe.rows("watches", [{"time_ticks": self._probe.ticks(), **row}])

    def report(self) -> None:
        losses = list(self._registry_losses())
        for subscription in self._subscriptions.values():
            send(self._probe, "events", list(subscription.take(self._sources)), lossy=True)
            losses += subscription.take_losses(self._sources)
        ticks = self._probe.ticks()
        span = {"stage": "event", "start_ticks": self._since_ticks, "end_ticks": ticks}
        drops = [{**span, "name": x["name"], "count": x["dropped"]} for x in losses if x["dropped"]]
        send(self._probe, "event_drops", [{"time_ticks": ticks, **loss} for loss in losses])
        send(self._probe, "drops", drops)
        self._since_ticks = ticks

    def _registry_losses(self) -> Iterator[Row]:
        """Of added events, over every registration in the process."""
        assert self._registry is not None
        drops, cursor = _Drops(), c_int()
        while self._registry.mpiscope_take_drops(byref(cursor), byref(drops)):
            which = {"name": drops.event.decode(), "origin": drops.source.decode()}
            yield which | _for_safety(drops.demanded, drops.dropped, drops.reported)

    def release(self) -> None:
        for name in list(self._subscriptions):
            self._end(name, None)
