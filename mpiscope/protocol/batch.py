"""A batch: what a relay has read from its ranks, on its way to the hub."""

from typing import Annotated, Any, Literal

import msgspec

from mpiscope._log import survive
from mpiscope.protocol import wire
from mpiscope.protocol.client_hub import Reply
from mpiscope.protocol.wire import Int31, Int63, Name, Rank, RankCount, RankRange

NO_TIME = -(2**63)
# What stands for null in each column that may hold one, since an array cannot.
NULLS = {
    **dict.fromkeys(("peer", "tag", "waiter", "function"), -1),
    **dict.fromkeys(("comm", "ordinal", "request"), 0),
    **dict.fromkeys(("total_ns", "max_ns", "posted_ns", "polled_ns"), NO_TIME),
}

# The values of cvars, by name.
CvarValues = dict[str, str | None]
# The columns of `records` that have a relay's own numbers.
NumberedColumn = Literal["site", "context", "comm"]
# The id of a command, a rank, and its reply.
RankReply = tuple[int, int, Reply]


class PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    data: memoryview


class PackedRows(msgspec.Struct, omit_defaults=True):
    """Part of a table, by column: many rows as `arrays`, or a few as `lists`.

    In records, an array of one value stands for all rows. A column that `lists` lacks is null or,
    if `is_delta`, as last sent. A site, path, context or comm has its relay's number.
    """

    arrays: dict[str, PackedArray] = {}
    lists: dict[str, list[Any]] = {}
    is_delta: bool = False


class SiteDefinition(msgspec.Struct, frozen=True):
    file: str | None
    line: Int31 | None
    caller: str | None
    code: str | None
    library: str | None = None
    path: Int31 = 0
    method: str | None = None


class Frame(msgspec.Struct, frozen=True):
    """A line in a call path. `library` is None in the user's own code."""

    function: str | None
    file: str | None
    line: Int31 | None
    code: str | None = None
    library: str | None = None
    native: bool = False


class PathDefinition(msgspec.Struct, frozen=True):
    parent: Int31
    frame: Frame


class CommDefinition(msgspec.Struct):
    """A communicator. It is sent again if it gets a name or edges, is freed or is unverified."""

    number: Int31
    generation: Int31
    key: int
    name: str | None = None
    parent: Int31 = 0
    pset: str | None = None
    session: Int63 | None = None
    made_by: str | None = None
    members: list[RankRange] = []
    remote: list[RankRange] | None = None
    verified: bool = True
    # Pairs of a rank and a neighbor in its topology. Each is sent once.
    edges: list[tuple[Int31, Int31]] = []
    freed: bool = False

    def __post_init__(self) -> None:
        _check_size([*self.members, *(self.remote or ())])


def _check_size(members: list[RankRange]) -> None:
    if sum(count for _, count, _ in members) > wire.MOST_RANKS:
        raise ValueError("a group has too many members")


class CvarReading(msgspec.Struct, array_like=True):
    """A rank has read the values of one of its relay's lists, but for the `changes`."""

    generation: Int31
    rank: Rank
    time_ns: int
    cvar_list: Annotated[int, msgspec.Meta(ge=1)]
    changes: CvarValues


class WrittenRecords(msgspec.Struct):
    """A chunk that the relay has written itself, which counts from 1, with its `coverage`."""

    count: Int31
    rows: Int31
    bytes: Int31
    crc32: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    start_ns: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    end_ns: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    errors: Int31
    # Unlike any other rows, these have the recording's numbers.
    coverage: PackedRows


class StreamReport(msgspec.Struct, frozen=True, array_like=True):
    """How many records a node's ranks have made in the last round, streamed or not."""

    records_per_s: Int31 = 0
    # They are enough for files of their own.
    wants_to_write: bool = False
    # The relay has made its trial file in the recording's directory.
    made_trial: bool = False


class LibraryInfo(msgspec.Struct):
    mpi: str
    abi: str
    size: RankCount


class Batch(msgspec.Struct, omit_defaults=True):
    """What a relay has read since its last batch. New definitions take the next numbers."""

    now_ns: Int63 = 0
    # It ends a full round. False if more follow, or if only the rings were read.
    full: bool = True
    paths: list[PathDefinition] = []
    sites: list[SiteDefinition] = []
    # The name and the text of each of the user's files and cells that these are the first to name.
    sources: list[tuple[str, str]] = []
    contexts: list[list[str]] = []
    comms: list[CommDefinition] = []
    # By generation and key, how many more of a communicator's members have freed it.
    comm_frees: list[tuple[int, int, RankCount]] = []
    # The relay has taken over a rank, so its definitions may be of any age.
    resumed: bool = False
    member_lists: list[list[RankRange]] = []
    cvar_lists: list[CvarValues] = []
    cvar_readings: list[CvarReading] = []
    # By table: rows to add, and rows that replace the relay's part of a table of the present.
    appended: dict[str, PackedRows] = {}
    latest: dict[str, PackedRows] = {}
    written: WrittenRecords | None = None
    # A relay that writes chunks knows the recording's numbers for its own up to these.
    known_numbers: dict[NumberedColumn, Int31] = {}
    stream: StreamReport = StreamReport()
    library: LibraryInfo | None = None
    # For each segment, how far it has now been read. The hub only keeps it for the next relay.
    positions: dict[Name, bytes] = {}
    replies: list[RankReply] = []
    # The ids of the Sync requests that came before this round began.
    synced: list[int] = []
    # For the hub to print.
    warnings: list[str] = []
    # The relay has nothing more to send, unless another rank comes.
    last: bool = False

    def __post_init__(self) -> None:
        for members in self.member_lists:
            _check_size(members)


decode_batch = msgspec.msgpack.Decoder(Batch).decode


def encode_batch(batch: Batch) -> bytes:
    """A value that MessagePack cannot hold, as from a spoiled segment, becomes null."""
    try:
        return wire.encode(batch)
    except (OverflowError, UnicodeEncodeError):
        for rows in [*batch.appended.values(), *batch.latest.values()]:
            rows.lists = {name: list(map(_or_null, each)) for name, each in rows.lists.items()}
        batch.replies = [reply for reply in batch.replies if _or_null(reply) is not None]
        return wire.encode(batch)


def _or_null(value: object) -> object:
    with survive("encoding a value of a batch", OverflowError, UnicodeEncodeError):
        wire.encode(value)
        return value
    return None
