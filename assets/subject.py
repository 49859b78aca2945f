"""The cell in the pictures: halo exchanges in which rank 2 is slow, and then a deadlock.

Its work is a sleep, so that the pictures come out alike on any number of cores.
"""

import os
import time

import numpy as np
from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
above = rank - 1 if rank > 0 else MPI.PROC_NULL
below = rank + 1 if rank < size - 1 else MPI.PROC_NULL
grid, done = np.zeros((4, 256)), np.zeros(1, dtype=bool)
random = np.random.default_rng(rank)


def chemistry(reactions):
    time.sleep(reactions * random.uniform(0.009, 0.011))


def transport():
    halos = [comm.Irecv(grid[0], above), comm.Irecv(grid[-1], below)]
    halos += [comm.Isend(grid[1], above), comm.Isend(grid[-2], below)]
    MPI.Request.Waitall(halos)
    time.sleep(random.uniform(0.02, 0.04))


while not done[0]:
    with mpiscope.region("step"):
        chemistry(14 if rank == 2 else 6)
        transport()
        done[0] = os.path.exists(os.environ["STOP_FILE"])
        comm.Allreduce(MPI.IN_PLACE, done, op=MPI.LOR)

comm.Recv(grid[0], source=(rank - 1) % size)
comm.Send(grid[1], dest=(rank + 1) % size)
