"""Reports changes of a rank's control variables, and writes them on command."""

import os

from mpiscope import mpit
from mpiscope._log import survive
from mpiscope.mpit import _vendors
from mpiscope.mpit._errors import unknown_name
from mpiscope.mpit._library import Library
from mpiscope.mpit._values import spell
from mpiscope.protocol.commands import CommProgress, CvarPlan, Progress, WriteCvar
from mpiscope.rank.cell_gate import CellGate
from mpiscope.rank.core import Probe

# The program may write cvars itself, and nothing says when.
_READ_AGAIN_S = 10.0


class Cvars:
    def __init__(self, probe: Probe, library: Library, cells: CellGate) -> None:
        self._probe, self._library, self._cells = probe, library, cells
        self._variables: dict[str, mpit.Cvar] = {}
        self._handles: dict[str, mpit.CvarHandle] = {}
        self._values: dict[str, str] = {}
        self._written: set[str] = set()
        # The id and the value of each cvar's deferred write.
        self._pending: dict[str, tuple[str, str]] = {}
        self._due_s = 0.0
        self._launch_environment = dict(os.environ)

    def is_due(self, now_s: float) -> bool:
        return now_s >= self._due_s

    def mark_stale(self) -> None:
        """Has the values read again at the next opportunity."""
        self._due_s = 0.0

    def is_known(self, name: str) -> bool:
        return name in self._variables

    def is_added_by_tool(self, name: str) -> bool:
        variable = self._variables.get(name)
        return variable is not None and variable.provider != self._library.vendor

    def track(self, variables: list[mpit.Cvar], now_s: float) -> None:
        """Reads these variables from now on, in place of the earlier ones."""
        self.release()
        self._variables = {variable.name: variable for variable in variables}
        for variable in variables:
            if variable.binding == "none":
                with survive(f"binding the cvar {variable.name}", mpit.Error):
                    self._handles[variable.name] = variable.bind()
        self.read(now_s)

    def read(self, now_s: float) -> None:
        """Reports the values that have changed."""
        self._due_s = now_s + _READ_AGAIN_S
        ticks, rows = self._probe.ticks(), []
        for name, handle in self._handles.items():
            with survive(f"reading the cvar {name}", mpit.Error):
                if (value := self._text(handle)) != self._values.get(name):
                    self._values[name] = value
                    rows.append({"time_ticks": ticks, "name": name, "value": value})
        self._probe.rows("cvars", rows)

    def _text(self, handle: mpit.CvarHandle) -> str:
        """The value in force. Where MPI_T has only an unused copy, that is the environment's."""
        variable = handle.variable
        is_unused_copy = _vendors.is_unused_copy(variable.provider, variable.datatype)
        if is_unused_copy and variable.name not in self._written:
            for name in _vendors.environment_names(variable.provider, variable.name):
                if name in self._launch_environment:
                    return os.fsencode(self._launch_environment[name]).decode(errors="replace")
        return spell(handle.read())

    def _handle(self, name: str) -> mpit.CvarHandle:
        if name not in self._variables:
            raise unknown_name("cvar", name, self._variables)
        if name not in self._handles:
            raise mpit.NotSupportedError(
                f"{name} is bound to an MPI object. Write it in the program, with mpiscope.mpit."
            )
        return self._handles[name]

    def check(self, name: str, value: object) -> CvarPlan:
        handle = self._handle(name)
        handle._check_writable()
        variable = handle.variable
        caveat = _vendors.caveat(variable.provider, name, variable.datatype, self._values.get)
        text = spell(handle._parse(value))
        # A tool's cvar cannot keep MPI from starting, and MPI has itself listed the choices.
        is_safe = self.is_added_by_tool(name) or text in variable.choices
        to_try = None if is_safe else _vendors.environment_names(variable.provider, name)[0]
        size, is_engine = self._probe.size, self._cells.is_engine
        return CvarPlan(text, variable.scope, caveat, size, is_engine, to_try)

    def write(self, command: WriteCvar, now_s: float) -> str:
        name, value = command.name, command.value
        handle, plan = self._handle(name), self.check(name, value)
        if command.only_if_held and not self._cells.is_held(now_s):
            raise mpit.NotNowError(f"{name} was not written, because the ranks took too long.")
        previous, before = self._text(handle), handle.read()
        if (now := spell(handle.write(value))) != plan.value:
            if now != spell(before):
                handle.write(before)
            raise mpit.InvalidValueError(f"{name} read back as {now!r} after writing {value!r}.")
        self._written.add(name)
        self._pending.pop(name, None)
        self._values[name] = now
        row = {"time_ticks": self._probe.ticks(), "name": name, "value": now}
        self._probe.rows("cvars", [row])
        note = "Put back, because another rank could not write it." if command.undo else plan.caveat
        self._record(name, now, previous, "written", note)
        return previous

    def defer(self, name: str, write_id: str, value: str, reason: str) -> None:
        self._pending[name] = write_id, value
        self._record(name, value, self._values.get(name), "pending", reason)

    def is_pending(self, name: str, write_id: str) -> bool:
        return name in self._pending and self._pending[name][0] == write_id

    def update_pending(self, name: str, write_id: str, reason: str, failed: bool) -> None:
        if self.is_pending(name, write_id):
            _, value = self._pending.pop(name) if failed else self._pending[name]
            state = "failed" if failed else "pending"
            self._record(name, value, self._values.get(name), state, reason)

    def hold(self, write_id: str, seconds: float, now_s: float) -> Progress | None:
        if not self._cells.hold(write_id, seconds, now_s) or not seconds:
            return None
        comms = {
            str(comm.key): CommProgress(comm.collectives, comm.ranks_in_job, bool(comm.key_is_sure))
            for comm in self._probe.live_comms()
        }
        return Progress(comms, self._probe.core.mpiscope_open_collectives())

    def _record(
        self, name: str, value: str, previous: str | None, state: str, note: str | None
    ) -> None:
        row = {"name": name, "value": value, "previous": previous, "state": state, "note": note}
        self._probe.rows("cvar_writes", [{"time_ticks": self._probe.ticks(), **row}])

    def release(self) -> None:
        handles, self._handles = self._handles, {}
        for handle in handles.values():
            handle.free()
