"""The agent: a thread in each rank that answers commands and reports what MPI_T and sessions show.

It calls MPI only while the program has MPI initialized. Below MPI_THREAD_MULTIPLE its own thread
may not call MPI at all. That work then waits for a turn: a moment on the program's thread, just
before one of the program's MPI calls or between an engine's cells.
"""

import collections
import contextlib
import enum
import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpiscope._errors import Error
from mpiscope._log import log, survive
from mpiscope.protocol import commands, notes
from mpiscope.rank.cell_gate import CellGate
from mpiscope.rank.core import Probe
from mpiscope.rank.monitor import Monitor
from mpiscope.rank.threads import ThreadSampler
from mpiscope.rank.tool_stack import ToolStack

_TICK_S = 0.5
# Well within the time that callers wait, so that a command which timed out is never carried out.
_TURN_WAIT_S = 3.0


class AgentState(enum.Enum):
    """The values are the reasons that a refused command gives.

    Initializing MPI, which sessions allow more than once, leads to MONITORING from any state but
    STOPPED. Finalizing it leads to AFTER_MPI, an exception in the monitor to FAILED, and a detach
    or the end of the program to STOPPED.
    """

    BEFORE_MPI = "MPI is not initialized yet"
    MONITORING = "MPI is initialized"
    AFTER_MPI = "MPI has been finalized"
    FAILED = "the agent has failed"
    STOPPED = "mpiscope has stopped watching"


class _Queued(NamedTuple):
    """A command that waits for a turn."""

    request: int
    command: commands.Command[Any]
    deadline_s: float


