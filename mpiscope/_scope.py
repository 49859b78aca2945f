"""Watched ipyparallel engines: the public methods that change, restart and close them."""

import atexit
import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpiscope._lifecycle import Lifecycle, ScopeState, read_settings
from mpiscope._recording import Recording, warn_of
from mpiscope._wording import ranks_text
from mpiscope.analysis.tuning import Tuning
from mpiscope.control.job import JobControl, Outcome, Ranks
from mpiscope.control.tool_sources import AnyTool
from mpiscope.control.tuning.engines import EngineTuner
from mpiscope.control.tuning.function import EngineAccess
from mpiscope.control.tuning.tuner import DEFAULT_SECONDS
from mpiscope.dashboard.server.address import LOOPBACK
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.launch.fault_reporter import FaultReporter, fault_texts
from mpiscope.launch.hang_reporter import HangReporter
from mpiscope.launch.ipyparallel import notebook
from mpiscope.launch.ipyparallel.cell_faults import AfterEngineCells
from mpiscope.launch.ipyparallel.cluster import Cluster
from mpiscope.launch.ipyparallel.endings import EndingReporter
from mpiscope.launch.ipyparallel.engines import Engines, launch_watched
from mpiscope.launch.ipyparallel.request_gate import RequestGate
from mpiscope.launch.new_recording import NewRecording
from mpiscope.recording.snapshot import Snapshot

_HANG_ADVICE = (
    "An interrupt cannot free a rank that is blocked in MPI. Press Restart in the dashboard, or "
    "interrupt this cell and call restart()."
)

# How long the end of a cell waits for the ranks' last calls.
_AFTER_CELL_S = 1.0
# The one registry of this process's scopes. `start` and `attach` look here for one to replace.
open_scopes: list["Scope"] = []


