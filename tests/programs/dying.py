"""Rank 1 makes a known number of calls and then dies in the way that the argument names."""

import os
import resource
import sys

from mpi4py import MPI

SENDS = 5000

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
comm = MPI.COMM_WORLD
comm.Barrier()
if comm.rank == 1:
    # After a kill, the test expects mpiscope to remove them.
    if sys.argv[1] != "kill":
        import unlink_segments  # noqa: F401
    for _ in range(SENDS):
        comm.Send(b"abc", MPI.PROC_NULL)
    if sys.argv[1] == "segfault":
        MPI.COMM_SELF.Allreduce(MPI.buffer.fromaddress(8, 64), bytearray(64), MPI.BOR)
    elif sys.argv[1] == "MPI_Abort":
        comm.Abort(3)
    elif sys.argv[1] == "abort":
        fatal = MPI.Op.Create(lambda *_: os.abort())
        fatal.Reduce_local(b"a", bytearray(1))
comm.Recv(bytearray(1), 1 - comm.rank)
