"""Running a job from a shell, so that signals and the exit status work as they do unwatched."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from typing import NoReturn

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
_HANG_STATUS = 86


def run_in_foreground(job: Job, abort_on_hang: bool, faults: FaultReporter) -> int:
    """Runs the job on our streams, reports its hangs and faults, and returns the exit status."""
    aborted = threading.Event()

    def abort() -> None:
        if abort_on_hang and not aborted.is_set():
            aborted.set()
            say("Ending the job, as --on-hang abort asks.")
            job.was_stopped = True
            job.reaper.end_processes()

    # On a terminal the launcher shares our process group, as it must to read from it.
    process_group = None if _has_terminal() else 0
    with (
        contextlib.closing(HangProcess(job.path, abort, faults)),
        contextlib.closing(SignalWitness(process_group)) as witness,
    ):
        # Inherited descriptors, as of `3<input` or `<(command)`, are the launcher's to use.
        process = job.launch(process_group=process_group, close_fds=False)
        status = _forward_signals_until_exit(process, job, witness)
    return _HANG_STATUS if aborted.is_set() else status


def _forward_signals_until_exit(
    process: subprocess.Popen[bytes], job: Job, witness: SignalWitness
) -> int:
    """Returns the launcher's status. Each signal reaches it once, from the sender or from us.

    Launchers pass a second SIGTERM on to ranks that are saving their work, and quit without
    cleaning up at a second Ctrl-C. The signals stay blocked afterwards, so that they do not cut
    short the closing of the job.
    """
    forwarded = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    awaited = {*forwarded, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    for number in forwarded:
        # A signal that another thread takes goes to this one, and so to the wait below.
        signal.signal(number, lambda number, _: signal.raise_signal(number))
    # A typed Ctrl-C or a crash gives no notice, so MPI's shared memory must be tracked beforehand.
    # MPI makes it early, so we look ever more rarely.
    started, next_look = time.monotonic(), 0.0
    while process.poll() is None:
        got = signal.sigtimedwait(awaited, 0.25)
        if (age_s := time.monotonic() - started) > next_look or got is not None:
            job.reaper.track_shared_memory()
            next_look = age_s * 1.2
        if got is None or got.si_signo == signal.SIGCHLD:
            witness.refresh()
            continue
        job.was_stopped |= got.si_signo not in (signal.SIGUSR1, signal.SIGUSR2)
        if not witness.also_received(got.si_signo):
            process.send_signal(got.si_signo)
    return process.returncode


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
