"""Three ranks exchange with both neighbours, from two files of one name and one with a long name.

Rank 0 comes late to each exchange, so that the calls of the others are long enough to point at.
"""

import time

from mpi4py import MPI

comm = MPI.COMM_WORLD
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
EXCHANGES = {
    "mesh/utils.py": "comm.Sendrecv(bytes(64), right, 5, bytearray(64), left, 5)",
    "io/utils.py": "MPI.Request.Waitall([comm.Isend(b'x', right, 1), comm.Isend(b'x', left, 2), "
    "comm.Irecv(bytearray(1), left, 1), comm.Irecv(bytearray(1), right, 2)])",
    f"a_{'very_' * 30}long_name.py": "comm.Ssend(b'x', 0) if comm.rank == 1 else None",
}

for file, code in EXCHANGES.items():
    comm.Barrier()
    time.sleep(0.4 * (comm.rank == 0))
    exec(compile(code, f"/project/{file}", "exec"))
if comm.rank == 0:
    comm.Recv(bytearray(1), 1)
comm.Send(b"x", MPI.PROC_NULL)
