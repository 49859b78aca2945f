"""Watched ipyparallel engines: steering them, restarting them and letting them go."""

import atexit
import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from mpiscope._errors import Error
from mpiscope._recording import Recording, warn_of
from mpiscope._wording import ranks_text
from mpiscope.analysis.mpit import settings
from mpiscope.control.job import JobControl, Outcome, Ranks
from mpiscope.control.tool_sources import AnyTool
from mpiscope.control.tools import Arrangement
from mpiscope.dashboard.server.address import LOOPBACK
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.launch.hang_reporter import HangReporter
from mpiscope.launch.ipyparallel import notebook
from mpiscope.launch.ipyparallel.cluster import Cluster
from mpiscope.launch.ipyparallel.engines import Engines, launch_watched
from mpiscope.launch.new_recording import NewRecording
from mpiscope.recording.snapshot import Snapshot

_WAY_OUT = (
    "An interrupt cannot free a rank that is blocked in MPI. Press Restart in the dashboard, or "
    "interrupt this cell and call restart()."
)

open_scopes: list["Scope"] = []


class Scope(Recording):
    """Watched engines and their growing recording. `start` and `attach` make one."""

    def __init__(
        self,
        output: NewRecording,
        engines: Engines,
        cluster: Cluster | None,
        tools: Sequence[str] = (),
        audience_address: str = LOOPBACK,
    ) -> None:
        output.collector.wait_until_ready()
        super().__init__(output.path)
        self._collector = output.collector
        self._engines = engines
        self._cluster = cluster
        self._tools = tools
        self._audience_address = audience_address
        self._audience: DashboardProcess | None = None
        self._control = JobControl(self._collector, self._snapshot, engines)
        self._cell = notebook.running_cell()
        self._requests = notebook.CellLabeler(engines.client, self._collector.add_sources)
        # A blocked cell holds the main thread, so a restart comes from another.
        self._lifecycle = threading.RLock()
        self._closed = False
        self._generation = 0
        # The written cvars and the stacks, from a restart's start until new engines are up.
        self._carried: tuple[list[dict[str, Any]], Arrangement] | None = None
        self._output = notebook.CellOutput()
        self._watcher = HangReporter(self._output.say, None if cluster is None else _WAY_OUT)
        self._watcher.start(self.path)
        notebook.activate(engines.client, keep_settings=cluster is None)
        open_scopes.append(self)
        atexit.register(self.close)

    @property
    def client(self) -> Any:
        """The `ipyparallel.Client` of the engines. It stays the same across `restart()`."""
        return self._engines.client

    @property
    def audience_url(self) -> str:
        """A second address of the dashboard, which shows everything and can change nothing."""
        self._check_open()
        if self._audience is None:
            # A server of its own, which is told of no way to the ranks.
            self._audience = DashboardProcess(self.path, address=self._audience_address)
        known, url = self._audience.fingerprint, self._audience.url
        if (fingerprint := self._audience.fingerprint) != known:
            self._output.say(
                "Browsers will warn of the audience link's certificate, which was made for this "
                f"run. It is the right one if its SHA-256 fingerprint is {fingerprint}."
            )
        return url

    def set_cvar(self, name: str, value: object, *, ranks: Ranks = None) -> str:
        """Check a control variable's new value, write it and read it back, or change nothing.

        Returns "written", or "pending" for one that must be equal on all ranks and has to wait
        until they are between cells and level in their collectives. Warns if it needs more.
        """
        return _tell(self._open_control().set_cvar(name, value, ranks))

    def watch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        force: bool = False,
        *,
        ranks: Ranks = None,
    ) -> None:
        """Sample a performance variable into `pvars()`. Safe ones are watched from the start.

        `comm` is a number or a name from `communicators()`, by default MPI_COMM_WORLD, for a
        variable that is bound to it or to its one window. `force` tries one that is not known to
        be safe.
        """
        _tell(self._open_control().watch(pvar, var_class, comm, force, ranks))

    def unwatch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        *,
        ranks: Ranks = None,
    ) -> None:
        """Stop sampling a performance variable: on one communicator, or on all."""
        self._open_control().unwatch(pvar, var_class, comm, ranks)

    def subscribe(self, event: str, safety: object = "thread_safe", *, ranks: Ranks = None) -> None:
        """Record an event in `events()`, with a callback at "none", "mpi_restricted" or
        "thread_safe". Events that demand more are dropped, and counted in `drops()`."""
        _tell(self._open_control().subscribe(event, safety, ranks))

    def unsubscribe(self, event: str, *, ranks: Ranks = None) -> None:
        """Stop recording an event."""
        self._open_control().unsubscribe(event, ranks)

    def add_tool(
        self,
        tool: AnyTool,
        *,
        name: str | None = None,
        options: Mapping[str, Any] | None = None,
        position: int | None = None,
        ranks: Ranks = None,
    ) -> None:
        """Put a built-in, a C tool's library or a `Tool` in the stack, by default at the bottom.

        Position 1 is right below the recorder. A `Tool` can be added only between cells.
        """
        self._open_control().tools.add(tool, name, options, position, ranks)

    def move_tool(self, name: str, position: int, *, ranks: Ranks = None) -> None:
        """Move a tool, by default on all ranks that have it."""
        self._open_control().tools.move(name, position, ranks)

    def enable_tool(self, name: str, enabled: bool = True, *, ranks: Ranks = None) -> None:
        """Switch a tool on or off. It keeps its place and its state."""
        self._open_control().tools.enable(name, enabled, ranks)

    def remove_tool(self, name: str, *, ranks: Ranks = None) -> None:
        """Take a tool out of the stack. Calls in flight finish in it."""
        self._open_control().tools.remove(name, ranks)

    def restart(self) -> None:
        """Replace the engines with new ones, which releases a cell that is blocked in MPI.

        The recording goes on in its next generation, and the dashboard keeps its address.
        """
        with self._lifecycle:
            self._check_open()
            if self._cluster is None:
                raise Error(
                    "These engines were attached, so mpiscope does not know how to start them. "
                    "Close this scope, restart their cluster, and attach again."
                )
            self._collector.expect_end()
            # A restart that failed has left a generation that knows neither.
            if self._carried is None:
                chosen = settings.set_by_user(self._reader.snapshot(), at_launch=False)
                self._carried = chosen.to_dicts(), self._arrangement()
            written, stacks = self._carried
            self._cluster.stop_engines()
            self._collector.next_generation()
            self._generation += 1
            try:
                kept = {row["variable"]: row["value"] for row in written if row["everywhere"]}
                self._engines = launch_watched(
                    self._cluster, self._collector, self._tools, self._output.say, kept
                )
            except BaseException:
                self._cluster.stop_engines()
                raise
            self._carried = None
            notebook.activate(self.client)
            try:
                self._control.tools.restore(self._engines, stacks)
            except Error as error:
                self._output.say(f"Not all tools could be put back. {error}")
            for row in written:
                if not row["everywhere"]:
                    self._write_again(row["name"], row["value"], row["ranks"])
        size = self._cluster.size
        self._output.say(f"Restarted {size} engines. Their variables and imports are gone.")

    def close(self) -> None:
        """Stop started engines, or leave attached ones as they were. The tables stay readable."""
        if self._cluster is not None:
            # A restart from the dashboard holds the lock for as long as its job is queued.
            self._cluster.cancel_start()
        with self._lifecycle, contextlib.ExitStack() as steps:
            if self._closed:
                return
            self._closed = True
            open_scopes.remove(self)
            atexit.unregister(self.close)
            # Each step runs even if one before it fails or is interrupted. The last comes first.
            if self._dashboard is not None:
                steps.callback(self._dashboard.close)
                self._dashboard = None
            if self._audience is not None:
                steps.callback(self._audience.close)
            steps.callback(self._collector.close)
            steps.callback(self._cluster.close if self._cluster else self._engines.uninstall)
            steps.callback(self._output.close)
            steps.callback(self._watcher.stop)
            steps.callback(self._collector.expect_end)
            self._requests.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _restart_from_page(self, generation: int) -> None:
        try:
            with self._lifecycle:
                if generation == self._generation and not self._closed:
                    self.restart()
        except Exception as error:
            self._output.say(f"The restart failed. {error}")

    def _write_again(self, name: str, value: str, ranks: list[int]) -> None:
        try:
            self._open_control().set_cvar(name, value, ranks)
        except Error as error:
            self._output.say(f"{name} is no longer {value} on {ranks_text(ranks)}. {error}")

    def _arrangement(self) -> Arrangement:
        """From the recording, which knows the dashboard's changes and needs no rank to answer."""
        stacks: Arrangement = {}
        for row in self._reader.snapshot().table("stacks").sort("position").iter_rows(named=True):
            if row["generation"] == self._generation:
                layers = stacks.setdefault(row["rank"], [])
                layers += [(row["tool"], row["enabled"])] if row["position"] else []
        return stacks

    def _check_open(self) -> None:
        if self._closed:
            raise Error("This scope is closed. mpiscope.start(n) starts new engines.")

    def _open_control(self) -> JobControl:
        self._check_open()
        return self._control

    def _refresh(self) -> tuple[str, ...]:
        return () if self._closed else self._open_control().refresh()

    def _snapshot(self) -> Snapshot:
        if not self._closed and (silent := self._collector.sync()):
            warn_of((f"There was no answer in time from {ranks_text(silent)}.",), stacklevel=4)
        return super()._snapshot()

    def _serve(self) -> DashboardProcess:
        if self._dashboard is None and not self._closed:
            restart = None if self._cluster is None else self._restart_from_page
            self._dashboard = DashboardProcess(self.path, self._collector.control_address, restart)
        return super()._serve()


@contextlib.contextmanager
def between_restarts(scope: Scope) -> Iterator[int]:
    """Gives the engines' generation, and keeps other threads from restarting them meanwhile."""
    with scope._lifecycle:
        yield scope._generation


def update_info(scope: Scope, info: Mapping[str, Any]) -> None:
    """Adds to the recording's info, which every page sees."""
    scope._collector.update_info(info)


def _tell(outcome: Outcome) -> str:
    for note in outcome.warnings:
        warnings.warn(note, stacklevel=3)
    return outcome.state
