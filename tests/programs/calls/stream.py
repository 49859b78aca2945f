"""Queries, polls, callbacks, threads, short-lived code and a fork, on 2 ranks."""

import os
import threading

import numpy as np
from mpi4py import MPI

from mpiscope import region

world = MPI.COMM_WORLD
rank = world.rank
byte = np.zeros(1, np.uint8)

with region("queries"):
    for _ in range(1000):
        MPI.Wtime()

with region("polls"):
    for _ in range(500):
        world.Iprobe(tag=1)
    request = world.Irecv(byte, 1 - rank, 1)
    for _ in range(300):
        request.Test()
    world.Barrier()
    world.Send(byte, 1 - rank, 1)
    request.Wait()

with region("callback"):
    key = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, inner: inner.Free())
    outer = world.Dup()
    outer.Set_attr(key, world.Dup())
    outer.Free()

with region("short-lived code"):
    for number in range(50):
        exec(compile("\n" * number + "MPI.COMM_SELF.Barrier()", f"made {number}", "exec"))

with region("one instruction"):
    for size in range(1, 21):
        datatype = MPI.BYTE.Create_contiguous(size).Commit()
        for method in (MPI.COMM_SELF.Send, MPI.COMM_SELF.Ssend, MPI.COMM_SELF.Bcast):
            for each in (datatype, MPI.SHORT):
                method(
                    [bytearray(100), 1, each], 0 if method.__name__ == "Bcast" else MPI.PROC_NULL
                )
        datatype.Free()

with region("fork"):
    if (child := os.fork()) == 0:
        with region("in the child"):
            MPI.Wtime()
        os._exit(0)
    os.waitpid(child, 0)


def exchange(tag):
    for size in range(1, 101):
        request = world.Irecv(inbox := np.zeros(1000, np.uint8), MPI.ANY_SOURCE, tag)
        world.Send(inbox[:size].copy(), 1 - rank, tag)
        request.Wait()


with region("threads"):
    threads = [threading.Thread(target=exchange, args=[tag]) for tag in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

with region("outer"):
    for _ in range(3):
        with region("inner"):
            world.Barrier()
    world.Barrier()
