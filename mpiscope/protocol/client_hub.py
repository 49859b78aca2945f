"""What a client asks of the hub, and the hub's response to each request."""

from typing import Annotated, Any

import msgspec

from mpiscope.protocol.wire import Int31

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Sync(msgspec.Struct, tag=True):
    """Commit all that has happened so far. The hub fills in `id` for the relays."""

    timeout_s: _Seconds
    id: int = 0


class RunCommand(msgspec.Struct, tag=True):
    """Pass a command to the agents of `ranks`, or of all. The hub fills in the last three."""

    name: str
    args: dict[str, Any]
    ranks: list[int] | None
    timeout_s: _Seconds
    id: int = 0
    generation: int = 0
    # A command that a broken link has held up for longer is not carried out.
    until_ns: int = 0


class Update(msgspec.Struct, tag=True):
    """What only the client knows of the run. `sources` has a label and a text by file name."""

    info: dict[str, Any] = {}
    sources: dict[str, tuple[str, str]] = {}
    generation: Int31 | None = None


class ExpectEnd(msgspec.Struct, tag=True):
    """The engines are about to be stopped, so one that goes while idle has not died."""


class Stop(msgspec.Struct, tag=True):
    """Read everything once more, and end. The hub waits `timeout_s` for a relay that is silent."""

    timeout_s: _Seconds = 0.0
    # The prestarted relay still runs, so the hub must wait for it even if it has yet to ping.
    await_prestarted: bool = False


class Reply(msgspec.Struct, frozen=True):
    """The outcome of a command on one rank."""

    value: Any = None
    error: str | None = None


class Response(msgspec.Struct):
    # To a Sync: the ranks whose latest calls may be missing, and those that no relay has reported.
    silent: list[int] = []
    unseen: list[int] = []
    # To a RunCommand, by rank.
    replies: dict[int, Reply] = {}


# The requests that the hub passes on to the relays.
Forwarded = Sync | RunCommand | ExpectEnd | Stop
Request = Forwarded | Update

decode_request = msgspec.msgpack.Decoder(Request).decode
decode_response = msgspec.msgpack.Decoder(Response).decode
