"""Sends nowhere, noting how often in `count`, until the file `stop` exists."""

import os
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
sends = 0
with open("count", "w", buffering=1) as log:
    while not os.path.exists("stop"):
        for _ in range(200):
            comm.Send(b"", MPI.PROC_NULL)
        sends += 200
        print(sends, file=log)
        time.sleep(0.01)
