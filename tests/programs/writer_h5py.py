"""Writes and reads one file from all ranks with parallel HDF5, which calls MPI-IO."""

import h5py
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
with h5py.File("shared.h5", "w", driver="mpio", comm=world) as file:
    rows = file.create_dataset("rows", (world.size, 1000), "f8")
    with rows.collective:
        rows[world.rank] = np.full(1000, world.rank + 1.0)
with h5py.File("shared.h5", "r", driver="mpio", comm=world) as file:
    total = file["rows"][:].sum()
if world.rank == 0:
    print(total)
