"""The notes that the probe's C code writes, and how a relay decodes any note.

Ranks do not import this file. A process numbers its sites, communicators, tools and peers in its
own way, and its times are in ticks.
"""

import json
from collections.abc import Iterable, Sequence
from typing import get_args

import msgspec

from mpiscope.protocol.executor import ExecutorNote
from mpiscope.protocol.notes import Note, PythonNote
from mpiscope.protocol.wire import RankRange


class LibraryNote(Note, kind="library"):
    version: str
    abi: str
    size: int


class ReadyNote(Note, kind="ready"):
    """MPI has come up, the executor and the agent have started, and the program goes on."""

    ticks: int


class AbiNote(Note, kind="abi"):
    """Unlike a LibraryNote, it does not wait for MPI to be up."""

    abi: str


class FrameNote(Note, kind="frame"):
    """A line of Python, or else a return address at `offset` in the binary `file`."""

    frame: int
    file: str
    label: str | None = None
    line: int = 0
    function: str = ""
    offset: int | None = None


class SiteNote(Note, kind="site"):
    """`line`, `via` and `path` are numbers of frames, of which 0 is none."""

    site: int
    line: int
    # In the package, or else the compiled code, by way of which a line of Python called MPI.
    via: int = 0
    method: str | None = None
    # Outermost first.
    path: Sequence[int] = ()


class CommNote(Note, kind="comm"):
    comm: int
    key: int
    # The key of an earlier communicator that cannot be told from this one, or 0.
    rival: int
    parent: int
    members: list[RankRange]
    remote: list[RankRange] | None = None
    # Across a spawn, the relay must add the members to the key. With "parent", the parent too.
    key_lacks: str | None = None
    made_by: str | None = None
    name: str | None = None
    pset: str | None = None
    session: int | None = None


class CommNameNote(Note, kind="comm_name"):
    comm: int
    name: str


class NeighborsNote(Note, kind="neighbors"):
    """This process and those that it exchanges with in a communicator's topology. -1 is nobody."""

    comm: int
    ranks: list[int]


class CommFreedNote(Note, kind="comm_freed"):
    comm: int


class HandleNote(Note, kind="handle"):
    """A predefined handle, as a word."""

    handle: int
    name: str


class SignatureSide(msgspec.Struct):
    types: list[str]
    bytes: list[int]
    layout: str | None = None


class SignatureNote(Note, kind="signature"):
    """A row of the table `signatures`."""

    signature: int
    function: int
    site: int
    op: int
    ticks: int
    root: int = -1
    reduction: str | None = None
    send: SignatureSide | None = None
    receive: SignatureSide | None = None


class SessionNote(Note, kind="session"):
    session: int
    thread_level: str
    start_ticks: int
    end_ticks: int | None = None
    info: str | None = None


class ToolOption(msgspec.Struct):
    name: str
    value: str


class ToolNote(Note, kind="tool"):
    tool: int
    name: str
    tool_kind: str
    origin: str
    ticks: int
    functions: list[int]
    options: list[ToolOption]
    serves: bool = False


class StackNote(Note, kind="stack"):
    """A change to `tool`. `layers` is the stack after it: each tool, and whether it is enabled."""

    ticks: int
    tool: int
    change: str
    layers: list[tuple[int, bool]]


class SpawnedNote(Note, kind="spawned"):
    """This process was spawned. With `on_node`, `name` covers only that many of its world."""

    size: int
    ticks: int
    name: str
    on_node: int | None = None
    root: int | None = None
    command: str = ""


class ParentsNote(Note, kind="parents"):
    """A spawned process numbers its `count` parents from `first` on."""

    first: int
    count: int
    ticks: int


class SpawningNote(Note, kind="spawning"):
    """This process is the root of a call that has begun to spawn."""

    call: int
    parents: list[RankRange]
    root: int
    ticks: int
    arguments: str = ""


class ChildrenNote(Note, kind="children"):
    """A call has spawned `count` children, which this process numbers from `first` on."""

    call: int
    parents: list[RankRange]
    first: int
    count: int
    ticks: int


SpawnNote = SpawnedNote | ParentsNote | SpawningNote | ChildrenNote
AnyCommNote = CommNote | CommNameNote | CommFreedNote | NeighborsNote
ProbeNote = (
    ReadyNote
    | LibraryNote
    | FrameNote
    | SiteNote
    | AnyCommNote
    | SessionNote
    | ToolNote
    | StackNote
)
RecorderNote = PythonNote | ProbeNote | AbiNote | HandleNote | SignatureNote | SpawnNote
AnyNote = RecorderNote | ExecutorNote

_TYPES = {each.kind: each for each in get_args(AnyNote)}
_SPAWN_PREFIXES = tuple(f'{{"kind":"{each.kind}"' for each in get_args(SpawnNote))


def decode(line: str) -> AnyNote:
    fields = json.loads(line)
    note: AnyNote = msgspec.convert(fields, _TYPES[fields["kind"]])
    return note


def spawn_notes(lines: Iterable[str]) -> list[SpawnNote]:
    """Those of the lines that are about spawning. The others are not parsed."""
    notes = (decode(line) for line in lines if line.startswith(_SPAWN_PREFIXES))
    return [note for note in notes if isinstance(note, SpawnNote)]
