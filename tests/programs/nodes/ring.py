"""Passes messages round a ring until rank 0 finds the file `stop`, then reports as JSON."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

children_ended = []
signal.signal(signal.SIGCHLD, lambda *_: children_ended.append(True))
# A relay must not be left on the core that a rank is bound to.
cpus = os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(cpus)])

from mpi4py import MPI  # noqa: E402

import mpiscope  # noqa: E402

os.sched_setaffinity(0, cpus)
comm = MPI.COMM_WORLD
after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
sent, received = bytearray(1), bytearray(1)
# The wall clock is the same on all the hosts of a test, and mpiscope does not use it.
wall_ns = []
while not received[0]:
    time.sleep(0.01)
    with mpiscope.region("turn"):
        began = time.time_ns()
        comm.Send(sent, MPI.PROC_NULL)
        wall_ns.append((began, time.time_ns()))
        comm.Sendrecv(sent, after, recvbuf=received, source=before)
    if comm.rank == 0:
        received[0] = Path("stop").exists()
        Path("turn.draft").write_text(str(len(wall_ns)))
        Path("turn.draft").replace("turn")
    comm.Bcast(received)

try:
    has_children = os.waitpid(-1, os.WNOHANG) is not None
except ChildProcessError:
    has_children = False
report = {
    "host": socket.gethostname(),
    "wall_ns": wall_ns,
    "monotonic_s": time.monotonic(),
    "children": has_children or bool(children_ended),
}
reports = comm.gather(report)
if comm.rank == 0:
    json.dump(reports, sys.stdout)
