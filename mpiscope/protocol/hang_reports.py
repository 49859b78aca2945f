"""What the process that looks for hangs tells `mpiscope run`, each as one line of JSON."""

import msgspec


class HangText(msgspec.Struct, frozen=True, tag=True):
    """Words for the user's terminal."""

    text: str


class CertainHang(msgspec.Struct, frozen=True, tag=True):
    """The hang that was just described is certain."""


HangReport = HangText | CertainHang

decode = msgspec.json.Decoder(HangReport).decode


def encode(message: HangReport) -> bytes:
    return msgspec.json.encode(message) + b"\n"
