"""Times the solver at its own speed, as solver.py asks."""

import time

from measuring import quick, serve
from solver_rank import CALLS_A_CHECK, CALLS_A_SECOND, Slab

from mpiscope.engine import probe

slab = Slab(rows=256)


def measure(checks):
    """The CPU time from each check to the next, and what other threads took meanwhile."""
    others = time.process_time() - time.thread_time()
    times = []
    for _ in range(checks):
        start = time.thread_time()
        slab.run_to_check()
        times.append(time.thread_time() - start)
    return times, time.process_time() - time.thread_time() - others


def calibrate():
    """Makes the slab as large as gives the wanted rate of calls."""
    global slab
    for _ in range(4):
        rate = CALLS_A_CHECK / quick(measure(20)[0])
        slab = Slab(rows=round((len(slab.heat) - 2) * rate / CALLS_A_SECOND))


serve(
    {
        "calibrate": calibrate,
        "measure": measure,
        "attach": lambda settings: probe.attach(settings).rank,
        "detach": probe.detach,
    }
)
