"""The time for which a rank was suspended, as by Ctrl-Z, a batch system or a debugger."""

import os
from pathlib import Path
from typing import NamedTuple

_NS_A_TICK = 10**9 // os.sysconf("SC_CLK_TCK")
_LEAST_APART_NS = 100_000_000
# A running relay looks at least once a second. After longer it has been suspended itself, and so
# has a rank that has hardly run meanwhile.
_MOST_APART_NS = 1_500_000_000
_RUNNING_SHARE = 0.25


class MainThread(NamedTuple):
    stopped: bool
    cpu_ns: int


def main_thread(pid: int) -> MainThread:
    fields = Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return MainThread(fields[0] in b"Tt", (int(fields[11]) + int(fields[12])) * _NS_A_TICK)


class SuspensionMeter:
    """`compute_ns` and `mpi_ns` sum up the suspended time outside MPI and inside it."""

    def __init__(self, first_ns: int) -> None:
        self.compute_ns = self.mpi_ns = 0
        self._first_ns = first_ns
        self._unassigned_ns = 0
        self._last_look: tuple[int, MainThread] | None = None
        self._last_sums = first_ns, 0, 0

    def resume(self, time_ns: int, sums: tuple[int, int]) -> None:
        """Carries on from the `compute_ns` and `mpi_ns` that an earlier relay had at that time."""
        self._first_ns, (self.compute_ns, self.mpi_ns) = time_ns, sums

    def is_due(self, now_ns: int) -> bool:
        return self._last_look is None or now_ns - self._last_look[0] >= _LEAST_APART_NS

    def look(self, now_ns: int, thread: MainThread) -> None:
        """Where a suspension lies between two looks, it took all the time that was not run."""
        # A rank that is stopped at the first look may have been so for long.
        first = (self._first_ns, MainThread(False, 0)) if thread.stopped else (now_ns, thread)
        last_ns, last = self._last_look or first
        self._last_look = now_ns, thread
        apart_ns, ran_ns = now_ns - last_ns, thread.cpu_ns - last.cpu_ns
        unseen = apart_ns > _MOST_APART_NS and ran_ns < apart_ns * _RUNNING_SHARE
        if last.stopped or thread.stopped or unseen:
            self._unassigned_ns += max(apart_ns - ran_ns, 0)

    def assign(self, time_ns: int, mpi_ns: int, idle_ns: int) -> None:
        """Takes the rank's running sums. A suspension lay in whichever of them has grown most."""
        sums = time_ns - mpi_ns - idle_ns, mpi_ns, idle_ns
        gains = [now - last for now, last in zip(sums, self._last_sums, strict=True)]
        shares = [0, 0, 0]
        for index in sorted(range(3), key=lambda index: -gains[index]):
            shares[index] = max(min(gains[index], self._unassigned_ns - sum(shares)), 0)
        self.compute_ns += shares[0]
        self.mpi_ns += shares[1]
        self._last_sums, self._unassigned_ns = sums, 0
