"""2 ranks. Faults that a checked run finds. A comment names each line that a finding must name."""

import contextlib
import ctypes
import mmap

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, other = world.rank, 1 - world.rank
grid, room = np.zeros((4, 4)), np.zeros(16)
hidden = mmap.mmap(-1, 4096)
column = MPI.DOUBLE.Create_vector(4, 1, 4).Commit()


def modified(comm):
    request = comm.Isend([grid, 1, column], other)  # modified: sent
    grid[3, 0] += 1
    comm.Recv(room, other)
    request.Wait()  # modified: completed


def modified_persistent(comm):
    request = comm.Send_init(grid, other)  # persistent
    for step in range(4):
        grid[0, 1] = step
        request.Start()
        grid[0, 1] += step % 2
        comm.Recv(room, other)
        request.Wait()
    request.Free()


def overlapping(comm):
    first = comm.Irecv(room[:4], other)  # overlap: first
    second = comm.Irecv(room[3:7], other)  # overlap: second
    for _ in range(2):
        comm.Send(grid[0], other)
    MPI.Request.Waitall([first, second])


def aliased(comm):
    comm.Sendrecv(room[:4], other, recvbuf=room[2:6], source=other)  # aliased


def dropped(comm):
    request = comm.Irecv(room, other)
    comm.Isend(np.ones(2), other)  # dropped array
    request.Wait()
    request = comm.irecv(source=other)
    comm.isend([rank], other)  # dropped pickle
    request.wait()


def released_later(comm):
    block = np.ones((2, 2))
    request = comm.Irecv(room, other)
    comm.Isend(block[1], other)  # released: sent
    request.Wait()
    del block  # released: freed


def orders(comm):
    matrix = np.zeros((2, 3), order="CF"[rank])
    comm.Bcast(matrix)  # order


def too_short(comm):
    if rank == 0:
        comm.Send([np.zeros(3), 4, MPI.DOUBLE], 1)  # short
    else:
        comm.Recv(room, 0)


def uncommitted(comm):
    pair = MPI.DOUBLE.Create_contiguous(2)  # uncommitted: made
    with contextlib.suppress(MPI.Exception):
        comm.Send([room, 1, pair], other)  # uncommitted: used
    pair.Free()


def windows(comm):
    window = MPI.Win.Allocate(8 * (4 + 4 * rank), 8, comm=comm)  # bounds: made
    with contextlib.suppress(MPI.Exception):
        window.Get(room[:1], other)  # no epoch
    window.Fence()
    with contextlib.suppress(MPI.Exception):
        window.Get(room[:2], other, target=3)  # bounds: reached
    window.Fence()
    window.Free()


def unreadable(comm):
    """It stands for a GPU's memory. A broadcast to nobody does not touch it."""
    start = MPI.buffer(hidden).address
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(hidden)), 0)
    MPI.COMM_SELF.Ibcast(hidden).Wait()  # unreadable


for fault in (
    *(modified, modified_persistent, overlapping, aliased, dropped, released_later, orders),
    *(too_short, uncommitted, windows, unreadable),
):
    fault(world.Dup())
    world.Barrier()
