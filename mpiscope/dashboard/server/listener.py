"""Lets a request reach the dashboard only if its path begins with the token.

A token in the path needs no cookie, which browsers withhold from a frame of another origin, and
every relative address on the page carries it: scripts, fonts and the websocket.
"""

import hmac
import socket
import sys
from typing import Any

from tornado import httpserver, httputil, netutil, routing, web

from mpiscope.dashboard.server.address import LOOPBACK, host_in_links
from mpiscope.protocol.dashboard import Ready

_HEADERS = {
    # The browser itself then refuses anything from another server.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# No route takes a body, and one is held in memory before its request is refused.
_LARGEST_BODY_BYTES = 4096
_IDLE_S = 60


def listen(
    token: str, application: web.Application, address: str
) -> tuple[httpserver.HTTPServer, Ready]:
    """Listens on a free port of `address`, with TLS unless that is `LOOPBACK`."""
    tls, fingerprint = None, ""
    if address != LOOPBACK:
        from mpiscope.dashboard.server.certificate import self_signed

        tls, fingerprint = self_signed(host_in_links(address))
    server = httpserver.HTTPServer(
        _TokenRouter(token, application),
        ssl_options=tls,
        max_body_size=_LARGEST_BODY_BYTES,
        idle_connection_timeout=_IDLE_S,
        body_timeout=_IDLE_S,
    )
    [listener] = netutil.bind_sockets(0, address, socket.AF_INET)
    server.add_socket(listener)
    return server, Ready(listener.getsockname()[1], fingerprint)


class _TokenRouter(routing.Router):
    """Hands `/TOKEN/rest` to `application` as `/rest`, and refuses everything else."""

    def __init__(self, token: str, application: web.Application) -> None:
        self._token = token.encode()
        self._application = application
        application.add_transform(_AddHeaders)

    def find_handler(
        self, request: httputil.HTTPServerRequest, **kwargs: Any
    ) -> httputil.HTTPMessageDelegate:
        token, slash, rest = request.path.removeprefix("/").partition("/")
        if not hmac.compare_digest(token.encode(), self._token):
            return self._application.get_handler_delegate(request, _Forbidden)
        if not slash:
            return self._application.get_handler_delegate(
                request, web.RedirectHandler, {"url": f"{token}/", "permanent": False}
            )
        # Panel imports whichever module such a path names, and a viewer must not run code.
        if rest.startswith("components/") and rest.split("/")[1] not in sys.modules:
            return self._application.get_handler_delegate(
                request, web.ErrorHandler, {"status_code": 404}
            )
        request.path = f"/{rest}"
        request.uri = f"{request.path}?{request.query}" if request.query else request.path
        return self._application.find_handler(request, **kwargs)


class _Forbidden(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish("This address lacks the dashboard's token. Use all of the one mpiscope gave.\n")


class _AddHeaders(web.OutputTransform):
    def transform_first_chunk(
        self, status_code: int, headers: httputil.HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, httputil.HTTPHeaders, bytes]:
        headers.update(_HEADERS)
        return status_code, headers, chunk
