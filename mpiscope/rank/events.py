"""Reports the events that a rank is subscribed to, and counts those that any listener missed."""

import ctypes
import json
import math
import struct
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from mpiscope import mpit
from mpiscope.mpit import _abi
from mpiscope.mpit._events import drop_warning
from mpiscope.mpit._safety import python_safety
from mpiscope.rank.core import Probe
from mpiscope.recording import Row

# How many events of one type are kept between two reports, which are half a second apart.
_BUFFER_EVENTS = 5000


class _Subscription:
    """A subscription to one type of event. The core buffers its events, and this fetches them."""

    def __init__(self, core: Any, event: mpit.Event, safety: mpit.Safety) -> None:
        self.event, self._core = event, core
        core.mpiscope_subscribe.restype = c_void_p
        fields = len(event.fields)
        self.handle = c_void_p(core.mpiscope_subscribe(event.index, safety, fields, _BUFFER_EVENTS))
        if not self.handle:
            raise mpit.NotSupportedError(f"{event.provider} refused a callback for {event.name}.")
        # Each field has 8 bytes, and its value at their start.
        codes = (_abi.DATATYPES.get(name, (ctypes.c_uint64,))[0] for name in event.fields.values())
        self._entry = struct.Struct("QQ" + "".join(f"{_struct_code(code)}0Q" for code in codes))
        self._buffer = ctypes.create_string_buffer(_BUFFER_EVENTS * self._entry.size)

    def set_level(self, safety: mpit.Safety) -> None:
        if self._core.mpiscope_set_subscription_level(self.handle, safety):
            raise mpit.NotSupportedError(f"{self.event.provider} refused a callback at that level.")

    def take(self, sources: dict[int, str]) -> Iterator[Row]:
        count = self._core.mpiscope_take_events(self.handle, self._buffer)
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
            demanded = self._core.mpiscope_take_losses(self.handle, index, counts)
            too_demanding, reported, overflowed = counts
            which = {"name": self.event.name, "origin": origin}
            if too_demanding or reported:
                yield which | _safety_loss(demanded, too_demanding, reported)
            if overflowed:
                yield which | {"reason": "buffer", "dropped": overflowed, "reported": 0}


def _struct_code(c_type: Any) -> str:
    """The struct module's code for a C type, with a character as a number."""
    return str(c_type._type_).replace("c", "b")


def _safety_loss(demanded: int, dropped: int, reported: int) -> Row:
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
    def __init__(self, probe: Probe) -> None:
        self._probe, self._core = probe, probe.core
        self._subscriptions: dict[str, _Subscription] = {}
        self._sources: dict[int, str] = {}
        self._since_ticks = probe.ticks()

    def subscribe(self, name: str, safety: str, check_only: bool) -> str | None:
        event, level = mpit.event(name), python_safety(safety)
        if event.binding != "none":
            raise mpit.NotSupportedError(
                f"{name} is bound to an MPI object. Register for it with mpiscope.mpit."
            )
        warning = drop_warning(event, level) if level < event.demands else None
        if check_only:
            return warning
        self._sources = {source.index: source.name for source in mpit.sources()}
        if name in self._subscriptions:
            self._subscriptions[name].set_level(level)
        else:
            self._subscriptions[name] = _Subscription(self._core, event, level)
        self._record(name, True, f"At {level.name}.")
        return warning

    def unsubscribe(self, name: str) -> None:
        if name in self._subscriptions:
            self._end(name, None)
        else:
            mpit.event(name)

    def end_removed(self) -> None:
        """Ends the subscriptions to events whose tool has been removed."""
        self._sources = {source.index: source.name for source in mpit.sources()}
        listed = {event.index for event in mpit.events()}
        for name, subscription in list(self._subscriptions.items()):
            if subscription.event.index not in listed:
                self._end(name, "Its tool was removed.")

    def _end(self, name: str, note: str | None) -> None:
        self._core.mpiscope_unsubscribe(self._subscriptions[name].handle)
        self.report()
        self._core.mpiscope_free_subscription(self._subscriptions.pop(name).handle)
        self._record(name, False, note)

    def _record(self, name: str, active: bool, note: str | None) -> None:
        row = {"kind": "event", "name": name, "active": active, "note": note}
        self._probe.rows("watches", [{"time_ticks": self._probe.ticks(), **row}])

    def report(self) -> None:
        losses = list(self._losses_of_added_events())
        for subscription in self._subscriptions.values():
            self._probe.rows("events", list(subscription.take(self._sources)), lossy=True)
            losses += subscription.take_losses(self._sources)
        ticks = self._probe.ticks()
        span = {"stage": "event", "start_ticks": self._since_ticks, "end_ticks": ticks}
        drops = [{**span, "name": x["name"], "count": x["dropped"]} for x in losses if x["dropped"]]
        self._probe.rows("event_drops", [{"time_ticks": ticks, **loss} for loss in losses])
        self._probe.rows("drops", drops)
        self._since_ticks = ticks

    def _losses_of_added_events(self) -> Iterator[Row]:
        """Counts over all registrations in the process, the program's own included."""
        drops, cursor = _Drops(), c_int()
        while self._core.mpiscope_take_drops(byref(cursor), byref(drops)):
            which = {"name": drops.event.decode(), "origin": drops.source.decode()}
            yield which | _safety_loss(drops.demanded, drops.dropped, drops.reported)

    def release(self) -> None:
        for name in list(self._subscriptions):
            self._end(name, None)
