"""A busy job on three hosts, which share the recording's directory or do not."""

import sys
import tempfile
import warnings
from pathlib import Path

import polars as pl
import pytest

import mpiscope
from mpiscope.recording import directory
from mpiscope.recording.reader import Reader

PROGRAM = Path(__file__).parents[2] / "programs/nodes/bursts.py"


@pytest.fixture(autouse=True)
def on_hydra(mpi):
    if mpi.vendor != "MPICH" or mpi.version < (5,):
        pytest.skip("what crosses hosts is the same for every MPI, so it is tested on MPICH 5")


def record(hosts, wait_until, path, output, has_happened, **environment):
    """Runs the job until that has happened. Checks that each call is kept once or counted."""
    job = hosts.run_job(
        "--hub-address", "net2", "-o", output, "--", sys.executable, PROGRAM, **environment
    )
    wait_until(
        lambda: (path / directory.MANIFEST).exists() and has_happened(Reader(path).snapshot())
    )
    (hosts.folder / "stop").touch()
    sends = int(hosts.finish(job)[0])
    run = mpiscope.open(path)
    assert run.profile().filter(function="MPI_Send")["calls"].to_list() == [sends] * 3
    with warnings.catch_warnings(action="ignore", category=mpiscope.IncompleteWarning):
        calls = run.scan_calls()
    kept = calls.group_by("rank").agg(pl.sum("repeats"), distinct=pl.n_unique("seq")).sort("rank")
    ranks = run.ranks()
    streamed = ranks.filter(pl.col("kept") > 0)
    assert kept.collect().rows() == streamed.select("rank", "kept", distinct="kept").rows()
    assert (ranks["made"] == ranks["kept"] + ranks["filtered"] + ranks["dropped"]).all()
    assert run.drops().filter(name="calls")["count"].sum() == ranks["dropped"].sum()
    assert calls.filter(function="MPI_Send").select("line").unique().collect().item() == 12
    assert calls.filter(function="MPI_Bcast").select("comm").unique().collect().height == 1
    return run


def writers(snapshot):
    return {
        directory.writer_of(chunk.file) for chunk in snapshot.manifest.tables.get("records", ())
    }


def test_the_other_hosts_write_their_own_chunks(hosts, wait_until):
    # Each host has its own /tmp.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:
        path = Path(shared, "run")
        run = record(hosts, wait_until, path, path, lambda now: len(writers(now)) == 3)
        assert "rate" not in run.drops()["stage"]


def test_past_the_rate_only_the_first_host_is_streamed(hosts, wait_until):
    def both_left_out(snapshot):
        return set(snapshot.table("drops").filter(stage="rate")["rank"]) == {1, 2}

    path = hosts.folder / "run"
    run = record(hosts, wait_until, path, "run", both_left_out, MPISCOPE_STREAM_RATE="1000")
    assert both_left_out(run._snapshot())
    assert writers(run._snapshot()) == {directory.OWNER}
    with pytest.warns(mpiscope.IncompleteWarning, match="only some nodes were streamed"):
        run.waits()
