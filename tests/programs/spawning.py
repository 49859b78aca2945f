"""Spawns in several ways. Each process prints its pid, and for each message the sender's."""

import os
import sys
import time
from pathlib import Path

import mpi4py
import numpy as np

from mpiscope import region

role = sys.argv[1]
mpi4py.rc.initialize, mpi4py.rc.finalize = False, True

from mpi4py import MPI  # noqa: E402

if role == "one_of_two":
    # Both children become ranks before either spawn can return, so that times cannot tell the two
    # calls apart.
    with region("waiting for the other"):
        Path(f"{os.getpid()}.child").touch()
        while len(list(Path().glob("*.child"))) < 2:
            time.sleep(0.01)

MPI.Init_thread()
world, parents = MPI.COMM_WORLD, MPI.Comm.Get_parent()


def spawn(comm, count, *arguments, root=0):
    return comm.Spawn(sys.executable, [__file__, *arguments], count, root=root)


def pass_on(comm, tag, dest=None, source=None):
    pid = np.array([os.getpid()])
    if dest is not None:
        comm.Send(pid, dest, tag)
    if source is not None:
        comm.Recv(pid, source, tag)
        os.write(1, f"message {pid[0]} {os.getpid()} {tag}\n".encode())


def meet_and_merge(inter, is_child):
    """The last parent writes to each child, and then all pass a message round in reverse order."""
    if is_child:
        pass_on(inter, 1, source=inter.remote_size - 1)
    elif inter.rank == inter.size - 1:
        for child in range(inter.remote_size):
            pass_on(inter, 1, dest=child)
    merged = inter.Merge(high=is_child)
    inter.Free()
    turned = merged.Split(0, -merged.rank)
    merged.Free()
    # Even unwatched, ANY_SOURCE here often hangs MPICH 5, and Disconnect hangs Open MPI 5.
    pass_on(turned, 2, (turned.rank + 1) % turned.size, (turned.rank - 1) % turned.size)
    turned.Bcast(np.zeros(1), root=0)
    turned.Free()


def greet(children):
    pass_on(children, 4, source=0)
    children.Disconnect()


if role == "family":
    meet_and_merge(spawn(world, 2, "child", root=world.size - 1), is_child=False)
elif role == "child":
    meet_and_merge(parents, is_child=True)
    pass_on(world, 3, 1 - world.rank, 1 - world.rank)
    if world.rank == 1:
        greet(spawn(MPI.COMM_SELF, 1, "greeter"))
elif role == "at_once":
    greet(spawn(MPI.COMM_SELF, 1, "one_of_two", sys.argv[2].format(world.rank)))
else:
    pass_on(parents, 4, dest=0)
    parents.Disconnect()
