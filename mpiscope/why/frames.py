"""Names a thread's frames, and finds among them the MPI call and the user's line."""

import itertools
import re
from collections.abc import Hashable, Sequence

from mpiscope._wording import capitalized
from mpiscope.collect.naming import texts
from mpiscope.collect.naming.libraries import library_of
from mpiscope.collect.sources import native_frames
from mpiscope.protocol.batch import Frame
from mpiscope.rank.core import is_user_file
from mpiscope.why.reader import RawThread
from mpiscope.why.report import Thread

_STATES = {"R": "running", "T": "stopped"}
# Of any version of Python, since the rank's need not be ours.
_STANDARD_LIBRARY = re.compile(r"^<frozen |/lib(?:64)?/python\d\.\d+t?/(?!.*-packages/)")
# Open MPI's MPI_Finalize ends in a tail call, which leaves no frame of that name.
_MPI_FUNCTION = re.compile(r"(?:P?MPI_(?=[A-Z])|ompi_mpi_(?=finalize$))(\w[a-z0-9_]+?)(?:_c)?")
_MPI_LIBRARY = re.compile(r"libmpi(?:ch|fort|cxx)?(?:_\w+)?|libopen-pal|libopen_mpi")
_METHOD = re.compile(r"mpi4py\.MPI\.(?:[A-Z]\w*\.([A-Za-z]\w*)|([A-Z][a-z_]+))")
_EVALUATES_PYTHON = ("_PyEval_EvalFrame", "_TAIL_CALL_")


def name_thread(raw: RawThread, pid: int, started_ns: int) -> tuple[Thread, Hashable]:
    """The thread, and a value that differs between two looks only if it has moved."""
    python = [_python_frame(*each, started_ns) for each in raw.python]
    native: list[Frame] = []
    checksums: list[int] = []
    for binary, offset, checksum in raw.native:
        named = native_frames(binary, [offset])[0]
        native += named
        checksums += [checksum] * len(named)
    start = _after_python(native) if python else 0
    entry = next((i for i in range(start, len(native)) if _is_mpi(native[i])), None)
    end = len(native) if entry is None else entry + 1
    frames = python + _without_start_up([f for f in native[start:end] if f.library != "python"])
    position: Hashable
    if entry is None:
        call, callers = None, frames
        position = tuple(_line_of(f) for f in frames if not f.native or f.library is None)
    else:
        call, callers = _call(python, native[start:entry], native[entry:]), frames[:-1]
        # While a call lasts, its callers' variables cannot change.
        position = (*map(_line_of, callers), *checksums[:entry], raw.python_checksum)
    state = _STATES.get(raw.state, "sleeping") if raw.native else "unpaused"
    thread = Thread(raw.tid, raw.tid == pid, state, frames, call, _place(callers), native[end:])
    return thread, position


def _python_frame(function: str, file: str, line: int, started_ns: int) -> Frame:
    number = line if line > 0 else None
    if "/mpi4py/" in file:
        return Frame(function, file, number, None, "mpi4py")
    if not is_user_file(file) or _STANDARD_LIBRARY.search(file):
        return Frame(function, file, number, None, library_of(file))
    text = texts.python_file(file, started_ns)
    return Frame(function, file, number, None if text is None else text.line(number))


def _line_of(frame: Frame) -> Hashable:
    return frame.function, frame.file, frame.line


def _after_python(native: Sequence[Frame]) -> int:
    """Where the native frames begin that the innermost line of Python has called."""
    ends = (i + 1 for i, f in enumerate(native) if (f.function or "").startswith(_EVALUATES_PYTHON))
    return max(ends, default=0)


def _without_start_up(frames: list[Frame]) -> list[Frame]:
    """Leaves out the C library's frames above `main` or a thread's function."""
    first = next((i for i, frame in enumerate(frames) if frame.library != "libc"), 0)
    return frames[first:]


def _is_mpi(frame: Frame) -> bool:
    in_library = _MPI_LIBRARY.fullmatch(frame.library or "")
    return bool(in_library or _MPI_FUNCTION.fullmatch(frame.function or ""))


def _call(python: Sequence[Frame], callers: Sequence[Frame], inside: Sequence[Frame]) -> str:
    """The method of mpi4py, or else the MPI function, unless a tail call has hidden that."""
    # Some of mpi4py's methods, such as those of pkl5, are written in Python.
    of_mpi4py = list(itertools.takewhile(lambda f: f.library == "mpi4py", reversed(python)))
    if of_mpi4py and (name := of_mpi4py[-1].function or "")[:1].isalpha():
        return name.rpartition(".")[2]
    for frame in callers:
        if frame.library == "mpi4py" and (match := _METHOD.fullmatch(frame.function or "")):
            return match[1] or match[2]
    matches = (_MPI_FUNCTION.fullmatch(frame.function or "") for frame in inside)
    return next((capitalized(match[1]) for match in matches if match), "MPI")


def _place(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own, or else of an installed program's Python."""
    own = [frame for frame in frames if frame.library is None]
    installed = [
        frame
        for frame in frames
        if not frame.native
        and frame.library != "mpi4py"
        and not _STANDARD_LIBRARY.search(frame.file or "")
    ]
    with_lines = [frame for frame in own if frame.line]
    return next(reversed(with_lines or own or installed), None)
