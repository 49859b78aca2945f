"""The hub's sockets. The one on which a message comes tells a client from a relay."""

import hmac
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import zmq
from zmq.utils import z85

from mpiscope._log import log, survive
from mpiscope.protocol import relay_hub, wire

_HANDSHAKE_MS = 10_000
_MOST_HELD = 256


class Route(Protocol):
    """The way back to whoever has sent a message."""

    def send(self, message: object) -> bool:
        """False if the connection is known to be gone."""


class HeldRoute:
    """Keeps the latest messages for a relay that has yet to call a restarted hub."""

    def __init__(self) -> None:
        self.messages: deque[object] = deque(maxlen=_MOST_HELD)

    def send(self, message: object) -> bool:
        self.messages.append(message)
        return True


@dataclass(frozen=True)
class _SocketRoute:
    router: zmq.Socket[bytes]
    identity: bytes

    def send(self, message: object) -> bool:
        try:
            self.router.send_multipart([self.identity, wire.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            log.debug("Cannot send a %s: %s", type(message).__name__, error)
            return error.errno == zmq.EAGAIN
        return True


class Incoming(NamedTuple):
    route: Route
    from_client: bool
    frames: Sequence[bytes | memoryview]


class HubSockets:
    """Those for clients and for local relays lie in a directory that is the user's alone.

    The run's owner listens on them all, so that callers wait while a hub starts. Those two come
    as a descriptor and a path.
    """

    def __init__(self, for_clients: tuple[int, str], for_relays: tuple[int, str]) -> None:
        self._poller = zmq.Poller()
        self._routers: list[zmq.Socket[bytes]] = []
        self._for_clients = self._router()
        for router, (server, path) in (
            (self._for_clients, for_clients),
            (self._router(), for_relays),
        ):
            router.setsockopt(zmq.USE_FD, server)
            router.bind(f"ipc://{path}")
        self._authenticator: zmq.Socket[bytes] | None = None
        self._relay_key = b""

    def open_to_network(self, server: int, port: int, secret_key: str, relay_key: str) -> None:
        """Admit relays that hold the secret half of `relay_key`, and nobody else."""
        self._relay_key = z85.decode(relay_key.encode())
        # ZeroMQ asks here about each client. If nothing were bound, it would let them all in.
        self._authenticator = zmq.Context.instance().socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._poller.register(self._authenticator, zmq.POLLIN)
        router = self._router()
        router.setsockopt(zmq.CURVE_SERVER, 1)
        router.setsockopt_string(zmq.CURVE_SECRETKEY, secret_key)
        router.setsockopt_string(zmq.ZAP_DOMAIN, "relays")
        router.setsockopt(zmq.HANDSHAKE_IVL, _HANDSHAKE_MS)
        router.setsockopt(zmq.TCP_KEEPALIVE, 1)
        router.setsockopt(zmq.USE_FD, server)
        router.bind(f"tcp://*:{port}")

    def _router(self) -> zmq.Socket[bytes]:
        router: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        router.setsockopt(zmq.MAXMSGSIZE, wire.LONGEST_FRAME)
        router.setsockopt(zmq.RCVHWM, 2 * relay_hub.WINDOW)
        router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._poller.register(router, zmq.POLLIN)
        self._routers.append(router)
        return router

    def receive(self, timeout_s: float) -> list[Incoming]:
        """At most one message from each router."""
        messages = []
        for router, _ in self._poller.poll(math.ceil(timeout_s * 1000)):
            if router not in self._routers:
                self._authenticate(router)
                continue
            with survive("receiving a message", zmq.Again):
                identity, *frames = router.recv_multipart(zmq.NOBLOCK, copy=False)
                buffers = [frame.buffer for frame in frames]
                route = _SocketRoute(router, identity.bytes)
                messages.append(Incoming(route, router is self._for_clients, buffers))
        return messages

    def _authenticate(self, authenticator: zmq.Socket[bytes]) -> None:
        version, request, _, _, _, mechanism, *keys = authenticator.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(b"".join(keys), self._relay_key)
        authenticator.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def close(self) -> None:
        for router in [*self._routers, *filter(None, [self._authenticator])]:
            router.close(linger=1000)
        zmq.Context.instance().term()
