"""Runs several small programs in one job, each on ranks and a communicator of its own."""

import os
import sys
import time

CASES = {}


def case(ranks, **expected):
    """Lists a program, with the ranks that it takes and what a test should expect of it."""

    def add(function):
        CASES[function.__name__] = {"function": function, "ranks": ranks, **expected}
        return function

    return add


def play(world, programs):
    """`programs` are (ranks, function) pairs, which take the job's ranks in order."""
    parts = [
        (index, function) for index, (size, function) in enumerate(programs) for _ in range(size)
    ]
    index, function = parts[world.rank]
    comm = world.Split(index)
    # The test makes this file once it sees the ranks, so that it misses nothing.
    while not os.path.exists("curtain"):
        time.sleep(0.05)
    world.Barrier()
    # Some MPIs spin while they wait, and must leave the cores to those who watch.
    os.nice(19)
    function(comm)


def play_named(world):
    play(world, [(CASES[name]["ranks"], CASES[name]["function"]) for name in sys.argv[1:]])
