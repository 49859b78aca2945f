"""The dashboard's process: one web server, for one recording."""

import asyncio
import gc
import signal
import sys
from pathlib import Path
from typing import Any

from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from bokeh.settings import settings as bokeh_settings
from panel.io.application import build_applications
from panel.io.server import get_static_routes
from tornado import ioloop

from mpiscope import _processes
from mpiscope._errors import Error
from mpiscope.dashboard.page.feed import Feed
from mpiscope.dashboard.page.page import Page
from mpiscope.dashboard.server.listener import listen
from mpiscope.recording.reader import Reader

_OWNER_CHECK_S = 1
# A browser sends only clicks, ranges and typed text.
_LARGEST_MESSAGE_BYTES = 2**20


async def serve(
    feed: Feed, control_address: str | None, token: str, restarts: bool, address: str
) -> None:
    """Print the port and any fingerprint, then serve until SIGTERM or the owner's end."""
    control = None
    if control_address is not None:
        from mpiscope.collect.client.hub_client import HubClient

        control = HubClient(control_address)

    def open_page() -> Any:
        # Returning nothing leaves the document as the page has filled it.
        Page(feed, control, _ask_for_restart if restarts else None).serve()

    # Whatever the user's environment says, scripts come from this server.
    bokeh_settings.resources = "server"
    application = BokehTornado(
        build_applications({"/": open_page}, title="mpiscope"),
        extra_patterns=get_static_routes({}),
        # The token guards the websocket, and a tunnel or a proxy changes the origin.
        extra_websocket_origins=["*"],
        use_index=False,
        websocket_max_message_size_bytes=_LARGEST_MESSAGE_BYTES,
    )
    http, port, fingerprint = listen(token, application, address)
    BaseServer(ioloop.IOLoop.current(), application, http).start()
    print(port, fingerprint, flush=True)

    while _processes.owner_alive():
        await asyncio.sleep(_OWNER_CHECK_S)


def _ask_for_restart(generation: int) -> None:
    """The owner holds the engines, and reads what is printed after the port."""
    print(f"restart {generation}", flush=True)


def main() -> None:
    settings = _processes.read_settings()
    # Nothing here needs saving, so the default action is the quickest end.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        feed = Feed(Reader(Path(settings["path"])))
    except Error as error:
        sys.exit(str(error))
    # What the imports made stays, and looking through it would stall a refresh now and then.
    gc.freeze()
    asyncio.run(
        serve(
            feed,
            settings["control_address"],
            settings["token"],
            settings["restarts"],
            settings["address"],
        )
    )


if __name__ == "__main__":
    main()
