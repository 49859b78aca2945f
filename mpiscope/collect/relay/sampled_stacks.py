"""Turns a stack that the sampler has read into the frames of a call path."""

import enum
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from mpiscope.collect.relay.frame_namer import FrameNamer, Names, unnamed_frame
from mpiscope.probe import layout
from mpiscope.protocol.batch import Frame
from mpiscope.rank.core import is_user_file
from mpiscope.rank.threads import SERVICES

MOST_FRAMES = 64
MORE = Frame("(more frames)", None, None, library="unknown")
_INTERPRETER = Frame(None, "python", None, library="python", native=True)
_OURS = Frame(None, "mpiscope", None, library="mpiscope")
_COMPILED_AT_RUN_TIME = Frame("(JIT code)", None, None, library="JIT", native=True)

_CELLS, _ENGINE = "/mpiscope/rank/cells.py", "/ipyparallel/engine/app.py"
_HOSTS = ("mpiscope", "ipyparallel", "ipykernel", "IPython")
_SERVICE_FILE = re.compile(
    "|".join(f"/{name.replace('.', '/')}(?:/|.py$)" for name in (*SERVICES, "ipykernel.thread"))
)
_C_LIBRARY = re.compile(r"lib(?:c|m|pthread)[.-]")
_MPI_LIBRARY = re.compile(r"lib(?:mpi|open-|pmix|event|uc[mpst]|fabric|psm|zmq)|mca_")


class Skip(enum.Enum):
    """What to leave out, since it is none of the program's work."""

    SAMPLE = enum.auto()
    THREAD = enum.auto()


def shorten(frames: list[Frame]) -> list[Frame]:
    """Recursion would make a path of every sample. A function that calls itself shows once, at its
    innermost line, and in a path that is still too long so does any function."""
    kept: list[Frame] = []
    for frame in frames:
        if kept and frame.function and _function(kept[-1]) == _function(frame):
            kept.pop()
        kept.append(frame)
    if len(kept) > MOST_FRAMES:
        functions: dict[tuple[str | None, str | None], Frame] = {}
        for frame in kept:
            while _function(frame) in functions:
                functions.popitem()
            functions[_function(frame)] = frame
        kept = list(functions.values())
    return kept


def _function(frame: Frame) -> tuple[str | None, str | None]:
    return frame.function, frame.file


def _is_native(word: int) -> bool:
    return 1 << layout.OFFSET_BITS <= word < layout.FRAME_PYTHON


class StackNames:
    """One rank's code objects and binaries. Stacks are the words of layout.py, outermost first."""

    def __init__(
        self,
        python_frame: Callable[[str, int | None, str, Frame | None], Frame],
        namer: FrameNamer,
        program: str,
    ) -> None:
        self._python_frame, self._namer, self._program = python_frame, namer, program
        self.codes: dict[int, tuple[str, str]] = {}
        self.binaries: dict[int, str] = {}
        self._names: Names = {layout.FRAME_MORE: (MORE,), layout.FRAME_INTERPRETER: (_INTERPRETER,)}
        self._asked: set[int] = set()
        self._questions: dict[str, dict[int, int]] = defaultdict(dict)

    def _binary(self, word: int) -> str:
        return self.binaries.get(word >> layout.OFFSET_BITS, "") if _is_native(word) else ""

    def _is_in(self, library: re.Pattern[str], word: int) -> bool:
        return library.match(os.path.basename(self._binary(word))) is not None

    def _code(self, word: int) -> tuple[str, str]:
        return self.codes.get(word >> layout.LINE_BITS, ("", ""))

    def select(
        self, stack: Sequence[int], main: bool, in_mpi: bool, runs: bool
    ) -> Sequence[int] | Skip:
        """The part of a stack that is worth naming."""
        stack = [word for word in stack if self._binary(word) != "[vdso]"]
        # Of the C library, only the function that was called is of interest, such as `read`.
        while len(stack) > 1 and all(self._is_in(_C_LIBRARY, word) for word in stack[-2:]):
            stack.pop()
        if files := [self._code(word)[0] for word in stack if word >= layout.FRAME_PYTHON]:
            starters = itertools.takewhile(lambda file: not is_user_file(file), files[:5])
            if not (main or in_mpi) and any(map(_SERVICE_FILE.search, starters)):
                return Skip.THREAD
            return Skip.SAMPLE if any(file.endswith(_ENGINE) for file in files) else stack
        # A program's _start calls the C library, which calls main. It also starts each thread.
        if main and len(stack) > 2 and self._is_in(_C_LIBRARY, stack[1]) and _is_native(stack[0]):
            del stack[0]
        while len(stack) > 1 and self._is_in(_C_LIBRARY, stack[0]):
            del stack[0]
        while in_mpi and stack and self._is_in(_MPI_LIBRARY, stack[-1]):
            stack.pop()
        if main or in_mpi:
            return stack
        if stack and self._is_in(_MPI_LIBRARY, stack[0]):
            return Skip.THREAD
        # A pool's worker that waits for work has no frame of the program.
        works = runs or self._program in map(self._binary, stack)
        return stack if works else Skip.SAMPLE

    def want(self, stack: Sequence[int]) -> None:
        """Has the next `ask` include the native frames of this stack."""
        for word in filter(_is_native, set(stack) - self._asked):
            self._asked.add(word)
            if binary := self._binary(word):
                self._questions[binary][word] = word & (1 << layout.OFFSET_BITS) - 1
            else:
                self._names[word] = (_COMPILED_AT_RUN_TIME,)

    def ask(self) -> None:
        while self._questions:
            self._namer.ask(*self._questions.popitem(), self._names)

    def is_named(self, stack: Sequence[int]) -> bool:
        return all(word in self._names for word in stack if _is_native(word))

    def frames(self, stack: Sequence[int]) -> list[Frame] | Skip:
        """A native frame that has not been named yet shows only its binary."""
        frames: list[Frame] = []
        for word in stack:
            if word >= layout.FRAME_PYTHON:
                (file, function), line = self._code(word), word & (1 << layout.LINE_BITS) - 1
                caller = frames[-1] if frames else None
                frames.append(self._python_frame(file, line, function, caller))
            else:
                frames += self._names.get(word) or [unnamed_frame(self._binary(word))]
        if stack and self._is_in(_C_LIBRARY, stack[-1]) and (last := self._names.get(stack[-1])):
            frames[-len(last) :] = [replace(last[0], line=None)]
        if not frames or stack[0] < layout.FRAME_PYTHON:
            names = [frame.function for frame in frames]
            return shorten(frames[names.index("main") :] if "main" in names[:2] else frames)
        # What only starts the user's code, such as an engine or runpy, is no part of its path.
        own = [at for at, frame in enumerate(frames) if frame.library is None and not frame.native]
        if own:
            frames = frames[own[0] :]
        elif self._code(stack[0])[0].endswith(_CELLS):
            frames = list(itertools.dropwhile(lambda frame: frame.library in _HOSTS, frames))
            if not frames or frames[0].native:
                return Skip.SAMPLE
        # Our own work shows as one frame.
        for at, frame in enumerate(frames):
            if frame.library == "mpiscope":
                return shorten([*frames[:at], _OURS])
        return shorten(frames)
