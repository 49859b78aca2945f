"""Calls MPI by every route. With "late", all is loaded and looked up before the probe comes in."""

import ctypes
import json
import os
import sys

from mpi4py import MPI

from mpiscope.probe import files
from mpiscope.rank import probe

libmpi, before, after, *late = sys.argv[1:]
library = ctypes.CDLL(libmpi)
world = ctypes.c_void_p(MPI.COMM_WORLD.handle)


def addresses():
    fresh = ctypes.CDLL(libmpi)
    present = [each.symbol for each in files.functions() if hasattr(fresh, each.symbol)]
    return {name: ctypes.cast(fresh[name], ctypes.c_void_p).value for name in present}


def call_all(*compiled):
    MPI.COMM_WORLD.Barrier()  # by mpi4py
    library.MPI_Barrier(world)  # by ctypes
    library.PMPI_Barrier(world)  # by the profiling interface
    for each in compiled:
        each.meet()  # by a compiled library


early = ctypes.CDLL(before)
if late:
    call_all(early)
    unwatched = addresses()
    probe.attach(json.loads(late[0]))

later = ctypes.CDLL(after)
call_all(early, later)
watched = addresses()
with open("/proc/self/maps") as maps:
    core = [line.split()[0].split("-") for line in maps if probe.current().core_path in line]
low, high = int(core[0][0], 16), int(core[-1][1], 16)
report = {
    "wrapped": [name for name, address in watched.items() if low <= address < high],
    "present": list(watched),
    "probe_exports_mpi": hasattr(ctypes.CDLL(probe.current().core_path), "MPI_Send"),
}
if late:
    probe.detach()
    call_all(early, later)
    report["restored"] = addresses() == unwatched
    with open("/proc/self/maps") as maps:
        report["segment_left"] = "memfd:mpiscope" in maps.read()
if MPI.COMM_WORLD.rank == 0:
    os.write(1, json.dumps(report).encode())
