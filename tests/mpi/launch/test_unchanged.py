"""The same program, watched and unwatched, prints the same and ends the same."""

import json
import sys

import pytest

FAILING = """
import os, signal, sys
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    print(__name__, sys.argv[1:], flush=True)
    {unlink_segments}
    exec(sys.argv[1])
MPI.COMM_WORLD.Barrier()
"""
SESSION = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
session = MPI.Session.Init()
comm = MPI.Intracomm.Create_from_group(session.Create_group("mpi://WORLD"))
print(comm.allreduce(7), flush=True)
comm.Free()
session.Finalize()
"""
FUTURES = """
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor(1) as pool:
        print(list(pool.map(pow, range(4), [2] * 4)))
"""


def test_forks_signals_streams_and_children(mpi, tmp_path):
    typed = tmp_path / "typed"
    typed.write_text("a line\n")
    with typed.open() as once, typed.open() as again:
        plain = mpi.run("habits.py", args=["a b"], stdin=once)
        run = mpi.watch("habits.py", args=["a b"], stdin=again)
    assert run.status == 0, run.stderr
    seen = json.loads(run.stdout)
    assert seen == json.loads(plain.stdout)
    assert (seen[0]["input"], seen[0]["signals"]) == ("a line\n", ["MainThread", "alarm"])
    assert (seen[1]["fork"], seen[1]["pools"]) == (5, [[0, 1, 4, 9]] * 3)
    assert "mpiscope" not in run.stderr
    assert run.recording.ranks()["state"].to_list() == ["finished"] * 2
    assert run.recording.drops().is_empty()
    assert run.recording.profile().filter(function="MPI_Barrier")["calls"].sum() == 4


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_exit_status_under_python_m_mpi4py(mpi, ending):
    program = mpi.script(FAILING.format(unlink_segments=mpi.UNLINK_SEGMENTS))
    command = [sys.executable, "-m", "mpi4py", program, ending]
    # With two, the status would depend on which of them the launcher finds dead first.
    plain, run = mpi.run(command, ranks=1, check=False), mpi.watch(command, ranks=1)
    assert run.status == plain.returncode != 0
    assert run.stdout.splitlines()[0] == plain.stdout.splitlines()[0] == f"__main__ {[ending]}"
    assert run.recording.profile().filter(function="MPI_Barrier")["line"].to_list() == [4]


@pytest.mark.any_mpi
def test_futures_on_the_ranks_of_the_job(mpi):
    command = [sys.executable, "-m", "mpi4py.futures", mpi.script(FUTURES)]
    plain, run = mpi.run(command), mpi.watch(command)
    assert (run.status, run.stdout) == (0, plain.stdout) == (0, "[0, 1, 4, 9]\n"), run.stderr
    assert run.recording.comm_matrix().select("source", "dest").rows() == [(0, 1), (1, 0)]


def test_objects_are_reduced_with_sessions_alone(mpi):
    """mpi4py then sets an attribute on MPI_COMM_SELF, which MPI_Init has never set up."""
    if mpi.abi != "openmpi" or mpi.version[0] < 5:
        pytest.skip("only Open MPI 5 lets that pass")
    run = mpi.watch(mpi.script(SESSION), ranks=1)
    assert (run.status, run.stdout) == (0, "7\n"), run.stderr
