"""Heat flow on a ring of slabs, with a halo exchange each step: the benchmarks' typical program.

    python solver_rank.py SECONDS

It makes 10,000 calls a second on each rank, and sleeps for what is left of its time, so that more
ranks than cores can keep that rate.
"""

import sys
import time

import numpy as np
from mpi4py import MPI

CALLS_A_SECOND = 10_000
STEPS_A_CHECK = 10
# Five a step, and the check of convergence. mpi4py's queries about it are not counted.
CALLS_A_CHECK = 5 * STEPS_A_CHECK + 1


class Slab:
    def __init__(self, rows, columns=128):
        self.comm = comm = MPI.COMM_WORLD
        self.up, self.down = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        self.heat = np.random.default_rng(comm.rank).random((rows + 2, columns))
        self.around = np.empty((rows, columns - 2))
        self.total = np.zeros(1)

    def step(self):
        comm, heat = self.comm, self.heat
        requests = [
            comm.Irecv(heat[0], self.up, tag=0),
            comm.Irecv(heat[-1], self.down, tag=1),
            comm.Isend(heat[-2], self.down, tag=0),
            comm.Isend(heat[1], self.up, tag=1),
        ]
        MPI.Request.Waitall(requests)
        self.relax()

    def relax(self):
        heat, around = self.heat, self.around
        # In place: the cost of large temporaries hangs on the heap's history, by a factor of 3.
        np.add(heat[:-2, 1:-1], heat[2:, 1:-1], out=around)
        around += heat[1:-1, :-2]
        around += heat[1:-1, 2:]
        np.multiply(around, 0.25, out=heat[1:-1, 1:-1])

    def run_to_check(self):
        for _ in range(STEPS_A_CHECK):
            self.step()
        self.total[0] = self.heat[1:-1].sum()
        self.comm.Allreduce(MPI.IN_PLACE, self.total)


def run_paced(seconds):
    slab = Slab(rows=8)
    period_s = CALLS_A_CHECK / CALLS_A_SECOND
    slab.comm.Barrier()
    start = time.monotonic()
    for done in range(1, round(seconds / period_s) + 1):
        slab.run_to_check()
        time.sleep(max(start + done * period_s - time.monotonic(), 0))


if __name__ == "__main__":
    run_paced(float(sys.argv[1]))
