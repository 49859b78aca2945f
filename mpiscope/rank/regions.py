"""Named spans of a rank's time. Totals are kept apart for each set of regions that are open."""

import contextlib
import ctypes
import threading
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mpiscope.probe.layout import UNKNOWN_CONTEXT
from mpiscope.protocol import notes
from mpiscope.rank import probe as probes
from mpiscope.rank.core import Probe

_LONGEST_NAME = 1000


class _Run(NamedTuple):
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
        self._open: list[_Run] = []
        self._runs: Counter[str] = Counter()
        self._contexts: dict[frozenset[str], int] = {frozenset(): 0}
        self._sums = (ctypes.c_uint64 * 3)()

    def begin(self, name: str) -> _Run:
        with self._lock:
            run = _Run(name, self._runs[name], *self._enter([name]))
            self._runs[name] += 1
            self._open.append(run)
            self._report(None)
            return run

    def end(self, run: _Run) -> None:
        with self._lock:
            self._open.remove(run)
            ticks, calls, mpi_ticks = self._enter([])
            self._report(
                (*run[:3], ticks, calls - run.calls_before, mpi_ticks - run.mpi_ticks_before)
            )

    def _enter(self, more: list[str]) -> tuple[int, int, int]:
        names = frozenset(more + [run.name for run in self._open])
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

    def _report(self, ended: notes.EndedRegion | None) -> None:
        still_open = [run[:3] for run in self._open]
        self.probe.note(notes.RegionsNote(still_open, ended), lossy=True)


_regions: _Regions | None = None


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """Marks a block, so that tables and views can be limited to it. Does nothing when unwatched."""
    global _regions
    if not isinstance(name, str):
        raise TypeError(f'A region needs a name that is text, as in region("step"), not {name!r}.')
    probe = probes.current()
    if probe is None:
        yield
        return
    if _regions is None or _regions.probe is not probe:
        _regions = _Regions(probe)
    regions = _regions
    run = regions.begin(name[:_LONGEST_NAME])
    try:
        yield
    finally:
        # Not in a forked child, nor once the probe has left.
        if probes.current() is probe:
            regions.end(run)
