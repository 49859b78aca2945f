"""3 ranks. Correct, and as close to each fault as the standard allows."""

import array
import sys

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
left, right = (rank - 1) % size, (rank + 1) % size
grid, floats, ints = np.zeros((4, 4)), np.zeros(16), np.zeros(16, "i")
column = MPI.DOUBLE.Create_vector(4, 1, 4).Commit()
pair = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT, MPI.DOUBLE]).Commit()
two_pairs = MPI.Datatype.Create_struct([1, 1, 1], [0, 8, 16], [MPI.INT, MPI.DOUBLE, pair]).Commit()


def shift(sent, into):
    world.Sendrecv(sent, right, recvbuf=into, source=left)


def equal_signatures():
    shift([grid, 1, column], [floats, 4, MPI.DOUBLE])
    shift([grid, 1, two_pairs], [floats, 3, pair])
    shift([ints, 1, MPI.INT], [floats, 1, pair])
    shift([ints, 2, MPI.INT], [floats, 1, MPI.INT_INT])
    shift([floats, 0, MPI.DOUBLE], ints)
    shift(np.zeros(2, "l"), np.zeros(2, "q"))
    long_doubles = MPI.LONG_DOUBLE.Create_indexed_block(1, [0, 2]).Commit()
    world.Bcast([floats, 1, long_doubles])
    long_doubles.Free()
    packed = bytearray(MPI.DOUBLE.Pack_size(16, world))
    shift([packed, MPI.DOUBLE.Pack(grid, packed, 0, world), MPI.PACKED], floats)
    world.Bcast([grid, 1, column] if rank == 0 else floats[:4])


def types_that_take_turns():
    for step in range(60):
        for dtype in ("f8", "i4", "f4")[: 1 + step * step % 3]:
            shift(np.zeros(2, dtype), np.zeros(2, dtype))
            world.Allreduce(MPI.IN_PLACE, np.zeros(step % 7, dtype), (MPI.SUM, MPI.MAX)[step % 2])


def insignificant_arguments():
    counts = [1, 0, 3]
    world.Gatherv(floats[: counts[rank]], [grid, counts] if rank == 1 else None, root=1)
    world.Scatterv(
        [grid, counts] if rank == 0 else None, MPI.IN_PLACE if rank == 0 else floats[: counts[rank]]
    )
    world.Allgatherv(MPI.IN_PLACE, [floats, counts])
    world.Alltoallv([grid, counts], [floats, [counts[rank]] * size])
    world.Reduce_scatter(floats[:4], grid.ravel()[: counts[rank]], counts)
    world.Reduce(MPI.IN_PLACE if rank == 2 else floats, floats if rank == 2 else None, root=2)
    world.gather(world.bcast("x" * rank) * rank)


def two_groups():
    local = world.Split(rank == 0)
    inter = local.Create_intercomm(0, world, int(rank == 0))
    inter.Bcast(floats if rank < 2 else ints, (0, MPI.ROOT, MPI.PROC_NULL)[rank])
    inter.Allgather(ints[:2] if rank else floats[:3], floats[:3] if rank else ints[:4])
    inter.Free()
    local.Free()


def gaps_of_a_strided_type():
    flat = grid.ravel()
    requests = [world.Irecv([flat[at:], 1, column], left, at) for at in (0, 1)]
    requests += [world.Isend([flat[2:], 1, column], right, at) for at in (0, 1)]
    grid[:, 3] += 1
    MPI.Request.Waitall(requests)


def requests_with_one_handle():
    blocks = [np.zeros(1) for _ in range(4)]
    receives = [world.Irecv(floats[at : at + 1], left, at) for at in range(4)]
    sends = [world.Isend(block, right, at) for at, block in enumerate(blocks)]
    for at in (2, 0, 3, 1):
        MPI.Request.Waitall([sends[at], MPI.REQUEST_NULL])
        blocks[at][0] = 1
    MPI.Request.Waitall(receives)


def a_freed_request():
    block = np.zeros(1)
    request = world.Irecv(floats, left)
    world.Isend(block, right).Free()
    request.Wait()
    world.Barrier()
    block[0] = 1


def freed_bytes_that_end_where_a_buffer_begins():
    """Both take 48 bytes, so Python's allocator puts them side by side."""
    pairs = [(bytes(15), array.array("d", [0] * 6)) for _ in range(1000)]
    by_end = {id(before) + sys.getsizeof(before): before for before, _ in pairs}
    block = next(block for _, block in pairs if block.buffer_info()[0] in by_end)
    request = world.Irecv(block, left)
    del pairs, by_end
    world.Send(floats[:6], right)
    request.Wait()


def transposing():
    shift(np.zeros((2, 3), order="F"), np.zeros((3, 2)))
    shift(np.zeros((2, 3), order="F"), np.zeros((2, 3), order="F"))
    shift(np.zeros((1, 3), order="F"), np.zeros((1, 3)))


def sends_in_order():
    if rank > 0:
        world.Recv(floats, left)
    world.Send(floats, right)
    if rank == 0:
        world.Recv(floats, left)


def a_wildcard_that_may_take_either():
    """Rank 2's message may come first only if rank 1's is buffered."""
    if rank == 0:
        for _ in range(2):
            world.Recv(floats)
    elif rank == 1:
        world.Send(floats, 0)
        world.Send(floats, 2)
    else:
        world.Recv(floats, 1)
        world.Send(floats, 0)


def many_receives_posted_early():
    blocks = np.zeros((1500, 1))
    requests = [world.Irecv(block, left) for block in blocks]
    world.Barrier()
    for _ in blocks:
        world.Send(floats[:1], right)
    MPI.Request.Waitall(requests)


def epochs():
    window = MPI.Win.Allocate(16 * (rank + 1), 4 * (1 + rank % 2), comm=world)
    window.Fence()
    window.Put(ints[:2], right, target=4 * right // (1 + right % 2) + 2 // (1 + right % 2))
    window.Fence(MPI.MODE_NOSUCCEED)
    window.Lock(left)
    window.Get(ints[:1], left)
    window.Unlock(left)
    window.Free()


for case in (
    *(equal_signatures, types_that_take_turns, insignificant_arguments, two_groups),
    *(gaps_of_a_strided_type, requests_with_one_handle, a_freed_request, transposing),
    *(sends_in_order, a_wildcard_that_may_take_either, many_receives_posted_early, epochs),
    freed_bytes_that_end_where_a_buffer_begins,
):
    case()
    world.Barrier()
for datatype in (column, pair, two_pairs):
    datatype.Free()
