"""Each kind of point-to-point call on 3 ranks, a region each. Rank 0 receives."""

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from mpiscope import region

world = MPI.COMM_WORLD
rank = world.rank


def data(size):
    return np.zeros(size, np.uint8)


def step(name):
    world.Barrier()
    return region(name)


with step("modes"):
    if rank == 1:
        MPI.Attach_buffer(data(10_000))
        world.Send(data(11), 0, 1)
        world.Ssend(data(12), 0, 2)
        world.Bsend(data(13), 0, 3)
        MPI.Detach_buffer()
    elif rank == 0:
        for tag in (1, 2, 3):
            world.Recv(data(100), 1, tag)

with step("proc_null"):
    world.Send(data(5), MPI.PROC_NULL, 1)
    world.Recv(data(5), MPI.PROC_NULL, 1)
    world.Irecv(data(5), MPI.PROC_NULL, 1).Wait()
    world.Isend(data(5), MPI.PROC_NULL, 1).Wait()
    world.Mprobe(MPI.PROC_NULL).Recv(data(5))

with step("wildcard"):
    if rank == 2:
        world.Send(data(21), 0, 7)
        world.Send(data(22), 0, 8)
    elif rank == 0:
        world.Recv(data(100), MPI.ANY_SOURCE, MPI.ANY_TAG)
        world.Irecv(data(100), MPI.ANY_SOURCE, MPI.ANY_TAG).Wait()

with step("shared_handles"):
    if rank == 1:
        buffers = [data(size) for size in (1, 2, 3)]
        requests = [world.Isend(buffer, 0, len(buffer)) for buffer in buffers]
        for request in reversed(requests):
            request.Wait()
    elif rank == 0:
        buffers = [data(9) for _ in range(3)]
        MPI.Request.Waitall([world.Irecv(buffers[tag - 1], 1, tag) for tag in (1, 2, 3)])

with step("out_of_order"):
    if rank == 1:
        for size in (31, 32, 33):
            world.Send(data(size), 0, 5)
    elif rank == 0:
        buffers = [data(100) for _ in range(3)]
        sources = (1, MPI.ANY_SOURCE, 1)
        requests = [world.Irecv(buffers[i], sources[i], 5) for i in range(3)]
        for request in reversed(requests):
            request.Wait()

with step("cancel"):
    if rank == 0:
        buffers = [data(100), data(100)]
        cancelled, kept = (world.Irecv(buffer, 1, 6) for buffer in buffers)
        cancelled.Cancel()
    world.Barrier()
    if rank == 1:
        world.Send(data(41), 0, 6)
    elif rank == 0:
        kept.Wait()
        cancelled.Wait()

with step("persistent"):
    if rank < 2:
        buffers = [data(51 if rank else 100), data(52 if rank else 100)]
        make = world.Send_init if rank else world.Recv_init
        requests = [make(buffer, 0 if rank else MPI.ANY_SOURCE, 9) for buffer in buffers]
        for _ in range(3):
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests)
        # Waiting for an inactive request completes nothing.
        requests[0].Wait()
        for request in requests:
            request.Free()

with step("matched_probe"):
    if rank == 2:
        for size in (61, 62):
            world.Send(data(size), 0, 4)
    elif rank == 0:
        first = world.Mprobe(MPI.ANY_SOURCE, MPI.ANY_TAG)
        while not (second := world.Improbe(2, 4)):
            pass
        second.Irecv(data(100)).Wait()
        first.Recv(data(100))

with step("completions"):
    if rank == 1:
        for tag in range(40):
            world.Send(data(tag + 1), 0, tag)
    elif rank == 0:
        buffers = [data(100) for _ in range(40)]
        requests = [world.Irecv(buffer, 1, tag) for tag, buffer in enumerate(buffers)]
        MPI.Request.Waitany(requests[:2])
        while MPI.Request.Testany(requests[:2]) != (MPI.UNDEFINED, True):
            pass
        while MPI.Request.Waitsome(requests[2:6]) is not None:
            pass
        while MPI.Request.Testsome(requests[6:10]) is not None:
            pass
        while not requests[10].Get_status():
            pass
        while not MPI.Request.Testall(requests[10:]):
            pass

with step("sendrecv"):
    right, left = (rank + 1) % 3, (rank - 1) % 3
    world.Sendrecv(data(70 + rank), right, 1, data(100), left, 1)
    world.Sendrecv_replace(data(75), right, 2, MPI.ANY_SOURCE, 2)

if MPI.get_vendor()[0] == "Open MPI" and MPI.get_vendor()[1][0] >= 5:
    with step("isendrecv"):
        sent, got = data(7), data(50)
        world.Isendrecv(sent, right, 3, got, left, 3).Wait()

with step("derived"):
    column = MPI.DOUBLE.Create_vector(4, 1, 10).Commit()
    if rank == 1:
        world.Send([np.zeros(80), 2, column], 0)
    elif rank == 0:
        request = world.Irecv([buffer := np.zeros(200), 3, column], 1)
    column.Free()
    if rank == 0:
        request.Wait()

with step("split"):
    backwards = world.Split(0, -rank)
    if rank == 2:
        backwards.Send(data(81), 2, 3)
    elif rank == 0:
        backwards.Recv(data(100), MPI.ANY_SOURCE, 3)

with step("inter"):
    half = world.Split(rank > 0, rank)
    inter = half.Create_intercomm(0, world, 0 if rank else 1, 99)
    if rank == 2:
        inter.Send(data(82), 0, 3)
    elif rank == 0:
        inter.Recv(data(100), 1, 3)

with step("pickle"):
    if rank == 1:
        world.send("x" * 1000, 0, 3)
    elif rank == 0:
        world.recv()

with step("pkl5"):
    if rank == 1:
        pkl5.Intracomm(world).send(data(1_000_000), 0)
    elif rank == 0:
        pkl5.Intracomm(world).recv(source=1)

with step("errors"):
    if rank == 1:
        try:
            world.Send(data(1), 77, 0)
        except MPI.Exception:
            world.Send(data(91), 0, 12)
            world.Send(data(92), 0, 12)
    elif rank == 0:
        try:
            world.Recv(data(10), 1, 12)
        except MPI.Exception:
            world.Recv(data(100), 1, 12)

if MPI.Get_version() >= (4, 0):
    with step("partitioned"):
        if rank < 2:
            make = world.Psend_init if rank else world.Precv_init
            request = make(buffer := data(400), 4, 1 - rank, 2)
            request.Start()
            if rank:
                request.Pready_range(0, 3)
            request.Wait()
            request.Free()
