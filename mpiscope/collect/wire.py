"""The messages between relays, the hub and those who control a run. All are MessagePack."""

from typing import Any

import msgspec

# In an array of times, there is no null.
NO_TIME = -(2**63)


class Column(msgspec.Struct, array_like=True):
    dtype: str
    data: memoryview


class Rows(msgspec.Struct):
    """Part of a table: many numbers by column, or a few of anything by row.

    In columns, -1 stands for a null peer, tag, waiter or function, and 0 for a null comm, ordinal
    or request. A site, context or comm has the number that its relay gave it.
    """

    columns: dict[str, Column] = {}
    rows: list[dict[str, Any]] = []


class Site(msgspec.Struct, frozen=True):
    file: str | None
    line: int | None
    caller: str | None
    code: str | None


class Comm(msgspec.Struct):
    """The first or a later word on a communicator. Members are runs of first, count and step."""

    number: int
    generation: int
    key: int
    name: str | None = None
    parent: int = 0
    pset: str | None = None
    session: int | None = None
    made_by: str | None = None
    members: list[tuple[int, int, int]] = []
    remote: list[tuple[int, int, int]] | None = None
    verified: bool = True


class Reply(msgspec.Struct, frozen=True):
    value: Any = None
    error: str | None = None


class Batch(msgspec.Struct, tag=True):
    """What a relay has read since its last batch. New sites and contexts take the next numbers."""

    now_ns: int = 0
    # False if only the rings were read, because they were filling.
    whole: bool = True
    sites: list[Site] = []
    contexts: list[list[str]] = []
    comms: list[Comm] = []
    appended: dict[str, Rows] = {}
    latest: dict[str, Rows] = {}
    info: dict[str, Any] = {}
    # Request, rank and reply.
    replies: list[tuple[int, int, Reply]] = []
    flushed: list[int] = []
    last: bool = False


class Sync(msgspec.Struct, tag=True):
    timeout_s: float
    request: int = 0


class Command(msgspec.Struct, tag=True):
    name: str
    args: dict[str, Any]
    ranks: list[int] | None
    timeout_s: float
    request: int = 0
    generation: int = 0


class Update(msgspec.Struct, tag=True):
    """From the run's owner. `sources` has a label and a text for each file name."""

    info: dict[str, Any] = {}
    sources: dict[str, tuple[str, str]] = {}
    generation: int | None = None


class ExpectEnd(msgspec.Struct, tag=True):
    """The engines are about to be stopped, so one that goes while idle has not died."""


class Stop(msgspec.Struct, tag=True):
    """Read everything once more, and end. The hub waits so long for a relay that is silent."""

    patience_s: float = 0.0


class Done(msgspec.Struct, tag=True):
    """The hub has a relay's last batch. ZeroMQ drops what is unread when its sender hangs up."""


class Answer(msgspec.Struct):
    silent: list[int] = []
    replies: dict[int, Reply] = {}


ToHub = Batch | Sync | Command | Update | ExpectEnd | Stop
ToRelay = Sync | Command | ExpectEnd | Stop | Done

encode = msgspec.msgpack.Encoder(enc_hook=str).encode
decode_at_hub = msgspec.msgpack.Decoder(ToHub).decode
decode_at_relay = msgspec.msgpack.Decoder(ToRelay).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
fields = msgspec.structs.asdict
