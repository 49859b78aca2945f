"""Samples every thread of this rank about once a second, for the diagnosis of hangs.

A sample has a slow rank's stack, and shows whether a waiting rank has a thread that may call MPI.
"""

import ctypes
import itertools
import linecache
import os
import sys
import threading
import time
import traceback
from typing import NamedTuple

from mpiscope._log import survive
from mpiscope.protocol import notes
from mpiscope.rank.core import Probe, is_user_file
from mpiscope.recording import Row

_PERIOD_S = 0.9
_MOST_FRAMES = 20
# The frames of these packages lie outside the program's own.
_HOSTS = {"IPython", "debugpy", "ipykernel", "ipyparallel", "mpiscope", "pydevd", "tqdm", "zmq"}
# The threads of these modules, or with these names, never run the program's code. Other threads of
# the same packages do, such as IPython's background jobs.
SERVICES = (
    "IPython.core.history",
    "ipykernel.control",
    "ipykernel.heartbeat",
    "ipykernel.iostream",
    "ipykernel.parentpoller",
    "mpiscope.rank.agent",
    "tqdm._monitor",
    "zmq.devices.basedevice",
    "zmq.utils.garbage",
    "debugpy",
    "pydevd",
    "_pydevd_bundle",
)
_NATIVE_SERVICES = ("ZMQbg/",)

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_FUTEX_PRIVATE = 0x80

# The GIL lies within the interpreter's static state. The locks that a program makes do not.
_RUNTIME = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
_RUNTIME_BYTES = 1 << 18


class _Frame(NamedTuple):
    file: str
    line: int | None
    function: str
    module: str


class _Task(NamedTuple):
    """A thread as the kernel shows it."""

    name: str
    asleep: bool
    on_futex: bool
    # Asleep with no timeout, on a lock that no other process can reach.
    on_private_lock: bool
    cpu_ns: int


