"""The messages between relays, the hub and those who control a run. All are MessagePack."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

# Raise this when relays and hubs of two versions would misunderstand each other.
VERSION = 1
# ZeroMQ hangs up on a longer frame, so a batch travels in as many as it needs.
LONGEST_FRAME = 1 << 24
# A relay has no more batches than this under way, so the hub's queue for it never fills.
WINDOW = 32
MOST_RANKS = 1 << 20

# In an array of times, there is no null.
NO_TIME = -(2**63)

Small = Annotated[int, Meta(ge=0, lt=2**31)]
Rank = Annotated[int, Meta(ge=0, lt=MOST_RANKS)]
Step = Annotated[int, Meta(ge=-MOST_RANKS, le=MOST_RANKS)]
Size = Annotated[int, Meta(ge=0, le=MOST_RANKS)]
Long = Annotated[int, Meta(ge=-(2**62), le=2**62)]
Name = Annotated[str, Meta(max_length=400)]
# Ranks: the first, a count and a step.
Run = tuple[Step, Size, Step]
Runs = list[Run]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]


def expand(runs: Iterable[Sequence[int]]) -> list[int]:
    return [first + index * step for first, count, step in runs for index in range(count)]


class Column(msgspec.Struct, array_like=True):
    dtype: str
    data: memoryview


class Rows(msgspec.Struct, omit_defaults=True):
    """Part of a table, by column: many rows as arrays in `columns`, or a few as lists in `values`.

    In arrays, -1 stands for a null peer, tag, waiter or function, and 0 for a null comm, ordinal
    or request. In records, one value may stand for all rows.

    A column that `values` lacks is null or, with `amends`, as the relay last sent it.
    A site, context or comm has the number that its relay gave it.
    """

    columns: dict[str, Column] = {}
    values: dict[str, list[Any]] = {}
    amends: bool = False


class Site(msgspec.Struct, frozen=True):
    file: str | None
    line: Small | None
    caller: str | None
    code: str | None


class Comm(msgspec.Struct):
    """The first or a later word on a communicator. Members are runs of first, count and step."""

    number: Small
    generation: Small
    key: int
    name: str | None = None
    parent: Small = 0
    pset: str | None = None
    session: Long | None = None
    made_by: str | None = None
    members: Runs = []
    remote: Runs | None = None
    verified: bool = True

    def __post_init__(self) -> None:
        if sum(count for _, count, _ in [*self.members, *(self.remote or ())]) > MOST_RANKS:
            raise ValueError("a communicator has too many members")


class Reply(msgspec.Struct, frozen=True):
    value: Any = None
    error: str | None = None


class Library(msgspec.Struct):
    mpi: str
    abi: str
    size: Size


class Batch(msgspec.Struct, omit_defaults=True):
    """What a relay has read since its last batch. New sites and contexts take the next numbers."""

    now_ns: Long = 0
    # False if only the rings were read, because they were filling.
    whole: bool = True
    sites: list[Site] = []
    contexts: list[list[str]] = []
    comms: list[Comm] = []
    appended: dict[str, Rows] = {}
    latest: dict[str, Rows] = {}
    library: Library | None = None
    # For each segment, how far it has now been read. The hub only keeps it for the next relay.
    marks: dict[Name, bytes] = {}
    # Request, rank and reply.
    replies: list[tuple[int, int, Reply]] = []
    flushed: list[int] = []
    # For the user.
    complaints: list[str] = []
    # The relay has nothing more to send, unless another rank comes.
    last: bool = False


class Envelope(msgspec.Struct, tag=True):
    """The frames after this one are a batch. A relay counts its batches from 1."""

    relay: Name
    number: int


class World(msgspec.Struct, frozen=True):
    """`count` spawned processes that were launched as one, of an MPI_COMM_WORLD of `size`."""

    name: Name
    size: Size
    count: Size


class _Question(msgspec.Struct, frozen=True, tag=True):
    """About spawning. Processes that need the same answer give their question the same name."""

    name: Name
    generation: Small
    time_ns: Long


class Birth(_Question, frozen=True):
    """Who has spawned the world that begins at `first_rank`? `root` is in its own world."""

    first_rank: Rank
    root: Long | None
    command: str


class Spawning(_Question, frozen=True):
    """The root has begun a call. It only waits to be heard."""

    call: int
    parents: tuple[Run, ...]
    root: Long
    arguments: str


class Spawned(_Question, frozen=True):
    """A call has returned. Who are its children?"""

    call: int
    count: Size


Question = Birth | Spawning | Spawned


class Kin(msgspec.Struct):
    """No `ranks` if there is no telling."""

    question: str
    ranks: Runs


class Claim(msgspec.Struct, frozen=True):
    """A process says that it is this rank."""

    segment: Name
    generation: Small
    rank: Rank
    spawned: bool = False
    # None also once an earlier relay has read it.
    world: World | None = None


class Grant(msgspec.Struct):
    """`rank` is None if the process is of another job. `mark` is where a dead relay left off."""

    segment: str
    rank: int | None
    mark: bytes | None = None
    # Where its MPI_COMM_WORLD begins in the job.
    first_rank: int = 0


class Ping(msgspec.Struct, tag=True):
    """Measures the clocks, finds lost batches and admits ranks. Any number of them may be lost."""

    relay: Name
    ticks: int
    # The number of the last batch that was sent.
    sent: int
    claims: list[Claim] = []
    # It is the relay that the run's owner keeps on its own node.
    resident: bool = False
    questions: list[Question] = []


class Line(msgspec.Struct, frozen=True):
    """The run's time at a tick, and how it goes on from there."""

    ticks: int
    time_ns: int
    ns_per_tick: float


