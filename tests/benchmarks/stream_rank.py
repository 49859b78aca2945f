"""Makes calls at a steady rate, and keeps its core busy in between.

python stream_rank.py SECONDS CALLS_A_SECOND
"""

import sys
import time

from mpi4py import MPI

BURST = 1000


def call_steadily(seconds, rate):
    send, data, nobody = MPI.COMM_WORLD.Send, bytearray(8), MPI.PROC_NULL
    start = time.monotonic()
    for done in range(1, seconds * rate // BURST + 1):
        for tag in range(BURST):
            send(data, nobody, tag)
        while time.monotonic() < start + done * BURST / rate:
            pass
    return time.monotonic() - start


# The relay and the hub load their libraries first, as they do while any real program sets up.
time.sleep(2)
print(call_steadily(*map(int, sys.argv[1:])))
