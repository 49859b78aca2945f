"""Turns the numbers that one process has for others into ranks in the job.

They differ only where something was spawned: see the probe's spawns.c and hub/worlds.py.
"""

import hashlib

import numpy as np

from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.segment import Array
from mpiscope.protocol import relay_hub
from mpiscope.protocol.probe_notes import (
    ChildrenNote,
    ParentsNote,
    SpawnedNote,
    SpawningNote,
    spawn_notes,
)
from mpiscope.protocol.wire import RankRange, expand


def combined_key(*parts: object) -> int:
    """Equal for equal parts, on every node."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _as_ranges(ranks: list[int]) -> list[RankRange]:
    ranges: list[RankRange] = []
    for rank in ranks:
        first, count, step = ranges[-1] if ranges else (0, 0, 0)
        if count == 1 or (count > 1 and rank == first + count * step):
            ranges[-1] = first, count + 1, (rank - first) // count
        else:
            ranges.append((rank, 1, 0))
    return ranges


class PeerRanks:
    """Of one process, whose MPI_COMM_WORLD of `size` begins at `first_rank` in the job."""

    def __init__(self, generation: int, first_rank: int, size: int, clock: Clock) -> None:
        self._generation, self.first_rank = generation, first_rank
        self._size, self._clock = size, clock
        # By the process's number. The last entry is for -1. None while there is nothing to change.
        self._ranks: Array | None = None
        if first_rank:
            self._define(0, size, [(first_rank, size, 1)])
        self._spawned: SpawnedNote | None = None
        self._answers: dict[str, list[RankRange]] = {}
        # What the hub must answer before the process's notes and calls can be read on.
        self.questions: dict[str, relay_hub.SpawnQuestion] = {}

    def resolve(self, lines: list[str]) -> bool:
        """Learns the ranks that these notes name. False until `questions` have their answers."""
        for note in spawn_notes(lines):
            if isinstance(note, SpawnedNote):
                self._spawned = note
                continue
            parents = [] if isinstance(note, ParentsNote) else expand(note.parents)
            # A parent outside its own world may be one that an open question is about.
            if self.questions and max(parents, default=0) >= self._size:
                break
            question = self._question(note)
            if question.name not in self._answers:
                self.questions[question.name] = question
            elif not isinstance(note, SpawningNote):
                self._define(note.first, note.count, self._answers[question.name])
        return not self.questions

    def take_answer(self, answer: relay_hub.SpawnRanks) -> None:
        if self.questions.pop(answer.question, None) is not None:
            self._answers[answer.question] = answer.ranks

    def _question(self, note: ParentsNote | SpawningNote | ChildrenNote) -> relay_hub.SpawnQuestion:
        generation, time_ns = self._generation, self._clock.time_ns
        if isinstance(note, ParentsNote):
            if (start := self._spawned) is None:
                raise ValueError("a process that was not spawned has parents")
            name = f"{generation} parents of {self.first_rank}"
            facts = self.first_rank, start.root, start.command
            return relay_hub.WorldStarted(name, generation, time_ns(start.ticks), *facts)
        parents = self.ranges(note.parents)
        call = combined_key(note.call, expand(parents))
        common = f"{generation} {note.kind} {call}", generation, time_ns(note.ticks), call
        if isinstance(note, ChildrenNote):
            return relay_hub.SpawnReturned(*common, note.count)
        return relay_hub.SpawnBegan(*common, tuple(parents), note.root, note.arguments)

    def _define(self, first: int, count: int, ranges: list[RankRange]) -> None:
        if self._ranks is None:
            # Whoever lies between the world and `first` is defined by another note.
            self._ranks = np.append(np.arange(first, dtype=np.int32), np.int32(-1))
        if (missing := first + count + 1 - len(self._ranks)) > 0:
            self._ranks = np.append(self._ranks, np.full(missing, -1, np.int32))
        ranks = expand(ranges)
        self._ranks[first : first + count] = ranks if len(ranks) == count else -1

    def many(self, numbers: Array) -> Array:
        """-1 stays, and also stands for whoever is not known."""
        if self._ranks is None:
            return numbers
        return self._ranks[np.clip(numbers, -1, len(self._ranks) - 1)]  # type: ignore[no-any-return]

    def one(self, number: int) -> int | None:
        rank = number if self._ranks is None else int(self.many(np.array(number)))
        return rank if rank >= 0 else None

    def ranges(self, ranges: list[RankRange]) -> list[RankRange]:
        if self._ranks is None:
            return ranges
        return _as_ranges(self.many(np.array(expand(ranges), np.int32)).tolist())
