"""Advice where a library makes the calls, and where the job was suspended."""

import signal

import polars as pl
import psutil
import pytest

from mpiscope.analysis.advice.compute_time import compute_times, suspension_caveat

PACKAGE = """
import time
def solve():
    from mpi4py import MPI
    global forgotten
    comm = MPI.COMM_WORLD
    forgotten = comm.Irecv(bytearray(1), 1 - comm.rank, tag=1)
    for _ in range(3):
        time.sleep(0.7 * comm.rank)
        comm.Barrier()
    return comm
"""
COMPILED = """
#include <mpi.h>
int listen_for_news(void) {
    static char news;
    static MPI_Request request;
    return 1 + MPI_Irecv(&news, 1, MPI_CHAR, MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &request);
}
"""
PROGRAM = """
import ctypes, sys, solver
comm = solver.solve()
ctypes.CDLL(sys.argv[1]).listen_for_news()
mine = comm.Irecv(bytearray(1), 1 - comm.rank, tag=3)
"""


@pytest.fixture(scope="module")
def with_libraries(mpi, tmp_path_factory):
    packages = tmp_path_factory.mktemp("libraries") / "site-packages"
    packages.mkdir()
    (packages / "solver.py").write_text(PACKAGE)
    library = mpi.compile(COMPILED, shared=True, name="libnews.so")
    return mpi.record(mpi.script(PROGRAM), args=[library], env={"PYTHONPATH": str(packages)})


def test_work_on_the_line_that_initializes_is_not_start_up(with_libraries):
    calls = with_libraries.calls(ranks=1)
    init = calls.row(by_predicate=pl.col("function") == "MPI_Init_thread", named=True)
    last = calls.filter(function="MPI_Barrier").row(-1, named=True)
    assert init["line"] == last["line"] == 3
    [ready_ns] = with_libraries.ranks().filter(rank=1)["ready_ns"]
    assert init["end_ns"] < ready_ns < calls.filter(function="MPI_Irecv")["start_ns"][0]
    [compute_ns] = compute_times(with_libraries._snapshot(), 0).filter(rank=1)["compute_ns"]
    assert compute_ns >= 2.09e9


def test_a_librarys_leaked_request_is_said_to_be_its_own(with_libraries):
    leaks = [each for each in with_libraries.diagnose() if each.kind == "leaked_request"]
    said = {each.sites[0].line: each.message for each in leaks}
    assert "the library solver made with Irecv (program.py, line 3)" in said[3]
    assert "the library libnews made with Irecv (program.py, line 4)" in said[4]
    assert [line for line in said if "Wait for each request" in said[line]] == [5]
    assert "library" not in said[5]


SUSPENDING = """
import os, signal, time
from mpi4py import MPI
comm = MPI.COMM_WORLD
pids = comm.allgather(os.getpid())
if comm.rank == 1:
    time.sleep(0.1)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
comm.Barrier()
"""


@pytest.mark.any_mpi
def test_a_suspended_job_has_no_imbalance(mpi, wait_until):
    job = mpi.start(mpi.script(SUSPENDING))
    run = job.recording

    def long_suspended():
        samples = run._snapshot().table("activity")
        suspended = pl.col("suspended_compute_ns") + pl.col("suspended_mpi_ns")
        return samples.filter(suspended > 3e9)["rank"].n_unique() == 2

    wait_until(long_suspended)
    for pid in run.ranks()["pid"]:
        psutil.Process(pid).send_signal(signal.SIGCONT)
    assert job.wait().status == 0, job.stderr
    assert "imbalance" not in [finding.kind for finding in run.diagnose()]
    assert suspension_caveat(run._snapshot()).startswith("Ranks 0 and 1 were suspended for about")
