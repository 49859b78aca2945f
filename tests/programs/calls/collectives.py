"""Every collective on 3 ranks in each of its forms, a region each. The root is rank 1."""

import numpy as np
from mpi4py import MPI

from mpiscope import region

world = MPI.COMM_WORLD
rank = world.rank
ROOT = 1
COUNTS = [1, 2, 3]
line = world.Create_cart([3], [True])
# Rank 0 sends to both others.
star = world.Create_dist_graph_adjacent([0] if rank else [], [] if rank else [1, 2])


def ints(count):
    return np.zeros(count, np.int32)


def uneven(counts=COUNTS):
    return [ints(sum(counts)), counts]


def mixed(types):
    return [
        np.zeros(8 * len(types), np.uint8),
        [1] * len(types),
        range(0, 8 * len(types), 8),
        types,
    ]


def at_root(value, elsewhere=None):
    return value if rank == ROOT else elsewhere


KINDS = [MPI.BYTE, MPI.INT, MPI.DOUBLE]
CASES = {
    "Barrier": (world,),
    "Bcast": (world, ints(5), ROOT),
    "Gather": (world, ints(2), at_root(ints(6)), ROOT),
    "Gather in place": (world, at_root(MPI.IN_PLACE, ints(2)), at_root(ints(6)), ROOT),
    "Gatherv": (world, ints(rank + 1), at_root(uneven()), ROOT),
    "Gatherv in place": (world, at_root(MPI.IN_PLACE, ints(rank + 1)), at_root(uneven()), ROOT),
    "Scatter": (world, at_root(ints(6)), ints(2), ROOT),
    "Scatter in place": (world, at_root(ints(6)), at_root(MPI.IN_PLACE, ints(2)), ROOT),
    "Scatterv": (world, at_root(uneven()), ints(rank + 1), ROOT),
    "Scatterv in place": (world, at_root(uneven()), at_root(MPI.IN_PLACE, ints(rank + 1)), ROOT),
    "Allgather": (world, ints(2), ints(6)),
    "Allgather in place": (world, MPI.IN_PLACE, ints(6)),
    "Allgatherv": (world, ints(rank + 1), uneven()),
    "Allgatherv in place": (world, MPI.IN_PLACE, uneven()),
    "Alltoall": (world, ints(6), ints(6)),
    "Alltoall in place": (world, MPI.IN_PLACE, ints(6)),
    "Alltoallv": (world, uneven(), uneven([rank + 1] * 3)),
    "Alltoallv in place": (world, MPI.IN_PLACE, uneven([2, 2, 2])),
    "Alltoallw": (world, mixed(KINDS), mixed([KINDS[rank]] * 3)),
    "Reduce": (world, ints(5), at_root(ints(5)), MPI.SUM, ROOT),
    "Reduce in place": (world, at_root(MPI.IN_PLACE, ints(5)), at_root(ints(5)), MPI.SUM, ROOT),
    "Allreduce": (world, ints(5), ints(5)),
    "Allreduce in place": (world, MPI.IN_PLACE, ints(5)),
    "Scan": (world, ints(5), ints(5)),
    "Exscan": (world, ints(5), ints(5)),
    "Reduce_scatter": (world, ints(6), ints(rank + 1), COUNTS),
    "Reduce_scatter in place": (world, MPI.IN_PLACE, ints(6), COUNTS),
    "Reduce_scatter_block": (world, ints(6), ints(2)),
    "Neighbor_allgather": (line, ints(2), ints(4)),
    "Neighbor_allgatherv": (star, ints(2), uneven([2] if rank else [])),
    "Neighbor_alltoall": (line, ints(4), ints(4)),
    "Neighbor_alltoallv": (star, uneven([] if rank else [1, 2]), uneven([rank] if rank else [])),
    "Neighbor_alltoallw": (line, mixed([MPI.INT] * 2), mixed([MPI.INT] * 2)),
}

# Rank 1 and rank 0 on one side, in that order, and rank 2 on the other.
side = world.Split(rank // 2, -rank)
inter = side.Create_intercomm(0, world, 1 if rank == 2 else 2, 5)
inter_root = [MPI.PROC_NULL, MPI.ROOT, 0][rank]
CASES |= {
    # First: both libraries lose count of nonblocking collectives on a rank that passes PROC_NULL.
    "Allgather inter": (inter, ints(2), ints(4 if rank == 2 else 2)),
    "Bcast inter": (inter, ints(5), inter_root),
    "Gather inter": (inter, ints(2), ints(2), inter_root),
    "Reduce inter": (inter, ints(5), ints(5), MPI.SUM, inter_root),
}

vendor, version = MPI.get_vendor()
for case, (comm, *arguments) in CASES.items():
    name = case.split()[0]
    with region(f"{case}/blocking"):
        getattr(comm, name)(*arguments)
    # MPICH 4.0 wants a send buffer from this root, and Open MPI 4 has no persistent collectives.
    if case == "Reduce inter" and vendor == "MPICH" and version < (4, 1):
        continue
    with region(f"{case}/nonblocking"):
        getattr(comm, f"I{name.lower()}")(*arguments).Wait()
    if vendor == "Open MPI" and version < (5,):
        continue
    with region(f"{case}/persistent"):
        request = getattr(comm, f"{name}_init")(*arguments)
        request.Start()
        request.Wait()
        request.Free()
