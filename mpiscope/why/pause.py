"""Holds a process's threads still with ptrace.

PTRACE_SEIZE sends no SIGSTOP, unlike the PTRACE_ATTACH of pystack and libdw. So the process runs
on even if this one is killed, and one that was stopped before stays stopped.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from mpiscope._log import survive
from mpiscope._processes import wait_until

_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_WAIT_FOR_THREADS = 0x40000000
_LONGEST_WAIT_S = 2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4


def _ptrace(request: int, tid: int, data: int = 0) -> None:
    if _libc.ptrace(request, tid, 0, data) != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


@contextlib.contextmanager
def paused(tids: list[int]) -> Iterator[set[int]]:
    """Gives those of the threads that have stopped. Raises PermissionError if none may be traced.

    A thread in an uninterruptible sleep does not stop, and is let go only when this process ends.
    """
    stopping: set[int] = set()
    # For each stopped thread, the signal that it was about to handle, or 0.
    signals: dict[int, int] = {}

    def have_all_stopped() -> bool:
        for tid in list(stopping):
            found, status = os.waitpid(tid, os.WNOHANG | _WAIT_FOR_THREADS)
            if found:
                stopping.remove(tid)
                if os.WIFSTOPPED(status):
                    signals[tid] = 0 if status >> 16 else os.WSTOPSIG(status)
        return not stopping

    refusal = None
    try:
        for tid in tids:
            try:
                _ptrace(_SEIZE, tid)
                _ptrace(_INTERRUPT, tid)
                stopping.add(tid)
            except (PermissionError, ProcessLookupError) as error:
                # A thread that is just ending gives either.
                refusal = error
        if refusal is not None and not stopping:
            raise refusal
        wait_until(have_all_stopped, _LONGEST_WAIT_S)
        yield set(signals)
    finally:
        for tid, number in signals.items():
            with survive("letting a thread go", ProcessLookupError):
                _ptrace(_DETACH, tid, number)
