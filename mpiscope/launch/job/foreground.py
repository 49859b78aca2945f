"""Running a job from a shell, so that signals and the exit status work as they do unwatched."""

import os
import resource
import signal
import sys
import threading
import time
from typing import NoReturn

from mpiscope._log import say, survive
from mpiscope.launch.hang_reporter import HangReporter
from mpiscope.launch.job.job import Job

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_SI_KERNEL = 0x80
_HANG_STATUS = 86


def run_in_foreground(job: Job, abort_on_hang: bool) -> int:
    """Runs the job on our streams, reports its hangs, and returns the exit status."""
    aborted = threading.Event()

    def abort() -> None:
        if abort_on_hang and not aborted.is_set():
            aborted.set()
            say("Ending the job, as --on-hang abort asks.")
            job.reaper.end_processes()

    reporter = HangReporter(say, on_certain=abort)
    reporter.start(job.path)
    try:
        status = _forward_signals_until_exit(job)
    finally:
        reporter.stop()
    return _HANG_STATUS if aborted.is_set() else status


def _forward_signals_until_exit(job: Job) -> int:
    """Launches the job, and returns its status. Each signal reaches the launcher once.

    A second Ctrl-C makes launchers quit without cleaning up, so none may arrive twice. On a
    terminal the launcher shares our process group, as it must to read from it, and gets the
    terminal's signals itself. Elsewhere it has its own group, and gets all of them from us.
    The signals stay blocked afterwards, so that they do not cut short the closing of the job.
    """
    terminal = _has_terminal()
    # Inherited descriptors, as of `3<input` or `<(command)`, are the launcher's to use.
    process = job.launch(process_group=None if terminal else 0, close_fds=False)
    forwarded = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    for number in forwarded:
        # For a signal that a library's thread takes instead of the wait below.
        signal.signal(number, lambda number, _: process.send_signal(number))
    awaited = {*forwarded, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # A typed Ctrl-C or a crash gives no notice, so MPI's shared memory must be tracked beforehand.
    # MPI makes it early, so we look ever more rarely.
    started, next_look = time.monotonic(), 0.0
    while process.poll() is None:
        got = signal.sigtimedwait(awaited, 0.25)
        if (age_s := time.monotonic() - started) > next_look or got is not None:
            job.reaper.track_shared_memory()
            next_look = age_s * 1.2
        if got is None or got.si_signo == signal.SIGCHLD:
            continue
        typed = got.si_code == _SI_KERNEL and got.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if not (terminal and typed):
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
