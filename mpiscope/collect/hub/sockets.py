"""The hub's sockets. Who may say what follows from the one by which a message comes."""

import contextlib
import hmac
from dataclasses import dataclass

import zmq
from zmq.utils import z85

from mpiscope.protocol import wire

_HANDSHAKE_MS = 10_000


@dataclass(frozen=True)
class Route:
    """The way back to whoever has sent a message."""

    port: zmq.Socket[bytes]
    identity: bytes

    def send(self, message: object) -> bool:
        """False if the connection is known to be gone."""
        try:
            self.port.send_multipart([self.identity, wire.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True


@dataclass(frozen=True)
class Message:
    route: Route
    from_owner: bool
    frames: list[memoryview]


class Ports:
    """The owner's and the local relay's lie in a directory that is the user's alone."""

    def __init__(self, control_address: str, relay_address: str) -> None:
        self._poller = zmq.Poller()
        self._ports: list[zmq.Socket[bytes]] = []
        self._control = self._router()
        self._control.bind(control_address)
        self._router().bind(relay_address)
        self._doorman: zmq.Socket[bytes] | None = None
        self._relay_key = b""

    def open_to_network(self, listener: int, number: int, secret_key: str, relay_key: str) -> None:
        """Admit relays that hold the secret half of `relay_key`, and nobody else."""
        self._relay_key = z85.decode(relay_key.encode())
        # ZeroMQ asks here about each client. If nothing were bound, it would let them all in.
        self._doorman = zmq.Context.instance().socket(zmq.REP)
        self._doorman.bind("inproc://zeromq.zap.01")
        self._poller.register(self._doorman, zmq.POLLIN)
        port = self._router()
        port.setsockopt(zmq.CURVE_SERVER, 1)
        port.setsockopt_string(zmq.CURVE_SECRETKEY, secret_key)
        port.setsockopt_string(zmq.ZAP_DOMAIN, "relays")
        port.setsockopt(zmq.HANDSHAKE_IVL, _HANDSHAKE_MS)
        port.setsockopt(zmq.TCP_KEEPALIVE, 1)
        port.setsockopt(zmq.USE_FD, listener)
        port.bind(f"tcp://*:{number}")

    def _router(self) -> zmq.Socket[bytes]:
        port: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        port.setsockopt(zmq.MAXMSGSIZE, wire.LONGEST_FRAME)
        port.setsockopt(zmq.RCVHWM, 2 * wire.WINDOW)
        port.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._poller.register(port, zmq.POLLIN)
        self._ports.append(port)
        return port

    def receive(self, timeout_s: float) -> list[Message]:
        """At most one message from each port."""
        messages = []
        for port, _ in self._poller.poll(int(timeout_s * 1000 + 0.999)):
            if port not in self._ports:
                self._answer_door(port)
                continue
            with contextlib.suppress(zmq.Again):
                identity, *frames = port.recv_multipart(zmq.NOBLOCK, copy=False)
                buffers = [frame.buffer for frame in frames]
                messages.append(
                    Message(Route(port, identity.bytes), port is self._control, buffers)
                )
        return messages

    def _answer_door(self, doorman: zmq.Socket[bytes]) -> None:
        version, request, _, _, _, mechanism, *keys = doorman.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(b"".join(keys), self._relay_key)
        doorman.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    def close(self) -> None:
        for port in [*self._ports, *filter(None, [self._doorman])]:
            port.close(linger=1000)
        zmq.Context.instance().term()
