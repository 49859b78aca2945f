"""Three ranks, of which one is late while the others poll, or are in a less common collective.

Each case is a region. Its late rank waits until the others have begun it, and then a little more.
"""

import mmap
import tempfile
import time

from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
rank = comm.rank
# Intel MPI buffers a Gather of 1 MiB, so that nobody waits.
small, wide, large = bytearray(8), bytearray(16), bytearray(4 << 20)
# A byte for each rank, through which they tell each other how far they are without calling MPI.
with tempfile.NamedTemporaryFile() as own, open(comm.bcast(own.name), "r+b") as shared:
    shared.truncate(3)
    reached = mmap.mmap(shared.fileno(), 3)
    comm.Barrier()

# Three rows of 0, 1 and 2. The ranks of the first are the other way round.
cart = comm.Split(0, -rank).Create_cart([3])
graph = comm.Create_graph([1, 3, 4], [1, 0, 2, 1])
beside = [each for each in (rank - 1, rank + 1) if 0 <= each < 3]
distributed = comm.Create_dist_graph_adjacent(beside, beside)
window = MPI.Win.Allocate(8, comm=comm)


def polling(receive):
    return lambda: comm.Send(small, 0) if rank == 2 else receive() if rank == 0 else None


def poll(test, pause_s=0):
    while not test():
        if pause_s:
            time.sleep(pause_s)


def probe_and_receive():
    poll(lambda: comm.Iprobe(2))
    comm.Recv(small, 2)


def match_and_receive():
    while (message := comm.improbe(2)) is None:
        pass
    message.recv()


def test_each():
    requests = [MPI.Request(), comm.Irecv(small, 2)]
    poll(lambda: all(request.Test() for request in requests))


def exchange(topology):
    room = bytearray(8 * topology.indegree)
    return lambda: topology.Neighbor_allgather(small, room)


def start_in_any_order():
    # Intel MPI hangs, also unwatched, unless all start them in one order.
    is_reversed = rank == 0 and MPI.get_vendor()[0] != "Intel MPI"
    MPI.Prequest.Startall(persistent[:: -1 if is_reversed else 1])
    MPI.Request.Waitall(persistent)


CASES = {
    "Test": (2, polling(lambda: poll(comm.Irecv(small, 2).Test))),
    "Test of each": (2, polling(test_each)),
    "Iprobe": (2, polling(probe_and_receive)),
    "Improbe": (2, lambda: comm.send(1, 0) if rank == 2 else rank or match_and_receive()),
    "Test and sleep": (2, polling(lambda: poll(comm.Irecv(small, 2).Test, 0.01))),
    "Test of a barrier": (2, lambda: poll(comm.Ibarrier().Test)),
    "Scan": (1, lambda: comm.Scan(MPI.IN_PLACE, small, MPI.BOR)),
    "Cartesian": (2, exchange(cart)),
    "graph": (2, exchange(graph)),
    "distributed graph": (2, exchange(distributed)),
    "large Gather": (0, lambda: comm.Gather(large, large * 3, root=0)),
    "Fence": (2, window.Fence),
}
if MPI.Get_library_version().startswith("Open MPI v4"):
    persistent = []
else:
    persistent = [comm.Barrier_init(), comm.Allreduce_init(MPI.IN_PLACE, wide, MPI.BOR)]
    broadcast = comm.Bcast_init(small, root=2)
    CASES["persistent"] = CASES["persistent again"] = (2, start_in_any_order)
    CASES["persistent Bcast"] = (2, lambda: (broadcast.Start(), broadcast.Wait()))

for number, (name, (late, action)) in enumerate(CASES.items(), 1):
    with mpiscope.region(name):
        reached[rank] = number
        if rank == late:
            poll(lambda number=number: min(reached[:]) == number, 0.002)
            # How much a polling rank runs shows in its samples, which come three times a second.
            time.sleep(1.5 if "Test" in name or "probe" in name else 0.25)
        action()
    comm.Barrier()
window.Free()
