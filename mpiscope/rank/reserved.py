"""A reserved rank of a Python program, which runs this module in the program's place."""

import ctypes
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from mpiscope.protocol import tool_specs
from mpiscope.rank import tool_files
from mpiscope.rank.core import PACKAGE_FOLDER
from mpiscope.rank.tool import Tool, has_serve, name_of, set_options
from mpiscope.rank.tool_comm import loaded_core, tool_comm

_SERVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
_START = "import sys; sys.path[:] = {}; from mpiscope.rank import reserved; reserved.run(*{})"


def replace_program(through_session: bool, thread_level: int) -> NoReturn:
    """Called where the program would initialize MPI. Its environment and import path stay."""
    core = loaded_core()
    assert core is not None
    core.mpiscope_libmpi.restype = ctypes.c_char_p
    # The program's environment need not have mpiscope installed.
    path = [*map(str, sys.path), os.path.dirname(PACKAGE_FOLDER.rstrip("/"))]
    arguments = os.fsdecode(core.mpiscope_libmpi()), through_session, thread_level
    os.execv(sys.executable, [sys.executable, "-c", _START.format(ascii(path), ascii(arguments))])


def run(libmpi: str, through_session: bool, thread_level: int) -> None:
    """Runs the tool's `serve`, if there is one, and follows the program to its end."""
    # mpi4py, which a tool may import, must use this library and leave its start and end to us.
    ctypes.CDLL(libmpi, os.RTLD_GLOBAL)
    os.environ |= {"MPI4PY_RC_INITIALIZE": "0", "MPI4PY_RC_FINALIZE": "0"}
    core = loaded_core()
    assert core is not None
    listed = _listed_server()

    def serve(pickled: int | None, size: int) -> None:
        _serve(core, lambda: listed or _unpickle(ctypes.string_at(pickled or 0, size)))

    core.mpiscope_run_reserved(through_session, thread_level, _SERVE(serve), listed is not None)
    sys.stdout.flush()
    sys.stderr.flush()
    # Past Python's own shutdown, since a `serve` that was cut off still has its thread.
    ctypes.CDLL(None).exit(0)


def _listed_server() -> Tool | None:
    specs = map(tool_specs.split, os.environ.get("MPISCOPE_TOOLS", "").split(","))
    for path, options in specs:
        if path.endswith(".py"):
            with tool_files.exiting_if_refused(path):
                tool = tool_files.load(path)
            if has_serve(tool):
                set_options(tool, options)
                return tool
    return None


def _unpickle(pickled: bytes) -> Tool:
    pickled_tool, options = pickle.loads(pickled)
    tool: Tool = pickle.loads(pickled_tool)
    set_options(tool, options)
    return tool


def _serve(core: ctypes.CDLL, make_tool: Callable[[], Tool]) -> None:
    name = "a tool"
    try:
        from mpi4py import MPI

        tool = make_tool()
        name = f"the tool {name_of(tool)}"
        tool.initialize()
        try:
            tool.serve(tool_comm())
        except MPI.Exception as error:
            if not (core.mpiscope_was_interrupted() and error.Get_error_class() == MPI.ERR_PENDING):
                raise
    except SystemExit:
        pass
    except BaseException:
        said = f"mpiscope: {name} raised on a reserved rank, and no longer serves there."
        print(f"{said}\n{traceback.format_exc()}", end="", file=sys.stderr, flush=True)
    sys.stdout.flush()
