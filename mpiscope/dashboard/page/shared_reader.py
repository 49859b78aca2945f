"""Reads the recording for all pages: it paces their refreshes, and computes each result once."""

import asyncio
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope.recording import directory
from mpiscope.recording.reader import Reader
from mpiscope.recording.snapshot import Snapshot

T = TypeVar("T")

# A finished recording never gets a new version, and each zoom adds a result.
_MOST_CACHED = 24
# A busy run's next commit is due within the first, and is polled for quickly until then.
_COMMIT_DUE_S, _QUICK_POLL_S, _SLOW_POLL_S = 0.5, 0.012, 0.05
# A round begins after this long even without a commit, since a writer's death commits nothing.
_COMMIT_TIMEOUT_S = 2.0
# Rounds are spaced to take the first share of a core. Once that puts them a second apart, they
# may take the second share.
_CORE_SHARE, _CROWDED_CORE_SHARE = 0.1, 0.25
# Less than a browser waits before it repeats its request.
_LONGEST_ROUND_S = 4.0
# Requests that come within this time of a snapshot share it.
_SNAPSHOT_REUSE_S = 0.05


def round_s(cost_s: float) -> float:
    """How far apart rounds of refreshes begin, given the CPU time of one."""
    return min(cost_s / _CORE_SHARE, max(1.0, cost_s / _CROWDED_CORE_SHARE), _LONGEST_ROUND_S)


def poll_delay_s(waited_s: float) -> float | None:
    """How long until the next look for a commit, or None once a round must begin without one."""
    if waited_s > _COMMIT_TIMEOUT_S:
        return None
    return _QUICK_POLL_S if waited_s < _COMMIT_DUE_S else _SLOW_POLL_S


class SharedReader:
    """A recording's newest snapshot, and the results computed from it off the event loop.

    All pages refresh together, in rounds, so that pages which show the same share the work.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        # With one thread, a second page's request waits, and then finds the first one's result.
        self._worker = ThreadPoolExecutor(1, "reader")
        self._cache = functools.lru_cache(_MOST_CACHED)(lambda f, *args: f(self._latest, *args))
        self._latest = reader.snapshot()
        self._snapshot_at = -math.inf
        self._next_round: asyncio.Task[None] | None = None
        self._round_at, self._cpu_s = -math.inf, time.process_time()
        self._costs_s = deque([0.0], maxlen=3)
        self._commit: Hashable = None

    async def next_round(self) -> None:
        """Waits until there is a new commit, and CPU time to spare for showing it."""
        if self._next_round is None or self._next_round.done():
            self._next_round = asyncio.create_task(self._await_round())
        await asyncio.shield(self._next_round)

    async def _await_round(self) -> None:
        if self._latest.live:
            directory.note_viewer(self._reader.path)
        # The cheapest of the last rounds counts, so that one page's loading holds up no other.
        await asyncio.sleep(max(self._round_at + round_s(min(self._costs_s)) - time.monotonic(), 0))
        while (commit := self._reader.commit_stamp()) == self._commit:
            if (delay_s := poll_delay_s(time.monotonic() - self._round_at)) is None:
                break
            await asyncio.sleep(delay_s)
        cpu_s = time.process_time()
        self._costs_s.append(cpu_s - self._cpu_s)
        self._round_at, self._cpu_s, self._commit = time.monotonic(), cpu_s, commit
        self._snapshot_at = -math.inf

    async def await_end(self, timeout_s: float) -> None:
        """Waits until the recording is finished, or time is up. `run` then sees it as it is."""
        deadline = time.monotonic() + timeout_s
        with survive("waiting for the recording's end", Error):
            while time.monotonic() < deadline and await self.run(lambda now: now.live):
                await asyncio.sleep(_SLOW_POLL_S)
        await asyncio.sleep(_SNAPSHOT_REUSE_S)

    async def run(self, work: Callable[[Snapshot], T]) -> T:
        """Calls `work` with the newest snapshot, on the worker thread."""
        now = time.monotonic()
        return await asyncio.wrap_future(self._worker.submit(lambda: work(self._snapshot(now))))

    def cached(self, function: Callable[..., T], *args: Hashable) -> T:
        """`function(snapshot, *args)`, the same object until the next commit. Only within `run`."""
        return cast(T, self._cache(function, *args))

    def _snapshot(self, requested_at: float) -> Snapshot:
        if requested_at > self._snapshot_at + _SNAPSHOT_REUSE_S:
            snapshot = self._reader.snapshot()
            if snapshot.version != self._latest.version:
                self._cache.cache_clear()
            self._latest, self._snapshot_at = snapshot, time.monotonic()
        return self._latest
