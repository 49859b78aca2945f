"""The agent: a thread in each rank that answers commands and reports what MPI_T and sessions show.

It works in MPI only while the program holds MPI open, and below THREAD_MULTIPLE only
in turns on the program's own thread. The probe calls the `on_` functions on that thread.
"""

import collections
import contextlib
import functools
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from mpiscope._errors import Error
from mpiscope.rank.samples import Sampler

if TYPE_CHECKING:
    from mpiscope.rank.monitor import Duties
    from mpiscope.rank.probe import Probe

TICK_S = 0.5
# Well within the time that callers wait, so that a command which timed out is never carried out.
TURN_WAIT_S = 3.0

_handlers: dict[str, Callable[..., Any]] = {}
_agent: "_Agent | None" = None


class _Job:
    """A command that waits for a turn."""

    def __init__(self, id: Any, work: Callable[[], Any], wait_s: float) -> None:
        self.id, self.work, self.deadline = id, work, time.monotonic() + wait_s


class _Agent:
    def __init__(self, probe: "Probe") -> None:
        self.probe = probe
        self.duties: Duties | None = None
        self.sampler: Sampler | None = None
        self.why_not = "MPI is not initialized yet"
        # Held while in MPI, so that finalization and the freeing of objects wait.
        self.lock = threading.RLock()
        # Guards the fields below it, and is never held for long.
        self.changed = threading.Condition()
        self.jobs: collections.deque[_Job] = collections.deque()
        self.wake_engine: Callable[[], None] | None = None
        self.in_cell = False
        self.held_until, self.holder = 0.0, ""
        self.stopping, self._stopped = socket.socketpair()
        self.thread = threading.Thread(target=self._serve, name="mpiscope agent", daemon=True)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Whatever fails in here, the program must not hear of it."""
        with self.lock, self.probe.internal_calls():
            try:
                yield
            except Exception as error:
                self.why_not = f"the agent has failed ({type(error).__name__}: {error})"
                duties, self.duties = self.duties, None
                complain(self.probe, f"Variables and psets are no longer read: {self.why_not}.")
                if duties:
                    with contextlib.suppress(Exception):
                        duties.release()

    def _serve(self) -> None:
        # Signals must go on reaching the threads that they reach in an unwatched program.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        commands, unread = None, b""
        # select() fails on the high descriptors of a program with many files.
        poller = select.poll()
        poller.register(self._stopped, select.POLLIN)
        due = 0.0
        while True:
            # Again and again, since another thread may be in the middle of replacing a dead relay.
            if commands is None and (commands := self.probe.commands()) is not None:
                poller.register(commands, select.POLLIN)
            ready = dict(poller.poll(max(0.0, due - time.monotonic()) * 1000))
            if self._stopped.fileno() in ready:
                return
            if ready and commands is not None:
                try:
                    received = commands.recv(1 << 16)
                except BlockingIOError:
                    continue
                except OSError:
                    received = b""
                if not received:
                    poller.unregister(next(iter(ready)))
                    commands, unread = None, b""
                *lines, unread = (unread + received).split(b"\n")
                for line in lines:
                    self._dispatch(**json.loads(line))
            if time.monotonic() >= due:
                self._tick()
                due = time.monotonic() + TICK_S

    def sample(self) -> None:
        """Outside the lock: this makes no MPI call, and matters most when all else is stuck."""
        # A diagnosis does without a sample, and says so.
        with contextlib.suppress(Exception):
            self.sampler = self.sampler or Sampler(self.probe)
            self.sampler.tick(resting=bool(self.wake_engine) and not self.in_cell)

    def _tick(self) -> None:
        if self.sampler:
            self.sample()
        with self.changed:
            late = [job for job in self.jobs if job.deadline < time.monotonic()]
            self.jobs = collections.deque(job for job in self.jobs if job not in late)
        for job in late:
            self.probe.reply(
                job.id,
                error=f"MPI runs at THREAD_{str(self.probe.thread_level).upper()}, where mpiscope "
                "must wait for the program's next MPI call or the end of its cell, and neither "
                "came. Try again, or use THREAD_MULTIPLE",
            )
        with self.working():
            if not self.duties:
                return
            self.duties.outside_mpi()
            if self._is_free():
                self.duties.inside_mpi()
            elif self.duties.wants_mpi():
                self._ask_for_turn()

    def _is_free(self) -> bool:
        return self.probe.thread_level == "multiple"

    def _ask_for_turn(self) -> None:
        if self.wake_engine and not self.in_cell:
            self.wake_engine()
        self.probe.request_turn()

    def _dispatch(self, id: Any, name: str, args: dict[str, Any]) -> None:
        if name in _handlers:
            self._answer(id, functools.partial(_handlers[name], **args))
            return
        work = functools.partial(self._carry_out, name, args)
        duties = self.duties
        if self._is_free() or not duties or not duties.needs_mpi(name, args):
            self._answer(id, work)
            return
        if name == "refresh":
            # A table is asked for: give what is known rather than keep its reader waiting.
            with self.working():
                duties.outside_mpi()
            if self.in_cell or not self.wake_engine:
                self.probe.reply(id)
                return
        with self.changed:
            self.jobs.append(_Job(id, work, TURN_WAIT_S))
            self.changed.notify_all()
        self._ask_for_turn()

    def _carry_out(self, name: str, args: dict[str, Any]) -> Any:
        with self.lock, self.probe.internal_calls():
            if self.duties:
                return self.duties.command(name, args)
        if name != "refresh":
            raise Error(self.why_not)
        return None

    def _answer(self, id: Any, work: Callable[[], Any]) -> None:
        try:
            self.probe.reply(id, work())
        except Error as error:
            self.probe.reply(id, error=str(error))
        except Exception as error:
            self.probe.reply(id, error=f"{type(error).__name__}: {error}")

    def take_turn(self) -> None:
        if self._is_free():
            return
        with self.working():
            if self.duties:
                self.duties.inside_mpi()
        while True:
            with self.changed:
                if not self.jobs:
                    return
                job = self.jobs.popleft()
            self._answer(job.id, job.work)

    def finish(self, why: str) -> None:
        with self.working():
            if self.duties:
                self.duties.cvars.suspect()
                self.duties.refresh()
                self.duties.release()
            self.duties, self.why_not = None, why


def complain(probe: "Probe", message: str) -> None:
    """Tells the user what no command is waiting to hear. All ranks would say the same."""
    if probe.rank == 0:
        with contextlib.suppress(OSError):
            os.write(2, f"mpiscope: {message}\n".encode(errors="replace"))


def handle(name: str, function: Callable[..., Any]) -> None:
    """Has `function(**args)` answer a command, on the agent's thread, with a JSON value."""
    _handlers[name] = function


