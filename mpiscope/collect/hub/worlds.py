"""Gives each spawned MPI_COMM_WORLD its ranks in the job, and finds the call that spawned it.

Neither side of a spawn can name the other without sending it a message, which the probe never
does. So a call and a world are linked by what both know, and stay unlinked if that is too little.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mpiscope.protocol.relay_hub import (
    SpawnBegan,
    SpawnQuestion,
    SpawnRanks,
    SpawnReturned,
    WorldPart,
    WorldStarted,
)
from mpiscope.protocol.wire import RankRange

# How long a question waits for the other side of its spawn. By then every relay has reported.
_WAIT_S = 2.0
# While a spawn is known to be under way. Less than the end of a run waits for a relay.
_LONGEST_WAIT_S = 15.0
# What is still unlinked after so long will stay so, and can be taken for nothing newer.
_FORGET_NS = 600 * 10**9


@dataclass(eq=False)
class _World:
    first_rank: int
    size: int
    # How many of its processes belong to the launches that are known so far.
    launched: int = 0
    started: WorldStarted | None = None
    call: "_Call | None" = None


@dataclass(eq=False)
class _Call:
    start: SpawnBegan | None = None
    end: SpawnReturned | None = None
    world: _World | None = None


def _may_have_made(call: _Call, world: _World) -> bool:
    start, end, started = call.start, call.end, world.started
    assert started is not None
    if start is not None and (
        started.time_ns < start.time_ns or started.root not in (None, start.root)
    ):
        return False
    return end is None or (started.time_ns <= end.time_ns and world.size == end.count)


def _has_arguments(call: _Call, world: _World) -> bool:
    """A script between the launcher and the program may have changed them."""
    assert world.started is not None
    arguments = call.start.arguments if call.start is not None else ""
    return _may_have_made(call, world) and world.started.command.endswith(arguments)


class SpawnedWorlds:
    """The worlds and the spawning calls of one generation."""

    def __init__(self) -> None:
        self._by_launch: dict[str, _World | None] = {}
        self._by_first_rank: dict[int, _World] = {}
        self._calls: dict[int, _Call] = defaultdict(_Call)
        self._spawned = 0
        self._unlinked_worlds: list[_World] = []
        self._unlinked_calls: list[_Call] = []
        self._first_asked: dict[str, float] = {}
        self._answers: dict[str, SpawnRanks] = {}
        self._last_under_way = -math.inf

    def is_overdue(self, subject: str, now: float) -> bool:
        """Whether the question or claim of this name has waited long enough for what it needs."""
        asked = self._first_asked.setdefault(subject, now)
        quiet_s = now - max(asked, self._last_under_way)
        return quiet_s > _WAIT_S or now - asked > _LONGEST_WAIT_S

    def _is_under_way(self) -> bool:
        """On a busy machine, either side of a spawn may return long after the other."""
        unstarted = any(world.started is None for world in self._by_first_rank.values())
        return unstarted or any(call.end is None for call in self._unlinked_calls)

    def first_rank(self, launch: WorldPart, job_size: int) -> int | None:
        """Where its world begins in the job. None if it could be a part of several worlds."""
        if launch.name not in self._by_launch:
            self._by_launch[launch.name] = self._place(launch, job_size)
        world = self._by_launch[launch.name]
        return None if world is None else world.first_rank

    def _place(self, launch: WorldPart, job_size: int) -> _World | None:
        world = None
        if launch.count < launch.size:
            if sum(call.end is None for call in self._unlinked_calls) > 1:
                return None
            partial = (each for each in self._by_first_rank.values() if each.launched < each.size)
            world = next((each for each in partial if each.size == launch.size), None)
        if world is None:
            world = _World(job_size + self._spawned, launch.size)
            self._by_first_rank[world.first_rank] = world
            self._spawned += world.size
        world.launched += launch.count
        return world

    def answer(self, questions: list[SpawnQuestion], now: float) -> list[SpawnRanks]:
        """The answers that are known yet. One never changes, so a later relay gets it too."""
        pending = [each for each in questions if each.name not in self._answers]
        new = [each for each in pending if each.name not in self._first_asked]
        for question in new:
            self._learn(question)
        if pending and self._is_under_way():
            self._last_under_way = now
        overdue = {each.name for each in pending if self.is_overdue(each.name, now)}
        if new or overdue:
            self._forget(min(each.time_ns for each in pending) - _FORGET_NS)
            while any(self._link(fits, bool(overdue)) for fits in (_has_arguments, _may_have_made)):
                pass
        for question in pending:
            if (ranks := self._ranks_for(question)) is not None or question.name in overdue:
                self._answers[question.name] = SpawnRanks(question.name, ranks or [])
        return [self._answers[each.name] for each in questions if each.name in self._answers]

    def _learn(self, question: SpawnQuestion) -> None:
        if not isinstance(question, WorldStarted):
            if question.call not in self._calls:
                self._unlinked_calls.append(self._calls[question.call])
            call = self._calls[question.call]
            if isinstance(question, SpawnBegan):
                call.start = question
            else:
                call.end = question
        elif (world := self._by_first_rank.get(question.first_rank)) is not None:
            world.started = question
            self._unlinked_worlds.append(world)

    def _forget(self, before_ns: int) -> None:
        """Drops the unlinked calls and worlds that are older, and the calls that have failed."""
        calls, worlds = self._unlinked_calls, self._unlinked_worlds
        calls[:] = [c for c in calls if not c.end or (c.end.count and c.end.time_ns > before_ns)]
        worlds[:] = [each for each in worlds if each.started and each.started.time_ns > before_ns]

    def _ranks_for(self, question: SpawnQuestion) -> list[RankRange] | None:
        if isinstance(question, WorldStarted):
            world = self._by_first_rank.get(question.first_rank)
            start = None if world is None or world.call is None else world.call.start
            return None if start is None else list(start.parents)
        if isinstance(question, SpawnBegan) or not question.count:
            return []
        world = self._calls[question.call].world
        return None if world is None else [(world.first_rank, world.size, 1)]

    def _link(self, fits: Callable[[_Call, _World], bool], all_heard: bool) -> bool:
        """Whether it has linked any. Until all is heard, each must be the other's only match."""
        calls, worlds = self._unlinked_calls, self._unlinked_worlds
        pairs = [(call, world) for call in calls for world in worlds if fits(call, world)]
        matches = Counter(each for pair in pairs for each in pair)
        for call, world in pairs:
            only = matches[call] == 1, matches[world] == 1
            ready = call.start and call.end and call.world is None and world.call is None
            if ready and (any(only) if all_heard else all(only)):
                call.world, world.call = world, call
        before = len(calls)
        calls[:] = [call for call in calls if call.world is None]
        worlds[:] = [world for world in worlds if world.call is None]
        return len(calls) < before
