"""The Python side of the probe, in a rank: its notes, its switches and its calls to the agent."""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import socket
import sys
import threading
import traceback
from _ctypes import CFuncPtr
from collections.abc import Iterator, Mapping
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from mpiscope._errors import Error
from mpiscope.probe import files, layout
from mpiscope.recording.codes import THREAD_LEVELS

_INTERNAL_DIRECT, _INTERNAL_THROUGH_TOOLS = 1, 2
_LONGEST_TEXT = 100_000

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "enter_context": (None, c_uint32, c_void_p),
    "function": (c_void_p, c_int, c_bool),
    "guard_comm": (None, c_uint64),
    "header": (c_void_p,),
    "label_source": (None, c_char_p, c_char_p),
    "libmpi": (c_char_p,),
    "note": (c_bool, c_char_p, c_size_t, c_bool),
    "sessions": (c_int, c_void_p, c_int),
    "ticks": (c_uint64,),
    "windows_on": (c_int, c_uint64, c_void_p),
}

_current: "Probe | None" = None
_finding = threading.RLock()
# Only a process that was launched under the probe can have one without `attach`.
_may_be_preloaded = "MPISCOPE_RELAY" in os.environ


def _header_field(header: int, wanted: str) -> ctypes.c_int32:
    return ctypes.c_int32.from_address(header + layout.offset_of("header", wanted))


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
        self._rank, self._size = _header_field(header, "rank"), _header_field(header, "size")
        self._phase = _header_field(header, "phase")
        self._level = _header_field(header, "thread_level")
        self.libmpi = os.fsdecode(self.core.mpiscope_libmpi())
        self._commands: socket.socket | None = None
        self.labels: dict[str, str] = {}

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
        now: int = self.core.mpiscope_ticks()
        return now

    def sessions(self) -> dict[int, int]:
        """The handles of the program's open sessions, by their numbers."""
        capacity = self.core.mpiscope_sessions(None, 0)
        pairs = (c_uint64 * (2 * capacity))()
        count = min(capacity, self.core.mpiscope_sessions(pairs, capacity))
        return {pairs[2 * i]: pairs[2 * i + 1] for i in range(count)}

    def note(self, note: Mapping[str, Any], lossy: bool = False) -> bool:
        """Tells the relay something, in order and without waiting. False if there was no room."""
        line = json.dumps(note, ensure_ascii=False).encode(errors="replace") + b"\n"
        sent: bool = self.core.mpiscope_note(line, len(line), lossy)
        return sent

    def rows(self, table: str, rows: list[dict[str, Any]], lossy: bool = False) -> bool:
        """Adds to a table of the recording. A key X_ticks becomes the column X_ns."""
        return self.note({"kind": "rows", "table": table, "rows": rows}, lossy)

    def commands(self) -> socket.socket | None:
        """The relay's commands, a line of JSON each. It never blocks.

        Ask again when it ends: that replaces a relay which has died. None while there is no other.
        """
        self._release()
        number = self.core.mpiscope_relay_socket()
        self._commands = None if number < 0 else socket.socket(fileno=os.dup(number))
        return self._commands

    def reply(self, id: Any, value: Any = None, error: str | None = None) -> None:
        self.note({"kind": "reply", "id": id, "value": value, "error": error})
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

    def request_turn(self) -> None:
        """Has the program's next timed call run `agent.on_turn` first."""
        self.core.mpiscope_request_turn()

    def guard(self, comm: int) -> None:
        """Has the freeing of a communicator, or of a window on it, run `agent.on_free` first."""
        self.core.mpiscope_guard_comm(comm)

    def windows_on(self, comm: int) -> tuple[int, int]:
        """How many windows a communicator has, and the handle of one."""
        window = c_uint64()
        return self.core.mpiscope_windows_on(comm, ctypes.byref(window)), window.value

    def name_source(self, filename: str, label: str, text: str) -> None:
        """Sites in code that was compiled under `filename` show as `label` from now on."""
        self.labels[filename] = label
        text = text[: 10 * _LONGEST_TEXT]
        self.note({"kind": "source", "file": filename, "label": label, "text": text})
        self.core.mpiscope_label_source(
            filename.encode(errors="surrogatepass"), label.encode(errors="replace")
        )

    def set_state(self, state: str, error: BaseException | None = None) -> None:
        """`state` is "busy", "idle", "failed" or, at the end of a script, "exiting"."""
        note = {"kind": "state", "state": state, "ticks": self.ticks()}
        self.note(note if error is None else note | describe_error(error))
        self.core.mpiscope_wake_relay()

    def _release(self) -> None:
        if self._commands is not None:
            self._commands.close()


def is_users(filename: str) -> bool:
    installed = (
        "/site-packages/",
        "/dist-packages/",
        os.path.dirname(os.__file__) + "/",
        "<frozen",
    )
    return not any(place in filename for place in installed)