def start(probe: "Probe") -> None:
    global _agent
    _agent = _Agent(probe)
    _agent.thread.start()


def stop() -> None:
    global _agent
    agent, _agent = _agent, None
    if agent is None:
        return
    agent.stopping.close()
    agent.finish("mpiscope has stopped watching")
    if agent.thread is not threading.current_thread():
        agent.thread.join(TURN_WAIT_S)
    if not agent.thread.is_alive():
        agent._stopped.close()


def on_mpi_up() -> None:
    if agent := _agent:
        agent.sample()
        with agent.working():
            if agent.duties is None:
                from mpiscope.rank.monitor import Duties

                agent.duties = Duties(agent.probe)
                agent.duties.begin()


def on_mpi_down() -> None:
    if agent := _agent:
        agent.finish("MPI has been finalized")


def on_session_end(session: int) -> None:
    if agent := _agent:
        with agent.working():
            if agent.duties:
                agent.duties.psets.end_session(session)


def on_free(comm: int) -> None:
    if agent := _agent:
        with agent.working():
            if agent.duties:
                agent.duties.pvars.end_comm(comm)


def on_turn() -> None:
    if agent := _agent:
        agent.take_turn()


def serve_engine(wake: Callable[[], None] | None) -> None:
    """Says that this rank runs cells. `wake`, from any thread, has it call `on_turn` when idle."""
    if agent := _agent:
        agent.wake_engine = wake


def on_cell(running: bool) -> None:
    """An engine begins or ends the user's work. Beginning waits while the engine is held."""
    agent = _agent
    while agent:
        if agent.jobs:
            agent.take_turn()
        with agent.changed:
            wait_s = agent.held_until - time.monotonic()
            if not running or wait_s <= 0:
                agent.in_cell = running
                break
            if not agent.jobs:
                agent.changed.wait(wait_s)
    if agent and not running and (duties := agent.duties):
        duties.cvars.suspect()


def is_engine() -> bool:
    return bool(_agent and _agent.wake_engine)


def hold(ticket: str, seconds: float) -> bool:
    """Keeps an idle engine from beginning a cell for so long. False if it is busy or taken."""
    if not (agent := _agent):
        return False
    with agent.changed:
        if agent.in_cell or not is_engine() or (is_held() and agent.holder != ticket):
            return False
        agent.held_until, agent.holder = time.monotonic() + seconds, ticket
        agent.changed.notify_all()
    return True


def is_held() -> bool:
    return bool(_agent and _agent.held_until > time.monotonic())


def _forget() -> None:
    """A forked child has no agent, and its exit must not touch the parent's MPI."""
    global _agent
    _agent = None


os.register_at_fork(after_in_child=_forget)
