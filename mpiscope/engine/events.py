"""The events that a rank's agent records, and the count of those that anyone has missed."""

import collections
import ctypes
import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mpiscope import mpit
from mpiscope.engine.reports import Row, send
from mpiscope.mpit._library import Library
from mpiscope.mpit._registrations import silence
from mpiscope.mpit._safety import python_level

if TYPE_CHECKING:
    from mpiscope.engine.probe import Probe

# Of one type of event between two reports, which are half a second apart.
MOST_WAITING = 5000

# An event's name, its source, and why it was lost.
Loss = tuple[str, str, str]


class _Subscription:
    """Callbacks run on the program's threads, so they only append and count."""

    def __init__(self, probe: "Probe", event: mpit.Event, safety: mpit.Safety, added: bool) -> None:
        self._probe, self.safety = probe, safety
        self.waiting: collections.deque[tuple[int, mpit.Occurrence]] = collections.deque()
        self.lost: collections.Counter[tuple[str, str]] = collections.Counter()
        self.demanded = event.demands
        self._registrations = [event.register()]
        self._registrations[0]._install(self._keep, safety, None)
        if not added and safety < mpit.Safety.THREAD_SAFE:
            # The library would never say how many it has dropped, so a second registration counts.
            self._registrations.append(event.register())
            self._registrations[1].set_callback(self._witness)

    def _keep(self, occurrence: mpit.Occurrence, _: None) -> None:
        if len(self.waiting) < MOST_WAITING:
            self.waiting.append((self._probe.ticks(), occurrence))
        else:
            self.lost[occurrence.source.name, "buffer"] += 1

    def _witness(self, occurrence: mpit.Occurrence, _: None) -> None:
        if occurrence.safety > self.safety:
            self.demanded = max(self.demanded, occurrence.safety)
            self.lost[occurrence.source.name, "safety"] += 1

    def free(self) -> None:
        for registration in self._registrations:
            registration.free()


class _Drops(ctypes.Structure):
    """struct registry_drops in the probe."""

    _fields_ = (
        ("event", ctypes.c_char_p),
        ("source", ctypes.c_char_p),
        ("dropped", ctypes.c_uint64),
        ("reported", ctypes.c_uint64),
        ("demanded", ctypes.c_int),
    )


class Events:
    def __init__(self, probe: "Probe", library: Library) -> None:
        self._probe, self._library = probe, library
        self._subscriptions: dict[str, _Subscription] = {}
        self._since_ticks = probe.ticks()
        # An earlier attachment has reported these.
        self._counted = {loss: counts for loss, counts, _ in self._registry_drops()}

    def subscribe(self, name: str, safety: str = "thread_safe", check: bool = False) -> str | None:
        """Returns a warning, if one is due. With `check`, only raises what subscribing would."""
        event, level = mpit.event(name), python_level(safety)
        if event.binding != "none":
            raise mpit.NotSupportedError(
                f"{name} is bound to an MPI object. Register for it with mpiscope.mpit."
            )
        warning = silence(event, level) if level < event.demands else None
        old = self._subscriptions.get(name)
        if not check and not (old and old.safety == level):
            self._end(name)
            added = event.provider != self._library.vendor
            self._subscriptions[name] = _Subscription(self._probe, event, level, added)
            self._log(name, True, warning or f"At {level.name}.")
        return warning

    def unsubscribe(self, name: str) -> int:
        """Returns how many subscriptions ended."""
        if name not in self._subscriptions:
            mpit.event(name)
        return self._end(name)

    def _end(self, name: str) -> int:
        if name not in self._subscriptions:
            return 0
        self._subscriptions[name].free()
        self.report()
        del self._subscriptions[name]
        for loss in [loss for loss in self._counted if loss[0] == name and loss[2] != "registry"]:
            del self._counted[loss]
        self._log(name, False, None)
        return 1

    def _log(self, name: str, active: bool, note: str | None) -> None:
        row = {"kind": "event", "name": name, "active": active, "note": note}
        self._probe.rows("watches", [{"time_ticks": self._probe.ticks(), **row}])

    def report(self) -> None:
        rows = []
        for name, subscription in self._subscriptions.items():
            for _ in range(len(subscription.waiting)):
                ticks, occurrence = subscription.waiting.popleft()
                origin, fields = occurrence.source.name, json.dumps(occurrence.fields)
                rows.append({"name": name, "origin": origin, "time_ticks": ticks, "fields": fields})
        send(self._probe, "events", rows, lossy=True)
        self._report_drops()

    def _report_drops(self) -> None:
        ticks = self._probe.ticks()
        details: list[Row] = []
        for loss, counts, demanded in itertools.chain(self._registry_drops(), self._own_drops()):
            before = self._counted.get(loss, (0, 0))
            if counts != before:
                self._counted[loss] = counts
                name, origin, reason = loss
                details.append(
                    {"time_ticks": ticks, "name": name, "origin": origin}
                    | {"reason": "buffer" if reason == "buffer" else "safety"}
                    | {"demanded": None if reason == "buffer" else demanded.name}
                    | {"dropped": counts[0] - before[0], "reported": counts[1] - before[1]}
                )
        span = {"stage": "event", "start_ticks": self._since_ticks, "end_ticks": ticks}
        drops = [
            {**span, "name": d["name"], "count": d["dropped"]} for d in details if d["dropped"]
        ]
        send(self._probe, "event_drops", details)
        send(self._probe, "drops", drops)
        self._since_ticks = ticks

    def _registry_drops(self) -> Iterator[tuple[Loss, tuple[int, int], mpit.Safety]]:
        """Of added events, over every registration in the process."""
        registry, drops, cursor = self._library.registry, _Drops(), ctypes.c_int()
        while registry and registry.mpiscope_next_drops(ctypes.byref(cursor), ctypes.byref(drops)):
            loss = drops.event.decode(), drops.source.decode(), "registry"
            yield loss, (drops.dropped, drops.reported), mpit.Safety(drops.demanded)

    def _own_drops(self) -> Iterator[tuple[Loss, tuple[int, int], mpit.Safety]]:
        for name, subscription in self._subscriptions.items():
            for (origin, reason), count in list(subscription.lost.items()):
                yield (name, origin, reason), (count, 0), subscription.demanded

    def release(self) -> None:
        for name in list(self._subscriptions):
            self._end(name)
