"""The process that reads one rank's stacks once, and prints them as JSON.

It is a process of its own so that the rank is let go whatever happens to it.
"""

import os
import re
import sys
import zlib
from pathlib import Path

import msgspec
from pystack.engine import get_process_threads
from pystack.errors import NotEnoughInformation, PystackError
from pystack.types import PyThread

from mpiscope.why.pause import paused
from mpiscope.why.unwind import Unwinder, Unwound

_INTERPRETER = r"/(?:libpython\d[^/\n]*|python[\d.]*t?(?: \(deleted\))?)$"
# In /proc/PID/maps: its variables, and then those that start as zeros, which have no file.
_INTERPRETER_DATA = re.compile(
    rf"^(\w+)-(\w+) rw-p .*{_INTERPRETER}(?:\n\2-(\w+) rw-p \w+ 00:00 0 *$)?", re.MULTILINE
)
_MOST_DATA_BYTES = 16 << 20
_NUMBER = re.compile(r"-?\d[\d.e+-]*")


class RawThread(msgspec.Struct):
    """Frames are outermost first. `state` is the kernel's letter."""

    tid: int
    state: str
    # Empty if the thread did not pause.
    native: list[Unwound] = []
    # The function, file and line of each.
    python: list[tuple[str, str, int]] = []
    # It changes only if the thread has run Python code.
    python_checksum: int = 0


class Reading(msgspec.Struct):
    """`problem` says why something is missing."""

    threads: list[RawThread] = []
    problem: str | None = None
    is_refused: bool = False


def read(pid: int) -> Reading:
    threads = _threads(pid)
    with paused(list(threads)) as stopped, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        unwinder = Unwinder(pid, memory.fileno())
        for tid in stopped:
            threads[tid].native = unwinder.stack(tid)
        problem = None
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        if data := _INTERPRETER_DATA.findall(maps):
            try:
                found = get_process_threads(pid, stop_process=False, locals=True)
            except NotEnoughInformation:
                found, problem = [], "No Python frames were found, as when a script has ended."
            except (PystackError, RuntimeError, ValueError) as error:
                found, problem = [], f"Its Python frames could not be read ({error})."
            # Any other thread of Python's could change the interpreter's variables.
            shared = _checksum(memory.fileno(), data) if len(found) == 1 else 0
            for each in found:
                if each.tid in threads:
                    _add_python(threads[each.tid], each, shared)
    return Reading(list(threads.values()), problem)


def _threads(pid: int) -> dict[int, RawThread]:
    threads = {}
    for tid in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
        try:
            stat = Path(f"/proc/{pid}/task/{tid}/stat").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            continue
        threads[tid] = RawThread(tid, stat.rpartition(b")")[2].split()[0].decode())
    return threads


def _checksum(memory_fd: int, ranges: list[tuple[str, str, str]]) -> int:
    checksum = 0
    for start, end, end_of_zeros in ranges:
        size = min(int(end_of_zeros or end, 16) - int(start, 16), _MOST_DATA_BYTES)
        checksum = zlib.crc32(os.pread(memory_fd, size, int(start, 16)), checksum)
    return checksum


def _add_python(thread: RawThread, found: PyThread, checksum: int) -> None:
    for frame in found.frames:
        thread.python.append((frame.code.scope, frame.code.filename, frame.code.location.lineno))
        # Only numbers, since another thread may change what is in a list.
        values = filter(_NUMBER.fullmatch, [*frame.arguments.values(), *frame.locals.values()])
        checksum = zlib.crc32(" ".join(values).encode(), checksum)
    thread.python_checksum = checksum


def main() -> None:
    # A Ctrl-Z at the terminal must not stop this process while it holds the rank.
    os.setsid()
    try:
        reading = read(int(sys.argv[1]))
    except PermissionError:
        reading = Reading(is_refused=True)
    except (FileNotFoundError, ProcessLookupError):
        reading = Reading(problem="It has ended.")
    except OSError as error:
        reading = Reading(problem=f"It could not be read ({error}).")
    sys.stdout.buffer.write(msgspec.json.encode(reading))


if __name__ == "__main__":
    main()
