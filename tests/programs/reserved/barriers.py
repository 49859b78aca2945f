"""Each rank leaves a file after MPI_Init, and makes three barriers."""

import os
from pathlib import Path

from mpi4py import MPI

Path(f"{os.getpid()}.ran").touch()
for _ in range(3):
    MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    print("size", MPI.COMM_WORLD.size)
