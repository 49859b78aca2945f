"""Closes every descriptor once MPI is over, and gives each number to a file of its own."""

import os
import sys
import time
import warnings

from mpi4py import MPI

MPI.COMM_WORLD.Barrier()
MPI.Finalize()
highest = max(map(int, os.listdir("/proc/self/fd")))
os.closerange(3, highest + 1)
# They are written only as the interpreter exits.
files = [open(f"{sys.argv[1]}/{number}", "w+") for number in range(3, highest + 1)]  # noqa: SIM115
for file in files:
    file.write("result\n")
# From Python 3.12 on, the agent's thread brings a warning, as docs/programs.md says.
warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
if (child := os.fork()) == 0:
    os._exit(sum(not os.path.exists(f"/proc/self/fd/{file.fileno()}") for file in files))
print(len(files), "files; the child lacks", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
# The agent has a round meanwhile.
time.sleep(0.6)
