"""The base class of tools that are written in Python."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from mpiscope._errors import Error
from mpiscope.probe import files
from mpiscope.recording.codes import FAMILIES

Hook = Callable[[Any], int | None]

# They return a double, which no hook can.
_CLOCKS = ("MPI_Wtime", "MPI_Wtick")
# These are shown as sends, but a hook on all receives must see them too.
_EXCHANGES = ("MPI_Sendrecv", "MPI_Isendrecv")


class Tool:
    """A layer of the tool stack. Each rank gets its own copy of the instance.

    A method named after an MPI function, such as `MPI_Send(self, call)`, is its hook. One named
    after a family, such as `on_receive`, is the hook of the family's other functions. A hook passes
    the call on with `return call.proceed()`.
    """

    # The layer's name in the stack; by default the class's.
    name: str = ""
    # What `add_tool` was given as `options`.
    options: Mapping[str, Any] = {}

    def initialize(self) -> None:
        """Runs once on each rank, before any call reaches the tool. Raising refuses it."""

    def stack_changed(self) -> None:
        """Runs after each change of the rank's stack, the tool's own removal included."""


def name_of(tool: Tool) -> str:
    return tool.name or type(tool).__name__


def hooks_of(tool: Tool) -> dict[str, Hook]:
    """The tool's hook for each function that it wraps."""
    functions = [each for each in files.functions() if each.name not in _CLOCKS]
    known = {each.name for each in functions} | {f"on_{family}" for family in FAMILIES}
    given = {name: getattr(tool, name) for name in dir(tool) if name.startswith(("MPI_", "on_"))}
    given = {name: hook for name, hook in given.items() if callable(hook)}
    for name in given.keys() - known:
        near = difflib.get_close_matches(name.removesuffix("_c"), sorted(known), 3)
        hint = f"Did you mean {' or '.join(near)}?" if near else "Rename the method."
        raise Error(
            f"The tool {name_of(tool)} is refused: {name} is no function or family that a Python "
            f"tool can wrap. {hint}"
        )
    hooks = {}
    for function in functions:
        names = [function.name, f"on_{function.family}"]
        if function.name.startswith(_EXCHANGES):
            names.append("on_receive")
        if hook := next((given[name] for name in names if name in given), None):
            hooks[function.name] = hook
    return hooks
