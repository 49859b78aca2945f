"""Spends its time in known ways until the file argv[1] exists, and prints how much in each."""

import json
import os
import re
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
from mpi4py import MPI

import mpiscope

MATRIX = np.ones((400, 400))
spent_ns = Counter()


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(number * number for number in range(20))


def compute():
    spin(0.03)


def nap():
    time.sleep(0.02)


def read():
    reader, writer = os.pipe()
    threading.Timer(0.02, os.write, (writer, b"x")).start()
    os.read(reader, 1)
    os.close(reader), os.close(writer)


def größe():
    np.sin(MATRIX), np.sin(MATRIX), np.sin(MATRIX), np.sin(MATRIX)


def recurse(depth=400):
    return recurse(depth - 1) if depth else spin(0.01)


def work_beside():
    while not done.wait(0.05):
        np.cos(MATRIX)


def hold_the_gil():
    re.fullmatch("(a+)+b", "a" * 100)


done = threading.Event()
threading.Thread(target=work_beside, name="helper").start()
while not Path(sys.argv[1]).exists():
    for phase in (compute, nap, read, größe, recurse):
        with mpiscope.region(phase.__name__):
            start_ns = time.monotonic_ns()
            phase()
            spent_ns[phase.__name__] += time.monotonic_ns() - start_ns
done.set()
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps(spent_ns), flush=True)
    hold_the_gil()
MPI.COMM_WORLD.Barrier()