def describe_error(error: BaseException) -> dict[str, Any]:
    """An exception's text and traceback, and the innermost line of the user's own code in it."""
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in described.stack if is_users(frame.filename)] or described.stack
    return {
        "error": "".join(described.format_exception_only()).strip()[:_LONGEST_TEXT],
        "error_file": frames[-1].filename if frames else None,
        "error_line": frames[-1].lineno if frames else None,
        "traceback": "".join(described.format())[-_LONGEST_TEXT:],
    }


def _begin(path: str) -> Probe:
    global _current
    from mpiscope.rank import agent, tools

    probe = _current = Probe(path)
    atexit.register(_on_exit)
    tools.start(probe)
    with probe.internal_calls():
        agent.start(probe)
    probe.note({"kind": "agent"})
    return probe


def _core_path(boot: ctypes.CDLL) -> str | None:
    if not hasattr(boot, "mpiscope_core_path"):
        return None
    boot.mpiscope_core_path.restype = c_char_p
    path = boot.mpiscope_core_path()
    return None if path is None else os.fsdecode(path)


def current() -> Probe | None:
    """The probe, if this process has loaded MPI and is being watched."""
    global _may_be_preloaded
    if _current is None and _may_be_preloaded:
        with _finding:
            path = _core_path(ctypes.PyDLL(None))
            if _current is None and _may_be_preloaded and path is not None:
                _may_be_preloaded = False
                with contextlib.suppress(Error):  # The core has said why.
                    _begin(path)
    return _current


def load_mpi() -> None:
    """Loads the library that mpi4py will use, without initializing it."""
    if "mpi4py.MPI" not in sys.modules:
        import importlib.util

        # A build for several MPIs loads one to choose its extension; any other links to its own.
        spec = importlib.util.find_spec("mpi4py.MPI")
        if spec is not None and spec.origin is not None:
            ctypes.CDLL(spec.origin)


def _repoint_ctypes(probe: Probe, to_wrappers: bool) -> None:
    """A ctypes function keeps the address that it looked up, where the loader cannot see it."""
    numbers = {function.symbol: function.function for function in files.functions()}
    for each in gc.get_objects():
        if not issubclass(type(each), CFuncPtr):
            continue
        number = numbers.get(vars(each).get("__name__", ""))
        if number is not None:
            pointer = c_void_p.from_address(ctypes.addressof(each))
            if pointer.value == probe.core.mpiscope_function(number, not to_wrappers):
                pointer.value = probe.core.mpiscope_function(number, to_wrappers)


def attach(settings: Mapping[str, str]) -> Probe:
    """Brings the probe into this running process."""
    from mpiscope.rank import agent

    load_mpi()
    boot = ctypes.CDLL(str(files.boot_library()), os.RTLD_GLOBAL)
    boot.mpiscope_attach.restype = c_char_p
    # The ticket ends with the Python that is to run the relay, and the owner's may not be here.
    name, secrets, _ = settings["MPISCOPE_RELAY"].split(":", 2)
    problem = boot.mpiscope_attach(
        os.fsencode(f"{name}:{secrets}:{sys.executable}"),
        int(settings["MPISCOPE_GENERATION"]),
        c_long(int(settings.get("MPISCOPE_RING_RECORDS", 0))),
    )
    path = _core_path(boot)
    if problem is not None or path is None:
        raise Error(f"This process cannot be watched: {problem.decode(errors='replace')}.")
    probe = _begin(path)
    _repoint_ctypes(probe, to_wrappers=True)
    if probe.mpi_up:
        agent.on_mpi_up()
    return probe


def detach() -> None:
    """Leaves the process as `attach` found it."""
    global _current
    from mpiscope.rank import agent

    probe = _current
    if probe is None:
        return
    agent.stop()
    atexit.unregister(_on_exit)
    _repoint_ctypes(probe, to_wrappers=False)
    # Without the GIL: tools are told that they go, and may wait for threads of their own.
    ctypes.CDLL(probe.core_path).mpiscope_detach()
    _current = None
    probe._release()


def _on_exit() -> None:
    from mpiscope.rank import agent

    if _current is None:
        return
    # The interpreter leaves a script's uncaught exception here. An engine reports its own.
    error = None if agent.is_engine() else getattr(sys, "last_value", None)
    _current.set_state("exiting" if error is None else "failed", error)
    agent.stop()
    _current._release()


def on_event(event: str, number: int, text: str | None) -> None:
    """What the core calls, on the program's thread."""
    from mpiscope.rank import agent, tools

    if current() is None:
        return
    match event:
        case "mpi_up":
            agent.on_mpi_up()
        case "mpi_down":
            agent.on_mpi_down()
        case "session_end":
            agent.on_session_end(number)
        case "free":
            agent.on_free(number)
        case "turn":
            agent.on_turn()
        case "stack_changed":
            tools.on_stack_change(number)
        case "load_tool":
            tools.load_at_launch(text or "", position=number)


def _forget() -> None:
    """A forked child is no rank."""
    global _current, _may_be_preloaded
    if _current is not None:
        _current._release()
    _current, _may_be_preloaded = None, False


os.register_at_fork(after_in_child=_forget)
