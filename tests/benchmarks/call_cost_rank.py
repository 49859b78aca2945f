"""Times bursts of calls, as call_cost.py asks."""

import ctypes
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from measuring import serve
from mpi4py import MPI

import mpiscope
from mpiscope.protocol.commands import RemoveTool
from mpiscope.rank import probe

BURST, THREADS, PENDING, COMMUNICATORS, DEPTH, STEPPED = 2000, 4, 10_000, 1000, 20, 10
world = MPI.COMM_WORLD
data = bytearray(8)
compiled = ctypes.CDLL(sys.argv[1])
threads = ThreadPoolExecutor(THREADS)
pending = []
many = [world.Dup() for _ in range(COMMUNICATORS)]
callers = random.Random(1).choices([eval("lambda one: send(one)") for _ in range(8)], k=BURST)


def timed(loop, *arguments):
    start = time.thread_time_ns()
    loop(*arguments)
    return (time.thread_time_ns() - start) / BURST


def send(comms):
    for comm in comms:
        comm.Send(data, MPI.PROC_NULL)


def send_in_function(comms):
    """viztracer sees Python functions and no method of mpi4py, so each call gets one."""

    def send_one(comm):
        comm.Send(data, MPI.PROC_NULL)

    for comm in comms:
        send_one(comm)


def isend_and_wait(comms):
    for comm in comms:
        comm.Isend(data, MPI.PROC_NULL).Wait()


def allreduce(comms):
    message = [data, 1, MPI.DOUBLE]
    for comm in comms:
        comm.Allreduce(MPI.IN_PLACE, message)


def send_from_c(depth=0):
    compiled.send_burst(BURST, depth)


def send_from_deep(comms, depth=DEPTH - 1):
    return send_from_deep(comms, depth - 1) if depth else send(comms)


def send_by_callers(comms):
    """No call tells which path the next will take."""
    one = comms[:1]
    for caller in callers:
        caller(one)


def repeat(loop, comms, bursts):
    comms = list(itertools.islice(itertools.cycle(comms), BURST))
    return [timed(loop, comms) for _ in range(bursts)]


def prepare(case):
    if pending and "pending" not in case:
        for request in pending:
            request.Cancel()
        MPI.Request.Waitall(pending)
        pending.clear()
    elif not pending and "pending" in case:
        pending.extend(MPI.COMM_SELF.Irecv(data, 0, tag) for tag in range(PENDING))


def from_threads(bursts):
    """The loop is compiled, since Python threads would take turns and never call at once."""
    shares = threads.map(lambda _: [timed(send_from_c) for _ in range(bursts)], range(THREADS))
    return list(itertools.chain.from_iterable(shares))


CASES = {
    "send": lambda bursts: repeat(send, [world], bursts),
    "send, deep": lambda bursts: repeat(send_from_deep, [world], bursts),
    "send, callers": lambda bursts: repeat(send_by_callers, [world], bursts),
    "send from C": lambda bursts: [timed(send_from_c) for _ in range(bursts)],
    "send from C, deep": lambda bursts: [timed(send_from_c, DEPTH) for _ in range(bursts)],
    "send in function": lambda bursts: repeat(send_in_function, [world], bursts),
    "isend": lambda bursts: repeat(isend_and_wait, [world], bursts),
    "allreduce": lambda bursts: repeat(allreduce, [world], bursts),
    "threads": from_threads,
    "send, pending": lambda bursts: repeat(send, [world], bursts),
    "isend, pending": lambda bursts: repeat(isend_and_wait, [world], bursts),
    "send, communicators": lambda bursts: repeat(send, many, bursts),
}


def instructions(library, case):
    """Those of one turn of a loop. Two lengths differ by nothing else."""
    loop = {"send": send, "isend": isend_and_wait, "allreduce": allreduce}[case]
    set_stepping, counts = ctypes.PyDLL(library).set_stepping, []
    for turns in (STEPPED, STEPPED, 2 * STEPPED):
        comms = [world] * turns
        before = set_stepping(True)
        loop(comms)
        counts.append(set_stepping(False) - before)
    return (counts[2] - counts[1]) / STEPPED


class Passing(mpiscope.Tool):
    def MPI_Send(self, call):
        return call.proceed()


def set_layers(layers):
    stack = probe.current_agent().stack
    for layer in stack.layers():
        stack.handle(RemoveTool(layer.name))
    for layer in layers:
        if layer == "python":
            stack.prepared["layer"] = stack.prepare_python(Passing(), {}, "benchmark")
        else:
            stack.prepare("layer", layer)
        stack.commit("layer", None)


def with_viztracer(bursts):
    """The time with it and without, and how many calls it recorded."""
    import viztracer

    # First, since a tracer that merely exists slows the interpreter.
    assert sys.getprofile() is None
    without = CASES["send in function"](bursts)
    tracer = viztracer.VizTracer(verbose=0, tracer_entries=2 * bursts * BURST)
    tracer.start()
    times = CASES["send in function"](bursts)
    tracer.stop()
    sys.setprofile(None)
    tracer.parse()
    events = tracer.data["traceEvents"]
    return min(times), min(without), sum("send_one" in event["name"] for event in events)


def library_of_send():
    """The file in which the program finds MPI_Send."""
    address = ctypes.cast(ctypes.CDLL(None).MPI_Send, ctypes.c_void_p)
    found = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(address, found)
    return found[0].decode()


serve(
    {
        "measure": lambda case, bursts: CASES[case](bursts),
        "prepare": prepare,
        "instructions": instructions,
        "viztracer": with_viztracer,
        "attach": lambda settings: probe.attach(settings).rank,
        "detach": probe.detach,
        "layers": set_layers,
        "library_of_send": library_of_send,
    }
)
