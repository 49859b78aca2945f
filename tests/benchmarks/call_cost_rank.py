"""Times calls in one process, with the probe coming and going. call_cost.py starts it."""

import itertools
import json
import sys
import time
from collections import defaultdict

from mpi4py import MPI

import mpiscope
from mpiscope.engine import probe, tools

settings, library, rounds, batches, batch_size = json.loads(sys.argv[1])
comm = MPI.COMM_WORLD
data = bytearray(8)
samples = defaultdict(list)


def send():
    for _ in itertools.repeat(None, batch_size):
        comm.Send(data, MPI.PROC_NULL)


def isend_and_wait():
    for _ in itertools.repeat(None, batch_size):
        comm.Isend(data, MPI.PROC_NULL).Wait()


def allreduce():
    message = [data, 1, MPI.DOUBLE]
    for _ in itertools.repeat(None, batch_size):
        comm.Allreduce(MPI.IN_PLACE, message)


def measure(case, loop=send):
    for _ in range(batches):
        start = time.thread_time_ns()
        loop()
        samples[case].append((time.thread_time_ns() - start) / batch_size)


class Passing(mpiscope.Tool):
    def MPI_Send(self, call):
        return call.proceed()


def measure_with(case, layers):
    stack = tools._stack
    for layer in layers:
        if isinstance(layer, str):
            stack.prepare("layer", layer)
        else:
            stack.prepared["layer"] = stack.prepare_python(layer, {}, "benchmark")
        stack.commit("layer", None)
    measure(case)
    for layer in stack.layers():
        stack.remove(layer.name)


LOOPS = (send, isend_and_wait, allreduce)
for generation in range(rounds):
    for loop in LOOPS:
        measure(f"unwatched {loop.__name__}", loop)
    probe.attach(settings | {"MPISCOPE_GENERATION": generation})
    for loop in LOOPS:
        measure(f"watched {loop.__name__}", loop)
    measure("no layer")
    measure_with("other function", [f"{library}:elsewhere=1"])
    measure_with("one C layer", [library])
    measure_with("eight C layers", [library] * 8)
    measure_with("Python layer", [Passing()])
    probe.detach()
print(json.dumps(samples))
