"""Uses sessions only. With an argument, rank 1 comes so many seconds late."""

import os
import sys
import time
from pathlib import Path

import mpi4py

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

rank = int(os.environ.get("PMIX_RANK") or os.environ["PMI_RANK"])
# On a busy machine, one rank's Python may start seconds after the other's.
Path(f"here {rank}").touch()
while not Path(f"here {1 - rank}").exists():
    time.sleep(0.005)
if rank == 1:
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
