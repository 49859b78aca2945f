"""Rank 2 receives what nobody sends, and the others wait for it. Each has an idle thread."""

import sys
import threading
from pathlib import Path

from mpi4py import MPI


def idle():
    threading.Event().wait()


comm = MPI.COMM_WORLD
threading.Thread(target=idle, daemon=True).start()
Path(sys.argv[1], str(comm.rank)).touch()
if comm.rank == 2:
    comm.recv(source=0)
comm.Barrier()
