"""3 ranks. Faults that every run finds. A comment names each line that a finding must name."""

import contextlib
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank = world.rank
ints, floats = np.arange(4), np.zeros(4)


def record(*types):
    made = MPI.Datatype.Create_struct([1] * len(types), range(0, 8 * len(types), 8), types)
    return made.Commit()


def types_of_messages(comm):
    if rank == 0:
        comm.Send(ints, 1)  # message: sent
        for step in range(3000):
            comm.Send(ints if step % 3 == 2 else floats, 1, tag=1)  # repeated: sent
        comm.Send([floats, 1, record(MPI.INT, MPI.INT, MPI.FLOAT)], 2)  # struct: sent
        comm.Send([ints, MPI.BYTE], 2, tag=1)  # bytes: sent
        persistent = comm.Send_init(ints, 2, tag=2)  # persistent: sent
        persistent.Start()
        persistent.Wait()
        persistent.Free()
    elif rank == 1:
        comm.Recv(floats, MPI.ANY_SOURCE, tag=0)  # message: read
        for _ in range(3000):
            comm.Irecv(floats, 0, tag=1).Wait()  # repeated: read
    else:
        comm.Recv([floats, 3, MPI.INT], 0, tag=0)  # struct: read
        comm.Recv(ints, 0, tag=1)  # bytes: read
        comm.Mprobe(0, tag=2).Recv(floats)  # persistent: read


def one_step_of_many(comm):
    for step in range(300):
        for _ in range(step * step % 5):
            comm.Barrier()
        comm.Bcast(ints if (step, rank) == (150, 2) else floats)  # one step


def operations(comm):
    comm.Allreduce(MPI.IN_PLACE, floats, MPI.MAX if rank == 1 else MPI.SUM)  # operation


def counts(comm):
    # With more members, a library may choose two algorithms and hang.
    pair = comm.Split(rank == 1)
    with contextlib.suppress(MPI.Exception):
        pair.Bcast(floats[: 4 if rank == 2 else 3])  # count


def varying_counts(comm):
    with contextlib.suppress(MPI.Exception):
        comm.Gatherv(floats[:2], [np.zeros(7), [2, 2, 3]])  # varying


def wrong_argument(comm):
    for _ in range(2):
        with contextlib.suppress(MPI.Exception):
            if rank == 1:
                comm.Send(floats, dest=7)  # argument


def head_to_head(comm):
    if rank < 2:
        comm.Send(floats, 1 - rank)  # head to head
        comm.Recv(floats)


def receive_before_broadcast(comm):
    if rank == 1:
        comm.Recv(floats, 0)  # crossed: receive
    comm.Bcast(floats, root=0)  # crossed: broadcast
    if rank == 0:
        comm.Send(floats, 1)


def backlog(comm):
    if rank == 2:
        requests = [comm.Isend(floats, 0) for _ in range(1500)]  # backlog: sent
        MPI.Request.Waitall(requests)
    elif rank == 0:
        time.sleep(2)
        for _ in range(1500):
            comm.Recv(floats, 2)  # backlog: read


def leaks(comm):
    for _ in range(120):
        MPI.COMM_SELF.Dup()  # communicators
        MPI.COMM_SELF.Dup().Free()
    for _ in range(1200):
        MPI.INT.Create_contiguous(2)  # datatypes


for fault in (
    *(types_of_messages, one_step_of_many, operations, counts, varying_counts, wrong_argument),
    *(head_to_head, receive_before_broadcast, backlog, leaks),
):
    fault(world.Dup())
    world.Barrier()
