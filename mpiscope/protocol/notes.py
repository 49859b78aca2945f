"""The notes that a rank's Python writes into its segment, for the relay: a line of JSON each.

Ranks import this file, so it needs only the standard library. The notes that C writes are in
probe_notes.py. All times are in the probe's ticks.
"""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

# A region's name, how many of that name the rank had entered before, and its start.
OpenRegion = tuple[str, int, int]
# The same, and then its end, the MPI calls in it and the time in those.
EndedRegion = tuple[str, int, int, int, int, int]
# "exiting" is the end of a script.
PythonState = Literal["busy", "idle", "failed", "exiting"]


@dataclass
class AgentNote:
    """The rank's agent has started, so the rank takes commands."""

    kind: ClassVar[str] = "agent"


@dataclass
class SourceNote:
    """Code that was compiled under the name `file`, such as a cell, shows as `label`."""

    kind: ClassVar[str] = "source"
    file: str
    label: str
    text: str


@dataclass
class ContextNote:
    """Gives a number to a set of regions that are open together."""

    kind: ClassVar[str] = "context"
    context: int
    names: list[str]


@dataclass
class RegionsNote:
    """A region has begun or ended. It lists all open ones, so that a lost note leaves none open."""

    kind: ClassVar[str] = "regions"
    open: list[OpenRegion]
    ended: EndedRegion | None


@dataclass
class StateNote:
    """What Python does from now on and, if it has failed, with which exception."""

    kind: ClassVar[str] = "state"
    state: PythonState
    ticks: int
    error: str | None = None
    error_file: str | None = None
    error_line: int | None = None
    traceback: str | None = None


@dataclass
class RowsNote:
    """Rows for a table of the recording. A key X_ticks becomes the column X_ns."""

    kind: ClassVar[str] = "rows"
    table: str
    rows: list[dict[str, Any]]


@dataclass
class ReplyNote:
    """The outcome of the command that came with this `id`."""

    kind: ClassVar[str] = "reply"
    id: int
    value: Any = None
    error: str | None = None


@dataclass
class ToolErrorNote:
    """A hook of the Python tool with this number has raised an exception."""

    kind: ClassVar[str] = "tool_error"
    tool: int
    traceback: str


PythonNote = (
    AgentNote
    | SourceNote
    | ContextNote
    | RegionsNote
    | StateNote
    | RowsNote
    | ReplyNote
    | ToolErrorNote
)


def encode(note: PythonNote) -> bytes:
    """The line to write into the segment."""
    text = json.dumps({"kind": note.kind, **vars(note)}, ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"