class Agent:
    """Its public methods are for the program's threads. The rest runs on its own."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.stack = ToolStack(probe)
        self.cells = CellGate()
        self.state = AgentState.BEFORE_MPI
        self._why_refused: str = self.state.value
        # There is one exactly while the state is MONITORING.
        self._monitor: Monitor | None = None
        self._sampler: ThreadSampler | None = None
        # Held while the agent is in MPI, so that finalization and the freeing of objects wait.
        self._mpi_lock = threading.RLock()
        # Guarded by `cells.changed`, so that an engine which is held wakes for a new command.
        self._queue: collections.deque[_Queued] = collections.deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="mpiscope agent", daemon=True)

    def start(self) -> None:
        self.probe.core.mpiscope_begin_agent_waits()
        with self.probe.internal_calls():
            self._thread.start()
        self.probe.note(notes.AgentNote())

    def stop(self) -> None:
        self._stopping = True
        self.probe.core.mpiscope_end_agent_waits()
        self._end_monitoring(AgentState.STOPPED)
        if self._thread is not threading.current_thread():
            self._thread.join(_TURN_WAIT_S)

    def abandon(self) -> None:
        """Stops in a forked child, which may neither call MPI nor wait for the parent's locks."""
        self._enter(AgentState.STOPPED)

    def on_mpi_up(self) -> None:
        if self.state is AgentState.STOPPED:
            return
        self._sample_threads()
        with self._guarded():
            if self.state not in (AgentState.MONITORING, AgentState.STOPPED):
                monitor = Monitor(self.probe, self.cells)
                self._enter(AgentState.MONITORING, monitor)
                monitor.start(time.monotonic())

    def on_mpi_down(self) -> None:
        self._end_monitoring(AgentState.AFTER_MPI)

    def on_session_end(self, session: int) -> None:
        with self._guarded() as monitor:
            if monitor:
                monitor.psets.end_session(session)

    def on_free(self, handle: int) -> None:
        """Ends the watches on a communicator or a window that is about to be freed."""
        with self._guarded() as monitor:
            if monitor:
                monitor.pvars.end_watches_on(handle)

    def take_turn(self) -> None:
        """Does the work that has waited for the program's thread."""
        if self.state is AgentState.STOPPED or not self._needs_turns():
            return
        with self._guarded() as monitor:
            if monitor:
                monitor.read_library(time.monotonic())
        while True:
            with self.cells.changed:
                if not self._queue:
                    return
                queued = self._queue.popleft()
            self._answer(queued.request, queued.command)

    def begin_cell(self) -> None:
        """Waits while the engine is held, and takes turns meanwhile."""
        while self.state is not AgentState.STOPPED:
            if self._queue:
                self.take_turn()
            with self.cells.changed:
                wait_s = self.cells.held_until_s - time.monotonic()
                if wait_s <= 0:
                    self.cells.in_cell = True
                    return
                if not self._queue:
                    self.cells.changed.wait(wait_s)

    def end_cell(self) -> None:
        if self._queue:
            self.take_turn()
        self.cells.in_cell = False
        # The cell may have written cvars itself.
        if monitor := self._monitor:
            monitor.cvars.mark_stale()

    def _enter(self, state: AgentState, monitor: Monitor | None = None, why: str = "") -> None:
        if self.state is not AgentState.STOPPED:
            self.state, self._monitor, self._why_refused = state, monitor, why or state.value

    def _end_monitoring(self, state: AgentState) -> None:
        with self._mpi_lock:
            with self._guarded() as monitor:
                if monitor:
                    monitor.cvars.mark_stale()
                    monitor.refresh(time.monotonic())
                    monitor.release()
            self._enter(state)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[Monitor | None]:
        """A block that may call MPI. An exception ends monitoring, unseen by the program."""
        with self._mpi_lock, self.probe.internal_calls():
            try:
                yield self._monitor
            except Exception as error:
                log.warning("The agent has failed", exc_info=True)
                why = f"{AgentState.FAILED.value} ({type(error).__name__}: {error})"
                monitor = self._monitor
                self._enter(AgentState.FAILED, why=why)
                self.probe.tell_user(f"Variables and psets are no longer read: {why}.")
                if monitor:
                    with survive("freeing MPI_T's handles", Exception, level=logging.WARNING):
                        monitor.release()

    def _needs_turns(self) -> bool:
        return self.probe.thread_level != "multiple"

    def _ask_for_turn(self) -> None:
        if (wake := self.cells.wake) and not self.cells.in_cell:
            wake()
        # The program's next timed call then runs `take_turn` first.
        self.probe.core.mpiscope_request_turn()

    def _serve(self) -> None:
        # Signals must go on reaching the threads that they reach in an unwatched program.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        tick_due_s = 0.0
        while True:
            lines = self.probe.wait_for_commands(tick_due_s - time.monotonic())
            if self._stopping:
                return
            for line in lines:
                self._receive(line, time.monotonic())
            if time.monotonic() >= tick_due_s:
                self._tick(time.monotonic())
                tick_due_s = time.monotonic() + _TICK_S

    def _sample_threads(self) -> None:
        """Outside the lock: this makes no MPI call, and matters most when all else is stuck."""
        # A diagnosis does without a sample, and says so.
        with survive("sampling the threads", Exception):
            self._sampler = self._sampler or ThreadSampler(self.probe)
            self._sampler.tick(time.monotonic(), idle=self.cells.is_idle)

    def _tick(self, now_s: float) -> None:
        if self._sampler:
            self._sample_threads()
        self.probe.core.mpiscope_update_timers()
        self._refuse_overdue(now_s)
        with self._guarded() as monitor:
            if not monitor:
                return
            monitor.read_tools()
            if not self._needs_turns():
                monitor.read_library(now_s)
            elif monitor.is_library_due(now_s):
                self._ask_for_turn()

    def _refuse_overdue(self, now_s: float) -> None:
        with self.cells.changed:
            while self._queue and self._queue[0].deadline_s < now_s:
                self.probe.reply(
                    self._queue.popleft().request,
                    error=f"MPI runs at THREAD_{str(self.probe.thread_level).upper()}, where "
                    "mpiscope must wait for the program's next MPI call or the end of its cell, "
                    "and neither came. Try again, or use THREAD_MULTIPLE",
                )

    def _receive(self, line: bytes, now_s: float) -> None:
        """Answers a command from the relay, or queues it for a turn."""
        message = json.loads(line)
        request = message["id"]
        try:
            command = commands.decode(message["name"], message["args"])
        except (Error, TypeError) as error:
            self.probe.reply(request, error=str(error))
            return
        if not self._must_wait(command):
            self._answer(request, command)
            return
        if isinstance(command, commands.Refresh):
            # Someone is waiting for a table: give what is known, unless a turn will come at once.
            with self._guarded() as monitor:
                if monitor:
                    monitor.read_tools()
            if not self.cells.is_idle:
                self.probe.reply(request)
                return
        with self.cells.changed:
            self._queue.append(_Queued(request, command, now_s + _TURN_WAIT_S))
            self.cells.changed.notify_all()
        self._ask_for_turn()

    def _must_wait(self, command: commands.Command[Any]) -> bool:
        monitor = self._monitor
        if monitor is None or not isinstance(command, commands.MpitCommand):
            return False
        return self._needs_turns() and monitor.calls_mpi(command)

    def _answer(self, request: int, command: commands.Command[Any]) -> None:
        try:
            self.probe.reply(request, self._carry_out(command))
        except Error as error:
            self.probe.reply(request, error=str(error))
        except Exception as error:
            log.warning("%s has failed", command, exc_info=True)
            self.probe.reply(request, error=f"{type(error).__name__}: {error}")

    def _carry_out(self, command: commands.Command[Any]) -> object:
        if isinstance(command, commands.StackCommand):
            return self.stack.handle(command)
        assert isinstance(command, commands.MpitCommand)
        with self._mpi_lock, self.probe.internal_calls():
            if monitor := self._monitor:
                monitor.update_catalog_for(command, time.monotonic())
                return monitor.handle(command, time.monotonic())
        # Without MPI there is nothing new to report, which is no error.
        if not isinstance(command, commands.Refresh):
            raise Error(self._why_refused)
        return None
