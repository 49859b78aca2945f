"""The tests of reserved ranks that take too long for `make test`."""

from pathlib import Path

import mpiscope

PROGRAMS = Path(__file__).parents[1] / "programs" / "reserved"


def test_a_serve_that_never_returns_is_cut_off(mpi):
    flags = [f"-I{mpiscope.get_include()}"]
    summing = mpi.compile(PROGRAMS / "summing.c", shared=True, flags=flags)
    run = mpi.watch(mpi.compile(PROGRAMS / "world.c"), reserve=1, tools=[f"{summing}:sleeps=1"])
    assert run.status == 0
    assert "serve does not return, so it is cut off" in run.stderr


def test_engines_that_initialize_mpi_in_a_cell(mpi, with_sessions, tmp_path):
    program = PROGRAMS / "sessions.py"
    with mpiscope.start(2, reserve=1, init=False, tools=["logger"], output=tmp_path / "r") as scope:
        scope.client[:].execute("from mpi4py import MPI; MPI.Init()", block=True)
        scope.client[:].execute("size = MPI.COMM_WORLD.allreduce(1)", block=True)
        assert scope.client[:]["size"] == [2, 2]
        scope.restart()
        scope.client[:].execute(f"import sys; sys.argv[1:] = []\n{program.read_text()}", block=True)
        assert scope.client[:]["sizes"] == [[2, 2, 2]] * 2
