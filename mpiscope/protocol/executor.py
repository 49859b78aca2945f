"""What a relay and the executor in a rank tell each other: see probe/executor/.

The executor knows variables and events by their indices, and values as bytes, which notes carry in
hexadecimal. Constants have the numbers of the rank's ABI, but safety levels count from 0 to 3.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from mpiscope.protocol.notes import Note
from mpiscope.protocol.wire import RankRange

Kind = Literal["cvar", "pvar", "event", "source"]


class Instruction(msgspec.Struct):
    """Each is answered by a `ResultNote`, after the notes that show what it has done."""

    def line(self, id: int) -> bytes:
        words = [f"!{id}", type(self).__name__.lower()]
        for value in msgspec.structs.astuple(self):
            if isinstance(value, bytes):
                words.append(f"x{value.hex()}")
            else:
                words += [str(int(each)) for each in ([value] if isinstance(value, int) else value)]
        return f"{' '.join(words)}\n".encode()


class Refresh(Instruction):
    """Report everything now. Where that needs a turn, an idle engine waits for one in any case."""

    waits_for_turn: bool


class Write(Instruction):
    cvar: int
    only_if_held: bool
    value: bytes


class Watch(Instruction):
    pvar: int
    check_only: bool
    # Of the communicator, which ranks know by any of the keys. Empty if there is none.
    label: bytes
    keys: Sequence[int]


class Unwatch(Instruction):
    watches: Sequence[int]


class Subscribe(Instruction):
    event: int
    safety: int


class Unsubscribe(Instruction):
    event: int


class ResultNote(Note, kind="result"):
    """`problem` is a word with a `number` that goes with it, or an MPI_T function and its error."""

    id: int
    number: int
    problem: str | None = None


class MonitoringNote(Note, kind="monitoring"):
    """MPI has come up, with these NAME=VALUE of MPI in the environment, or is about to go down."""

    active: bool
    environment: list[str]


class Choice(msgspec.Struct, frozen=True):
    number: int
    name: str


class Entry(msgspec.Struct, frozen=True):
    """What MPI_T says of one index."""

    kind: Kind
    index: int
    name: str
    description: str
    binding: int
    # A cvar's scope, a pvar's class, or the safety that a tool's event demands.
    quality: int
    # How many elements a cvar has.
    count: int
    datatypes: tuple[str, ...]
    # For an event, these name its fields.
    choices: tuple[Choice, ...]
    tool: str | None = None


class Category(msgspec.Struct):
    index: int
    name: str
    cvars: list[int]
    pvars: list[int]
    events: list[int]


class CatalogNote(Note, kind="catalog"):
    added: list[Entry]
    gone: list[tuple[Kind, int]]
    categories: list[Category]


class CvarValuesNote(Note, kind="cvar_values"):
    """Values that have changed, by index, or the one that a `Write` has just made."""

    ticks: int
    written: bool
    values: list[tuple[int, str]]


class WatchNote(Note, kind="watch"):
    watch: int
    index: int
    ticks: int
    label: str | None = None
    # The ranks that the communicator's ranks stand for.
    peers: list[RankRange] | None = None


class WatchEndNote(Note, kind="watch_end"):
    watch: int
    ticks: int
    # As in a `ResultNote`.
    number: int
    problem: str | None = None


class PvarValuesNote(Note, kind="pvar_values"):
    """A sample is its watch, its ticks, the elements that it has, and their values."""

    samples: list[tuple[int, int, list[int], str]]


class SubscriptionNote(Note, kind="subscription"):
    """A subscription has begun or changed its level. Without a level, it has ended."""

    name: str
    ticks: int
    safety: int | None = None
    is_gone: bool = False


class OccurrencesNote(Note, kind="occurrences"):
    """An entry is its ticks, its source and its fields, each at the start of 8 bytes."""

    event: int
    entries: str


class EventLossNote(Note, kind="event_loss"):
    """`demanded` is a level that no callback had, or -1 if the subscription's buffer was full."""

    name: str
    start_ticks: int
    end_ticks: int
    dropped: int
    reported: int
    demanded: int
    origin: str | None = None


class PsetNote(Note, kind="pset"):
    """A session lists a new pset. Without a number, the session is the executor's own."""

    name: str
    first_seen_ticks: int
    session: int | None = None
    size: int | None = None
    members: list[RankRange] | None = None
    info: str = "{}"


# A relay that takes over needs the first of these, and none of the second.
Definition = MonitoringNote | CatalogNote | CvarValuesNote | WatchNote | WatchEndNote
Reading = PvarValuesNote | SubscriptionNote | OccurrencesNote | EventLossNote | PsetNote
ExecutorNote = Definition | Reading | ResultNote