class Pong(msgspec.Struct, tag=True):
    """`ticks` and `sent` are the ping's, and `line` is the hub's own clock."""

    ticks: int
    sent: int
    taken: int
    now_ns: int
    line: Line
    grants: list[Grant] = []
    kin: list[Kin] = []


class Taken(msgspec.Struct, tag=True):
    """The hub has all batches up to this one."""

    number: int


class Sync(msgspec.Struct, tag=True):
    timeout_s: Seconds
    request: int = 0


class Command(msgspec.Struct, tag=True):
    name: str
    args: dict[str, Any]
    ranks: list[int] | None
    timeout_s: Seconds
    request: int = 0
    generation: int = 0
    # A command that a broken link has held up for longer is not carried out.
    until_ns: int = 0


class Update(msgspec.Struct, tag=True):
    """From the run's owner. `sources` has a label and a text for each file name."""

    info: dict[str, Any] = {}
    sources: dict[str, tuple[str, str]] = {}
    generation: Small | None = None


class ExpectEnd(msgspec.Struct, tag=True):
    """The engines are about to be stopped, so one that goes while idle has not died."""


class Stop(msgspec.Struct, tag=True):
    """Read everything once more, and end. The hub waits so long for a relay that is silent."""

    patience_s: Seconds = 0.0
    # Whether the owner's relay still runs, so that the hub must wait for it even if it is new.
    resident: bool = False


class Answer(msgspec.Struct):
    silent: list[int] = []
    # Ranks that no relay has reported.
    unseen: list[int] = []
    replies: dict[int, Reply] = {}


FromOwner = Sync | Command | Update | ExpectEnd | Stop
FromRelay = Ping | Envelope
Order = Sync | Command | ExpectEnd | Stop
ToRelay = Order | Pong | Taken

encode = msgspec.msgpack.Encoder(enc_hook=str).encode
decode_from_owner = msgspec.msgpack.Decoder(FromOwner).decode
decode_from_relay = msgspec.msgpack.Decoder(FromRelay).decode
decode_batch = msgspec.msgpack.Decoder(Batch).decode
decode_at_relay = msgspec.msgpack.Decoder(ToRelay).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
fields = msgspec.structs.asdict
# What decoding raises for bytes that are no message.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_Part = TypeVar("_Part")


def checked(part: _Part, kind: Any = None) -> _Part:
    """Raises here if the hub would refuse it, and with it all else of this node."""
    msgspec.msgpack.decode(encode(part), type=kind or type(part))
    return part


def encode_batch(batch: Batch) -> bytes:
    """A value that MessagePack cannot hold, as from a spoiled segment, becomes null."""
    try:
        return encode(batch)
    except (OverflowError, UnicodeEncodeError):
        for rows in [*batch.appended.values(), *batch.latest.values()]:
            rows.values = {name: list(map(_or_null, each)) for name, each in rows.values.items()}
        batch.replies = [reply for reply in batch.replies if _or_null(reply) is not None]
        return encode(batch)


def _or_null(value: object) -> object:
    try:
        encode(value)
    except (OverflowError, UnicodeEncodeError):
        return None
    return value
