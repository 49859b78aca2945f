"""The calls that a rank's Python makes to the probe's C core."""

import contextlib
import ctypes
import math
import os
import sys
import traceback
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from mpiscope._errors import Error
from mpiscope.probe import layout
from mpiscope.protocol import notes
from mpiscope.protocol.commands import CommProgress, Progress

_INTERNAL_DIRECT = 1
_CYTHON = (".pyx", ".pxi")
_LONGEST_TEXT = 100_000
# As in the probe's python/frames.c.
_INSTALLED = (
    "/site-packages/",
    "/dist-packages/",
    f"/lib/python3.{sys.version_info.minor}/",
    f"/lib64/python3.{sys.version_info.minor}/",
    "/mpiscope/rank/",
    "/mpiscope/mpit/",
    "<frozen ",
)
# In a checkout, mpiscope's other files are in none of those places.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + "/"

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "enter_context": (None, c_uint32, c_void_p),
    "function": (c_void_p, c_int, c_bool),
    "header": (c_void_p,),
    "is_older_than_mpi": (c_bool, c_int),
    "label_source": (None, c_char_p, c_char_p),
    "libmpi": (c_char_p,),
    "note": (c_bool, c_char_p, c_size_t, c_bool),
    "read_file": (c_size_t, c_char_p, c_char_p, c_size_t),
    "set_hold": (None, c_double),
    "ticks": (c_uint64,),
    "update_timers": (None,),
}


class _CommState(ctypes.Structure):
    """struct comm_state in the probe. `key` is equal on all members."""

    _fields_ = (
        ("key", c_uint64),
        ("collectives", c_uint64),
        ("ranks_in_job", c_int),
        ("key_is_sure", c_int),
    )


def core_path(boot: ctypes.CDLL) -> str | None:
    """The file of the core, if `boot` has the boot library and that has loaded one."""
    if not hasattr(boot, "mpiscope_core_path"):
        return None
    boot.mpiscope_core_path.restype = c_char_p
    path = boot.mpiscope_core_path()
    return None if path is None else os.fsdecode(path)


