"""Turns the ticks of a node's ranks into the run's time, which is that of the hub's node."""

import bisect
import ctypes
import functools
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiscope.probe import files
from mpiscope.protocol.wire import Line

# Each sample is good to some tens of nanoseconds, so this gives the rate to a few millionths.
_CALIBRATION_S = 0.02


@functools.cache
def _sampler() -> Any:
    sample = ctypes.PyDLL(str(files.boot_library())).mpiscope_sample_clock
    sample.restype = ctypes.c_uint64
    return sample


def _sample() -> tuple[int, int]:
    """The ticks and CLOCK_MONOTONIC at one instant."""
    monotonic_ns = ctypes.c_uint64()
    return _sampler()(ctypes.byref(monotonic_ns)), monotonic_ns.value


def now_ticks() -> int:
    return _sample()[0]


def calibrate(origin_monotonic_ns: int = 0) -> Line:
    """This node's own time since the origin."""
    first_ticks, first_ns = _sample()
    time.sleep(_CALIBRATION_S)
    ticks, ns = _sample()
    return Line(ticks, ns - origin_monotonic_ns, (ns - first_ns) / (ticks - first_ticks))


class Clock:
    """Lines joined end to end. Only the future bends, so a tick always maps to the same time."""

    def __init__(self, line: Line) -> None:
        # Durations keep the first rate, so that sums of them do not depend on when they are read.
        self.ns_per_tick = line.ns_per_tick
        self._lines = [line]

    def bend(self, ticks: int, ns_per_tick: float) -> None:
        """Go on at another rate from `ticks`, which no time that was asked for may have passed."""
        line = Line(ticks, self.time_ns(ticks), ns_per_tick)
        self._lines[self._index(ticks) + 1 :] = [line]

    def _index(self, ticks: int) -> int:
        return max(bisect.bisect(self._lines, ticks, key=lambda line: line.ticks) - 1, 0)

    def now_ns(self) -> int:
        return self.time_ns(now_ticks())

    def time_ns(self, ticks: int) -> int:
        line = self._lines[-1]
        if ticks < line.ticks:
            line = self._lines[self._index(ticks)]
        return int((ticks - line.ticks) * line.ns_per_tick) + line.time_ns

    def times_ns(self, ticks: NDArray[np.uint64]) -> NDArray[np.int64]:
        signed, lines = ticks.astype(np.int64), self._lines
        if len(lines) > 1 and len(ticks):
            # A tick of 0 stands for no time, and need not be converted well.
            earliest = int(signed.min(where=signed > 0, initial=2**62))
            lines = lines[self._index(earliest) : self._index(int(signed.max())) + 1] or lines[:1]
        if len(lines) == 1 or not len(ticks):
            signed -= lines[0].ticks
            return (signed * lines[0].ns_per_tick).astype(np.int64) + lines[0].time_ns
        starts = np.array([line.ticks for line in lines])
        which = np.maximum(np.searchsorted(starts, signed, side="right") - 1, 0)
        rates = np.array([line.ns_per_tick for line in lines])[which]
        times_ns: NDArray[np.int64] = np.array([line.time_ns for line in lines])[which]
        times_ns += ((signed - starts[which]) * rates).astype(np.int64)
        return times_ns

    def duration_ns(self, ticks: int) -> int:
        return round(ticks * self.ns_per_tick)

    def durations_ns(self, ticks: NDArray[np.uint64]) -> NDArray[np.int64]:
        return np.asarray(np.rint(ticks * self.ns_per_tick), np.int64)
