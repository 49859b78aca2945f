"""A ring with known counts, and names and a line that look like HTML."""

import time

import numpy as np
from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
out, into = np.zeros(128), np.zeros(128)

with mpiscope.region("ring"):
    for _ in range(20):
        comm.Sendrecv(out, right, recvbuf=into, source=left)
        time.sleep(0.03)

with mpiscope.region('<img src=x onerror="window.ran=1"> $$x$$ :material/home:'):
    time.sleep(0.3 * comm.rank)
    comm.Barrier()  # <img src=x onerror="window.ran=1"></td><script>window.ran=1</script>
