"""Never ends and never hangs, though a look nearly always finds each rank in the same receive."""

import sys
from pathlib import Path

from mpi4py import MPI

comm = MPI.COMM_WORLD
Path(sys.argv[1], str(comm.rank)).touch()
other = 1 - comm.rank
step = 0
while True:
    step = comm.sendrecv(step + 1, other, source=other)
