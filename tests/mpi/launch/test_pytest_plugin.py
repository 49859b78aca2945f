"""`mpiexec -n 2 pytest --mpiscope`, on small suites."""

import sys

import pytest

import mpiscope

HEAD = """
import array
import pytest
from mpi4py import MPI
comm = MPI.COMM_WORLD
"""
MIXED = """
def wrong():
    if comm.rank == 0:
        comm.Send(array.array("q", [1]), 1)
    else:
        comm.Recv(array.array("d", [0]), 0)

def test_wrong():
    wrong()

@pytest.fixture
def prepared():
    comm.Barrier()

def test_traffic(prepared, mpi_traffic):
    comm.Barrier()
    comm.Bcast(bytearray(8))
    comm.Sendrecv_replace(bytearray(4), 1 - comm.rank)
    traffic = mpi_traffic()
    assert (traffic.collectives, traffic.messages) == (2, 1)
    assert (traffic.calls["MPI_Barrier"], traffic.calls["MPI_Gather"]) == (1, 0)

def test_wrong_again():
    wrong()

@pytest.mark.xfail(strict=True)
def test_known_to_be_wrong():
    wrong()

def test_provoked():
    with pytest.raises(MPI.Exception):
        comm.Send(b"", 99)

@pytest.mark.skipif(comm.rank == 1, reason="rank 0 only")
def test_one_rank():
    pass
"""
ONE_FAILS = """
def test_first():
    assert comm.rank == 0, "only rank 0 is right"
    comm.Barrier()

def test_second():
    comm.Barrier()
"""
HANGS = """
def test_earlier():
    raise ValueError("not to be lost")

def test_stuck():
    comm.recv(source=1 - comm.rank)
"""
# The launcher mixes the ranks' output, even within a line, so each writes a file of its own.
CONFTEST = """
import os
def pytest_terminal_summary(terminalreporter, config):
    with open(config.rootpath / f"{os.getpid()}.outcomes", "w") as file:
        for outcome in ("passed", "failed", "error", "xfailed", "xpassed"):
            for report in terminalreporter.getreports(outcome):
                print(outcome, report.head_line, file=file)
"""


@pytest.fixture
def run_suite(mpi):
    """Gives the finished launcher, and the outcomes of the tests on any rank."""

    def run(source, *options):
        path = mpi.script(HEAD + source, "test_suite.py")
        path.with_name("conftest.py").write_text(CONFTEST)
        command = [sys.executable, "-m", "pytest", path, "--rootdir", path.parent, "-rA", "-q"]
        options += ("--color=no",)
        done = mpi.run([*command, *options], env={"PYTEST_ADDOPTS": ""}, check=False)
        done.recordings = list(path.parent.glob(".pytest_cache/mpiscope/*"))
        written = "".join(file.read_text() for file in path.parent.glob("*.outcomes"))
        done.outcomes = {tuple(line.split()) for line in written.splitlines()}
        return done

    return run


def test_an_error_fails_its_own_test(run_suite):
    done = run_suite(MIXED, "--mpiscope")
    assert done.outcomes == {
        ("failed", "test_wrong"),
        ("passed", "test_traffic"),
        ("failed", "test_wrong_again"),
        ("xfailed", "test_known_to_be_wrong"),
        ("passed", "test_provoked"),
        ("passed", "test_one_rank"),
    }, done.stdout + done.stderr
    assert "Type mismatch" in done.stdout
    (path,) = done.recordings
    in_test = mpiscope.open(path).profile(region="test_suite.py::test_traffic")
    assert in_test.filter(function="MPI_Barrier")["calls"].sum() == 4


def test_a_failure_that_leaves_a_rank_waiting_ends_the_run(run_suite):
    done = run_suite(ONE_FAILS, "--mpiscope")
    assert done.returncode != 0
    assert "test_suite.py::test_first failed on rank 1, so the run ends here." in done.stderr
    assert "AssertionError: only rank 0 is right" in done.stderr
    assert "Rank 0 waits in Barrier (test_suite.py, line 9)." in done.stderr
    assert "test_second" not in done.stderr


def test_a_deadlock_ends_the_run(run_suite):
    done = run_suite(HANGS, "--mpiscope")
    assert done.returncode != 0
    assert "test_suite.py::test_stuck hangs, so the run ends here.\nDeadlock" in done.stderr
    assert "ValueError: not to be lost" in done.stderr


@pytest.mark.any_mpi
def test_nothing_happens_without_the_flag(run_suite):
    loaded = "import sys\ndef test_light():\n    assert 'mpiscope.rank' not in sys.modules\n"
    done = run_suite(MIXED.replace("strict=True", "") + loaded)
    assert done.returncode == 0, done.stdout
    assert "mpi_traffic needs pytest --mpiscope" in done.stdout
    assert done.recordings == []
