"""The performance variables that a rank's agent samples."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from mpiscope import mpit
from mpiscope._log import log
from mpiscope.mpit import _vendors
from mpiscope.mpit._library import Library
from mpiscope.protocol.commands import Watch
from mpiscope.rank.core import Probe
from mpiscope.recording import Row

_WORLD = "MPI_COMM_WORLD"
# Of a longer array, only the first element and those that have ever been nonzero are reported.
_DENSE_ELEMENTS = 64
# An unchanged value is repeated, ever more rarely, to show that it is still being read.
_REPEAT_S = (0.9, 60.0)

# A watch's pvar, its class, and the label of its communicator.
Key = tuple[str, str, str | None]


@dataclass(frozen=True)
class Comm:
    """Stands in for mpi4py's Comm, which may not be loaded. `mpit` goes by the class's name."""

    handle: int


@dataclass(frozen=True)
class Win:
    """Stands in for mpi4py's Win."""

    handle: int


def _is_text(variable: mpit.Pvar) -> bool:
    return variable.datatype == "MPI_CHAR"


class _Sampled:
    """A watched pvar, and what was last reported of it."""

    def __init__(
        self, handle: mpit.PvarHandle, label: str | None, bound: Comm | Win | None
    ) -> None:
        self.handle, self.bound = handle, bound
        variable = handle.variable
        self.identity: Row = {
            "name": variable.name,
            "var_class": variable.var_class,
            "object": f"window on {label}" if isinstance(bound, Win) else label,
        }
        self._values: dict[int, float] = {}
        self._read_ticks = self._sent_ticks = 0
        self._changed_s = self._sent_s = 0.0

    def sample(self, ticks: int, now_s: float, last: bool = False) -> list[Row]:
        if _is_text(self.handle.variable):
            return []
        value, choices = self.handle.read(), self.handle.variable.choices
        values = {
            element: number
            for element, item in enumerate(value if isinstance(value, tuple) else (value,))
            if (number := float(choices[item] if isinstance(item, str) else item))
            or element in self._values
            or element == 0
            or self.handle.count <= _DENSE_ELEMENTS
        }
        rows = []
        repeat_s = min(max((now_s - self._changed_s) / 8, _REPEAT_S[0]), _REPEAT_S[1])
        changed = values != self._values
        if changed:
            self._changed_s = now_s
            # Without this, a rate would be spread over all the time without a change.
            if self._read_ticks != self._sent_ticks:
                rows += self._rows(self._read_ticks, self._values)
        if changed or last or now_s - self._sent_s >= repeat_s:
            rows += self._rows(ticks, values)
            self._sent_ticks, self._sent_s = ticks, now_s
        self._values, self._read_ticks = values, ticks
        return rows

    def _rows(self, ticks: int, values: dict[int, float]) -> list[Row]:
        return [
            {**self.identity, "element": element, "time_ticks": ticks, "value": value}
            for element, value in values.items()
        ]


def check_watchable(variable: mpit.Pvar, force: bool = False) -> None:
    name = variable.name
    if variable.binding not in ("none", "comm", "win"):
        raise mpit.NotSupportedError(
            f"{name} is bound to an MPI.{variable.binding.capitalize()}, which cannot be named "
            "from outside. Read it in the program, with mpiscope.mpit."
        )
    if not variable.safe and not force:
        raise mpit.UnsafeError(
            f"{name} is not known to be safe: a handle for it may crash the ranks or reset "
            "other counters. To try it all the same, use scope.watch with force=True."
        )


