"""Rank 0 waits outside MPI for a line on a named pipe. After that the job ends well."""

import sys
from pathlib import Path

from mpi4py import MPI

comm = MPI.COMM_WORLD
Path(sys.argv[1], str(comm.rank)).touch()
if comm.rank == 0:
    Path(sys.argv[2]).read_text()
comm.Barrier()
