"""Runs several small programs in one job, each on ranks and a communicator of its own."""

import os
import sys
import threading
import time

CASES = {}


def case(ranks, **expected):
    """Lists a program, with the ranks that it takes and what a test should expect of it."""

    def add(function):
        CASES[function.__name__] = {"function": function, "ranks": ranks, **expected}
        return function

    return add


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.05)


def last(value=None, polls=False):
    """Tells the test that this thread will stay in whatever it does next, and gives `value` back.

    The sign is a call of MPI_Wtick, which the recording counts.
    """
    from mpi4py import MPI

    MPI.Wtick()
    if not polls:
        make_way()
    return value


def make_way():
    """Some MPIs spin while they wait, and must leave the cores to those who watch."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


def play(world, programs):
    """`programs` are (ranks, function) pairs, which take the job's ranks in order."""
    parts = [
        (index, function) for index, (size, function) in enumerate(programs) for _ in range(size)
    ]
    index, function = parts[world.rank]
    comm = world.Split(index)
    # The test makes this file once it sees the ranks, so that it misses nothing.
    wait_for_file("begin")
    try:
        function(comm)
    finally:
        make_way()


def play_named(world):
    play(world, [(CASES[name]["ranks"], CASES[name]["function"]) for name in sys.argv[1:]])
