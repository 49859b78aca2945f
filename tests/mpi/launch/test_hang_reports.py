"""`mpiscope run` reports a hang in the terminal, and can end the job."""

import re
import sys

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
    (tmp_path / "go").touch()
    assert process.communicate(timeout=120)[0].count("past the barrier") == 2
    assert process.returncode == 86
    assert len(stragglers()) == 1
    said = errors.read_text()
    assert said.count("mpiscope: Deadlock. Ranks 0 and 1 have waited") == 1
    assert "rank 1 is in recv (program.py, line 8), receiving from rank 0" in said
    finding = mpiscope.open(tmp_path / "run").diagnose()[0]
    assert (finding.kind, finding.certain, finding.culprits) == ("deadlock", True, (0, 1))
    assert finding.message in cli("report", "run").stdout
