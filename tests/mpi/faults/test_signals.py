"""Every process of a job is signalled, or `mpiscope run` is killed, and the ranks work on."""

import signal
import subprocess
import sys

import psutil
import pytest

import mpiscope

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")]

# It makes 100 calls, and 22 more once the file `go` exists, whatever signals come.
PROGRAM = """
import os, signal, time
from mpi4py import MPI
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for _ in range(100):
    MPI.COMM_SELF.Barrier()
open("ready", "w").close()
while not os.path.exists("go"):
    time.sleep(0.01)
for _ in range(22):
    MPI.COMM_SELF.Barrier()
"""


def test_the_recording_has_its_end_though_the_owner_is_killed_and_the_rest_signalled(
    mpi, tmp_path, wait_until
):
    # With no launcher and no reaper, nothing but the test decides when the rank ends.
    owner = f"""
import os, subprocess, sys
from mpiscope.launch.new_recording import NewRecording
collector = NewRecording("run", "1GB", 1, {{}}).collector
os.environ |= collector.rank_environment()
subprocess.run([sys.executable, "-c", {PROGRAM!r}])
"""
    with psutil.Popen([sys.executable, "-c", owner], cwd=tmp_path, stdin=subprocess.DEVNULL) as run:
        try:
            wait_until((tmp_path / "ready").exists)
            ours = [each for each in run.children() if "mpiscope.collect" in str(each.cmdline())]
            assert len(ours) == 2
            for process in ours:
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
                    process.send_signal(number)
            run.kill()
            run.wait()
            wait_until((tmp_path / "run" / "manifest.json").exists)
            recording = mpiscope.open(tmp_path / "run")
            wait_until(lambda: recording.info().get("owner_died"))
        finally:
            (tmp_path / "go").touch()
    wait_until(lambda: not recording._snapshot().live)
    assert recording.profile().filter(function="MPI_Barrier")["calls"].sum() == 122
    assert recording.ranks()["state"].to_list() == ["finished"]


def test_a_launcher_that_had_to_be_killed_leaves_no_directory(mpi, tmp_path, wait_until):
    if mpi.vendor != "Open MPI" or mpi.version[0] < 5:
        pytest.skip("only the launcher of Open MPI 5 fails on what an earlier one left")
    source = "from mpi4py import MPI\nprint('waiting', flush=True)\nMPI.COMM_SELF.recv()"
    with mpi.start(mpi.script(source), ranks=1, env={"TMPDIR": str(tmp_path)}) as run:
        wait_until(lambda: "waiting" in run.stdout)
        directory = tmp_path / f"ompi.{run.process.pid}"
        assert directory.is_dir()
        run.process.send_signal(signal.SIGSTOP)
    assert run.status == -signal.SIGKILL
    assert not directory.exists()
