"""The base class of tools that are written in Python."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from mpiscope._errors import Error
from mpiscope.probe import files
from mpiscope.rank.additions import AddedCvar, AddedEvent, AddedPvar, Addition, publish
from mpiscope.rank.tool_comm import tool_comm
from mpiscope.recording.codes import FAMILIES

Hook = Callable[[Any], int | None]
A = TypeVar("A", bound=Addition)

# These return a double, and a hook can only return an error code.
_CLOCKS = ("MPI_Wtime", "MPI_Wtick")
# These are shown as sends, but a hook on all receives must see them too.
_EXCHANGES = ("MPI_Sendrecv", "MPI_Isendrecv")


class Tool:
    """The base class of a Python layer of the tool stack. Each rank gets a copy of the instance.

    A method named after an MPI function, such as `MPI_Send(self, call)`, is that function's hook.
    One named after a family, such as `on_receive`, is the hook of the family's other functions. A
    hook passes the call on with `return call.proceed()`.

    - `name`: the layer's name in the stack, by default that of the class.
    - `options`: what `add_tool` was given as `options`.
    """

    name: str = ""
    options: Mapping[str, Any] = {}

    def initialize(self) -> None:
        """Runs once on each rank, before any call reaches the tool. If it raises, adding fails."""

    def stack_changed(self) -> None:
        """Runs after each change of the rank's stack, the tool's own removal included."""

    def serve(self, comm: Any) -> None:
        """Runs on each reserved rank, after `initialize`, with that rank's side of `tool_comm`.

        Once the program has ended, the receive, probe or wait that finds nothing more raises
        `MPI.Exception`. Let that end the method.
        """

    @property
    def tool_comm(self) -> Any:
        """The `MPI.Intercomm` between the program's ranks and the reserved ones.

        Each side counts from 0. It is None without reserved ranks, and until MPI is initialized.
        """
        return tool_comm()

    def add_cvar(
        self,
        name: str,
        default: bool | int | float | str,
        description: str = "",
        *,
        choices: Sequence[str] | None = None,
        all_equal: bool = False,
    ) -> AddedCvar:
        """Adds a control variable of `default`'s type to MPI_T. Read it as `.value`.

        `choices` are the names that it may have as its value. With `all_equal`, it can be written
        only on all ranks together.
        """
        return _add(self, AddedCvar(name, default, description, choices, all_equal))

    def add_pvar(self, name: str, var_class: str = "counter", description: str = "") -> AddedPvar:
        """Adds a performance variable to MPI_T. Set its `.value`, or add to it."""
        return _add(self, AddedPvar(name, var_class, description))

    def add_event(
        self,
        name: str,
        fields: Mapping[str, type] | None = None,
        description: str = "",
        *,
        demands: object = "thread_safe",
    ) -> AddedEvent:
        """Adds a type of event to MPI_T. Raise it with `.emit(...)`.

        `fields` has the type, int or float, of each field by name. `demands` is the safety level
        that a callback needs.
        """
        return _add(self, AddedEvent(name, fields or {}, description, demands))


def _add(tool: Tool, addition: A) -> A:
    """Publishes an addition, or keeps it for `publish_additions` until the tool has its name."""
    if provider := vars(tool).get("_mpiscope_provider"):
        publish(addition, *provider)
    else:
        vars(tool).setdefault("_mpiscope_additions", []).append(addition)
    return addition


def publish_additions(tool: Tool, core: Any, provider: str) -> None:
    vars(tool)["_mpiscope_provider"] = core, provider
    for addition in vars(tool).pop("_mpiscope_additions", ()):
        publish(addition, core, provider)


def name_of(tool: Tool) -> str:
    return tool.name or type(tool).__name__


def set_options(tool: Tool, options: Mapping[str, Any]) -> None:
    """The option `name` is for the stack, which calls the tool by it."""
    tool.options = {name: value for name, value in options.items() if name != "name"}


def has_serve(tool: Tool) -> bool:
    return type(tool).serve is not Tool.serve


def without_reserved_ranks(tool: Tool) -> str:
    """The warning for a tool that has a `serve` in a run that reserves no rank."""
    return (
        f"No rank is reserved, so the tool {name_of(tool)} has no tool_comm and its serve does "
        "not run. Give --reserve 1, or reserve=1."
    )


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
