"""The demo's first cell: heat spreading through a plate, cut into one strip of rows a rank."""

import os
import time

import numpy as np
from mpi4py import MPI

import mpiscope

ROWS, COLUMNS = 256, 1024
STEPS_PER_CHECK = 50


class Plate:
    def __init__(self, comm: MPI.Intracomm, rows: int = ROWS) -> None:
        self.comm = comm.Create_cart([comm.size])
        self.comm.Set_name("strips")
        self.above, self.below = self.comm.Shift(0, 1)
        # The first and last rows are halos: copies of the neighbours' edges.
        self.heat = np.zeros((rows + 2, COLUMNS))
        self.heat[:, 0] = 100.0

    def exchange_halos(self) -> None:
        comm, heat = self.comm, self.heat
        requests = [
            comm.Irecv(heat[0], source=self.above),
            comm.Irecv(heat[-1], source=self.below),
            comm.Isend(heat[1], dest=self.above),
            comm.Isend(heat[-2], dest=self.below),
        ]
        MPI.Request.Waitall(requests)

    def relax(self) -> None:
        heat = self.heat
        heat[1:-1, 1:-1] = (heat[:-2, 1:-1] + heat[2:, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:]) / 4

    def solve(self, seconds: float) -> float:
        """Take Jacobi steps for about so long, and return how much the last few changed."""
        deadline = time.monotonic() + seconds
        change, stop = np.zeros(1), np.zeros(1, dtype=bool)
        while not stop[0]:
            before = self.heat.copy()
            with mpiscope.region("relax"):
                for _ in range(STEPS_PER_CHECK):
                    self.exchange_halos()
                    self.relax()
            with mpiscope.region("check"):
                change[0] = np.abs(self.heat - before).max()
                self.comm.Allreduce(MPI.IN_PLACE, change, op=MPI.MAX)
                # One clock decides, so that all ranks stop after the same step.
                stop[0] = time.monotonic() > deadline
                self.comm.Bcast(stop, root=0)
        return float(change[0])


def told_to_stop(flag: str) -> bool:
    """Whether the file exists. One rank looks, so that all get the same answer."""
    stop = np.array([MPI.COMM_WORLD.rank == 0 and os.path.exists(flag)])
    MPI.COMM_WORLD.Bcast(stop, root=0)
    return bool(stop[0])


if __name__ == "__main__":
    plate = Plate(MPI.COMM_WORLD)
