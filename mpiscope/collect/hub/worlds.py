"""The hub's account of spawning: the ranks of each new MPI_COMM_WORLD, and which call made it.

Neither side of a spawn can name the other without sending it a message, which the probe never
does. So a call and a world are linked by what both know, and stay unlinked if that is too little.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from mpiscope.protocol.wire import Birth, Kin, Question, Runs, Spawned, Spawning, World

# By then every relay has had its say.
_PATIENCE_S = 2.0
# While a spawn is known to be under way. Less than the end of a run waits for a relay.
_LONGEST_PATIENCE_S = 15.0
# What is still unlinked after so long will stay so, and can be taken for nothing newer.
_FORGET_NS = 600 * 10**9


@dataclass(eq=False)
class _World:
    first_rank: int
    size: int
    # How many of its processes belong to the launches that are known so far.
    launched: int = 0
    birth: Birth | None = None
    call: "_Call | None" = None


@dataclass(eq=False)
class _Call:
    start: Spawning | None = None
    end: Spawned | None = None
    world: _World | None = None


def _may_have_made(call: _Call, world: _World) -> bool:
    start, end, birth = call.start, call.end, world.birth
    assert birth is not None
    if start is not None and (
        birth.time_ns < start.time_ns or birth.root not in (None, start.root)
    ):
        return False
    return end is None or (birth.time_ns <= end.time_ns and world.size == end.count)


def _has_arguments(call: _Call, world: _World) -> bool:
    """A script between the launcher and the program may have changed them."""
    assert world.birth is not None
    arguments = call.start.arguments if call.start is not None else ""
    return _may_have_made(call, world) and world.birth.command.endswith(arguments)


class Worlds:
    """Of one generation."""

    def __init__(self) -> None:
        self._by_launch: dict[str, _World | None] = {}
        self._by_first_rank: dict[int, _World] = {}
        self._calls: dict[int, _Call] = defaultdict(_Call)
        self._spawned = 0
        self._unlinked_worlds: list[_World] = []
        self._unlinked_calls: list[_Call] = []
        self._first_asked: dict[str, float] = {}
        self._answers: dict[str, Kin] = {}
        self._last_under_way = -math.inf

    def is_overdue(self, subject: str) -> bool:
        now = time.monotonic()
        asked = self._first_asked.setdefault(subject, now)
        quiet_s = now - max(asked, self._last_under_way)
        return quiet_s > _PATIENCE_S or now - asked > _LONGEST_PATIENCE_S

    def _is_under_way(self) -> bool:
        """On a busy machine, either side of a spawn may return long after the other."""
        unborn = any(world.birth is None for world in self._by_first_rank.values())
        return unborn or any(call.end is None for call in self._unlinked_calls)

    def first_rank(self, launch: World, job_size: int) -> int | None:
        """None if the launch is a part of some world, and there is no telling which."""
        if launch.name not in self._by_launch:
            self._by_launch[launch.name] = self._place(launch, job_size)
        world = self._by_launch[launch.name]
        return None if world is None else world.first_rank

    def _place(self, launch: World, job_size: int) -> _World | None:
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

    def answer(self, questions: list[Question]) -> list[Kin]:
        """Those that can be answered yet. An answer never changes, so a later relay gets it too."""
        pending = [each for each in questions if each.name not in self._answers]
        new = [each for each in pending if each.name not in self._first_asked]
        for question in new:
            self._learn(question)
        if pending and self._is_under_way():
            self._last_under_way = time.monotonic()
        overdue = {each.name for each in pending if self.is_overdue(each.name)}
        if new or overdue:
            self._forget(min(each.time_ns for each in pending) - _FORGET_NS)
            while any(self._link(fits, bool(overdue)) for fits in (_has_arguments, _may_have_made)):
                pass
        for question in pending:
            if (ranks := self._kin(question)) is not None or question.name in overdue:
                self._answers[question.name] = Kin(question.name, ranks or [])
        return [self._answers[each.name] for each in questions if each.name in self._answers]

    def _learn(self, question: Question) -> None:
        if not isinstance(question, Birth):
            if question.call not in self._calls:
                self._unlinked_calls.append(self._calls[question.call])
            call = self._calls[question.call]
            if isinstance(question, Spawning):
                call.start = question
            else:
                call.end = question
        elif (world := self._by_first_rank.get(question.first_rank)) is not None:
            world.birth = question
            self._unlinked_worlds.append(world)

    def _forget(self, before_ns: int) -> None:
        """Also the calls that have failed."""
        calls, worlds = self._unlinked_calls, self._unlinked_worlds
        calls[:] = [c for c in calls if not c.end or (c.end.count and c.end.time_ns > before_ns)]
        worlds[:] = [each for each in worlds if each.birth and each.birth.time_ns > before_ns]

    def _kin(self, question: Question) -> Runs | None:
        if isinstance(question, Birth):
            world = self._by_first_rank.get(question.first_rank)
            start = None if world is None or world.call is None else world.call.start
            return None if start is None else list(start.parents)
        if isinstance(question, Spawning) or not question.count:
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
