"""Ends the processes that we launched: when asked, or from outside once their owner is killed."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from mpiscope import _processes
from mpiscope._log import survive
from mpiscope._processes import capture, wait_until

_GRACE_S = 3
_CANCEL_S = 30
# In /proc/PID/maps. These files stay behind when the ranks and their launcher are killed.
_MPI_SHARED_MEMORY = re.compile(
    r"(\d+) +(/dev/shm/(?:sm_segment|vader_segment|osc_|mpich_|ucx_shm_|Intel_MPI_)\S*)$",
    re.MULTILINE,
)


class CleanupList(NamedTuple):
    """All that must not outlive the owner. It reaches the reaper as a JSON array."""

    # Each process's id and start time. Its descendants end with it.
    processes: list[tuple[int, str]]
    # The command that cancels each batch job.
    batch_jobs: list[list[str]]
    files: list[str]
    # The inode of each file of MPI's shared memory, by its path.
    shared_memory: dict[str, int]


class JobReaper:
    """Tracks processes, batch jobs and files, and ends or removes them at `close`.

    It starts a process, the reaper, which does the same if this one is killed first.
    """

    def __init__(self) -> None:
        self._list = CleanupList([], [], [], {})
        self._descendants: set[psutil.Process] = set()
        # Nameless, so that it cannot be left behind. The reaper reads it through its stdout.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._save()
        # The job may run on after a signal to all of its processes, and then still needs it.
        with _processes.signals_blocked():
            self._reaper = _processes.spawn(__name__, {}, stdout=self._file)

    def track_process(self, pid: int) -> None:
        if (started := _start_ticks(pid)) is not None:
            self._list.processes.append((pid, started))
            self._save()

    def track_file(self, path: str | Path) -> None:
        self._list.files.append(os.path.abspath(path))
        self._save()

    def track_batch_job(self, cancel_command: list[str]) -> None:
        self._list.batch_jobs.append(cancel_command)
        self._save()

    def track_descendants(self) -> None:
        """Has `end_processes` end the present descendants, even if their parents end first."""
        self._descendants = _with_descendants(_running(self._list))

    def track_shared_memory(self) -> None:
        """Tracks the files that MPI maps now. They stay behind if a launcher kills its ranks."""
        found = _shared_memory(_with_descendants(_running(self._list)))
        if found.items() - self._list.shared_memory.items():
            self._list.shared_memory.update(found)
            self._save()

    def cancel_batch_job(self, cancel_command: list[str]) -> None:
        """Cancels a tracked job now."""
        if cancel_command in self._list.batch_jobs:
            capture(cancel_command, timeout_s=_CANCEL_S)
            self._list.batch_jobs.remove(cancel_command)
            self._save()

    def end_processes(self, keep: int | None = None) -> None:
        """Ends the tracked processes now, but for the one with the id `keep` and its own."""
        tracked = _running(self._list)
        kept = _with_descendants(process for process in tracked if process.pid == keep)
        _end((tracked | self._descendants) - kept)

    def close(self) -> None:
        _clean_up(self._list)
        self._reaper.kill()
        self._reaper.wait()
        self._file.close()

    def _save(self) -> None:
        # Appended, so that the last whole line is valid whenever this process is killed.
        self._file.write(json.dumps(self._list).encode() + b"\n")


def is_running(process: psutil.Process) -> bool:
    """False for a zombie too."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _clean_up(listed: CleanupList) -> None:
    for cancel_command in listed.batch_jobs:
        # It fails for a job that has ended, which is as good.
        capture(cancel_command, timeout_s=_CANCEL_S)
    _end(_running(listed))
    _remove_shared_memory(listed.shared_memory)
    for path in listed.files:
        with survive(f"removing {path}", OSError):
            os.unlink(path)


def _start_ticks(pid: int) -> str | None:
    """Tells a process from a later one with the same id, even if the clock is set meanwhile."""
    with survive("reading a process's start time", OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return None


def _running(listed: CleanupList) -> set[psutil.Process]:
    processes = set()
    for pid, started in listed.processes:
        with survive("finding a tracked process", psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if _start_ticks(pid) == started and is_running(process):
                processes.add(process)
    return processes


def _end(roots: set[psutil.Process]) -> None:
    """Ends processes with their descendants, and removes the files that their MPI leaves."""
    processes = _with_descendants(roots)
    sessions = {root.pid for root in roots & processes if _session(root) == root.pid}
    files, directories = _shared_memory(processes), _session_directories(processes)
    # A launcher that is asked to end takes its ranks along and cleans up after them.
    _signal_and_wait(roots, signal.SIGTERM)
    if sessions:
        # A root may have forked since, and left an orphan in its session.
        processes |= {each for each in psutil.process_iter() if _session(each) in sessions}
    processes = _with_descendants(processes)
    files |= _shared_memory(processes)
    _signal_and_wait(processes, signal.SIGKILL)
    _remove_shared_memory(files)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def _signal_and_wait(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with survive("signalling a process", psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)
    # psutil.wait_procs would reap our children, and their exit status would be lost.
    wait_until(lambda: not any(map(is_running, processes)), _GRACE_S)


def _with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    processes = set()
    for root in filter(is_running, roots):
        with survive("listing a process's descendants", psutil.NoSuchProcess):
            processes |= {root, *root.children(recursive=True)}
    return processes


def _session(process: psutil.Process) -> int | None:
    with survive("reading a process's session", OSError):
        return os.getsid(process.pid)
    return None


def _shared_memory(processes: Iterable[psutil.Process]) -> dict[str, int]:
    """The inode of each file of shared memory that their MPI maps, by its path."""
    inodes: dict[str, int] = {}
    for process in processes:
        with survive("reading a process's memory map", OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            inodes |= {path: int(inode) for inode, path in _MPI_SHARED_MEMORY.findall(maps)}
    return inodes


def _session_directories(processes: Iterable[psutil.Process]) -> set[Path]:
    """Those of Open MPI 5's launchers. One that stays fails the next launcher with that id."""
    directories = set()
    for process in processes:
        with survive("listing a process's files", psutil.Error, OSError):
            if process.name() == "prterun":
                paths = [Path(file.path) for file in process.open_files()]
                directories |= {p.parent for p in paths if p.match(f"ompi.{process.pid}/hwloc.sm")}
    return directories


def _remove_shared_memory(inodes: dict[str, int]) -> None:
    for path, inode in inodes.items():
        with survive(f"removing {path}", OSError):
            # Another job may have taken the name since.
            if os.stat(path).st_ino == inode:
                os.unlink(path)


def main() -> None:
    _processes.read_settings()
    while _processes.owner_alive():
        time.sleep(0.25)
    file = sys.stdout.fileno()
    *_, last_whole_line, _ = os.pread(file, os.fstat(file).st_size, 0).split(b"\n")
    _clean_up(CleanupList(*json.loads(last_whole_line)))


if __name__ == "__main__":
    main()
