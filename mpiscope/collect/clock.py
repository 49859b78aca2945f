"""Turns the ticks of a node's ranks into the run's time, which is that of the hub's node."""

import bisect
import ctypes
import functools
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiscope.probe import files
from mpiscope.protocol.relay_hub import TickMapping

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


def calibrate(origin_monotonic_ns: int = 0) -> TickMapping:
    """Measures how this node's ticks map to the time since the origin."""
    first_ticks, first_ns = _sample()
    time.sleep(_CALIBRATION_S)
    ticks, ns = _sample()
    return TickMapping(ticks, ns - origin_monotonic_ns, (ns - first_ns) / (ticks - first_ticks))


class Clock:
    """Piecewise linear. Only its future is ever changed, so a tick always maps to the same time."""

    def __init__(self, piece: TickMapping) -> None:
        # Durations keep the first rate, so that sums of them do not depend on when they are read.
        self.ns_per_tick = piece.ns_per_tick
        self._pieces = [piece]

    def change_rate(self, ticks: int, ns_per_tick: float) -> None:
        """Goes on at another rate from `ticks`, which must be later than any converted so far."""
        piece = TickMapping(ticks, self.time_ns(ticks), ns_per_tick)
        self._pieces[self._index(ticks) + 1 :] = [piece]

    def _index(self, ticks: int) -> int:
        return max(bisect.bisect(self._pieces, ticks, key=lambda piece: piece.ticks) - 1, 0)

    def now_ns(self) -> int:
        return self.time_ns(now_ticks())

    def monotonic_offset_ns(self) -> int:
        """What to add to a recent time of CLOCK_MONOTONIC."""
        ticks, monotonic_ns = _sample()
        return self.time_ns(ticks) - monotonic_ns

    def time_ns(self, ticks: int) -> int:
        piece = self._pieces[-1]
        if ticks < piece.ticks:
            piece = self._pieces[self._index(ticks)]
        return int((ticks - piece.ticks) * piece.ns_per_tick) + piece.time_ns

    def times_ns(self, ticks: NDArray[np.uint64]) -> NDArray[np.int64]:
        signed, pieces = ticks.astype(np.int64), self._pieces
        if len(pieces) > 1 and len(ticks):
            # A tick of 0 stands for no time, and need not be converted well.
            earliest = int(signed.min(where=signed > 0, initial=2**62))
            pieces = (
                pieces[self._index(earliest) : self._index(int(signed.max())) + 1] or pieces[:1]
            )
        if len(pieces) == 1 or not len(ticks):
            signed -= pieces[0].ticks
            return (signed * pieces[0].ns_per_tick).astype(np.int64) + pieces[0].time_ns
        starts = np.array([piece.ticks for piece in pieces])
        which = np.maximum(np.searchsorted(starts, signed, side="right") - 1, 0)
        rates = np.array([piece.ns_per_tick for piece in pieces])[which]
        times_ns: NDArray[np.int64] = np.array([piece.time_ns for piece in pieces])[which]
        times_ns += ((signed - starts[which]) * rates).astype(np.int64)
        return times_ns

    def duration_ns(self, ticks: int) -> int:
        return round(ticks * self.ns_per_tick)

    def durations_ns(self, ticks: NDArray[np.uint64]) -> NDArray[np.int64]:
        return np.asarray(np.rint(ticks * self.ns_per_tick), np.int64)
