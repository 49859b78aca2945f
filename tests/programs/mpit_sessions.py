"""Uses sessions only. With an argument, rank 1 comes so many seconds late."""

import os
import sys
import time

import mpi4py

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

if os.environ.get("PMIX_RANK", os.environ.get("PMI_RANK")) == "1":
    time.sleep(float(sys.argv[1]) if sys.argv[1:] else 0)
session = MPI.Session.Init()
group = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
comm = MPI.Intracomm.Create_from_group(group, "example")
comm.Set_name("everyone")
copy = comm.Dup()
copy.Sendrecv_replace(bytearray(8), 1 - copy.rank, source=1 - copy.rank)
for made in (copy, comm, group):
    made.Free()
session.Finalize()
