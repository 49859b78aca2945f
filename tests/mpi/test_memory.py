"""Memory as the relay sees it, against what the program itself reads."""

import psutil
import pytest

from mpiscope.analysis.query.memory import memory_use
from mpiscope.analysis.query.selection import EVERYTHING

PROGRAM = """
import os, sys, time, psutil, mpiscope
from mpi4py import MPI
held = b"x" * (100 << 20) * MPI.COMM_WORLD.rank
len(b"x" * (300 << 20))
sizes = MPI.COMM_WORLD.gather(psutil.Process().memory_info().rss)
with mpiscope.region("holding"):
    print(*sizes or (), end="", flush=True)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""


@pytest.mark.any_mpi
def test_each_rank_has_its_size_its_peak_and_its_limit(mpi, tmp_path, wait_until):
    run = mpi.start(mpi.script(PROGRAM), args=[done := tmp_path / "done"])

    def has_samples():
        snapshot = run.recording._snapshot()
        began = snapshot.table("open_regions")["start_ns"]
        rows = snapshot.table("memory")
        return len(began) == 2 and rows["rank"].filter(rows["end_ns"] > began.max()).n_unique() == 2

    wait_until(has_samples)
    done.touch()
    recording = run.wait().recording
    sizes = [int(word) for word in run.stdout.split()]
    for rank, size in enumerate(sizes):
        seen = recording.memory(ranks=rank, region="holding")["rss_bytes"]
        assert seen[0] == pytest.approx(size, abs=30 << 20)
    ranks = memory_use(recording._snapshot(), EVERYTHING).ranks
    assert ranks["peak_bytes"].to_list() == pytest.approx(
        [size + (300 << 20) for size in sizes], abs=50 << 20
    )
    assert ranks["used_bytes"].min() > 0
    assert ranks["used_bytes"].max() <= ranks["limit_bytes"].max() <= psutil.virtual_memory().total
