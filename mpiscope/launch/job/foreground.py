"""Standing between a shell and a launcher without changing what signals do."""

import contextlib
import os
import resource
import signal
import sys
import time
from typing import NoReturn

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


def run_in_foreground(job: Job) -> int:
    """Run the job on our streams, and give its status. Each signal reaches the launcher once.

    A second Ctrl-C makes launchers quit without clearing up, so none may arrive twice. On a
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
    # A typed Ctrl-C or a crash gives no notice. MPI makes its segments early, so we look ever
    # more rarely.
    started, next_look = time.monotonic(), 0.0
    while process.poll() is None:
        got = signal.sigtimedwait(awaited, 0.25)
        if (age_s := time.monotonic() - started) > next_look or got is not None:
            job.note_segments()
            next_look = age_s * 1.2
        if got is None or got.si_signo == signal.SIGCHLD:
            continue
        typed = got.si_code == _SI_KERNEL and got.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if not (terminal and typed):
            process.send_signal(got.si_signo)
    return process.returncode


def exit_like(status: int) -> NoReturn:
    """End as the launcher did: with its exit status, or by its signal."""
    if status >= 0:
        sys.exit(status)
    # A core of this process would only mislead.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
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