class ThreadSampler:
    """Made once MPI is initialized, so that the threads which exist then include the library's."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._tasks = _tasks(probe)
        self._threads_at_init = set(self._tasks)
        self._services: set[int] = set()
        self._sources: dict[str, list[str]] = {}
        self._due_s = 0.0
        self._was_idle = False

    def tick(self, now_s: float, idle: bool) -> None:
        """Reports a sample if one is due. An idle engine reports only one."""
        if now_s >= self._due_s and not (idle and self._was_idle):
            self._due_s, self._was_idle = now_s + _PERIOD_S, idle
            # As one note, since a sample that lacks a thread would mislead.
            self._probe.note(notes.ThreadsNote(self._sample()), lossy=True)

    def _sample(self) -> list[Row]:
        ticks = self._probe.ticks()
        before, self._tasks = self._tasks, _tasks(self._probe)
        # Takes the GIL anew, so that there is time to drop the frames before the program runs on.
        time.sleep(0)
        threads, stacks = threading.enumerate(), _stacks()
        python = {each.native_id: (each, stacks.get(each.ident or 0, [])) for each in threads}
        rows = []
        for tid, task in self._tasks.items():
            parked = task.on_private_lock and before.get(tid) == task
            row = {"time_ticks": ticks, "tid": tid, "asleep": task.asleep, "parked": parked}
            thread, stack = python.get(tid, (None, []))
            # A native thread that calls into Python gets a dummy Thread, which outlives it.
            if thread is None or (isinstance(thread, threading._DummyThread) and not stack):
                about = {"name": task.name, "kind": self._native_kind(tid, task)}
            elif thread is not threading.main_thread() and _is_service(thread, stack):
                about = {"name": thread.name, "kind": "service"}
            else:
                about = {"name": thread.name, "kind": "python", **self._describe(stack)}
            rows.append(row | about | {"cpu_ns": task.cpu_ns})
        return rows

    def _native_kind(self, tid: int, task: _Task) -> str:
        at_init = tid in self._threads_at_init
        made_by_mpi = at_init and not self._probe.core.mpiscope_is_older_than_mpi(tid)
        # MPI's own threads wait for descriptors; a pool's workers compute or wait on a lock.
        if made_by_mpi and task.asleep and not task.on_futex:
            self._services.add(tid)
        if tid in self._services or task.name.startswith(_NATIVE_SERVICES):
            return "service"
        works_or_waits = task.on_private_lock or not task.asleep
        return "pool" if made_by_mpi or (at_init and works_or_waits) else "native"

    def _describe(self, stack: list[_Frame]) -> Row:
        def is_programs(frame: _Frame) -> bool:
            return is_user_file(frame.file) and frame.module.partition(".")[0] not in _HOSTS

        # What lies outside the program's first frame is only the engine or `threading`.
        shown = list(itertools.dropwhile(lambda frame: not is_programs(frame), stack)) or stack
        lines = []
        for frame in shown[-_MOST_FRAMES:]:
            lines.append(f"  {self._label(frame)}, line {frame.line}, in {frame.function}")
            if code := self._code(frame):
                lines.append(f"    {code[:200]}")
        own = next(filter(is_programs, reversed(stack)), None)
        place = {} if own is None else {"file": self._label(own), "line": own.line}
        return {"stack": "\n".join(lines), **place}

    def _code(self, frame: _Frame) -> str:
        # linecache knows the cells, but would open a file on this thread.
        if not os.path.isfile(frame.file):
            return linecache.getline(frame.file, frame.line or 0).strip()
        if frame.file not in self._sources:
            text = self._probe.read_file(frame.file, os.path.getsize(frame.file))
            self._sources[frame.file] = text.split("\n")
        line = frame.line or 0
        return "".join(self._sources[frame.file][line - 1 : line]).strip()

    def _label(self, frame: _Frame) -> str:
        return self._probe.labels.get(frame.file, frame.file)


def _is_service(thread: threading.Thread, stack: list[_Frame]) -> bool:
    """Goes by the module of the thread's class, or else by that of its target."""
    modules = (type(thread).__module__, *(frame.module for frame in stack))
    origin = next((module for module in modules if module != "threading"), "")
    return origin in SERVICES or origin.partition(".")[0] in SERVICES


def _stacks() -> dict[int, list[_Frame]]:
    """Outermost first. No frame is held across a wait, which would keep its variables alive."""
    return {
        ident: [
            _Frame(
                frame.f_code.co_filename,
                line,
                frame.f_code.co_name,
                str(frame.f_globals.get("__name__")),
            )
            for frame, line in traceback.walk_stack(innermost)
        ][::-1]
        for ident, innermost in sys._current_frames().items()
    }


def _tasks(probe: Probe) -> dict[int, _Task]:
    return {tid: _task(probe, tid) for tid in probe.thread_ids()}


def _task(probe: Probe, tid: int) -> _Task:
    call = _read(probe, tid, "syscall").split()
    on_futex = call[:1] == [_FUTEX]
    # We hold the GIL, so a thread that is busy in Python is found waiting for it.
    wants_gil = on_futex and 0 <= int(call[1], 16) - _RUNTIME < _RUNTIME_BYTES
    asleep = bool(call) and call[0] not in ("running", "-1") and not wants_gil
    on_private_lock = (
        asleep and on_futex and int(call[2], 16) & _FUTEX_PRIVATE != 0 and call[4] == "0x0"
    )
    cpu_ns = 0
    with survive("reading a thread's CPU time", OSError):
        # The number of a thread's CPU clock, as pthread_getcpuclockid makes it.
        cpu_ns = time.clock_gettime_ns(~tid << 3 | 6)
    return _Task(_read(probe, tid, "comm"), asleep, on_futex, on_private_lock, cpu_ns)


def _read(probe: Probe, tid: int, name: str) -> str:
    """One of a thread's files, or nothing if it has ended or the system hides it."""
    return probe.read_file(f"/proc/self/task/{tid}/{name}", 256).strip()
