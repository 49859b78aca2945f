"""A tool that fetches a number from a reserved rank before each barrier."""

from pathlib import Path

import mpiscope


class Tickets(mpiscope.Tool):
    def MPI_Barrier(self, call):
        comm = self.tool_comm
        comm.send(comm.rank, dest=comm.rank % comm.remote_size)
        comm.recv(source=comm.rank % comm.remote_size)
        return call.proceed()

    def serve(self, comm):
        from mpi4py import MPI

        askers = []
        try:
            while len(askers) != int(self.options.get("most", -1)):
                askers.append(comm.recv())
                comm.send(len(askers), dest=askers[-1])
        finally:
            total = MPI.COMM_WORLD.allreduce(len(askers))
            Path(f"{comm.rank}.served").write_text(f"{askers} of {total}")
        raise ValueError("out of tickets")
