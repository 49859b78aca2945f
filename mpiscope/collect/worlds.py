"""The hub's account of spawning: the ranks of each new MPI_COMM_WORLD, and which call made it.

Neither side of a spawn can name the other without sending it a message, which the probe never
does. So a call and a world are linked by what both know, and stay unlinked if that is too little.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from mpiscope.collect.wire import Birth, Kin, Question, Runs, Spawned, Spawning, World

# By then every relay has had its say.
_PATIENCE_S = 2.0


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


def _has_arguments_of(call: _Call, world: _World) -> bool:
    """A script between the launcher and the program may have changed them."""
    assert world.birth is not None
    arguments = call.start.arguments if call.start is not None else ""
    return _may_have_made(call, world) and world.birth.command.endswith(arguments)


@dataclass
class Worlds:
    """Of one generation."""

    _by_launch: dict[str, _World | None] = field(default_factory=dict)
    _by_first_rank: dict[int, _World] = field(default_factory=dict)
    _calls: dict[int, _Call] = field(default_factory=lambda: defaultdict(_Call))
    _spawned: int = 0
    _unlinked_worlds: list[_World] = field(default_factory=list)
    _unlinked_calls: list[_Call] = field(default_factory=list)
    _first_asked: dict[object, float] = field(default_factory=dict)
    _answers: dict[str, Kin] = field(default_factory=dict)

    def is_overdue(self, subject: object) -> bool:
        now = time.monotonic()
        return now - self._first_asked.setdefault(subject, now) > _PATIENCE_S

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

    def learn(self, question: Question) -> None:
        if not isinstance(question, Birth):
            if question.call not in self._calls:
                self._unlinked_calls.append(self._calls[question.call])
            call = self._calls[question.call]
            if isinstance(question, Spawning):
                call.start = question
            elif call.end is None or question.time_ns > call.end.time_ns:
                call.end = question
        elif (world := self._by_first_rank.get(question.first_rank)) is not None:
            if world.birth is None:
                self._unlinked_worlds.append(world)
            if world.birth is None or question.time_ns < world.birth.time_ns:
                world.birth = question

    def answer(self, question: Question) -> Kin | None:
        """None if it is too early to say. An answer never changes, so a later relay gets it too."""
        if question.name not in self._answers:
            overdue = self.is_overdue(question.name)
            if (ranks := self._kin(question, overdue)) is None and not overdue:
                return None
            self._answers[question.name] = Kin(question.name, ranks or [])
        return self._answers[question.name]

    def _kin(self, question: Question, overdue: bool) -> Runs | None:
        if isinstance(question, Spawning) or (isinstance(question, Spawned) and not question.count):
            return []
        while any(self._link_one(fits, overdue) for fits in (_has_arguments_of, _may_have_made)):
            pass
        if isinstance(question, Spawned):
            world = self._calls[question.call].world
            return None if world is None else [(world.first_rank, world.size, 1)]
        world = self._by_first_rank.get(question.first_rank)
        start = None if world is None or world.call is None else world.call.start
        return None if start is None else list(start.parents)

    def _link_one(self, fits: Callable[[_Call, _World], bool], overdue: bool) -> bool:
        """Until all has been heard, each must be the other's only match."""
        calls, worlds = self._unlinked_calls, self._unlinked_worlds
        calls[:] = [call for call in calls if call.end is None or call.end.count]
        for call in [call for call in calls if call.start and call.end]:
            matches = [world for world in worlds if fits(call, world)]
            for world in matches:
                only = len(matches) == 1, sum(fits(other, world) for other in calls) == 1
                if any(only) if overdue else all(only):
                    call.world, world.call = world, call
                    calls.remove(call)
                    worlds.remove(world)
                    return True
        return False
