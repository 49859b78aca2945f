"""Allreduces, about 200 a second, until the file named by the argument exists."""

import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
stop = np.zeros(1, dtype=bool)
while not stop[0]:
    time.sleep(0.005)
    stop[0] = Path(sys.argv[1]).exists()
    comm.Allreduce(MPI.IN_PLACE, stop, op=MPI.LOR)
