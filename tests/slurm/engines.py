"""Starts two engines with the keywords in the argument, restarts them, and closes them."""

import json
import sys

import mpiscope

EXCHANGE = """
from mpi4py import MPI
comm = MPI.COMM_WORLD
comm.Sendrecv(b"abc", 1 - comm.rank, recvbuf=bytearray(3))
"""

with mpiscope.start(2, **json.loads(sys.argv[1])) as scope:
    scope.client[:].execute(EXCHANGE).get(60)
    print("exchanged", flush=True)
    if input() == "restart":
        scope.restart()
        scope.client[:].execute(EXCHANGE).get(60)
