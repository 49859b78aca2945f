"""Sends requests to a run's hub, from any thread or process of the user on its node."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import zmq

from mpiscope._errors import Error
from mpiscope._log import hint, survive
from mpiscope.protocol import client_hub, wire

# On top of the time that the hub is told to wait for others.
_MARGIN_S = 5.0
_POLL_MS = 100


class NoAnswerError(Error):
    """The hub has died or is stopped."""


@contextlib.contextmanager
def _connect(address: str) -> Iterator[tuple[zmq.Socket[bytes], zmq.Socket[bytes]]]:
    """A socket, and one that has a message whenever the first loses its connection.

    Each request has its own, so that neither threads nor late responses get mixed up.
    """
    socket: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RECONNECT_IVL, 10)
        # A hub that is slow to start has not hung up.
        socket.setsockopt(zmq.HANDSHAKE_IVL, 0)
        name = f"inproc://mpiscope-{secrets.token_hex(8)}"
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, name) as monitor:
            try:
                socket.connect(address)
                yield socket, monitor
            finally:
                socket.disable_monitor()


class HubClient:
    def __init__(self, address: str, hub_may_answer: Callable[[], bool] = lambda: True) -> None:
        self._address = address
        self._hub_may_answer = hub_may_answer

    def _margin_s(self) -> float:
        return _MARGIN_S

    def ask(self, message: client_hub.Request, timeout_s: float = 0.0) -> client_hub.Response:
        """If the hub is killed meanwhile, the next is asked again for all but a command."""
        with _connect(self._address) as (socket, disconnections):
            socket.send(data := wire.encode(message))
            waited_s = 0.0
            while waited_s < timeout_s + self._margin_s():
                # Both are asked first, as the hub may respond just before it goes.
                may_answer, hung_up = self._hub_may_answer(), disconnections.poll(0)
                if socket.poll(_POLL_MS):
                    return client_hub.decode_response(socket.recv())
                if not may_answer:
                    break
                if hung_up and isinstance(message, client_hub.RunCommand):
                    raise NoAnswerError(
                        "mpiscope's hub ended before the ranks had answered, so they may or may "
                        "not have done what was asked. Check that before you ask again."
                    )
                if hung_up:
                    disconnections.recv_multipart()
                    socket.send(data)
                waited_s += _POLL_MS / 1000
        raise NoAnswerError(
            "mpiscope's hub does not answer, so nothing more is being recorded. The program is not "
            f"affected, and the recording holds what came before. {hint()}"
        )

    def _tell(self, message: client_hub.Request) -> None:
        """Goes on if the hub is dead, as the program does."""
        with survive(f"sending the hub a {type(message).__name__}", NoAnswerError):
            self.ask(message)

    def update_info(self, info: Mapping[str, Any]) -> None:
        """Adds to the recording's `info()`, and commits."""
        self._tell(client_hub.Update(info=dict(info)))
