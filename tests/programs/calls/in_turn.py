"""Runs the programs of this folder that are named, in one job, each in a region of its name."""

import runpy
import sys
from pathlib import Path

from mpi4py import MPI

from mpiscope import region

for name in sys.argv[1:]:
    MPI.COMM_WORLD.Barrier()
    with region(name):
        runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))
