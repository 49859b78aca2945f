"""Whether an ipyparallel engine is running a cell, and keeping it from beginning one."""

import threading
import time
from collections.abc import Callable

from mpiscope.rank.core import Probe


class CellGate:
    """A cvar that must be equal on all ranks is written while all engines are held here.

    Below MPI_THREAD_MULTIPLE, the executor gets its turns here while no cell runs.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        # Guards the three below. It is never held for long.
        self._changed = threading.Condition()
        self._in_cell = self._wants_turn = False
        self._hold = "", 0.0
        # From any thread, has an idle engine call `take_turn`. None in a script.
        self._wake: Callable[[], None] | None = None

    def set_engine(self, wake: Callable[[], None] | None) -> None:
        self._wake = wake
        self._probe.core.mpiscope_set_idle(self.is_idle)

    @property
    def is_engine(self) -> bool:
        return self._wake is not None

    @property
    def is_idle(self) -> bool:
        """Whether this rank is an engine that is between cells."""
        return self.is_engine and not self._in_cell

    def hold(self, holder: str, seconds: float, now_s: float) -> bool:
        """Keeps an idle engine from beginning a cell. False if it is busy, or held by another."""
        with self._changed:
            held_by, until_s = self._hold
            if not self.is_idle or (until_s > now_s and held_by != holder):
                return False
            self._hold = holder, now_s + seconds
            self._probe.core.mpiscope_set_hold(seconds)
            self._changed.notify_all()
        return True

    def ask_for_turn(self) -> None:
        with self._changed:
            self._wants_turn = True
            self._changed.notify_all()
        if (wake := self._wake) and not self._in_cell:
            wake()

    def take_turn(self) -> None:
        self._wants_turn = False
        self._probe.waiting.mpiscope_take_turn()

    def begin_cell(self) -> None:
        """Waits while the engine is held, and takes turns meanwhile."""
        while not self._in_cell:
            with self._changed:
                if (wait_s := self._hold[1] - time.monotonic()) <= 0:
                    self._in_cell = True
                    self._probe.core.mpiscope_set_idle(False)
                elif not self._wants_turn:
                    self._changed.wait(wait_s)
            self.take_turn()

    def end_cell(self) -> None:
        self._in_cell = False
        self._probe.core.mpiscope_set_idle(True)
        self.take_turn()
