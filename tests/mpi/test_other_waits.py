"""Waits in loops of polls, scans, and persistent and neighborhood collectives."""

import polars as pl
import pytest

import mpiscope

# The rank that waits, the kind and the cause.
CASES = {
    "Test": (0, "late_sender", 2),
    "Test of each": (0, "late_sender", 2),
    "Iprobe": (0, "late_sender", 2),
    "Improbe": (0, "late_sender", 2),
    "Test and sleep": (0, "late_sender", 2),
    "Test of a barrier": (1, "wait_at_collective", 2),
    "Scan": (2, "wait_at_collective", 1),
    "Cartesian": (1, "wait_at_collective", 2),
    "graph": (1, "wait_at_collective", 2),
    "distributed graph": (1, "wait_at_collective", 2),
    "large Gather": (1, "wait_at_collective", 0),
    "persistent": (0, "wait_at_collective", 2),
    "persistent again": (1, "wait_at_collective", 2),
    "persistent Bcast": (0, "late_root", 2),
}
pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")


@pytest.fixture(scope="module")
def run(mpi):
    # "Test of each" makes over a million records. This ring holds them, however late the relay is.
    env = {"MPISCOPE_RING_RECORDS": str(1 << 22)}
    return mpi.record("diagnosis/other_waits.py", ranks=3, env=env, timeout_s=300)


@pytest.mark.parametrize("case", CASES)
def test_the_wait_lasts_until_the_late_rank_came(run, request, case):
    if case.startswith("persistent"):
        request.getfixturevalue("with_sessions")
    rank, kind, cause = CASES[case]
    top = run.waits(region=case, ranks=rank).row(0, named=True)
    assert (top["kind"], top["caused_by"], top["calls"]) == (kind, cause, 1)
    calls = run.calls(region=case)
    entered = calls.filter(~pl.col("function").is_in(["MPI_Irecv", "MPI_Ibarrier", "MPI_Start"]))
    since_ns = entered.filter(pl.col("function") != "MPI_Startall", rank=rank)["start_ns"].min()
    assert calls.filter(pl.col("function") == "MPI_Start")["tag"].is_null().all()
    assert top["wait_ns"] == calls.filter(rank=cause)["start_ns"].min() - since_ns


def test_each_topology_has_its_neighbors(run):
    rows = run._snapshot().table("communicators").filter(pl.col("edge_ranks").list.len() > 0)
    edges = rows.explode("edge_ranks", "edge_neighbors", empty_as_null=False)
    in_a_row = {(a, b) for a in range(3) for b in range(3) if abs(a - b) <= 1}
    found = [
        set(each["edge_ranks", "edge_neighbors"].rows()) for each in edges.partition_by("comm")
    ]
    assert found == [in_a_row] * 3


def test_a_wait_that_cannot_be_measured_is_not_passed_over(run):
    with pytest.warns(mpiscope.IncompleteWarning, match="in MPI_Win_fence, where waits cannot"):
        assert run.waits(region="Fence").is_empty()
