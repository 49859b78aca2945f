"""What the processes that read the recording tell `mpiscope run`, each as one line of JSON."""

import msgspec


class HangText(msgspec.Struct, frozen=True, tag=True):
    """Words for the user's terminal."""

    text: str


class CertainHang(msgspec.Struct, frozen=True, tag=True):
    """The hang that was just described is certain."""


class FaultText(msgspec.Struct, frozen=True, tag=True):
    """A finding other than a hang. Its `text` changes as it goes on, and it may gain `lines`."""

    generation: int
    kind: str
    lines: frozenset[str]
    text: str
    is_error: bool


class Outcome(msgspec.Struct, frozen=True):
    """Of a finished job: each rank's host, or None if it was never seen; and the faults, or None if
    they could not be worked out."""

    hosts: dict[int, str | None]
    faults: list[FaultText] | None
    # A few lines for the end of a batch job's log.
    summary: list[str] = []


HangReport = HangText | CertainHang | FaultText

decode = msgspec.json.Decoder(HangReport).decode


def encode(message: HangReport) -> bytes:
    return msgspec.json.encode(message) + b"\n"
