"""Checks each command about MPI_T for one rank, and turns it into instructions for its executor.

A command is a generator, which yields each instruction and is sent how that went.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from mpiscope import mpit
from mpiscope._errors import Error
from mpiscope.collect.relay.mpit.readings import Readings
from mpiscope.mpit import _cvars, _pvars, _vendors
from mpiscope.mpit._errors import unknown_name
from mpiscope.mpit._events import drop_warning
from mpiscope.mpit._safety import python_safety
from mpiscope.mpit._values import spell
from mpiscope.protocol import commands, executor
from mpiscope.protocol.client_hub import RunCommand
from mpiscope.protocol.commands import CvarPlan
from mpiscope.recording import Row
from mpiscope.recording.codes import THREAD_LEVELS

R = TypeVar("R")
Named = TypeVar("Named", mpit.Cvar, mpit.Event)
Steps = Generator[executor.Instruction, executor.ResultNote, R]


class Policy:
    """`pending` has the id and the value of each cvar's deferred write."""

    def __init__(self, readings: Readings, pending: dict[str, tuple[str, str]], size: int) -> None:
        self._readings, self._catalog = readings, readings.catalog
        self._pending, self._size = pending, size
        # New rows of `cvar_writes`, for the caller to take. Those without a time are of now.
        self.writes: list[Row] = []

    def steps(self, request: RunCommand, is_engine: bool) -> Steps[object]:
        match command := commands.decode(request.name, request.args):
            case commands.Refresh():
                yield executor.Refresh(waits_for_turn=False)
            case commands.CheckCvar(name, value):
                yield from self._look_for(name, self._catalog.cvars.values())
                return self._plan(name, value, is_engine)
            case commands.WriteCvar():
                return (yield from self._write(command))
            case commands.DeferWrite(name, write_id, value, reason):
                self._pending[name] = write_id, value
                self._record(name, value, "pending", reason)
            case commands.IsWritePending(name, write_id):
                return self._is_pending(name, write_id)
            case commands.UpdatePendingWrite(name, write_id, reason, failed):
                if self._is_pending(name, write_id):
                    _, value = self._pending.pop(name) if failed else self._pending[name]
                    self._record(name, value, "failed" if failed else "pending", reason)
            case commands.Watch():
                return (yield from self._watch(command))
            case commands.Unwatch():
                yield from self._unwatch(command)
            case commands.Subscribe():
                return (yield from self._subscribe(command))
            case commands.Unsubscribe(name):
                yield from self._look_for(name, self._catalog.events.values())
                event = _named("event", name, self._catalog.events)
                yield from self._carry_out(executor.Unsubscribe(event.index), name)
            case _:
                raise NotImplementedError(command)
        return None

    def launch_warnings(self, environment: dict[str, str]) -> Iterable[str]:
        """About the names that the launch could not check, because a tool might have added them."""
        checks: dict[str, tuple[str, Callable[[str], object]]] = {
            "MPISCOPE_WATCH": ("--watch:", self._watchable_at_launch),
            "MPISCOPE_SUBSCRIBE": ("--subscribe:", self._subscribable),
            "MPISCOPE_UNCHECKED_CVARS": ("A value at launch was ignored.", self._cvar),
        }
        for variable, (opening, check) in checks.items():
            for name in filter(None, environment.get(variable, "").split(",")):
                try:
                    check(name)
                except Error as error:
                    yield f"{opening} {error}"

    def _look_for(self, name: str, items: Iterable[Any]) -> Steps[None]:
        """A tool may just have added the name, or taken it away."""
        yield executor.Refresh(waits_for_turn=all(item.name != name for item in items))

    def _carry_out(
        self, instruction: executor.Instruction, name: str, label: str | None = None
    ) -> Steps[None]:
        result = yield instruction
        match result.problem:
            case None:
                return
            case "no_turn":
                raise Error(
                    f"MPI runs at THREAD_{THREAD_LEVELS[result.number].upper()}, where mpiscope "
                    "must wait for the program's next MPI call or the end of its cell, and neither "
                    "came. Try again, or use THREAD_MULTIPLE"
                )
            case "not_held":
                raise Error(f"{name} was not written, because the ranks took too long.")
            case "no_world":
                raise Error(
                    f"This program has no {label}. Name one of its communicators with comm."
                )
            case "no_comm":
                raise Error(f"The communicator {label} has been freed, or is not this rank's.")
            case "windows":
                raise Error(
                    f"{name} is bound to a window, and {label} has {result.number}. Name a "
                    "communicator that has exactly one with comm."
                )
            case "refused":
                raise Error(f"A callback for {name} was refused at that level.")
            case function:
                raise self._catalog.failure(function, result.number, name)

    def _cvar(self, name: str) -> mpit.Cvar:
        return _named("cvar", name, self._catalog.cvars)

    def _encode(self, variable: mpit.Cvar, value: object) -> tuple[bytes, str]:
        """The bytes to write, and the text that they would be read back as."""
        if variable.binding != "none":
            raise Error(f"{variable.name} is bound to an MPI object. Write it in the program.")
        _cvars.check_writable(variable)
        codec, count = (
            _cvars.codec_of(variable, for_writing=True),
            self._catalog.counts[variable.index],
        )
        buffer = codec.encode(value, count)
        return bytes(buffer), spell(codec.decode(buffer, count))

    def _caveat(self, variable: mpit.Cvar) -> str | None:
        read = self._readings.text_of
        return _vendors.caveat(variable.provider, variable.name, variable.datatype, read)

    def _plan(self, name: str, value: object, is_engine: bool) -> CvarPlan:
        variable = self._cvar(name)
        _, text = self._encode(variable, value)
        # A tool's cvar cannot keep MPI from starting, and MPI has itself listed the choices.
        is_safe = variable.provider != self._catalog.vendor or text in variable.choices
        to_try = None if is_safe else _cvars.environment_names(variable)[0]
        return CvarPlan(text, variable.scope, self._caveat(variable), self._size, is_engine, to_try)

    def _write(self, command: commands.WriteCvar) -> Steps[str]:
        name, variable = command.name, self._cvar(command.name)
        raw, text = self._encode(variable, command.value)
        yield from self._carry_out(executor.Write(variable.index, command.only_if_held, raw), name)
        (before, ticks), now = self._readings.last_writes[name], self._readings.values[name]
        if now.text != text:
            if now.raw != before.raw:
                yield from self._carry_out(executor.Write(variable.index, False, before.raw), name)
            raise Error(f"{name} read back as {now.text!r} after writing {command.value!r}.")
        self._pending.pop(name, None)
        undone = "Put back, because another rank could not write it."
        self._record(name, text, "written", undone if command.undo else self._caveat(variable))
        self.writes[-1] |= {"previous": before.text, "time_ticks": ticks}
        return before.text

    def _is_pending(self, name: str, write_id: str) -> bool:
        return name in self._pending and self._pending[name][0] == write_id

    def _record(self, name: str, value: str, state: str, note: str | None) -> None:
        previous = self._readings.text_of(name)
        row = {"name": name, "value": value, "previous": previous, "state": state, "note": note}
        self.writes.append(row)

    def _watchable(self, name: str, var_class: str | None = None, force: bool = False) -> mpit.Pvar:
        variable = _pvars.choose(list(self._catalog.pvars.values()), name, var_class)
        check_watchable(variable, force)
        return variable

    def _watchable_at_launch(self, name_and_class: str) -> mpit.Pvar:
        name, _, var_class = name_and_class.partition(":")
        return self._watchable(name, var_class or None)

    def _watch(self, command: commands.Watch) -> Steps[bool]:
        name, label = command.name, command.comm_label
        yield from self._look_for(name, self._catalog.pvars.values())
        variable = self._watchable(name, command.var_class, command.force)
        if variable.binding == "none" and label:
            raise Error(f"{name} is bound to no communicator, so leave comm out.")
        label = "" if variable.binding == "none" else label or "MPI_COMM_WORLD"
        keys = [int(key) % 2**64 for key in command.comm_keys]
        watch = executor.Watch(variable.index, command.check_only, label.encode(), keys)
        yield from self._carry_out(watch, name, label)
        return variable.safe

    def _unwatch(self, command: commands.Unwatch) -> Steps[None]:
        name, var_class, label = command.name, command.var_class, command.comm_label
        yield from self._look_for(name, self._catalog.pvars.values())
        watches = [
            number
            for number, (variable, watched_on) in self._readings.watches.items()
            if variable.name == name
            if var_class in (None, variable.var_class) and label in (None, watched_on)
        ]
        if watches:
            yield from self._carry_out(executor.Unwatch(watches), name)
        else:
            _pvars.choose(list(self._catalog.pvars.values()), name, var_class)

    def _subscribable(self, name: str) -> mpit.Event:
        event = _named("event", name, self._catalog.events)
        if event.binding != "none":
            raise Error(f"{name} is bound to an MPI object. Register for it in the program.")
        return event

    def _subscribe(self, command: commands.Subscribe) -> Steps[str | None]:
        yield from self._look_for(command.name, self._catalog.events.values())
        event, level = self._subscribable(command.name), python_safety(command.safety)
        if not command.check_only:
            yield from self._carry_out(executor.Subscribe(event.index, level), event.name)
        return drop_warning(event, level) if level < event.demands else None


def _named(kind: str, name: str, items: dict[int, Named]) -> Named:
    for item in items.values():
        if item.name == name:
            return item
    raise unknown_name(kind, name, (item.name for item in items.values()))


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
