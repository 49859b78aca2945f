"""The frame that shows the dashboard in a notebook's cell.

Only the browser can tell whether it reaches the server directly or through Jupyter's proxy, so
`static/frame.js` chooses the address.
"""

import socket
from urllib.parse import urlsplit

from markupsafe import Markup

from mpiscope.dashboard import static

_FRAME = Markup(static.read("frame.html"))
_CONNECT = static.read("frame.js")


def frame_html(url: str) -> str:
    port = urlsplit(url).port
    forward = f"ssh -L {port}:127.0.0.1:{port} {socket.gethostname()}"
    return str(_FRAME.format(url=url, forward=forward, connect=_CONNECT))
