"""The notes that a rank's Python writes into its segment, for the relay: a line of JSON each.

Ranks import this file, so it needs only the standard library. The notes that C writes are in
probe_notes.py. All times are in the probe's ticks.
"""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, dataclass_transform

# A region's name, how many of that name the rank had entered before, and its start.
OpenRegion = tuple[str, int, int]
# The same, and then its end, the MPI calls in it and the time in those.
EndedRegion = tuple[str, int, int, int, int, int]
# "exiting" is the end of a script.
PythonState = Literal["busy", "idle", "failed", "exiting"]


@dataclass_transform()
class Note:
    """Each subclass is a dataclass, and names the `kind` that its lines have."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        dataclass(cls)


class AgentNote(Note, kind="agent"):
    """The rank's agent has started, so the rank takes commands about its tools and cells."""


class SourceNote(Note, kind="source"):
    """Code that was compiled under the name `file`, such as a cell, shows as `label`."""

    file: str
    label: str
    text: str


class ImportNote(Note, kind="import"):
    """An engine imports or reloads one of the user's files, which has this `st_ctime_ns`."""

    file: str
    changed_ns: int


class ContextNote(Note, kind="context"):
    """Gives a number to a set of regions that are open together."""

    context: int
    names: list[str]


class RegionsNote(Note, kind="regions"):
    """A region has begun or ended. It lists all open ones, so that a lost note leaves none open."""

    open: list[OpenRegion]
    ended: EndedRegion | None


class StateNote(Note, kind="state"):
    """What Python does from now on and, if it has failed, with which exception."""

    state: PythonState
    ticks: int
    error: str | None = None
    error_file: str | None = None
    error_line: int | None = None
    traceback: str | None = None


class ThreadsNote(Note, kind="threads"):
    """The rank's rows of `samples`, with `time_ticks` for `time_ns`."""

    rows: list[dict[str, Any]]


class ReplyNote(Note, kind="reply"):
    """The outcome of the command that came with this `id`."""

    id: int
    value: Any = None
    error: str | None = None


class ToolErrorNote(Note, kind="tool_error"):
    """A hook of the Python tool with this number has raised an exception."""

    tool: int
    traceback: str


PythonNote = (
    AgentNote
    | SourceNote
    | ImportNote
    | ContextNote
    | RegionsNote
    | StateNote
    | ThreadsNote
    | ReplyNote
    | ToolErrorNote
)


def encode(note: PythonNote) -> bytes:
    """The line to write into the segment."""
    text = json.dumps({"kind": note.kind, **vars(note)}, ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"
