"""Whether an ipyparallel engine is running a cell, and keeping it from beginning one."""

import threading
from collections.abc import Callable


class CellGate:
    """A cvar that must be equal on all ranks is written while all engines are held here."""

    def __init__(self) -> None:
        # Guards `in_cell` and the hold. It is never held for long.
        self.changed = threading.Condition()
        # From any thread, has an idle engine call `Agent.take_turn`. None in a script.
        self.wake: Callable[[], None] | None = None
        self.in_cell = False
        self.held_until_s = 0.0
        self._holder = ""

    @property
    def is_engine(self) -> bool:
        return self.wake is not None

    @property
    def is_idle(self) -> bool:
        """Whether this rank is an engine that is between cells."""
        return self.is_engine and not self.in_cell

    def is_held(self, now_s: float) -> bool:
        return self.held_until_s > now_s

    def hold(self, holder: str, seconds: float, now_s: float) -> bool:
        """Keeps an idle engine from beginning a cell. False if it is busy, or held by another."""
        with self.changed:
            if not self.is_idle or (self.is_held(now_s) and self._holder != holder):
                return False
            self.held_until_s, self._holder = now_s + seconds, holder
            self.changed.notify_all()
        return True
