"""Times the solver at its own speed, as solver.py and peers.py ask."""

import time

from measuring import quick, serve
from solver_rank import CALLS_A_CHECK, CALLS_A_SECOND, Slab

from mpiscope.rank import probe

slab = Slab(rows=256)


def measure():
    """The CPU time from one check of convergence to the next."""
    # The other process has had the caches meanwhile.
    slab.relax()
    start = time.thread_time()
    slab.run_to_check()
    return time.thread_time() - start


def wall(checks):
    """By the wall clock, which also counts the time for which a profiler stops the process."""
    slab.relax()
    start = time.perf_counter()
    for _ in range(checks):
        slab.run_to_check()
    return time.perf_counter() - start


def resize(rows):
    global slab
    slab = Slab(rows)


def calibrate():
    """Makes the slab as large as gives the wanted rate of calls."""
    for _ in range(4):
        rate = CALLS_A_CHECK / quick([measure() for _ in range(40)])
        resize(rows := round((len(slab.heat) - 2) * rate / CALLS_A_SECOND))
    return rows


serve(
    {
        "calibrate": calibrate,
        "resize": resize,
        "measure": measure,
        "wall": wall,
        "others": lambda: time.process_time() - time.thread_time(),
        "attach": lambda settings: probe.attach(settings).rank,
        "detach": probe.detach,
    }
)
