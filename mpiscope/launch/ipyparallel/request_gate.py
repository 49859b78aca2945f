"""Holds back a client's requests while its engines are being replaced."""

import threading
from collections.abc import Callable
from typing import Any


class RequestGate:
    """Until closed, calls `wait` before the client chooses the engines for a request.

    Waiting any later would send the request to the old engines, or to some of the new ones.
    """

    def __init__(self, client: Any, wait: Callable[[], None]) -> None:
        self._client, self._wait = client, wait
        self._choose = client._build_targets
        client._build_targets = self._wait_and_choose

    def close(self) -> None:
        del self._client._build_targets

    def _wait_and_choose(self, targets: Any) -> Any:
        # That thread runs the callbacks of results, and a restart cannot end without it.
        if threading.current_thread() is not self._client._io_thread:
            self._wait()
        return self._choose(targets)
