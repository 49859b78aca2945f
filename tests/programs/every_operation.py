"""On three ranks: each kind of message and collective, threads, and regions that do not nest.

It then rests until the file exists that its argument names.
"""

import os
import sys
import threading
import time

from mpi4py import MPI

import mpiscope

world = MPI.COMM_WORLD
me = world.rank
# Its ranks are the reverse of the job's.
mirror = world.Split(0, -me)
mirror.Set_name("=mirror é")
right, left = (mirror.rank + 1) % 3, (mirror.rank - 1) % 3

with mpiscope.region("ring"), mpiscope.region('=HYPERLINK("x")'):
    mirror.Sendrecv(bytes(10 + me), right, 1, bytearray(99), left, 1)
    requests = [mirror.Irecv(bytearray(99), MPI.ANY_SOURCE, 2) for _ in range(2)]
    requests += [mirror.Isend(bytes(size + me), right, 2) for size in (20, 30)]
    MPI.Request.Waitall(requests[::-1])
    requests = [
        mirror.Send_init(bytes(40 + me), right, 3),
        mirror.Recv_init(bytearray(99), left, 3),
    ]
    for _ in range(2):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
    sending = mirror.isend("pickled", right, 4)
    mirror.recv(source=left, tag=4)
    sending.wait()
    mirror.Send(b"", MPI.PROC_NULL)
    withdrawn = mirror.Irecv(bytearray(1), left, 5)
    withdrawn.Test()
    withdrawn.Test()
    withdrawn.Cancel()
    withdrawn.Wait()

mirror.Bcast(bytearray(7), root=0)
total, note = bytearray(8), bytearray(5)
mirror.Iallreduce(MPI.IN_PLACE, [total, MPI.INT]).Wait()
persistent = mirror.Bcast_init(note, root=2)
persistent.Start()
persistent.Wait()
ring = world.Create_cart([3], [True])
ring.Neighbor_allgather(bytes(1), bytearray(2))

inter = world.Split(me == 0).Create_intercomm(0, world, 1 if me == 0 else 0)
inter.Bcast(bytearray(3), root=[1, MPI.PROC_NULL, MPI.ROOT][me])
if me == 0:
    inter.Send(bytes(60), 1, 6)
elif me == 2:
    inter.Recv(bytearray(99), 0, 6)


def interrupt():
    """Ends a region while the main thread is in a call that only this thread can end."""
    with mpiscope.region("aside"):
        entered.set()
        MPI.COMM_SELF.Recv(bytearray(1), 0, 7)
    MPI.COMM_SELF.Send(b"x", 0, 8)


entered = threading.Event()
thread = threading.Thread(target=interrupt)
thread.start()
entered.wait()
MPI.COMM_SELF.Sendrecv(b"x", 0, 7, bytearray(1), 0, 8)
thread.join()

first, second = mpiscope.region("first"), mpiscope.region("second")
first.__enter__()
second.__enter__()
first.__exit__(None, None, None)
second.__exit__(None, None, None)

# A call within a call.
key = MPI.Comm.Create_keyval(delete_fn=lambda *_: world.Barrier())
ring.Set_attr(key, 1)
ring.Free()


def rest():
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)


rest()
