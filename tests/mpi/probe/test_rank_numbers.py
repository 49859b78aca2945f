"""Which rank a process is, while MPI cannot yet be asked."""

import warnings

import pytest

LATE_RANK_0 = """
import os, sys, time
while os.environ["PMI_RANK"] == "0" and not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
# MPICH's own launcher removes some of these, and Intel's does not.
os.environ |= {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0"}
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
"""


def test_the_variables_of_an_outer_launcher_do_not_count(mpi, tmp_path, wait_until):
    if mpi.vendor == "Open MPI":
        pytest.skip("Open MPI's launcher sets the variables that would be inherited")
    run = mpi.start(mpi.script(LATE_RANK_0), args=[tmp_path / "go"])
    with warnings.catch_warnings(action="ignore"):
        seen = wait_until(lambda: run.recording.ranks().drop_nulls("pid")["rank"].to_list())
    assert seen == [1]
    (tmp_path / "go").touch()
    assert run.wait().status == 0, run.stderr
    assert run.recording.ranks()["state"].to_list() == ["finished"] * 2
    assert run.recording.drops().is_empty()
