"""Ends the processes that we launched: when asked, or from outside once their owner is killed."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from mpiscope import _processes

_GRACE_S = 3
_CANCEL_S = 30
# The libraries' own segments, which stay behind when ranks and launcher are killed.
_MPI_SEGMENT = re.compile(
    r"(\d+) +(/dev/shm/(?:sm_segment|vader_segment|osc_|mpich_|ucx_shm_|Intel_MPI_)\S*)$",
    re.MULTILINE,
)


class JobReaper:
    """A process that outlives this one, to end what was put in its charge."""

    def __init__(self) -> None:
        # Nameless, so that it cannot be left behind. The reaper reads it through its stdout.
        self._list = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._processes: list[psutil.Process] = []
        self._orphans: list[psutil.Process] = []
        self._files: list[Path] = []
        self._jobs: list[list[str]] = []
        self._segments: dict[Path, int] = {}
        self._reaper = _processes.spawn(__name__, {}, stdout=self._list)

    def guard(self, pid: int) -> None:
        """Take charge of a process and its descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            self._tell("process", [pid, _start_ticks(pid)])
            self._processes.append(process)

    def guard_file(self, path: str | Path) -> None:
        """Take charge of a file, to remove once the processes have ended."""
        self._tell("file", os.path.abspath(path))
        self._files.append(Path(path).absolute())

    def guard_job(self, cancel: list[str]) -> None:
        """Take charge of a batch job, which the command `cancel` ends."""
        self._tell("job", cancel)
        self._jobs.append(cancel)

    def cancel_job(self, cancel: list[str]) -> None:
        """End a job in its charge now."""
        if cancel in self._jobs:
            _cancel(cancel)
            self._jobs.remove(cancel)
            self._tell("cancelled", cancel)

    def note_descendants(self) -> None:
        """Keep hold of the present descendants, for when their parents end before them."""
        self._orphans = list(_with_descendants(self._processes) - set(self._processes))

    def note_segments(self) -> None:
        """Remember MPI's shared memory, which stays behind when a launcher kills its ranks."""
        found = _mpi_segments(_with_descendants(self._processes))
        for path, inode in found.items() - self._segments.items():
            self._tell("segment", [str(path), inode])
        self._segments |= found

    def end(self, keep: int | None = None) -> None:
        """End the processes in its charge, but for the one with the id `keep` and its family."""
        kept = _with_descendants(process for process in self._processes if process.pid == keep)
        _clear([p for p in [*self._processes, *self._orphans] if p not in kept], [])

    def close(self) -> None:
        """End everything in its charge, then the reaper."""
        for cancel in list(self._jobs):
            self.cancel_job(cancel)
        _clear(self._processes, self._files)
        _remove_segments(self._segments)
        _processes.stop(self._reaper)
        self._list.close()

    def _tell(self, kind: str, subject: object) -> None:
        self._list.write(json.dumps([kind, subject]).encode() + b"\n")


def _cancel(command: list[str]) -> None:
    # It fails for a job that has ended, which is as good.
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CANCEL_S)


def _start_ticks(pid: int) -> str:
    """With the id, what tells a process from a later one. Setting the clock does not move it."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    except OSError:
        raise psutil.NoSuchProcess(pid) from None


def _clear(roots: list[psutil.Process], files: list[Path]) -> None:
    family = _with_descendants(roots)
    sessions = {root.pid for root in roots if root in family and _session(root.pid) == root.pid}
    segments = _mpi_segments(family)
    # A launcher that is asked to end takes its ranks along and tidies up after them.
    _signal(roots, signal.SIGTERM)
    _wait(roots, _GRACE_S)
    # A root may have forked since, and left an orphan.
    family = _with_descendants([*family, *_members(sessions)])
    segments |= _mpi_segments(family)
    _signal(family, signal.SIGKILL)
    _wait(family, _GRACE_S)
    _remove_segments(segments)
    for path in files:
        with contextlib.suppress(OSError):
            path.unlink()


def _remove_segments(segments: dict[Path, int]) -> None:
    for path, inode in segments.items():
        with contextlib.suppress(OSError):
            # Another job may have taken the name since.
            if path.stat().st_ino == inode:
                path.unlink()


def _with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set()
    for root in filter(runs, roots):
        with contextlib.suppress(psutil.NoSuchProcess):
            family |= {root, *root.children(recursive=True)}
    return family


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _members(sessions: set[int]) -> list[psutil.Process]:
    """The processes of sessions that ours began."""
    return [each for each in psutil.process_iter() if sessions and _session(each.pid) in sessions]


def _mpi_segments(processes: Iterable[psutil.Process]) -> dict[Path, int]:
    """The files, each with its inode."""
    segments = {}
    for process in processes:
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            for inode, name in _MPI_SEGMENT.findall(maps):
                segments[Path(name)] = int(inode)
    return segments


def runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)


def _wait(processes: Iterable[psutil.Process], timeout_s: float) -> None:
    # psutil.wait_procs would reap our children, and their exit status would be lost.
    wait_until(lambda: not any(map(runs, processes)), timeout_s)


def wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    """Returns when time runs out, too."""
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def main() -> None:
    _processes.read_settings()
    while _processes.owner_alive():
        time.sleep(0.25)
    listed = sys.stdout.fileno()
    charges: dict[str, list[Any]] = defaultdict(list)
    for line in os.pread(listed, os.fstat(listed).st_size, 0).splitlines():
        kind, subject = json.loads(line)
        charges[kind].append(subject)
    for cancel in charges["job"]:
        if cancel not in charges["cancelled"]:
            _cancel(cancel)
    processes = []
    for pid, ticks in charges["process"]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if _start_ticks(pid) == ticks:
                processes.append(process)
    _clear(processes, list(map(Path, charges["file"])))
    _remove_segments({Path(name): inode for name, inode in charges["segment"]})


if __name__ == "__main__":
    main()
