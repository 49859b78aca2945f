"""What the agent does while MPI is up, and the commands that change it."""

import json
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpiscope import mpit
from mpiscope._errors import Error
from mpiscope.mpit import _library
from mpiscope.rank import agent
from mpiscope.rank.catalog import Catalog
from mpiscope.rank.cvars import Cvars
from mpiscope.rank.events import Events
from mpiscope.rank.psets import Psets
from mpiscope.rank.pvars import Pvars

if TYPE_CHECKING:
    from mpiscope.rank.probe import Probe

# How often the lists of variables and of psets are read again.
_LISTS_S = 2.0


class Duties:
    """The agent's lock is held in every method but `needs_mpi`."""

    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        # On the program's thread: this registers Open MPI's components and reads the environment,
        # and neither may happen while the program runs on.
        library = _library.load(probe.libmpi)
        library.use_registry(probe.core_path)
        _library.borrow(probe.thread_level or "single")
        self._catalog = Catalog(probe, library)
        self.cvars = Cvars(probe, library)
        self.pvars = Pvars(probe, library)
        self.events = Events(probe, library)
        self.psets = Psets(probe, library)
        self._lists_due = 0.0
        self._commands: dict[str, Callable[..., Any]] = {
            "refresh": self.refresh,
            "check_cvar": self.cvars.check,
            "write_cvar": self.cvars.write,
            "defer_cvar": self.cvars.defer,
            "explain_cvar": self.cvars.explain,
            "fail_cvar": self.cvars.fail,
            "hold": self.cvars.hold,
            "is_cvar_pending": self.cvars.is_pending,
            "watch": self.pvars.watch,
            "unwatch": self.pvars.unwatch,
            "subscribe": self.events.subscribe,
            "unsubscribe": self.events.unsubscribe,
        }

    def begin(self) -> None:
        """What must be in place before the program goes on. The rest waits for the first tick."""
        self.pvars.follow_safe()
        for command in ("watch", "subscribe"):
            for args in json.loads(os.environ.get(f"MPISCOPE_{command.upper()}", "[]")):
                try:
                    self._commands[command](**args)
                except Error as error:
                    agent.complain(self._probe, f"--{command}: {error}")
        for name in filter(None, os.environ.get("MPISCOPE_UNCHECKED_CVARS", "").split(",")):
            try:
                mpit.cvar(name)
            except Error as error:
                agent.complain(self._probe, f"A value at launch was ignored. {error}")

    def needs_mpi(self, name: str, args: dict[str, Any]) -> bool:
        """Whether a command calls the library, and so may have to wait for a turn."""
        if name == "check_cvar":
            return not self.cvars.is_known(args["name"])
        if name == "write_cvar":
            return not self.cvars.is_added(args["name"])
        return name in ("refresh", "watch", "unwatch", "subscribe", "unsubscribe")

    def command(self, name: str, args: dict[str, Any]) -> Any:
        if name not in self._commands:
            raise Error(f"the agent has no command {name!r}")
        if self.needs_mpi(name, args) or (
            name == "check_cvar" and self._probe.thread_level == "multiple"
        ):
            self._read_lists()
        return self._commands[name](**args)

    def outside_mpi(self) -> None:
        """The work that never enters the library."""
        self.pvars.sample(added=True)
        self.events.report()

    def wants_mpi(self) -> bool:
        return self.pvars.reads_library or self.cvars.is_due or time.monotonic() >= self._lists_due

    def inside_mpi(self) -> None:
        if time.monotonic() >= self._lists_due:
            self._lists_due = time.monotonic() + _LISTS_S
            self._read_lists()
            self.psets.read()
        if self.cvars.is_due:
            self.cvars.read()
        self.pvars.sample(added=False)

    def refresh(self) -> None:
        """Reports what a table that is asked for should have. Reading every cvar is too slow."""
        self._lists_due = 0.0
        self.inside_mpi()
        self.outside_mpi()

    def _read_lists(self) -> None:
        if (cvars := self._catalog.read_if_changed()) is not None:
            self.cvars.follow(cvars)
            self.pvars.follow_safe()
            self.events.end_retired()
        elif self.pvars.awaits_world:
            self.pvars.follow_safe()

    def release(self) -> None:
        """Frees all that the agent holds in MPI."""
        try:
            self.events.release()
            self.pvars.release()
            self.cvars.release()
        finally:
            # A session that is left open fails the job.
            self.psets.release()
            _library.give_back()
