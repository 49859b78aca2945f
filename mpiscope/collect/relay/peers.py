"""Turns the numbers that one process has for others into ranks in the job.

They differ only where something was spawned: see probe/recorder/spawns.h and worlds.py.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.segment import Array
from mpiscope.protocol.wire import Birth, Kin, Question, Runs, Spawned, Spawning, World, expand

KINDS_OF_SPAWNING = ("spawned", "parents", "spawning", "children")
_STARTS = tuple(f'{{"kind":"{kind}"' for kind in KINDS_OF_SPAWNING)


def _spawn_notes(lines: Iterable[str]) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines if line.startswith(_STARTS)]


def launch_of(lines: Iterable[str], host: str) -> World | None:
    """What a spawned process's first notes say of its MPI_COMM_WORLD."""
    for note in _spawn_notes(lines):
        if note["kind"] == "spawned" and note["size"] > 0:
            name = f"{host} {note['name']}" if "on_node" in note else note["name"]
            return World(name, note["size"], note.get("on_node", note["size"]))
    return None


def combined_key(*parts: object) -> int:
    """Equal for equal parts, on every node."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _as_runs(ranks: list[int]) -> Runs:
    runs: Runs = []
    for rank in ranks:
        first, count, step = runs[-1] if runs else (0, 0, 0)
        if count == 1 or (count > 1 and rank == first + count * step):
            runs[-1] = first, count + 1, (rank - first) // count
        else:
            runs.append((rank, 1, 0))
    return runs


class Peers:
    """`first_rank` is where the process's own MPI_COMM_WORLD begins in the job."""

    def __init__(self, generation: int, first_rank: int, size: int, clock: Clock) -> None:
        self._generation, self.first_rank, self._clock = generation, first_rank, clock
        # By the process's number. The last entry is for -1. None while there is nothing to change.
        self._ranks: Array | None = None
        if first_rank:
            self._define(0, size, [(first_rank, size, 1)])
        self._birth: dict[str, Any] = {}
        self._answers: dict[str, Runs] = {}
        # What the hub must answer before the process's notes and calls can be read on.
        self.questions: dict[str, Question] = {}
        self._size = size

    def study(self, lines: list[str]) -> bool:
        """Whether all is known that these notes need. If not, try again after `hear`."""
        for note in _spawn_notes(lines):
            if note["kind"] == "spawned":
                self._birth = note
                continue
            if self.questions and max(expand(note.get("parents", ())), default=0) >= self._size:
                break
            question = self._question(note)
            if question.name not in self._answers:
                self.questions[question.name] = question
            elif "first" in note:
                self._define(note["first"], note["count"], self._answers[question.name])
        return not self.questions

    def hear(self, kin: Kin) -> None:
        if self.questions.pop(kin.question, None) is not None:
            self._answers[kin.question] = kin.ranks

    def _question(self, note: dict[str, Any]) -> Question:
        generation, kind = self._generation, note["kind"]
        if kind == "parents":
            birth = self._birth
            time_ns = self._clock.time_ns(birth["ticks"])
            name = f"{generation} parents of {self.first_rank}"
            facts = birth.get("root"), birth.get("command", "")
            return Birth(name, generation, time_ns, self.first_rank, *facts)
        parents = self.runs(note["parents"])
        call = combined_key(note["call"], expand(parents))
        common = f"{generation} {kind} {call}", generation, self._clock.time_ns(note["ticks"]), call
        if kind == "children":
            return Spawned(*common, note["count"])
        return Spawning(*common, tuple(parents), note["root"], note.get("arguments", ""))

    def _define(self, first: int, count: int, runs: Runs) -> None:
        if self._ranks is None:
            # Whoever lies between the world and `first` is defined by another note.
            self._ranks = np.append(np.arange(first, dtype=np.int32), np.int32(-1))
        if (missing := first + count + 1 - len(self._ranks)) > 0:
            self._ranks = np.append(self._ranks, np.full(missing, -1, np.int32))
        ranks = expand(runs)
        self._ranks[first : first + count] = ranks if len(ranks) == count else -1

    def many(self, numbers: Array) -> Array:
        """-1 stays, and also stands for whoever is not known."""
        if self._ranks is None:
            return numbers
        return self._ranks[np.clip(numbers, -1, len(self._ranks) - 1)]  # type: ignore[no-any-return]

    def one(self, number: int) -> int | None:
        rank = number if self._ranks is None else int(self.many(np.array(number)))
        return rank if rank >= 0 else None

    def runs(self, runs: Iterable[Sequence[int]]) -> Runs:
        if self._ranks is None:
            return [(first, count, step) for first, count, step in runs]
        return _as_runs(self.many(np.array(expand(runs), np.int32)).tolist())
