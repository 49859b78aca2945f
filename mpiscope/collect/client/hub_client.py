"""Sends requests to a run's hub, from any thread or process of the user on its node."""

from collections.abc import Callable, Mapping
from typing import Any

import zmq

from mpiscope._errors import Error
from mpiscope._log import hint, survive
from mpiscope.protocol import client_hub, wire

# On top of the time that the hub is told to wait for others.
_MARGIN_S = 5.0


class NoAnswerError(Error):
    """The hub has died or is stopped."""


class HubClient:
    def __init__(self, address: str, hub_may_answer: Callable[[], bool] = lambda: True) -> None:
        self._address = address
        self._hub_may_answer = hub_may_answer

    def ask(self, message: client_hub.Request, timeout_s: float = 0.0) -> client_hub.Response:
        # A socket for each request, so that neither threads nor late responses get mixed up.
        socket: zmq.Socket[bytes]
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.setsockopt(zmq.LINGER, 0)
            socket.setsockopt(zmq.RECONNECT_IVL, 10)
            socket.connect(self._address)
            socket.send(wire.encode(message))
            for _ in range(round((timeout_s + _MARGIN_S) * 10)):
                if socket.poll(100):
                    return client_hub.decode_response(socket.recv())
                if not self._hub_may_answer():
                    break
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
