"""The program that the manual's examples call app.py."""

from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
edge = bytearray(1024)
for _ in range(5):
    with mpiscope.region("step"):
        with mpiscope.region("halo"):
            comm.Sendrecv_replace(
                edge, (comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size
            )
        comm.Allreduce(MPI.IN_PLACE, bytearray(8), MPI.BOR)
