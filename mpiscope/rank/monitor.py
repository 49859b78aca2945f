"""Reads a rank's MPI_T variables, events and psets, and carries out the commands about them."""

import os
from typing import Any

from mpiscope import mpit
from mpiscope._errors import Error
from mpiscope.mpit import _library
from mpiscope.protocol import commands
from mpiscope.rank.catalog import Catalog
from mpiscope.rank.cell_gate import CellGate
from mpiscope.rank.core import Probe
from mpiscope.rank.cvars import Cvars
from mpiscope.rank.events import Events
from mpiscope.rank.psets import Psets
from mpiscope.rank.pvars import Pvars

# How often the catalog of variables and the lists of psets are read again.
_LISTS_S = 2.0


class Monitor:
    """Exists while MPI is initialized. The agent holds its lock in all methods but `calls_mpi`."""

    def __init__(self, probe: Probe, cells: CellGate) -> None:
        self._probe = probe
        # On the program's thread: this registers Open MPI's components and reads the environment,
        # and neither may happen while the program runs on.
        library = self._library = _library.load(probe.libmpi)
        library.use_registry(probe.core_path)
        library.initialize_for_agent(probe.thread_level or "single")
        self._catalog = Catalog(probe, library)
        self.cvars = Cvars(probe, library, cells)
        self.pvars = Pvars(probe, library)
        self.events = Events(probe)
        self.psets = Psets(probe, library)
        self._lists_due_s = 0.0

    def start(self, now_s: float) -> None:
        """Starts the watches and subscriptions that must be there before the program goes on."""
        self.pvars.watch_safe()
        for command in commands.from_environment(os.environ):
            try:
                self.handle(command, now_s)
            except Error as error:
                self._probe.tell_user(f"--{type(command).__name__.lower()}: {error}")
        for name in filter(None, os.environ.get("MPISCOPE_UNCHECKED_CVARS", "").split(",")):
            try:
                mpit.cvar(name)
            except Error as error:
                self._probe.tell_user(f"A value at launch was ignored. {error}")

    def handle(self, command: commands.MpitCommand[Any], now_s: float) -> object:
        """Carries out a command, and returns its result."""
        match command:
            case commands.Refresh():
                self.refresh(now_s)
            case commands.CheckCvar(name, value):
                return self.cvars.check(name, value)
            case commands.WriteCvar():
                return self.cvars.write(command, now_s)
            case commands.HoldEngine(write_id, seconds):
                return self.cvars.hold(write_id, seconds, now_s)
            case commands.DeferWrite(name, write_id, value, reason):
                self.cvars.defer(name, write_id, value, reason)
            case commands.IsWritePending(name, write_id):
                return self.cvars.is_pending(name, write_id)
            case commands.UpdatePendingWrite(name, write_id, reason, failed):
                self.cvars.update_pending(name, write_id, reason, failed)
            case commands.Watch():
                return self.pvars.watch(command)
            case commands.Unwatch(name, var_class, comm_label):
                self.pvars.unwatch(name, var_class, comm_label)
            case commands.Subscribe(name, safety, check_only):
                return self.events.subscribe(name, safety, check_only)
            case commands.Unsubscribe(name):
                self.events.unsubscribe(name)
            case _:
                raise NotImplementedError(command)
        return None

    def calls_mpi(self, command: commands.MpitCommand[Any]) -> bool:
        """Whether a command enters the MPI library. For a cvar that depends on which it is."""
        match command:
            case commands.CheckCvar(name):
                return not self.cvars.is_known(name)
            case commands.WriteCvar(name):
                return not self.cvars.is_added_by_tool(name)
        return command.calls_mpi

    def update_catalog_for(self, command: commands.MpitCommand[Any], now_s: float) -> None:
        """A command may name what a tool has just added. Looks for that, if MPI may be called."""
        is_check = isinstance(command, commands.CheckCvar)
        if self.calls_mpi(command) or (is_check and self._probe.thread_level == "multiple"):
            self._update_catalog(now_s)

    def read_tools(self) -> None:
        """Reports the pvars that tools have added, and buffered events. Makes no MPI call."""
        self.pvars.sample(added_by_tools=True)
        self.events.report()

    def is_library_due(self, now_s: float) -> bool:
        """Whether `read_library` has anything to do."""
        return self.pvars.reads_library or self.cvars.is_due(now_s) or now_s >= self._lists_due_s

    def read_library(self, now_s: float) -> None:
        """Reports what can only be learned by calling the MPI library."""
        if now_s >= self._lists_due_s:
            self._lists_due_s = now_s + _LISTS_S
            self._update_catalog(now_s)
            self.psets.read()
        if self.cvars.is_due(now_s):
            self.cvars.read(now_s)
        self.pvars.sample(added_by_tools=False)

    def refresh(self, now_s: float) -> None:
        """Reports everything now, but the cvars only if they are due: reading all is slow."""
        self._lists_due_s = 0.0
        self.read_library(now_s)
        self.read_tools()

    def _update_catalog(self, now_s: float) -> None:
        if (cvars := self._catalog.read_if_changed()) is not None:
            self.cvars.track(cvars, now_s)
            self.pvars.watch_safe()
            self.events.end_removed()
        elif self.pvars.awaits_world:
            self.pvars.watch_safe()

    def release(self) -> None:
        """Frees all that the agent holds in MPI."""
        try:
            self.events.release()
            self.pvars.release()
            self.cvars.release()
        finally:
            # A session that is left open fails the job.
            self.psets.release()
            self._library.finalize_for_agent()
