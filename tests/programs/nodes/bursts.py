"""Sends in bursts on a communicator of its own, until rank 0 finds the file `stop`."""

import time
from pathlib import Path

from mpi4py import MPI

comm = MPI.COMM_WORLD.Dup()
stop, bursts = bytearray(1), 0
while not stop[0]:
    for _ in range(20_000):
        comm.Send(b"", MPI.PROC_NULL)
    bursts += 1
    time.sleep(0.1)
    stop[0] = comm.rank == 0 and Path("stop").exists()
    comm.Bcast(stop)
if comm.rank == 0:
    print(bursts * 20_000)
