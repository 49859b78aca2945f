"""Runs one of our modules as a script, in a process that is ours: see `_processes.command_for`."""

import runpy
import sys

from mpiscope import _processes

if __name__ == "__main__":
    _processes.collect_garbage_seldom()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
