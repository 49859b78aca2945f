"""How far each rank has got through the tests, and which of those that wait may go on."""

from collections import defaultdict
from collections.abc import Set

from mpiscope.protocol.test_runs import PHASES, PhaseEnded


class TestProgress:
    """A rank waits at the end of each phase of a test, until the others have ended it too."""

    def __init__(self, size: int) -> None:
        self._running = set(range(size))
        self.waiting: dict[int, PhaseEnded] = {}
        # By rank and test, the last phase that it has ended. A rank that skips a test has no call.
        self._phases: dict[int, dict[str, int]] = defaultdict(dict)

    def add(self, ended: PhaseEnded) -> None:
        self.waiting[ended.rank] = ended
        self._phases[ended.rank][ended.test] = PHASES.index(ended.phase)

    def remove_rank(self, rank: int) -> None:
        self._running.discard(rank)
        self.waiting.pop(rank, None)

    def busy(self) -> set[int]:
        return self._running - set(self.waiting)

    def ready(self) -> list[PhaseEnded]:
        """Those that no rank is behind. If ranks run different tests and all wait, all of them."""
        caught_up = [each for each in self.waiting.values() if not self._is_ahead(each)]
        return caught_up if caught_up or self.busy() else list(self.waiting.values())

    def abandoned(self, blocked: Set[int]) -> bool:
        """Whether ranks wait here while all the others are `blocked` in MPI."""
        return bool(self.waiting and self.busy()) and self.busy() <= blocked

    def _is_ahead(self, ended: PhaseEnded) -> bool:
        phase = PHASES.index(ended.phase)
        return any(self._phases[rank].get(ended.test, -1) < phase for rank in self._running)
