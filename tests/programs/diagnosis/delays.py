"""One injected delay for each kind of wait, each in a region named after its case.

Rank 1 is always the late one: it waits until rank 0 is inside MPI, and then for as many seconds as
the argument says. It prints how late it really was.
"""

import json
import mmap
import os
import sys
import tempfile
import time

import psutil
from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
late = comm.rank == 1
DELAY_S = float(sys.argv[1])
LARGE = 1 << 18
small, large, doubled = bytearray(8), bytearray(LARGE), bytearray(16)
strided = [large, 1, MPI.BYTE.Create_vector(LARGE // 64, 32, 64).Commit()]
clock_ns = {}
other = psutil.Process(comm.allgather(os.getpid())[1 - comm.rank])
# A byte for each rank, through which they tell each other how far they are without calling MPI.
with tempfile.NamedTemporaryFile() as own, open(comm.bcast(own.name), "r+b") as shared:
    shared.truncate(2)
    reached = mmap.mmap(shared.fileno(), 2)
    comm.Barrier()


def wait_until(condition):
    while not condition():
        time.sleep(0.002)


def effort():
    return sum(other.cpu_times()[:2]), other.num_ctx_switches().involuntary


def dawdle(delay_s=DELAY_S):
    if late:
        wait_until(lambda: reached[0] == number)
        # Rank 0 has only its call before it, so once it has had the core it is spinning in MPI.
        cpu_s, turns = effort()
        wait_until(lambda: effort()[0] > cpu_s + 0.025 or effort()[1] > turns + 10)
        time.sleep(delay_s)
    else:
        reached[0] = number
    clock_ns["ready"] = time.monotonic_ns()


def no_progress():
    if late:
        request = comm.Isend(strided, 0)
        reached[1] = number
        # It must outlast the transfer that follows, also on a busy machine.
        dawdle(max(DELAY_S, 0.5))
        request.Wait()
    else:
        # A receiver that answered at once could let Isend finish the transfer.
        wait_until(lambda: reached[1] == number)
        dawdle()
        comm.Recv(strided, 1)


def waitall():
    requests = [comm.Irecv(bytearray(8), 1 - comm.rank, tag) for tag in range(3)]
    requests += [comm.Isend(small, 1 - comm.rank, tag) for tag in range(3)]
    MPI.Request.Waitall(requests)


CASES = {
    "late_sender": lambda: comm.Send(small, 0) if late else comm.Recv(small, MPI.ANY_SOURCE),
    "late_sender in lowercase": lambda: comm.send(1, 0) if late else comm.recv(source=1),
    "late_sender in a probe": lambda: (
        comm.Send(small, 0) if late else (comm.Probe(1), comm.Recv(small, 1))
    ),
    "late_sender in Waitall": waitall,
    "late_sender in Sendrecv": lambda: comm.Sendrecv_replace(large, 1 - comm.rank),
    "late_receiver": lambda: comm.Recv(large, 0) if late else comm.Send(large, 1),
    "late_receiver in Wait": lambda: comm.Recv(small, 0) if late else comm.Issend(small, 1).Wait(),
    "wait_at_collective": lambda: comm.Allgather(small, doubled),
    "wait_at_collective in Wait": lambda: comm.Ibarrier().Wait(),
    "late_root": lambda: comm.Bcast(small, root=1),
    "early_root": lambda: comm.Gather(small, doubled, root=0),
    "nothing for an eager send": lambda: comm.Recv(small, 0) if late else comm.Send(small, 1),
    "no_progress": no_progress,
}

results = {}
for number, (name, action) in enumerate(CASES.items(), 1):  # noqa: B007
    with mpiscope.region(name):
        if action is not no_progress:
            dawdle()
        action()
        clock_ns["returned"] = time.monotonic_ns()
    # Ranks of one node share this clock.
    early, tardy = comm.allgather(clock_ns)
    blocked = early["returned"] > tardy["ready"]
    results[name] = {"blocked": blocked, "delay_ns": tardy["ready"] - early["ready"]}
if late:
    print(json.dumps(results))
