"""Starts and stops the Python side of the probe in a rank, and receives the C core's events."""

import atexit
import ctypes
import gc
import importlib.util
import os
import sys
import threading
from _ctypes import CFuncPtr
from collections.abc import Mapping
from ctypes import c_char_p, c_long, c_void_p
from typing import TYPE_CHECKING

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope.probe import files
from mpiscope.rank.core import Probe, core_path

if TYPE_CHECKING:
    from mpiscope.rank.agent import Agent

_agent: "Agent | None" = None
_starting = threading.RLock()
# Only a process that was launched under the probe can have one without `attach`.
_may_be_preloaded = "MPISCOPE_RELAY" in os.environ


def _start_agent(path: str) -> "Agent":
    global _agent
    # Not before, so that an unwatched program which uses `region` does not pay for the import.
    from mpiscope.rank.agent import Agent

    agent = _agent = Agent(Probe(path))
    atexit.register(_on_exit)
    agent.start()
    return agent


def current_agent() -> "Agent | None":
    """The agent, if this process has loaded MPI and is being watched. The first call starts it."""
    global _may_be_preloaded
    if _agent is None and _may_be_preloaded:
        with _starting:
            path = core_path(ctypes.PyDLL(None))
            if _agent is None and _may_be_preloaded and path is not None:
                _may_be_preloaded = False
                # If it has no relay, the core has told the user why.
                with survive("starting the agent", Error):
                    _start_agent(path)
    return _agent


def current() -> Probe | None:
    """The probe, if this process has loaded MPI and is being watched."""
    agent = current_agent()
    return None if agent is None else agent.probe


def load_mpi() -> None:
    """Loads the library that mpi4py will use, without initializing it."""
    if "mpi4py.MPI" not in sys.modules:
        # A build for several MPIs loads one to choose its extension; any other links to its own.
        spec = importlib.util.find_spec("mpi4py.MPI")
        if spec is not None and spec.origin is not None:
            ctypes.CDLL(spec.origin)


def _repoint_ctypes(probe: Probe, to_wrappers: bool) -> None:
    """Points ctypes' MPI functions at the wrappers, or back at the library.

    Each keeps the address that it once looked up, in a place that the core cannot patch.
    """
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
    load_mpi()
    boot = ctypes.CDLL(str(files.boot_library()), os.RTLD_GLOBAL)
    boot.mpiscope_attach.restype = c_char_p
    # The ticket's last field is the Python that runs the relay. The owner's may not exist here.
    name, secrets, _ = settings["MPISCOPE_RELAY"].split(":", 2)
    problem = boot.mpiscope_attach(
        os.fsencode(f"{name}:{secrets}:{sys.executable}"),
        int(settings["MPISCOPE_GENERATION"]),
        c_long(int(settings.get("MPISCOPE_RING_RECORDS", 0))),
        int(settings["MPISCOPE_SAMPLE_RATE"]),
        int(settings["MPISCOPE_CHECK"]),
    )
    path = core_path(boot)
    if problem is not None or path is None:
        raise Error(f"This process cannot be watched: {problem.decode(errors='replace')}.")
    agent = _start_agent(path)
    _repoint_ctypes(agent.probe, to_wrappers=True)
    if agent.probe.mpi_up:
        agent.on_mpi_up()
    return agent.probe


def detach() -> None:
    """Leaves the process as `attach` found it."""
    global _agent
    if (agent := _agent) is None:
        return
    agent.stop()
    atexit.unregister(_on_exit)
    _repoint_ctypes(agent.probe, to_wrappers=False)
    # Without the GIL: tools are told that they are removed, and may wait for their own threads.
    agent.probe.waiting.mpiscope_detach()
    _agent = None


def _on_exit() -> None:
    if (agent := _agent) is None:
        return
    # The interpreter leaves a script's uncaught exception here. An engine reports its own.
    error = None if agent.cells.is_engine else getattr(sys, "last_value", None)
    agent.probe.set_state("exiting" if error is None else "failed", error)
    agent.stop()


def _on_abort(agent: "Agent") -> None:
    """Programs call MPI_Abort in an `except` block or from `sys.excepthook`."""
    uncaught = None if agent.cells.is_engine else getattr(sys, "last_value", None)
    if (error := sys.exception() or uncaught) is not None:
        agent.probe.set_state("failed", error)


def on_event(event: str, number: int, text: str | None) -> None:
    """The C core calls this on the program's thread. It finds it by this module's name."""
    if event in ("reserved", "reserved_in_session"):
        from mpiscope.rank import reserved

        reserved.replace_program(event == "reserved_in_session", thread_level=number)
    if (agent := current_agent()) is None:
        return
    match event:
        case "mpi_up":
            agent.on_mpi_up()
        case "abort":
            _on_abort(agent)
        case "stack_changed":
            agent.stack.on_change(number)
        case "load_tool":
            agent.stack.load_at_launch(text or "", position=number)


def _after_fork() -> None:
    """A forked child is no rank, and its exit must not touch the parent's MPI."""
    global _agent, _may_be_preloaded
    _agent, _may_be_preloaded = None, False


os.register_at_fork(after_in_child=_after_fork)
