"""One injected delay for each kind of wait, each in a region named after its case.

Rank 1 is always the late one, and prints how late it really was. The argument is in seconds.
A case that the machine disturbed is run again, so the last run of its region is the one to judge.
"""

import itertools
import json
import sys
import time

from mpi4py import MPI

import mpiscope

comm = MPI.COMM_WORLD
late = comm.rank == 1
DELAY_S = float(sys.argv[1])
LARGE = 1 << 18
small, large, doubled = bytearray(8), bytearray(LARGE), bytearray(16)
strided = [large, 1, MPI.BYTE.Create_vector(LARGE // 64, 32, 64).Commit()]
clock_ns = {}


def dawdle():
    if late:
        time.sleep(delay_s)
    clock_ns["ready"] = time.monotonic_ns()


def no_progress():
    if late:
        request = comm.Isend(strided, 0)
        clock_ns["posted"] = time.monotonic_ns()
        dawdle()
        request.Wait()
    else:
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
for name, action in CASES.items():
    delay_s = DELAY_S
    for index in itertools.count():
        clock_ns.clear()
        comm.Barrier()
        comm.Barrier()
        with mpiscope.region(name):
            if action is not no_progress:
                dawdle()
            action()
            clock_ns["returned"] = time.monotonic_ns()
        # Ranks of one node share this clock.
        early, tardy = comm.allgather(clock_ns)
        # Until the send was posted, the wait was for a late sender.
        delay_ns = tardy["ready"] - max(early["ready"], tardy.get("posted", 0))
        blocked = early["returned"] > tardy["ready"]
        rest_ns = early["returned"] - early["ready"] - delay_ns
        if blocked and (name.startswith("nothing") or 4 * rest_ns > delay_ns):
            delay_s = min(2 * delay_s, 16 * DELAY_S)
        # A receiver that answers at once can let Isend finish the transfer.
        elif blocked or action is not no_progress or index >= 2:
            break
    results[name] = {"index": index, "blocked": blocked, "delay_ns": delay_ns}
if late:
    print(json.dumps(results))
