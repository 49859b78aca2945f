"""Calls MPI by many paths and methods, on one rank. Prints the paths that Python itself saw."""

import collections
import ctypes
import itertools
import json
import random
import sys
import threading

from mpi4py import MPI
from mpi4py.util import pkl5

from mpiscope import region

comm = MPI.COMM_WORLD
seen = collections.Counter()


def note_path():
    frame, path = sys._getframe(1), []
    while frame is not None and "threading" not in frame.f_code.co_filename:
        path.insert(0, (frame.f_code.co_qualname, frame.f_lineno))
        frame = frame.f_back
    seen[tuple(path)] += 1


def meet(_=None):
    note_path(), comm.Barrier()


def left(depth=0):
    return left(depth - 1) if depth else meet()


def right(depth=0):
    return right(depth - 1) if depth else meet()


def each(count):
    for _ in range(count):
        yield meet()


class Solver:
    def __init__(self):
        meet()


package = {"note_path": note_path}
source = "def solve(comm): reduce(comm)\ndef reduce(comm): note_path(), comm.Barrier()"
exec(compile(source, "/site-packages/solver.py", "exec"), package)

with region("paths"):
    random.seed(1)
    kept = []
    for _ in range(600):
        # Two paths may differ only in their outermost frame, or only far from either end.
        random.choice([left, right])(random.choice([0, 1, 20]))
        if random.random() < 0.5:
            left(20)
        else:
            left(20)
        kept.append(each(2))
        list(kept[-1])
        Solver()
        list(map(meet, [0]))
        package["solve"](comm)
    for number in range(30):
        exec(compile("\n" * number + "meet()", "made", "exec"))
    for target in (left, right, left):
        thread = threading.Thread(target=target, args=[2])
        thread.start()
        thread.join()

with region("methods"):
    data, send, big = bytearray(1), comm.Send, pkl5.Intracomm(comm)
    for _ in range(50):
        for name in ("allreduce", "scan", "bcast", "allgather"):
            getattr(comm, name)(0)
        send(data, MPI.PROC_NULL)
        comm.send(data, MPI.PROC_NULL), comm.Send(data, MPI.PROC_NULL)
        comm.recv(source=MPI.PROC_NULL)
        big.bcast(0)
        assert comm.size == 1

with region("compiled"):
    helper = ctypes.CDLL(sys.argv[1])
    for _ in range(3):
        helper.twice()


def descend(depth):
    return descend(depth - 1) if depth else comm.Barrier()


def branch(turns):
    if not turns:
        return comm.Barrier()
    if turns[0]:
        return branch(turns[1:])
    return branch(turns[1:])


with region("deep"):
    for _ in range(5):
        descend(400)
with region("many"):
    for turns in itertools.product((0, 1), repeat=13):
        branch(turns)
with region("later"):
    descend(1)
print(json.dumps(list(seen.items())))
