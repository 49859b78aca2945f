"""The dashboard's process: one web server, for one recording."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
import weakref
from collections.abc import Iterable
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
from mpiscope._log import log
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.dashboard.page.page import Page
from mpiscope.dashboard.page.shared_reader import SharedReader
from mpiscope.dashboard.server.listener import listen
from mpiscope.protocol.dashboard import (
    LAST_REFRESH_S,
    RestartRequest,
    Settings,
    ToOwner,
    TuneRequest,
    encode,
)
from mpiscope.recording.reader import Reader

_OWNER_CHECK_S = 1
# How long the hub may take to finish the recording after its owner's death.
_ORPHANED_RUN_S = 30
# A browser sends only clicks, ranges and typed text.
_LARGEST_MESSAGE_BYTES = 2**20


async def serve(reader: SharedReader, settings: Settings) -> None:
    """Serves pages until SIGTERM or the owner's end, and then gives each its last refresh."""
    pages: weakref.WeakSet[Page] = weakref.WeakSet()
    hub = None if settings.hub_address is None else HubClient(settings.hub_address)

    def request_restart(generation: int) -> None:
        # Only the owner has the engines.
        _send(RestartRequest(generation))

    def request_tuning(cell: str | None) -> None:
        _send(TuneRequest(cell))

    def open_page() -> Any:
        # Returning nothing leaves the document as the page has filled it.
        can_restart = settings.can_restart and _processes.owner_alive()
        tune = request_tuning if settings.can_tune and _processes.owner_alive() else None
        page = Page(reader, hub, request_restart if can_restart else None, tune)
        page.serve()
        pages.add(page)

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
    http, ready = listen(settings.token, application, settings.listen_address)
    BaseServer(ioloop.IOLoop.current(), application, http).start()
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    _send(ready)

    while _processes.owner_alive() and not terminated.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(terminated.wait(), _OWNER_CHECK_S)
    # An owner finishes its recording before it sends SIGTERM.
    await _close_pages(reader, pages, 0 if terminated.is_set() else _ORPHANED_RUN_S)
    # Nothing here needs saving, and a worker may be in the middle of a long query.
    os._exit(0)


async def _close_pages(reader: SharedReader, pages: Iterable[Page], await_end_s: float) -> None:
    if not any(page.is_open for page in pages):
        return
    for page in pages:
        page.withdraw_restart()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(await_end_s + LAST_REFRESH_S):
            await reader.await_end(await_end_s)
            await asyncio.gather(*(page.close() for page in pages if page.is_open))


def _send(message: ToOwner) -> None:
    print(encode(message), flush=True)


def _log_library_errors() -> None:
    """Sends to mpiscope's log what Tornado, Bokeh, Panel and asyncio catch in our callbacks."""
    for logger in map(logging.getLogger, ("", "bokeh", "panel")):
        # This also drops Panel's handler, which writes among our messages on standard output.
        logger.handlers = list(log.handlers)
        logger.propagate = False
        # No warnings: anybody who reaches the port can cause those, and could flood the log.
        logger.setLevel(logging.ERROR)
    # A line of the access log has the request's path, and so perhaps the token.
    logging.getLogger("tornado.access").disabled = True


def main() -> None:
    settings = Settings(**_processes.read_settings())
    # Until there are pages, the default action is the quickest end.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _log_library_errors()
    try:
        reader = SharedReader(Reader(Path(settings.recording)))
        # What the imports made stays, and collecting through it would stall a refresh now and then.
        gc.freeze()
        asyncio.run(serve(reader, settings))
    except Error as error:
        sys.exit(str(error))
    except Exception:
        log.exception("The dashboard's server failed")
        raise


if __name__ == "__main__":
    main()
