"""Uses sessions only. The ranks begin the first together, and rank 1 is late for two more."""

import os
import time
from pathlib import Path

import mpi4py

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

rank = int(os.environ.get("PMIX_RANK") or os.environ["PMI_RANK"])


def wait_for(pattern):
    while not any(Path().glob(pattern)):
        time.sleep(0.005)


# On a busy machine, one rank's Python may start seconds after the other's.
Path(f"here {rank}").touch()
wait_for(f"here {1 - rank}")
session = MPI.Session.Init()
group = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
comm = MPI.Intracomm.Create_from_group(group, "example")
comm.Set_name("everyone")
copy = comm.Dup()
copy.Sendrecv_replace(bytearray(8), 1 - copy.rank, source=1 - copy.rank)
for made in (copy, comm, group):
    made.Free()

# Rank 0 does not wait for rank 1 in this one.
if rank == 1:
    wait_for("waiting *")
    time.sleep(0.6)
second = MPI.Session.Init()
# In this one the test's tool makes it wait.
if rank == 1:
    time.sleep(1.4)
third = MPI.Session.Init()
# Each rank makes this one from another of its sessions.
group = MPI.Group.Create_from_session_pset((second, third)[rank], "mpi://WORLD")
mixed = MPI.Intracomm.Create_from_group(group, "mixed")
mixed.Set_name("mixed")
for made in (mixed, group):
    made.Free()
for each in (third, second, session):
    each.Finalize()
