"""A hang is told in the terminal and under the blocked cell, and there is a way out of it."""

import re
import sys
import time

import pytest

import mpiscope

SLOW_THEN_STUCK = """
import os, time
from mpi4py import MPI
comm = MPI.COMM_WORLD
while comm.rank == 1 and not os.path.exists("go"): time.sleep(0.05)
comm.Barrier()
print("past the barrier", flush=True)
comm.recv(source=1 - comm.rank)
"""


def test_abort_ends_a_job_on_a_certain_hang_only(cli, mpi, tmp_path, wait_until):
    options = ["-n", 2, "-o", "run", "--no-dashboard", "--hang-after", 1, "--on-hang", "abort"]
    program, errors = mpi.script(SLOW_THEN_STUCK), tmp_path / "errors"
    with errors.open("w") as stderr:
        process = cli.start("run", *options, "--", sys.executable, program, stderr=stderr)

    def stragglers():
        return re.findall(
            "mpiscope: Straggler. Rank 0 has waited .* in Barrier", errors.read_text()
        )

    wait_until(stragglers, 90)
    # Time for further looks, in which a straggler must not be told again, nor end the job.
    time.sleep(1.5)
    (tmp_path / "go").touch()
    assert process.communicate(timeout=120)[0].count("past the barrier") == 2
    assert process.returncode == 86
    assert len(stragglers()) == 1
    said = errors.read_text()
    assert said.count("mpiscope: Deadlock. Ranks 0 and 1 have waited") == 1
    assert "rank 1 is in Mprobe (program.py, line 8), receiving from rank 0" in said
    finding = mpiscope.open(tmp_path / "run").diagnose()[0]
    assert (finding.kind, finding.certain, finding.culprits) == ("deadlock", True, (0, 1))
    assert finding.message in cli("report", "run").stdout


@pytest.mark.any_mpi
def test_bad_options_and_directories_are_refused(cli):
    for words, message in [
        (("run", "-n", 1, "--hang-after", 0, "true"), "--hang-after takes seconds above zero"),
        (("run", "-n", 1, "--on-hang", "panic", "true"), "'report', 'abort'"),
        (("report", "."), "is not an mpiscope recording"),
    ]:
        done = cli(*words)
        assert done.returncode == 2
        assert message in done.stderr


RESTART_WHEN_TOLD = """
import threading, time, mpiscope
scope = mpiscope.start(3)

def restart():
    while not scope._watcher._told:
        time.sleep(0.1)
    global found
    found = scope.diagnose()[0]
    scope.restart()

restarter = threading.Thread(target=restart)
restarter.start()
"""
RAISES_ON_ONE = """%%px
from mpi4py import MPI
1 / (MPI.COMM_WORLD.rank - 2)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, bytearray(1), MPI.BOR)
"""


def test_the_blocked_cell_shows_the_finding_and_a_restart_releases_it(start_kernel, tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(RESTART_WHEN_TOLD)
        number, text = kernel.run(RAISES_ON_ONE, fails=True)
        assert "mpiscope: Suspected missing rank. Ranks 0 and 1 have waited" in text
        assert (
            f"in Allreduce (cell {number}, line 3). Rank 2 never got there: it raised "
            "ZeroDivisionError (division by zero) at line 2."
        ) in text
        kernel.run("restarter.join()")
        assert kernel.value("found.certain, found.ranks, found.culprits") == (False, (0, 1), (2,))
        kernel.run("%%px\nfrom mpi4py import MPI\nMPI.COMM_WORLD.Barrier()")
        assert "missing_rank" not in kernel.value("[each.kind for each in scope.diagnose()]")
        assert kernel.value("set(scope.waits()['generation'])") == {1}
        kernel.run("scope.close()")
