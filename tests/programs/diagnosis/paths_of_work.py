"""Three ways to lose time, each in its own region. It prints what each rank's own clock saw."""

import json
import time
from collections import defaultdict

from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
STEPS, WORK_S = 6, 0.05
worked_ns = defaultdict(int)


def work(name):
    began = time.monotonic_ns()
    time.sleep(WORK_S)
    worked_ns[name] += time.monotonic_ns() - began


comm.Barrier()
with mpiscope.region("one slow rank"):
    for _ in range(STEPS):
        # Nobody works until all have entered the region.
        comm.Barrier()
        if comm.rank == 1:
            work("one slow rank")
        comm.Barrier()

with mpiscope.region("moving slow rank"):
    for step in range(STEPS):
        comm.Barrier()
        if comm.rank == step % comm.size:
            work("moving slow rank")
        comm.Barrier()

with mpiscope.region("pipeline"):
    for _ in range(STEPS // comm.size):
        comm.Barrier()
        if comm.rank > 0:
            comm.recv(source=comm.rank - 1)
        work("pipeline")
        if comm.rank < comm.size - 1:
            comm.send(None, comm.rank + 1)
        comm.Barrier()

seen = comm.gather(dict(worked_ns))
if comm.rank == 0:
    print(json.dumps(seen))
