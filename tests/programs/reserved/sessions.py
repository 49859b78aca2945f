"""Begins with a session, and with an argument goes on to MPI_Init. Rank 0 prints what it sees."""

import array
import sys

import mpi4py

mpi4py.rc.initialize = False

from mpi4py import MPI  # noqa: E402

session = MPI.Session.Init()
group = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
comm = MPI.Intracomm.Create_from_group(group, "everyone")
total = array.array("i", [1])
comm.Allreduce(MPI.IN_PLACE, total)
sizes = [group.size, int(session.Get_pset_info("mpi://WORLD")["mpi_size"]), total[0]]
if sys.argv[1:]:
    MPI.Init()
    sizes.append(MPI.COMM_WORLD.allreduce(1))
if comm.rank == 0:
    print(*sizes)
comm.Free()
group.Free()
session.Finalize()
if sys.argv[1:]:
    MPI.Finalize()