class Probe:
    """The probe of this process, for as long as it is attached."""

    def __init__(self, path: str) -> None:
        self.core_path = path
        # These calls are short and wait for nothing in Python, so they keep the GIL.
        self.core = ctypes.PyDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.core, f"mpiscope_{name}")
            function.restype, function.argtypes = result, arguments
        header = self.core.mpiscope_header()
        if header is None:
            raise Error("The probe could not reach its relay, so this process runs unwatched.")
        self.core.mpiscope_join()
        self._rank, self._phase = (
            ctypes.c_int32.from_address(header + layout.offset_of("header", field))
            for field in ("rank", "phase")
        )
        self._is_sampled = ctypes.c_uint16.from_address(
            header + layout.offset_of("header", "is_sampled")
        )
        self._late = ctypes.c_uint16.from_address(header + layout.offset_of("header", "late"))
        self.libmpi = os.fsdecode(self.core.mpiscope_libmpi())
        # These may wait, so they release the GIL.
        self.waiting = ctypes.CDLL(path)
        self.waiting.mpiscope_wait_for_command.restype = c_char_p
        # What to show for a file name, such as "cell 3".
        self.labels: dict[str, str] = {}

    def declare_nothing_missed(self) -> None:
        """After an attach: the program had not communicated, so its calls can be paired."""
        self._late.value = 0

    @property
    def rank(self) -> int:
        return self._rank.value

    @property
    def mpi_up(self) -> bool:
        return self._phase.value == layout.Phase.UP

    def ticks(self) -> int:
        return int(self.core.mpiscope_ticks())

    def progress(self) -> Progress:
        """How far this rank has come in its collectives."""
        states = (_CommState * 64)()
        while (count := self.core.mpiscope_comm_states(states, len(states))) > len(states):
            states = (_CommState * count)()
        comms = {
            str(comm.key): CommProgress(comm.collectives, comm.ranks_in_job, bool(comm.key_is_sure))
            for comm in states[:count]
        }
        return Progress(comms, self.core.mpiscope_open_collectives())

    def note(self, note: notes.PythonNote, lossy: bool = False) -> bool:
        """Queues a note for the relay, or returns False. `lossy` ones are dropped first."""
        line = notes.encode(note)
        return bool(self.core.mpiscope_note(line, len(line), lossy))

    def wait_for_command(self, timeout_s: float) -> bytes | None:
        """The relay's next command, if one comes. An empty one asks for a turn."""
        line: bytes | None = self.waiting.mpiscope_wait_for_command(
            max(0, math.ceil(timeout_s * 1000))
        )
        return line

    def read_file(self, path: str, most_bytes: int) -> str:
        """The start of a file, or nothing. The agent's thread must not open one itself: the
        program may close the descriptor meanwhile, and get its number for a file of its own."""
        buffer = ctypes.create_string_buffer(most_bytes)
        size = self.core.mpiscope_read_file(os.fsencode(path), buffer, most_bytes)
        return ctypes.string_at(buffer, size).decode(errors="replace")

    def thread_ids(self) -> list[int]:
        count = 64
        while True:
            ids = (c_int * count)()
            count = self.core.mpiscope_thread_ids(ids, len(ids))
            if count == 0:
                raise OSError("Cannot list /proc/self/task")
            if count <= len(ids):
                return ids[:count]

    def reply(self, request: int, value: object = None, error: str | None = None) -> None:
        self.note(notes.ReplyNote(request, value, error))
        self.core.mpiscope_wake_relay()

    @contextlib.contextmanager
    def internal_calls(self) -> Iterator[None]:
        """This thread's MPI calls in the block are not the program's, and are not recorded."""
        before = self.core.mpiscope_set_internal(_INTERNAL_DIRECT)
        try:
            yield
        finally:
            self.core.mpiscope_set_internal(before)

    def label_source(self, filename: str, label: str, text: str) -> None:
        """Sites in code that was compiled under `filename` show as `label` from now on."""
        self.labels[filename] = label
        text = text[: 10 * _LONGEST_TEXT]
        self.note(notes.SourceNote(filename, label, text))
        self.core.mpiscope_label_source(
            filename.encode(errors="surrogatepass"), label.encode(errors="replace")
        )

    def set_state(self, state: notes.PythonState, error: BaseException | None = None) -> None:
        """Reports what Python does from now on, and the exception if it has failed."""
        described = () if error is None else describe_error(error)
        self.note(notes.StateNote(state, self.ticks(), *described))
        self.core.mpiscope_wake_relay()

    def set_sampled(self, sampled: bool) -> None:
        """Resumes or pauses sampling. A paused sampler notices when the relay is next woken."""
        self._is_sampled.value = sampled


def is_user_file(filename: str) -> bool:
    return not any(place in filename for place in (*_INSTALLED, PACKAGE_FOLDER))


class ErrorDescription(NamedTuple):
    """An exception as text, with the innermost line of the user's own code in its traceback."""

    message: str
    file: str | None
    line: int | None
    traceback: str


def _is_of_a_package(file: str) -> bool:
    return file.endswith(_CYTHON) and not os.path.exists(file)


def describe_error(error: BaseException) -> ErrorDescription:
    described = traceback.TracebackException.from_exception(error)
    # Cython names a package's sources as they were when it was built.
    own = (each for each in described.stack if not _is_of_a_package(each.filename))
    frames = [frame for frame in own if is_user_file(frame.filename)] or described.stack
    return ErrorDescription(
        "".join(described.format_exception_only()).strip()[:_LONGEST_TEXT],
        frames[-1].filename if frames else None,
        frames[-1].lineno if frames else None,
        "".join(described.format())[-_LONGEST_TEXT:],
    )
