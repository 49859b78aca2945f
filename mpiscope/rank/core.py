"""The calls that a rank's Python makes to the probe's C core."""

import contextlib
import ctypes
import math
import os
import sys
import traceback
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope.probe import layout
from mpiscope.protocol import notes
from mpiscope.recording import Row
from mpiscope.recording.codes import THREAD_LEVELS

_INTERNAL_DIRECT, _INTERNAL_THROUGH_TOOLS = 1, 2
_CYTHON = (".pyx", ".pxi")
_LONGEST_TEXT = 100_000
# JSON may take six bytes for a character, and a note holds 256 KiB.
_NOTE_CHARACTERS = 40_000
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
    "guard_comm": (None, c_uint64),
    "header": (c_void_p,),
    "is_older_than_mpi": (c_bool, c_int),
    "label_source": (None, c_char_p, c_char_p),
    "libmpi": (c_char_p,),
    "note": (c_bool, c_char_p, c_size_t, c_bool),
    "read_file": (c_size_t, c_char_p, c_char_p, c_size_t),
    "sessions": (c_int, c_void_p, c_int),
    "ticks": (c_uint64,),
    "update_timers": (None,),
    "windows_on": (c_int, c_uint64, c_void_p),
}


class CommState(ctypes.Structure):
    """struct comm_state in the probe. `key` is equal on all members."""

    _fields_ = (
        ("handle", c_uint64),
        ("key", c_uint64),
        ("collectives", c_uint64),
        ("peers", ctypes.POINTER(c_int)),
        ("peer_count", c_int),
        ("ranks_in_job", c_int),
        ("key_is_sure", c_int),
    )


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
        self._rank, self._size, self._phase, self._level = (
            ctypes.c_int32.from_address(header + layout.offset_of("header", field))
            for field in ("rank", "size", "phase", "thread_level")
        )
        self._is_sampled = ctypes.c_uint16.from_address(
            header + layout.offset_of("header", "is_sampled")
        )
        self._late = ctypes.c_uint16.from_address(header + layout.offset_of("header", "late"))
        self.libmpi = os.fsdecode(self.core.mpiscope_libmpi())
        # This one releases the GIL.
        self._wait = ctypes.CDLL(path).mpiscope_wait_for_commands
        self._wait.restype, self._wait.argtypes = c_size_t, (c_char_p, c_size_t, c_int, c_void_p)
        self._received = ctypes.create_string_buffer(1 << 16)
        self._unfinished_line, self._connection = b"", 0
        # What to show for a file name, such as "cell 3".
        self.labels: dict[str, str] = {}

    def declare_nothing_missed(self) -> None:
        """After an attach: the program had not communicated, so its calls can be paired."""
        self._late.value = 0

    @property
    def rank(self) -> int:
        return self._rank.value

    @property
    def size(self) -> int:
        return self._size.value

    @property
    def mpi_up(self) -> bool:
        return self._phase.value == layout.Phase.UP

    @property
    def thread_level(self) -> str | None:
        return THREAD_LEVELS[self._level.value] if self._level.value >= 0 else None

    def ticks(self) -> int:
        return int(self.core.mpiscope_ticks())

    def sessions(self) -> dict[int, int]:
        """The handles of the program's open sessions, by their numbers."""
        capacity = self.core.mpiscope_sessions(None, 0)
        pairs = (c_uint64 * (2 * capacity))()
        count = min(capacity, self.core.mpiscope_sessions(pairs, capacity))
        return {pairs[2 * i]: pairs[2 * i + 1] for i in range(count)}

    def live_comms(self) -> list[CommState]:
        count = 64
        while True:
            states = (CommState * count)()
            count = self.core.mpiscope_comm_states(states, len(states))
            if count <= len(states):
                return states[:count]

    def note(self, note: notes.PythonNote, lossy: bool = False) -> bool:
        """Queues a note for the relay, or returns False. `lossy` ones are dropped first."""
        line = notes.encode(note)
        return bool(self.core.mpiscope_note(line, len(line), lossy))

    def rows(self, table: str, rows: list[Row], lossy: bool = False) -> None:
        """Adds any number of rows to a table of the recording, in notes that fit."""
        first = characters = 0
        for number, row in enumerate(rows):
            size = len(repr(row))
            if characters and characters + size > _NOTE_CHARACTERS:
                self.note(notes.RowsNote(table, rows[first:number]), lossy)
                first, characters = number, 0
            characters += size
        if rows:
            self.note(notes.RowsNote(table, rows[first:]), lossy)

    def wait_for_commands(self, timeout_s: float) -> list[bytes]:
        """The lines that the relay has sent, perhaps none. A relay that has died is replaced."""
        connection, timeout_ms = c_int(), max(0, math.ceil(timeout_s * 1000))
        size = self._wait(self._received, len(self._received), timeout_ms, ctypes.byref(connection))
        if connection.value != self._connection:
            self._unfinished_line, self._connection = b"", connection.value
        text = self._unfinished_line + ctypes.string_at(self._received, size)
        *lines, self._unfinished_line = text.split(b"\n")
        return lines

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
    def internal_calls(self, through_tools: bool = False) -> Iterator[None]:
        """This thread's MPI calls in the block are not the program's, and are not recorded."""
        before = self.core.mpiscope_set_internal(
            _INTERNAL_THROUGH_TOOLS if through_tools else _INTERNAL_DIRECT
        )
        try:
            yield
        finally:
            self.core.mpiscope_set_internal(before)

    def windows_on(self, comm: int) -> tuple[int, int]:
        """How many windows a communicator has, and the handle of one."""
        window = c_uint64()
        return self.core.mpiscope_windows_on(comm, ctypes.byref(window)), window.value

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

    def tell_user(self, message: str) -> None:
        """Prints a problem that belongs to no command. Only rank 0 does, as all would say it."""
        if self.rank == 0:
            with survive("writing to standard error", OSError):
                os.write(2, f"mpiscope: {message}\n".encode(errors="replace"))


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