class Scope(Recording):
    """Watched engines and their growing recording, as returned by `start` and `attach`.

    A table has every call that returned before it was asked for, or warns of the ranks that did
    not answer. Methods that change the engines act on `ranks` (one or a list, by default all), and
    raise `Error` if any of them refuses. As a context manager, a scope closes itself.
    """

    def __init__(
        self,
        recording: NewRecording,
        engines: Engines,
        cluster: Cluster | None,
        tools: Sequence[str] = (),
        audience_address: str = LOOPBACK,
    ) -> None:
        self._collector = recording.collector
        self._collector.wait_until_ready()
        super().__init__(recording.path)
        self._client, self._launch_tools = engines.client, tools
        self._release_engines = engines.uninstall if cluster is None else cluster.close
        self._audience_address = audience_address
        self._audience: DashboardProcess | None = None
        self._control = JobControl(self._collector, self._snapshot, engines)
        self._starting_cell = notebook.running_cell()
        self._output = notebook.CellOutput()
        self._labeler = notebook.CellLabeler(
            engines.client, self._collector.add_sources, self._output.say
        )
        self._endings = EndingReporter(engines.client, cluster, self._output.say)
        self._lifecycle = Lifecycle(
            cluster,
            self._collector,
            self._control,
            lambda generation: read_settings(self._reader.snapshot(), generation),
            self._launch_engines,
            self._output.say,
        )
        access = EngineAccess(
            engines.client,
            self._control,
            self._snapshot,
            None if cluster is None else cluster.job_launcher,
            None if cluster is None else self._lifecycle.restart,
            self._output.say,
        )
        self._tuner = EngineTuner(access, self._collector)
        self._gate = RequestGate(engines.client, self._wait_for_engines)
        self._faults = FaultReporter(lambda fault: self._output.say(fault.text))
        self._after_cells = AfterEngineCells(self._labeler, self._report_faults)
        advice = None if cluster is None else _HANG_ADVICE
        self._hangs = HangReporter(self._output.say, advice, faults=self._faults)
        self._hangs.start(self.path)
        notebook.activate(engines.client, keep_settings=cluster is None)
        open_scopes.append(self)
        atexit.register(self.close)

    @property
    def client(self) -> Any:
        """The `ipyparallel.Client` of the engines. It stays the same across `restart()`."""
        return self._client

    @property
    def audience_url(self) -> str:
        """A second address of the dashboard, which shows everything and can change nothing."""
        self._lifecycle.check_open()
        if self._audience is None:
            # A server of its own, which is not given the hub's address.
            self._audience = DashboardProcess(self.path, address=self._audience_address)
        known, url = self._audience.fingerprint, self._audience.url
        if (fingerprint := self._audience.fingerprint) != known:
            self._output.say(
                "Browsers will warn of the audience link's certificate, which was made for this "
                f"run. It is the right one if its SHA-256 fingerprint is {fingerprint}."
            )
        return url

    def set_cvar(self, name: str, value: object, *, ranks: Ranks = None) -> str:
        """Write a control variable and read it back. A value that is refused changes nothing.

        Returns "written" or "pending". A cvar that must be equal on all ranks is pending until all
        are between cells and have made the same collectives. Warns if the write alone has no
        effect, as when it needs another cvar or a restart, and if MPI would not start with it.
        """
        return _warn(self._open_control().set_cvar(name, value, ranks))

    def tune(
        self,
        function: Callable[[], object],
        cvars: Mapping[str, Sequence[object] | None] | Sequence[str] | None = None,
        *,
        seconds: float = DEFAULT_SECONDS,
    ) -> Tuning:
        """Call `function()` on all ranks many times, and return a `Tuning`: its fastest settings.

        The function sees the engines' variables, and the notebook's where they have none. Cvars
        that need a launch are tried in other jobs, on copies. The engines keep the cvars that they
        had, and are restarted only if a trial crashes or hangs them.

        Args:
            cvars: What to try, as `{name: values}`, or as a list of names for all their choices.
                By default the algorithms and eager limits that bear on the function's profile.
            seconds: The time after which no further trial begins.
        """
        self._open_control()
        return self._tuner.tune(function, cvars, seconds)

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

        Args:
            var_class: The class, such as "counter", where several pvars have this name.
            comm: A number or a name from `communicators()`, for a pvar that is bound to a
                communicator or to its one window. By default MPI_COMM_WORLD.
            force: Watch a pvar that is not known to be safe, and may crash the ranks.
        """
        _warn(self._open_control().watch(pvar, var_class, comm, force, ranks))

    def unwatch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        *,
        ranks: Ranks = None,
    ) -> None:
        """Stop sampling a performance variable, on the communicator `comm` or else on all."""
        self._open_control().unwatch(pvar, var_class, comm, ranks)

    def subscribe(self, event: str, safety: object = "thread_safe", *, ranks: Ranks = None) -> None:
        """Record an event in `events()`.

        `safety` is the callback's level: "none", "mpi_restricted" or "thread_safe". An event that
        demands a higher one is dropped, and counted in `drops()`.
        """
        _warn(self._open_control().subscribe(event, safety, ranks))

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
        """Add a tool to the stack.

        Args:
            tool: A built-in's name, the path of a C tool's library, or a `Tool`. A `Tool` can be
                added only between cells.
            name: Its name in the stack, instead of its own.
            options: Settings for the tool, such as `{"seconds": 0.1}` for "delay".
            position: 1 is right below the recorder. By default the bottom.
        """
        self._open_control().tools.add(tool, name, options, position, ranks)

    def move_tool(self, name: str, position: int, *, ranks: Ranks = None) -> None:
        """Move a tool to a position as in `add_tool`, by default on all ranks that have it."""
        self._open_control().tools.move(name, position, ranks)

    def enable_tool(self, name: str, enabled: bool = True, *, ranks: Ranks = None) -> None:
        """Switch a tool on or off. It keeps its place and its state."""
        self._open_control().tools.enable(name, enabled, ranks)

    def remove_tool(self, name: str, *, ranks: Ranks = None) -> None:
        """Take a tool out of the stack. Calls in flight finish in it."""
        self._open_control().tools.remove(name, ranks)

    def restart(self) -> None:
        """Replace the engines with new ones, which releases a cell that is blocked in MPI.

        The engines' variables are lost. Tools and written cvars are carried over, the recording
        goes on in its next generation, and the dashboard keeps its address. A cvar's value with
        which MPI does not start is named and left out. Cells that are run meanwhile wait for the
        new engines. A restart that fails can be tried again. Attached engines cannot be restarted.
        """
        self._tuner.stop(wait=True)
        self._lifecycle.restart()

    def close(self) -> None:
        """Stop started engines, or leave attached ones as they were. The tables stay readable."""
        self._tuner.stop(wait=True)
        self._lifecycle.close(self._clean_up)
        # A closed scope may have been shown again, which starts another dashboard.
        super().close()

    def _launch_engines(self, cluster: Cluster, cvars: Mapping[str, str]) -> Engines:
        engines = launch_watched(
            cluster, self._collector, self._launch_tools, self._output.say, cvars
        )
        notebook.activate(self.client)
        return engines

    def _wait_for_engines(self) -> None:
        self._lifecycle.wait_for_restart()
        # Otherwise this is the thread that restarts or closes, for which a tuning may be waiting.
        if self._lifecycle.state is ScopeState.RUNNING:
            self._tuner.wait()

    def _tune_for_page(self, cell: str | None) -> None:
        """A page only names the cell, so that nothing runs but what this client has sent before."""
        if cell is None:
            self._tuner.stop()
        elif cell in self._labeler.cells and not self._lifecycle.closed:
            self._tuner.start_on_cell(cell, self._labeler.cells[cell])

    def _report_faults(self) -> None:
        if self._lifecycle.state is ScopeState.RUNNING:
            self._collector.sync(_AFTER_CELL_S)
            self._faults.report(fault_texts(self._reader.snapshot()))

    def _clean_up(self) -> None:
        open_scopes.remove(self)
        atexit.unregister(self.close)
        # Each step runs even if one before it fails or is interrupted. The last comes first.
        with contextlib.ExitStack() as steps:
            for dashboard in filter(None, (self._dashboard, self._audience)):
                steps.callback(dashboard.close)
            self._dashboard = None
            steps.callback(self._collector.close)
            if self._lifecycle.cluster is not None:
                steps.callback(notebook.deactivate, self._client)
            steps.callback(self._release_engines)
            steps.callback(self._output.close)
            steps.callback(self._hangs.stop)
            steps.callback(self._collector.expect_end)
            steps.callback(self._gate.close)
            steps.callback(self._endings.close)
            steps.callback(self._after_cells.close)
            self._labeler.close()

    def _open_control(self) -> JobControl:
        self._wait_for_engines()
        self._lifecycle.check_open()
        return self._control

    def _refresh(self) -> tuple[str, ...]:
        return () if self._lifecycle.closed else self._control.refresh()

    def _snapshot(self) -> Snapshot:
        if not self._lifecycle.closed and (silent := self._collector.sync()):
            warn_of((f"There was no answer in time from {ranks_text(silent)}.",), stacklevel=4)
        return super()._snapshot()

    def _serve(self) -> DashboardProcess:
        if self._dashboard is None and not self._lifecycle.closed:
            restart = None if self._lifecycle.cluster is None else self._lifecycle.restart_for_page
            self._dashboard = DashboardProcess(
                self.path, self._collector.client_address, restart, tune=self._tune_for_page
            )
        return super()._serve()


def _warn(outcome: Outcome) -> str:
    for text in outcome.warnings:
        warnings.warn(text, stacklevel=3)
    return outcome.state
