"""Asks a run's hub for something, from any process or thread of its owner."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import zmq

from mpiscope._errors import Error
from mpiscope.protocol import wire
from mpiscope.protocol.wire import Reply

__all__ = ["HubClient", "NoAnswerError", "Reply"]

# On top of the time that the hub is told to wait for others.
_HUB_S = 5.0


class NoAnswerError(Error):
    """The hub has died or is stopped."""


class HubClient:
    def __init__(self, address: str, hub_may_answer: Callable[[], bool] = lambda: True) -> None:
        self._address = address
        self._hub_may_answer = hub_may_answer

    def ask(self, message: wire.FromOwner, timeout_s: float = 0.0) -> wire.Answer:
        # A socket for each question, so that neither threads nor late answers get mixed up.
        socket: zmq.Socket[bytes]
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.setsockopt(zmq.LINGER, 0)
            socket.setsockopt(zmq.RECONNECT_IVL, 10)
            socket.connect(self._address)
            socket.send(wire.encode(message))
            for _ in range(round((timeout_s + _HUB_S) * 10)):
                if socket.poll(100):
                    return wire.decode_answer(socket.recv())
                if not self._hub_may_answer():
                    break
        raise NoAnswerError(
            "mpiscope's hub does not answer, so nothing more is being recorded. The program is not "
            "affected, and the recording holds what came before."
        )

    def _tell(self, message: wire.FromOwner) -> None:
        """The program's run does not depend on the hub, so neither does its owner's."""
        with contextlib.suppress(NoAnswerError):
            self.ask(message)

    def update_info(self, info: Mapping[str, Any]) -> None:
        self._tell(wire.Update(info=dict(info)))

    def sync(self, timeout_s: float = 5.0) -> list[int]:
        """Has all that happened so far committed. Gives the ranks of which that is not known."""
        return sorted(set(self.ask(wire.Sync(timeout_s), timeout_s).silent))

    def command(
        self,
        name: str,
        args: Mapping[str, Any],
        ranks: Iterable[int] | None = None,
        timeout_s: float = 10.0,
    ) -> dict[int, Reply]:
        """Has agents carry out a command. What it changed is committed on return."""
        chosen = None if ranks is None else list(ranks)
        return self.ask(wire.Command(name, dict(args), chosen, timeout_s), timeout_s).replies
