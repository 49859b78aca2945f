"""2 ranks. Faults that leave messages behind, which some libraries refuse at the end."""

import contextlib

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, data = world.rank, np.zeros(1)

roots = world.Dup()
roots.Bcast(data, root=rank)  # root
alone = world.Dup()
if rank == 0:
    alone.Reduce(data, None, root=1)  # alone
for step in range(5):
    if rank == 0:
        world.Send(data, 1, tag=7)  # unreceived: sent
    elif step < 2:
        world.Recv(data, 0, tag=7)  # unreceived: read
world.Barrier()
with contextlib.suppress(MPI.Exception):
    MPI.Finalize()