class Pvars:
    def __init__(self, probe: Probe, library: Library) -> None:
        self._probe, self._library = probe, library
        self._session = mpit.PvarSession()
        self._watches: dict[Key, _Sampled] = {}
        # Watches that were ended or have failed, which `watch_safe` must not start again.
        self._not_automatic: set[Key] = set()
        # True while only sessions are in use, so that MPI_COMM_WORLD may yet appear.
        self.awaits_world = False

    @property
    def reads_library(self) -> bool:
        return any(not self._is_added_by_tool(watch) for watch in self._watches.values())

    def _is_added_by_tool(self, watch: _Sampled) -> bool:
        return watch.handle.variable.provider != self._library.vendor

    def _has_world(self) -> bool:
        return self._library.initialized() and not self._library.finalized()

    def watch_safe(self) -> None:
        """Watches every safe pvar that needs no object but MPI_COMM_WORLD."""
        self.awaits_world = not self._library.initialized()
        bindings = ("none", "comm") if self._has_world() else ("none",)
        for variable in mpit.pvars():
            if not variable.safe or variable.binding not in bindings or _is_text(variable):
                continue
            label = _WORLD if variable.binding == "comm" else None
            key = variable.name, variable.var_class, label
            if key not in self._watches and key not in self._not_automatic:
                try:
                    self._start(variable, label, ())
                except mpit.Error:
                    log.debug("%s cannot be watched", variable.name, exc_info=True)
                    self._not_automatic.add(key)

    def watch(self, command: Watch) -> bool:
        name, label = command.name, command.comm_label
        variable = mpit.pvar(name, command.var_class)
        check_watchable(variable, command.force)
        if variable.binding != "none":
            label = label or _WORLD
            self._bind(variable, label, command.comm_keys)
        elif label:
            raise mpit.InvalidValueError(f"{name} is bound to no communicator, so leave comm out.")
        if not command.check_only and (name, variable.var_class, label) not in self._watches:
            self._start(variable, label, command.comm_keys)
        return variable.safe

    def _find(self, label: str, keys: Sequence[str]) -> Comm:
        if label in (_WORLD, "MPI_COMM_SELF"):
            if not self._has_world():
                raise mpit.InvalidValueError(
                    f"This program has no {label}. Name one of its communicators with comm."
                )
            return Comm(self._library.handles[label])
        for live in self._probe.live_comms():
            if str(live.key) in keys:
                return Comm(live.handle)
        raise mpit.InvalidValueError(
            f"The communicator {label} has been freed, or is not this rank's."
        )

    def _bind(self, variable: mpit.Pvar, label: str, keys: Sequence[str]) -> Comm | Win:
        """The communicator or its window. Freeing either will run `Agent.on_free` first."""
        comm = self._find(label, keys)
        self._probe.core.mpiscope_guard_comm(comm.handle)
        if variable.binding != "win":
            return comm
        count, window = self._probe.windows_on(comm.handle)
        if count != 1:
            raise mpit.InvalidValueError(
                f"{variable.name} is bound to a window, and {label} has {count}. Name a "
                "communicator that has exactly one with comm."
            )
        return Win(window)

    def _start(self, variable: mpit.Pvar, label: str | None, keys: Sequence[str]) -> None:
        comm = self._bind(variable, label, keys) if label else None
        handle = mpit.PvarHandle(self._session, variable, comm)
        watch, began = _Sampled(handle, label, comm), self._probe.ticks()
        try:
            if not _is_text(variable):
                handle.start()
            rows = watch.sample(self._probe.ticks(), time.monotonic())
        except mpit.Error:
            handle.free()
            raise
        self._watches[variable.name, variable.var_class, label] = watch
        peers = None
        if comm and _vendors.is_per_peer(variable.provider, variable.name):
            live = (each for each in self._probe.live_comms() if each.handle == comm.handle)
            peers = next((each.peers[: each.peer_count] for each in live), None)
        note = None if variable.safe else "Not known to be safe."
        if _is_text(variable):
            note = "It holds text, so it has no samples."
        self._record(watch, began, True, note, peers)
        self._probe.rows("pvars", rows)

    def unwatch(self, name: str, var_class: str | None, label: str | None) -> None:
        keys = [
            key
            for key in self._watches
            if key[0] == name and var_class in (None, key[1]) and label in (None, key[2])
        ]
        if not keys:
            mpit.pvar(name, var_class)
        self._not_automatic.update(keys)
        for key in keys:
            self._end(key, None)

    def end_watches_on(self, handle: int) -> None:
        for key, watch in list(self._watches.items()):
            if watch.bound is not None and watch.bound.handle == handle:
                self._not_automatic.add(key)
                what = "window" if isinstance(watch.bound, Win) else "communicator"
                self._end(key, f"Its {what} was freed.")

    def sample(self, added_by_tools: bool) -> None:
        """Reads either the watched pvars that tools have added, or the library's."""
        rows = []
        for key, watch in list(self._watches.items()):
            if self._is_added_by_tool(watch) == added_by_tools:
                try:
                    rows += watch.sample(self._probe.ticks(), time.monotonic())
                except mpit.Error as error:
                    self._end(key, str(error))
        self._probe.rows("pvars", rows, lossy=True)

    def _end(self, key: Key, note: str | None) -> None:
        watch = self._watches.pop(key)
        try:
            self._probe.rows(
                "pvars", watch.sample(self._probe.ticks(), time.monotonic(), last=True)
            )
        except mpit.Error as error:
            note = note or str(error)
        watch.handle.free()
        self._record(watch, self._probe.ticks(), False, note, None)

    def _record(
        self, watch: _Sampled, ticks: int, active: bool, note: str | None, peers: list[int] | None
    ) -> None:
        row = {"kind": "pvar", **watch.identity, "peers": peers, "active": active, "note": note}
        self._probe.rows("watches", [{"time_ticks": ticks, **row}])

    def release(self) -> None:
        for key in list(self._watches):
            self._end(key, None)
        self._session.free()
