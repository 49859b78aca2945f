"""Named spans of a rank's time. Totals are kept apart for each set of regions that are open."""

import contextlib
import ctypes
import threading
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mpiscope.probe.layout import UNKNOWN_CONTEXT
from mpiscope.protocol import notes
from mpiscope.rank.core import Probe
from mpiscope.rank.probe import current

_LONGEST_NAME = 1000


class _OpenRegion(NamedTuple):
    name: str
    number: int
    start_ticks: int
    calls_before: int
    mpi_ticks_before: int


class _Regions:
    """Regions belong to the process, so they cover the calls of all its threads."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._lock = threading.RLock()
        self._open: list[_OpenRegion] = []
        self._times_entered: Counter[str] = Counter()
        self._contexts: dict[frozenset[str], int] = {frozenset(): 0}
        self._sums = (ctypes.c_uint64 * 3)()

    def begin(self, name: str) -> _OpenRegion:
        with self._lock:
            entered = _OpenRegion(name, self._times_entered[name], *self._enter([name]))
            self._times_entered[name] += 1
            self._open.append(entered)
            self._report(None)
            return entered

    def end(self, entered: _OpenRegion) -> None:
        with self._lock:
            self._open.remove(entered)
            ticks, calls, mpi_ticks = self._enter([])
            calls -= entered.calls_before
            self._report((*entered[:3], ticks, calls, mpi_ticks - entered.mpi_ticks_before))

    def _enter(self, more: list[str]) -> tuple[int, int, int]:
        """Tells the core which regions are open. Returns the ticks, calls and MPI ticks so far."""
        names = frozenset(more + [entered.name for entered in self._open])
        context = self._contexts.get(names)
        if context is None:
            context = len(self._contexts)
            note = notes.ContextNote(context, sorted(names))
            if context < UNKNOWN_CONTEXT and self.probe.note(note):
                self._contexts[names] = context
            else:
                context = UNKNOWN_CONTEXT
        self.probe.core.mpiscope_enter_context(context, self._sums)
        return self._sums[0], self._sums[1], self._sums[2]

    def count_calls(self) -> int:
        with self._lock:
            return self._enter([])[1]

    def _report(self, ended: notes.EndedRegion | None) -> None:
        open_regions = [entered[:3] for entered in self._open]
        self.probe.note(notes.RegionsNote(open_regions, ended), lossy=True)


_regions: _Regions | None = None


def count_calls() -> int:
    """Inside a region: the MPI calls that this process has made."""
    return 0 if _regions is None else _regions.count_calls()


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """Gives a name to a `with` block, so that tables and views can be limited to it.

    Regions may nest and repeat, and they cover the MPI calls of all threads of the process. In a
    process that is not watched, this does nothing.
    """
    global _regions
    if not isinstance(name, str):
        raise TypeError(f'A region needs a name that is text, as in region("step"), not {name!r}.')
    probe = current()
    if probe is None:
        yield
        return
    if _regions is None or _regions.probe is not probe:
        _regions = _Regions(probe)
    regions = _regions
    entered = regions.begin(name[:_LONGEST_NAME])
    try:
        yield
    finally:
        # Not in a forked child, nor after a detach.
        if current() is probe:
            regions.end(entered)
