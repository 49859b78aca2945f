"""The notes that the probe's C code writes, and how a relay decodes any note.

Ranks do not import this file. A process numbers its sites, communicators, tools and peers in its
own way, and its times are in ticks.
"""

import json
from collections.abc import Iterable
from typing import ClassVar, get_args

import msgspec
from msgspec import Struct

from mpiscope.protocol.notes import PythonNote
from mpiscope.protocol.wire import RankRange


class LibraryNote(Struct):
    kind: ClassVar[str] = "library"
    version: str
    abi: str
    size: int


class SiteNote(Struct):
    """A line of Python, or else a return address at `offset` in the binary `object`."""

    kind: ClassVar[str] = "site"
    site: int
    file: str = ""
    label: str | None = None
    line: int = 0
    caller: str | None = None
    object: str | None = None
    offset: int = 0


class CommNote(Struct):
    kind: ClassVar[str] = "comm"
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


class CommNameNote(Struct):
    kind: ClassVar[str] = "comm_name"
    comm: int
    name: str


class SessionNote(Struct):
    kind: ClassVar[str] = "session"
    session: int
    thread_level: str
    start_ticks: int
    end_ticks: int | None = None
    info: str | None = None


class ToolOption(Struct):
    name: str
    value: str


class ToolNote(Struct):
    kind: ClassVar[str] = "tool"
    tool: int
    name: str
    tool_kind: str
    origin: str
    ticks: int
    functions: list[int]
    options: list[ToolOption]


class StackNote(Struct):
    """A change to `tool`. `layers` is the stack after it: each tool, and whether it is enabled."""

    kind: ClassVar[str] = "stack"
    ticks: int
    tool: int
    change: str
    layers: list[tuple[int, bool]]


class SpawnedNote(Struct):
    """This process was spawned. With `on_node`, `name` covers only that many of its world."""

    kind: ClassVar[str] = "spawned"
    size: int
    ticks: int
    name: str
    on_node: int | None = None
    root: int | None = None
    command: str = ""


class ParentsNote(Struct):
    """A spawned process numbers its `count` parents from `first` on."""

    kind: ClassVar[str] = "parents"
    first: int
    count: int
    ticks: int


class SpawningNote(Struct):
    """This process is the root of a call that has begun to spawn."""

    kind: ClassVar[str] = "spawning"
    call: int
    parents: list[RankRange]
    root: int
    ticks: int
    arguments: str = ""


class ChildrenNote(Struct):
    """A call has spawned `count` children, which this process numbers from `first` on."""

    kind: ClassVar[str] = "children"
    call: int
    parents: list[RankRange]
    first: int
    count: int
    ticks: int


SpawnNote = SpawnedNote | ParentsNote | SpawningNote | ChildrenNote
ProbeNote = LibraryNote | SiteNote | CommNote | CommNameNote | SessionNote | ToolNote | StackNote
Note = PythonNote | ProbeNote | SpawnNote

_TYPES = {each.kind: each for each in get_args(Note)}
_SPAWN_PREFIXES = tuple(f'{{"kind":"{each.kind}"' for each in get_args(SpawnNote))


def decode(line: str) -> Note:
    # Not msgspec's parser, which refuses the NaN that a variable's value may be.
    fields = json.loads(line)
    note: Note = msgspec.convert(fields, _TYPES[fields["kind"]])
    return note


def spawn_notes(lines: Iterable[str]) -> list[SpawnNote]:
    """Those of the lines that are about spawning. The others are not parsed."""
    notes = (decode(line) for line in lines if line.startswith(_SPAWN_PREFIXES))
    return [note for note in notes if isinstance(note, SpawnNote)]
