"""The messages between the dashboard's process and the process that owns it."""

import msgspec

# After SIGTERM, the process may take this long over a last refresh of the pages that are open.
LAST_REFRESH_S = 10


class Settings(msgspec.Struct, frozen=True):
    """From the owner, once, on the process's standard input."""

    recording: str
    listen_address: str
    # The secret with which the path of every request must begin.
    token: str
    # None where pages may not change the job.
    hub_address: str | None
    # Whether the owner acts on a `RestartRequest`.
    can_restart: bool
    # Whether it acts on a `TuneRequest`.
    can_tune: bool = False


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The server accepts connections."""

    port: int
    # The SHA-256 of its certificate, or empty if it serves plain HTTP.
    fingerprint: str


class RestartRequest(msgspec.Struct, frozen=True, tag=True):
    """A user has pressed Restart on the banner of this generation's hang."""

    generation: int


class TuneRequest(msgspec.Struct, frozen=True, tag=True):
    """A user has agreed to have this cell tuned or, with None, has pressed Stop."""

    cell: str | None


# Each is one line of JSON on the process's standard output.
ToOwner = Ready | RestartRequest | TuneRequest


def encode(message: ToOwner) -> str:
    return msgspec.json.encode(message).decode()


def decode(line: bytes) -> ToOwner:
    message: ToOwner = msgspec.json.decode(line, type=ToOwner)
    return message
