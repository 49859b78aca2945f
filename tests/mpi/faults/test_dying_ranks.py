"""A rank that dies leaves every call that it completed, kept or counted, and the one it died in."""

import os
import signal
import warnings
from pathlib import Path

import pytest

import mpiscope

SENDS = 5000


def mapped_files(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if " /dev/shm/" in line}


@pytest.mark.parametrize(
    ("death", "ring", "function", "code"),
    [
        ("kill", 64, "MPI_Recv", "comm.Recv("),
        ("segfault", 8192, "MPI_Allreduce", "MPI.COMM_SELF.Allreduce("),
        ("abort", 8192, "MPI_Reduce_local", "fatal.Reduce_local("),
        ("MPI_Abort", 64, "MPI_Abort", "comm.Abort("),
    ],
)
def test_a_dead_ranks_calls_are_accounted_for(mpi, wait_until, death, ring, function, code):
    if death == "MPI_Abort" and mpi.vendor != "Open MPI":
        pytest.skip("MPICH's MPI_Abort returns, and the rank runs on until its launcher kills it")
    run = mpi.start("dying.py", args=[death], env={"MPISCOPE_RING_RECORDS": str(ring)})
    segments = set()
    if death == "kill":
        wait_until(lambda: run.recording.ranks().filter(rank=1, function=function).rows())
        pid = run.recording.ranks().filter(rank=1)["pid"].item()
        segments = mapped_files(pid)
        # As `mpiscope run` does. MPICH's launcher leaves them behind.
        run.job.reaper.track_shared_memory()
        os.kill(pid, signal.SIGKILL)
    recording = run.wait().recording
    assert run.status != 0
    assert not any(map(os.path.exists, segments))

    rank = recording.ranks().row(1, named=True)
    assert (rank["state"], rank["function"], rank["in_flight"]) == ("dead", function, 1)
    assert code in Path(rank["file"]).read_text().splitlines()[rank["line"] - 1]
    assert rank["made"] == rank["kept"] + rank["filtered"] + rank["dropped"] + 1
    with warnings.catch_warnings(action="error"):
        sends = recording.profile(ranks=1).filter(function="MPI_Send")
    assert sends["calls"].to_list() == [SENDS]
    with warnings.catch_warnings(record=True, action="always") as warned:
        calls = recording.calls(ranks=1)
    assert calls["repeats"].sum() == rank["kept"]
    assert recording.drops().filter(rank=1, name="calls")["count"].sum() == rank["dropped"]
    assert (rank["dropped"] > 0) == (ring < SENDS)
    assert [each.category for each in warned] == [mpiscope.IncompleteWarning] * (ring < SENDS)
    kept_sends = calls.filter(function="MPI_Send").height
    assert SENDS - rank["dropped"] <= kept_sends <= SENDS
    assert kept_sends >= min(ring, SENDS) // 2
