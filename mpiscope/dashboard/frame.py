"""The dashboard in a notebook's cell. Only the browser can tell which way to it is open."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

from markupsafe import Markup

_FRAME = Markup((Path(__file__).parent / "static" / "frame.html").read_text(encoding="utf-8"))
_CONNECT = (Path(__file__).parent / "static" / "frame.js").read_text(encoding="utf-8")


def frame(url: str) -> str:
    port = urlsplit(url).port
    forward = f"ssh -L {port}:127.0.0.1:{port} {socket.gethostname()}"
    return str(_FRAME.format(url=url, forward=forward, connect=_CONNECT))
