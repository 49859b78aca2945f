"""Loops of two parts, of which the first is timed, as sample_error.py asks."""

import ctypes
import json
import sys
import time

from mpi4py import MPI

import mpiscope

compiled, seconds = ctypes.CDLL(sys.argv[1]), float(sys.argv[2])


def compute(until_ns):
    while time.monotonic_ns() < until_ns:
        pass


def nap(until_ns):
    time.sleep(max(until_ns - time.monotonic_ns(), 0) / 1e9)


def rest(until_ns):
    while time.monotonic_ns() < until_ns:
        pass


def in_python(first, period_ns):
    """It keeps to the clock, so that it never drifts against the sampler."""
    spent_ns, start_ns = 0, time.monotonic_ns()
    for turn_ns in range(start_ns, start_ns + int(seconds * 1e9), period_ns):
        before_ns = time.monotonic_ns()
        first(turn_ns + period_ns * 3 // 10)
        spent_ns += time.monotonic_ns() - before_ns
        rest(turn_ns + period_ns)
    return first.__name__, spent_ns


def in_c(period_ns):
    compiled.loop.restype = ctypes.c_long
    return "compute", compiled.loop(ctypes.c_long(period_ns), ctypes.c_long(int(seconds * 1e9)))


CASES = {
    "Python, with the sampler's period": (in_python, compute, 10_000_000),
    "Python that sleeps, with that period": (in_python, nap, 10_000_000),
    "Python, with a period of 0.1 ms": (in_python, compute, 100_000),
    "Python, with a period of 330 ms": (in_python, compute, 330_000_000),
    "C, with a period of 13.7 ms": (in_c, 13_700_000),
    "C, with the sampler's period": (in_c, 10_000_000),
}
MPI.COMM_WORLD.Barrier()
results = {}
for case, (loop, *arguments) in CASES.items():
    with mpiscope.region(case):
        results[case] = loop(*arguments)
print(json.dumps(results))
