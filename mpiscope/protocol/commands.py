"""The commands that can be given to a rank. Ranks import this: the standard library only.

To add one, define its type here, and give it a case in `ToolStack.handle` (rank/tool_stack.py) or
in `Policy.steps` (collect/relay/mpit/policy.py). The hub passes on only its name and its arguments,
so fields and results must be what JSON can hold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, dataclass_transform, get_args

from mpiscope._errors import Error
from mpiscope.protocol.tool_layers import Layer

R = TypeVar("R")


@dataclass_transform(frozen_default=True)
class Command(Generic[R]):
    """A request to one rank, whose result has the type R. Each subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)


class MpitCommand(Command[R]):
    """A command about MPI_T, which the relay and the executor carry out while MPI is up."""


class StackCommand(Command[R]):
    """A command about the tool stack. The agent carries it out, whatever the state of MPI."""


class EngineCommand(Command[R]):
    """A command about an engine's cells, which its agent carries out."""


class CvarPlan(NamedTuple):
    """What writing a cvar would do on one rank."""

    # As it would be read back.
    value: str
    scope: str
    # What else is needed before the write has an effect.
    caveat: str | None
    job_size: int
    is_engine: bool
    # The environment variable that sets it at launch, if MPI may refuse the value there.
    variable: str | None = None


class CommProgress(NamedTuple):
    """How many collectives a rank has made on one communicator."""

    collectives: int
    members: int
    # False for one from before an attach, which only the ranks that have used it know.
    key_is_sure: bool


class Progress(NamedTuple):
    """How far a rank has come in its collectives. Communicators are listed by their keys."""

    comms: dict[str, CommProgress]
    open_collectives: int


class Refresh(MpitCommand[None]):
    """Report variables, events and psets now, instead of at the next tick."""


class CheckCvar(MpitCommand[CvarPlan]):
    """Say what a write would do, or refuse it. Changes nothing."""

    name: str
    value: Any


class WriteCvar(MpitCommand[str]):
    """Write a cvar and read it back. The result is the value before."""

    name: str
    value: str
    # Refuse unless a `HoldEngine` is still in force.
    only_if_held: bool = False
    # This puts an old value back, because another rank refused the new one.
    undo: bool = False


class HoldEngine(EngineCommand[Progress | None]):
    """Keep an idle engine from beginning a cell, or with 0 seconds let it go.

    The result is None if the engine is running a cell, or is held for another write.
    """

    write_id: str
    seconds: float


class DeferWrite(MpitCommand[None]):
    """Record a write as pending. It replaces any earlier pending write of the same cvar."""

    name: str
    write_id: str
    value: str
    reason: str


class IsWritePending(MpitCommand[bool]):
    """Say whether a deferred write is still to be made."""

    name: str
    write_id: str


class UpdatePendingWrite(MpitCommand[None]):
    """Record a new reason why a deferred write waits, or why it has failed for good."""

    name: str
    write_id: str
    reason: str
    failed: bool = False


class Watch(MpitCommand[bool]):
    """Start sampling a pvar. The result is whether it is known to be safe."""

    name: str
    var_class: str | None = None
    # The communicator as the recording names it, and the keys by which ranks know it.
    comm_label: str | None = None
    comm_keys: Sequence[str] = ()
    force: bool = False
    check_only: bool = False


class Unwatch(MpitCommand[None]):
    """Stop sampling a pvar: on one communicator, or on all."""

    name: str
    var_class: str | None = None
    comm_label: str | None = None


class Subscribe(MpitCommand[str | None]):
    """Start recording an event. The result is a warning, if its occurrences will be dropped."""

    name: str
    safety: str = "thread_safe"
    check_only: bool = False


class Unsubscribe(MpitCommand[None]):
    name: str


class ListTools(StackCommand[list[Layer]]):
    """List the layers below the recorder, from the top."""


class PrepareTool(StackCommand[None]):
    """Load and initialize a tool, and keep it under `key` for `CommitTool` or `DiscardTool`."""

    key: str
    spec: str


class CommitTool(StackCommand[str]):
    """Put a prepared tool in the stack, by default at the bottom. The result is its name."""

    key: str
    position: int | None


class DiscardTool(StackCommand[None]):
    """Drop a prepared tool, if this rank has one under `key`."""

    key: str


class MoveTool(StackCommand[None]):
    """Move a tool. Position 1 is right below the recorder."""

    name: str
    position: int


class EnableTool(StackCommand[None]):
    name: str
    enabled: bool


class RemoveTool(StackCommand[None]):
    name: str


TYPES: dict[str, type[Command[Any]]] = {
    kind.__name__: kind for family in Command.__subclasses__() for kind in family.__subclasses__()
}


def encode(command: Command[Any]) -> tuple[str, dict[str, Any]]:
    """The name and the arguments under which a command travels."""
    return type(command).__name__, dict(vars(command))


def decode(name: str, args: Mapping[str, Any]) -> Command[Any]:
    if name not in TYPES:
        raise Error(f"there is no command {name!r}")
    return TYPES[name](**args)


def result_type(command: Command[Any]) -> Any:
    """The R that the command's class declares."""
    return get_args(vars(type(command))["__orig_bases__"][0])[0]
