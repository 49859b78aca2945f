"""Looks twice at each rank of a job."""

import os
import sys
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from mpiscope import _log
from mpiscope._processes import capture, started_ns
from mpiscope.why import reader
from mpiscope.why.frames import name_thread
from mpiscope.why.jobs import Job
from mpiscope.why.reader import Reading
from mpiscope.why.refusal import why_refused
from mpiscope.why.report import Rank, Report, Thread

_BETWEEN_LOOKS_S = 1.0
_LONGEST_READING_S = 60
_MOST_READERS = 16


def look_at(job: Job) -> Report:
    ranks = sorted(job.ranks)
    pids = [job.ranks[rank].pid for rank in ranks]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS)) as readers:
        first = list(readers.map(read_once, pids))
        time.sleep(_BETWEEN_LOOKS_S)
        second = list(readers.map(read_once, pids))
    # A command line need not be UTF-8, but JSON must.
    command = os.fsencode(job.command).decode(errors="replace")
    return Report(job.name, command, job.size, list(map(compare, ranks, pids, first, second)))


def read_once(pid: int) -> Reading:
    command = [sys.executable, "-P", "-m", reader.__name__, str(pid)]
    # libdw would otherwise download debug information while the rank is held.
    done = capture(command, {"DEBUGINFOD_URLS": None}, _LONGEST_READING_S)
    if done.returncode != 0:
        _log.log.warning("Reading process %d has failed: %s", pid, done.stderr)
        return Reading(problem=f"Reading it has failed. {_log.hint()}")
    reading = msgspec.json.decode(done.stdout, type=Reading)
    return Reading(problem=why_refused(pid)) if reading.is_refused else reading


def compare(rank: int, pid: int, first: Reading, second: Reading) -> Rank:
    before, after = _threads(pid, first), _threads(pid, second)
    is_whole = all(look and look[0][0].state != "unpaused" for look in (before, after))
    moved = _positions(before) != _positions(after) if is_whole else None
    threads = [thread for thread, _ in after]
    return Rank(rank, os.uname().nodename, pid, moved, threads, second.problem or first.problem)


def _threads(pid: int, reading: Reading) -> list[tuple[Thread, Hashable]]:
    """Those that run the program, rather than a library's own work. Any in MPI come first."""
    since_ns = started_ns(pid)
    named = [name_thread(raw, pid, since_ns) for raw in reading.threads]
    kept = [(thread, at) for thread, at in named if thread.main or _runs_program(thread)]
    return sorted(kept, key=lambda each: (each[0].call is None, not each[0].main))


def _runs_program(thread: Thread) -> bool:
    return any(frame.library is None or not frame.native for frame in thread.frames)


def _positions(threads: list[tuple[Thread, Hashable]]) -> dict[int, Hashable]:
    """A thread that only sends heartbeats or draws a progress bar says nothing about the job."""
    return {thread.tid: at for thread, at in threads if thread.main or thread.call}
