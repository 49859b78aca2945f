"""Computes what the pages ask for, once for all of them, away from the server's event loop."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mpiscope.recording.reader import Reader
from mpiscope.recording.snapshot import Snapshot

T = TypeVar("T")

# A finished recording has one version for good, and each zoom adds an answer.
_KEPT_ANSWERS = 24
# How often to look for a commit: while a busy run's next one is due, and after that.
_SOON_S, _QUICK_LOOK_S, _SLOW_LOOK_S = 0.5, 0.012, 0.05
# Without a commit a page is still answered, since a writer's death commits nothing.
_QUIET_S = 2.0
# Rounds of refreshes are spaced to take this share of a core. Once that makes them a second apart
# they may take the second share. The browser's patience bounds the wait.
_CORE_SHARE, _CROWDED_CORE_SHARE = 0.1, 0.25
_LONGEST_ROUND_S = 4.0
# Questions that come this close together are answered from one snapshot.
_TOGETHER_S = 0.05


def round_s(cost_s: float) -> float:
    """How far apart rounds of refreshes begin, given the CPU time of one."""
    return min(cost_s / _CORE_SHARE, max(1.0, cost_s / _CROWDED_CORE_SHARE), _LONGEST_ROUND_S)


class Feed:
    """The newest snapshot of a recording, and the answers computed from it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # With one thread, a second page's question waits for the first one's answer.
        self._worker = ThreadPoolExecutor(1, "feed")
        self._answers: dict[Hashable, Any] = {}
        self._latest = reader.snapshot()
        self._taken = -math.inf
        self._round: asyncio.Task[None] | None = None
        self._began, self._cpu_s = -math.inf, time.process_time()
        self._costs_s = deque([0.0], maxlen=3)
        self._mark: Hashable = None

    async def news(self) -> None:
        """Wait for the next round: a new commit, and CPU to spare. All pages share the rounds."""
        if self._round is None or self._round.done():
            self._round = asyncio.create_task(self._await_round())
        await asyncio.shield(self._round)

    async def _await_round(self) -> None:
        # The least of the last rounds, so that one page's loading holds up nobody.
        await asyncio.sleep(max(self._began + round_s(min(self._costs_s)) - time.monotonic(), 0))
        while (mark := self._reader.commit_stamp()) == self._mark:
            if (waited_s := time.monotonic() - self._began) > _QUIET_S:
                break
            await asyncio.sleep(_QUICK_LOOK_S if waited_s < _SOON_S else _SLOW_LOOK_S)
        cpu_s = time.process_time()
        self._costs_s.append(cpu_s - self._cpu_s)
        self._began, self._cpu_s, self._mark = time.monotonic(), cpu_s, mark
        self._taken = -math.inf

    async def run(self, work: Callable[[Snapshot], T]) -> T:
        """Call `work` on the newest snapshot. It may call `once`."""
        asked = time.monotonic()
        return await asyncio.wrap_future(self._worker.submit(lambda: work(self._snapshot(asked))))

    def once(self, function: Callable[..., T], snapshot: Snapshot, *args: Hashable) -> T:
        """`function(snapshot, *args)`. Asking again gives the very same object."""
        key = (function, args)
        answer: T = self._answers.pop(key) if key in self._answers else function(snapshot, *args)
        self._answers[key] = answer
        if len(self._answers) > _KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return answer

    def _snapshot(self, asked: float) -> Snapshot:
        if asked > self._taken + _TOGETHER_S:
            snapshot = self._reader.snapshot()
            if snapshot.version != self._latest.version:
                self._answers.clear()
            self._latest, self._taken = snapshot, time.monotonic()
        return self._latest
