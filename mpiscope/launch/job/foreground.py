"""Running a job from a shell, so that signals and the exit status work as they do unwatched."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

from mpiscope._errors import Error
from mpiscope._log import say, survive
from mpiscope.launch.fault_reporter import FaultReporter
from mpiscope.launch.job.hang_process import HangProcess
from mpiscope.launch.job.job import Job
from mpiscope.launch.job.signal_witness import SignalWitness

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
HANG_STATUS = 86


def run_in_foreground(job: Job, abort_on_hang: bool, faults: FaultReporter) -> int:
    """Runs the job on our streams, reports its hangs and faults, and returns the exit status."""
    aborted = threading.Event()

    def abort() -> None:
        if abort_on_hang and not aborted.is_set():
            aborted.set()
            say("Ending the job, as --on-hang abort asks.")
            job.was_stopped = True
            job.reaper.end_processes()

    # A typed Ctrl-C or a crash gives no notice, so MPI's shared memory must be tracked beforehand.
    # MPI makes it early, so we look ever more rarely.
    started, next_look = time.monotonic(), 0.0

    def on_wake(number: int | None) -> None:
        nonlocal next_look
        if (age_s := time.monotonic() - started) > next_look or number is not None:
            job.reaper.track_shared_memory()
            next_look = age_s * 1.2
        job.was_stopped |= number in _FORWARDED - {signal.SIGUSR1, signal.SIGUSR2}

    with contextlib.closing(HangProcess(job.path, abort, faults)), ForegroundProcess() as child:
        status = child.wait(job.launch(**child.popen_options), on_wake)
    return HANG_STATUS if aborted.is_set() else status


class ForegroundProcess:
    """Runs one process in our place. Each signal reaches it once, from the sender or from us.

    Launchers pass a second SIGTERM on to ranks that are saving their work, and quit without
    cleaning up at a second Ctrl-C.
    """

    def __init__(self, own_group: bool = True) -> None:
        # On a terminal it shares our process group, as it must to read from it.
        process_group = 0 if own_group and not _has_terminal() else None
        self._witness = SignalWitness(process_group)
        # Inherited descriptors, as of `3<input` or `<(command)`, are for it to use.
        self.popen_options: dict[str, Any] = {"process_group": process_group, "close_fds": False}
        self.has_killed = False

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        kill_if: Callable[[], bool] = lambda: False,
    ) -> int:
        try:
            process = subprocess.Popen(command, env=environment, **self.popen_options)
        except OSError as error:
            fix = "A script must be executable, and begin with a line such as #!/bin/sh."
            if "/" not in command[0] and shutil.which(command[0]) is None:
                fix = f"Put it on PATH, or give its path, as in ./{command[0]}."
            raise Error(f"Cannot run {command[0]}: {error.strerror}. {fix}") from None

        def on_wake(number: int | None) -> None:
            if kill_if():
                self.has_killed = True
                process.kill()

        return self.wait(process, on_wake)

    def wait(self, process: subprocess.Popen[Any], on_wake: Callable[[int | None], None]) -> int:
        """Returns its status. `on_wake` gets each signal, and None four times a second.

        The signals stay blocked afterwards, so that they do not cut short the closing of the job.
        """
        forwarded = {each for each in _FORWARDED if signal.getsignal(each) != signal.SIG_IGN}
        awaited = {*forwarded, signal.SIGCHLD}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        for number in forwarded:
            # A signal that another thread takes goes to this one, and so to the wait below.
            signal.signal(number, lambda number, _: signal.raise_signal(number))
        while process.poll() is None:
            got = signal.sigtimedwait(awaited, 0.25)
            on_wake(None if got is None else got.si_signo)
            if got is None or got.si_signo == signal.SIGCHLD:
                self._witness.refresh()
            elif not self._witness.also_received(got.si_signo):
                process.send_signal(got.si_signo)
        return process.returncode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._witness.close()


def exit_like(status: int) -> NoReturn:
    """Ends this process as the launcher ended: with its exit status, or by its signal."""
    if status >= 0:
        sys.exit(status)
    # A core of this process would only mislead.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with survive("restoring a signal's default action", OSError):
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    signal.raise_signal(-status)
    sys.exit(128 - status)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
