"""Computes what the pages ask for, once for all of them, away from the server's event loop."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mpiscope.recording.reader import Reader, Snapshot

T = TypeVar("T")

# A finished recording has one version for good, and each zoom adds an answer.
_KEPT_ANSWERS = 64


class Feed:
    """The newest snapshot of a recording, and the answers computed from it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # With one thread, a second page's question waits for the first one's answer.
        self._worker = ThreadPoolExecutor(1, "feed")
        self._answers: dict[Hashable, Any] = {}
        self._version: int | None = None

    async def run(self, work: Callable[[Snapshot], T]) -> T:
        """Call `work` on the newest snapshot. It may call `once`."""
        return await asyncio.wrap_future(self._worker.submit(lambda: work(self._snapshot())))

    def once(self, function: Callable[..., T], snapshot: Snapshot, *args: Hashable) -> T:
        """`function(snapshot, *args)`. Asking again gives the very same object."""
        key = (function, args)
        answer: T = self._answers.pop(key) if key in self._answers else function(snapshot, *args)
        self._answers[key] = answer
        if len(self._answers) > _KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return answer

    def _snapshot(self) -> Snapshot:
        snapshot = self._reader.snapshot()
        if snapshot.version != self._version:
            self._answers.clear()
            self._version = snapshot.version
        return snapshot
