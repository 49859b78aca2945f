"""Runs before an engine whose cells are to initialize MPI, with its command as the arguments.

By then a reserved rank would have registered as an engine, so it must turn aside here.
"""

import os
import sys

from mpiscope.rank import probe, reserved
from mpiscope.rank.tool_comm import loaded_core

if __name__ == "__main__":
    probe.load_mpi()
    if (core := loaded_core()) is not None and core.mpiscope_is_reserved():
        reserved.replace_program(bool(core.mpiscope_begins_with_session()), 0)
    os.execvp(sys.argv[1], sys.argv[1:])
