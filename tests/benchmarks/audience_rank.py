"""The paced solver, until a file appears. Rank 0 then fills it with when each check returned."""

import sys
import time
from pathlib import Path

import numpy as np
from solver_rank import CALLS_A_CHECK, CALLS_A_SECOND, Slab

stop, slab, returned_s = Path(sys.argv[1]), Slab(rows=8), []
start = time.monotonic()
# The stop travels with the sum that every check makes, and so adds no call.
while not np.isnan(slab.total[0]):
    if stop.exists():
        slab.heat[1:-1] = np.nan
    slab.run_to_check()
    returned_s.append(time.time())
    time.sleep(max(start + len(returned_s) * CALLS_A_CHECK / CALLS_A_SECOND - time.monotonic(), 0))
if slab.comm.rank == 0:
    np.savetxt(stop, returned_s)
