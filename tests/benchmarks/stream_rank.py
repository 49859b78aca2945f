"""Makes calls at a steady rate, and keeps its core busy in between.

python stream_rank.py SECONDS CALLS_A_SECOND
"""

import sys
import time

from mpi4py import MPI

BURST = 1000
seconds, rate = map(int, sys.argv[1:])
comm, data = MPI.COMM_WORLD, bytearray(8)
# The relay and the hub load their libraries first, as they do while any real program sets up.
time.sleep(2)
start = time.monotonic()
for done in range(1, seconds * rate // BURST + 1):
    for tag in range(BURST):
        comm.Send(data, MPI.PROC_NULL, tag)
    while time.monotonic() < start + done * BURST / rate:
        pass
print(time.monotonic() - start)
