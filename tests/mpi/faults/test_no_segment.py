"""Ranks that get no shared memory from the system."""

import pytest

import mpiscope

pytestmark = pytest.mark.any_mpi

# The limit is lifted before MPI makes its own segments.
PROGRAM = """
import os, resource
import mpi4py

mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
usual = resource.getrlimit(resource.RLIMIT_FSIZE)
if os.environ.get("PMIX_RANK", os.environ.get("PMI_RANK")) != "0":
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
from mpi4py import MPI

resource.setrlimit(resource.RLIMIT_FSIZE, usual)
MPI.Init()
assert MPI.COMM_WORLD.allreduce(1) == 3
"""


def test_they_run_on_and_are_counted_with_one_warning(mpi, capfd):
    run = mpi.watch(mpi.script(PROGRAM), ranks=3)
    assert (run.status, run.stderr) == (0, "")
    [warning] = capfd.readouterr().err.splitlines()
    assert "got no shared memory" in warning
    assert run.recording.drops().filter(name="processes")["count"].sum() == 2
    with pytest.warns(mpiscope.IncompleteWarning, match="short of memory"):
        assert set(run.recording.profile()["rank"]) == {0}
