"""Turns the ticks of a node's ranks into the run's time."""

import ctypes
import time

import numpy as np
from numpy.typing import NDArray

from mpiscope.probe import files

# Each sample is good to some tens of nanoseconds, so this gives the rate to a millionth.
_CALIBRATION_S = 0.05


class Clock:
    """One rate serves for the whole run, so that a tick always maps to the same time."""

    def __init__(self, origin_monotonic_ns: int) -> None:
        self._sample = ctypes.PyDLL(str(files.boot_library())).mpiscope_sample_clock
        self._sample.restype = ctypes.c_uint64
        monotonic_ns = ctypes.c_uint64()
        self._monotonic_ns = ctypes.byref(monotonic_ns)
        self._first_ticks: int = self._sample(self._monotonic_ns)
        first_ns = monotonic_ns.value
        time.sleep(_CALIBRATION_S)
        ticks: int = self._sample(self._monotonic_ns) - self._first_ticks
        self.ns_per_tick = (monotonic_ns.value - first_ns) / ticks
        self._first_ns = first_ns - origin_monotonic_ns

    def now_ns(self) -> int:
        return self.time_ns(self._sample(self._monotonic_ns))

    def time_ns(self, ticks: int) -> int:
        return int((ticks - self._first_ticks) * self.ns_per_tick) + self._first_ns

    def times_ns(self, ticks: NDArray[np.uint64]) -> NDArray[np.int64]:
        since = ticks.astype(np.int64) - self._first_ticks
        return (since * self.ns_per_tick).astype(np.int64) + self._first_ns

    def duration_ns(self, ticks: int) -> int:
        return round(ticks * self.ns_per_tick)

    def durations_ns(self, ticks: NDArray[np.uint64]) -> NDArray[np.int64]:
        return np.asarray(np.rint(ticks * self.ns_per_tick), np.int64)
