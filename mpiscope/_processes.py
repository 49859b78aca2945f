"""Running other processes: short commands, and our own, which end when their owner has gone."""

import atexit
import contextlib
import gc
import json
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from mpiscope._log import log, survive

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# The environment of a process that uses Polars again and again. Its allocator would return freed
# memory within half a second, only to fault it in again.
KEEP_POLARS_MEMORY = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:6000,muzzy_decay_ms:0"}
# Added to the environment of our own processes, which share the job's `ulimit -v`. glibc would
# reserve 64 MB of addresses for each thread.
FEW_ADDRESSES = {"MALLOC_ARENA_MAX": "1"}
# Polars and NumPy would otherwise take every core at once, from ranks too.
ONE_THREAD = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_OBJECTS_A_COLLECTION = 100_000

_owner_pid: int | None = None


def capture(
    command: Sequence[str | Path],
    environment: Mapping[str, str | None] | None = None,
    timeout_s: float | None = None,
    stdin: str = "",
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end. One that cannot start, or takes too long, fails with status 1.

    `environment` adds to this process's, and None there removes a variable.
    """
    merged = {**os.environ, **(environment or {})}
    try:
        done = subprocess.run(
            command,
            env={name: value for name, value in merged.items() if value is not None},
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        done = subprocess.CompletedProcess(command, 1, "", str(error))
    if done.returncode != 0:
        log.info("%s ended with status %d: %s", command, done.returncode, done.stderr)
    return done


def command_for(module: str, *arguments: str | Path) -> list[str | Path]:
    """The command that runs one of our modules as a script."""
    # -P: a file in the user's directory must not stand in for a module that we import.
    return [sys.executable, "-P", "-m", "mpiscope._script", module, *arguments]


def run_module(module: str, *arguments: str | Path, stdin: str = "") -> str | None:
    """Runs one of our modules as a script, and gives its output, or None if it has failed.

    For work with Polars, which aborts a process that is short of memory.
    """
    done = capture(command_for(module, *arguments), FEW_ADDRESSES | ONE_THREAD, stdin=stdin)
    if done.returncode != 0:
        log.warning("%s has failed: %s", module, done.stderr)
    return done.stdout if done.returncode == 0 else None


def wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    """Returns when the condition holds, or when time runs out."""
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def spawn(
    module: str,
    settings: Mapping[str, Any],
    stdout: int | IO[bytes] = subprocess.DEVNULL,
    stderr: int | IO[bytes] | None = None,
    pass_fds: tuple[int, ...] = (),
    environment: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """Run `module` as a script, which gets `settings` from `read_settings()`.

    It has a session of its own, so that a Ctrl-C meant for the program does not reach it.
    """
    # Settings hold secrets, and anybody can read a command line.
    message = json.dumps({"owner_pid": os.getpid(), "settings": settings}).encode()
    process = subprocess.Popen(
        command_for(module),
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        env={**os.environ, **FEW_ADDRESSES, **(environment or {})},
        start_new_session=True,
    )
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(message)
    return process


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A process or thread that the block starts heeds no signal, from its first instruction on.

    At a time limit a batch system signals every process of a job, and ours must outlast the ranks.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def read_settings() -> dict[str, Any]:
    """In a spawned process: what its owner passed to `spawn`."""
    global _owner_pid
    message = json.load(sys.stdin.buffer)
    _owner_pid = message["owner_pid"]
    settings: dict[str, Any] = message["settings"]
    return settings


def _mallopt(option: int, value: int) -> None:
    import ctypes

    getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(option, value)


def use_few_addresses() -> None:
    """Does for this process what FEW_ADDRESSES does, which its children would inherit."""
    _mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """For a process that handles megabytes of records many times a second. glibc would return each
    array to the system, and faulting the next one in costs more than all the work on it."""
    _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def collect_garbage_seldom() -> None:
    """For a process that is ours. Few of its objects are in cycles, and looking for those would
    take a quarter of the time of its imports, and most of the time of its exit."""
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)


def prepare_to_collect() -> None:
    """Sets up the process of a hub or a relay."""

    def report(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        log.error("%s has crashed", sys.argv[0], exc_info=error)
        sys.__excepthook__(kind, error, trace)

    sys.excepthook = report
    keep_freed_memory()
    # Each rank or node costs descriptors, and so does anybody who merely connects.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def cpu_ns(pid: int) -> int:
    """A process's CPU time, from the clock that clock_getcpuclockid gives. /proc is coarser."""
    return time.clock_gettime_ns(~pid << 3 | 2)


def started_ns(pid: int) -> int:
    """When a process started, on the wall clock and rounded up. Now, if it has ended."""
    with survive("reading when a process started", OSError):
        ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        boot_ns = -time.clock_gettime_ns(time.CLOCK_BOOTTIME) + time.time_ns()
        return boot_ns + (ticks + 1) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns()


def wait_for_no_reader(pipe: int) -> None:
    """Returns when the other end of a pipe that this process writes to is closed."""
    poller = select.poll()
    poller.register(pipe, 0)
    poller.poll()


def owner_alive() -> bool:
    """In a spawned process, after `read_settings()`: whether its owner still runs."""
    return os.getppid() == _owner_pid


def stop(
    process: subprocess.Popen[bytes], grace_s: float = 5, number: int = signal.SIGTERM
) -> None:
    """Ask a process to end with a signal, kill it after `grace_s`, and reap it."""
    process.send_signal(number)
    # A stopped process would sit out the grace.
    process.send_signal(signal.SIGCONT)
    try:
        process.wait(grace_s)
    except subprocess.TimeoutExpired:
        log.warning("Killing %s, which has outlived its signal by %g s", process.args, grace_s)
        process.kill()
        process.wait()
    for stream in (process.stdout, process.stderr):
        if stream is not None:
            stream.close()
