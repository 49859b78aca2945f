"""Efficiency and the critical path of a real program, against its own clock and its calls."""

import json

import polars as pl
import pytest

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")]
REGIONS = ["one slow rank", "moving slow rank", "pipeline"]


@pytest.fixture(scope="module")
def worked(mpi):
    run = mpi.watch("diagnosis/paths_of_work.py")
    assert run.status == 0, run.stderr
    return run.recording, json.loads(run.stdout)


@pytest.mark.parametrize("region", REGIONS)
def test_useful_time_is_the_time_outside_mpi(worked, region):
    recording, own_ns = worked
    runs = recording.regions().filter(name=region)
    outside = runs["end_ns"] - runs["start_ns"] - runs["mpi_ns"]
    [found] = recording.efficiency(region=region).to_dicts()
    assert found["runtime_ns"] == runs["end_ns"].max() - runs["start_ns"].min()
    assert found["useful_ns"] == pytest.approx(outside.sum(), rel=1e-4)
    assert found["useful_ns"] >= 0.99 * sum(each.get(region, 0) for each in own_ns)
    assert found["load_balance"] == pytest.approx(outside.mean() / outside.max(), rel=1e-4)
    assert found["serialization"] * found["transfer"] == pytest.approx(found["communication"])


@pytest.mark.parametrize("region", REGIONS[:2])
def test_the_path_has_the_computing_of_each_rank_that_came_last_to_a_barrier(worked, region):
    recording, _ = worked
    calls = recording.calls(region=region).with_columns(
        turn=pl.int_range(pl.len()).over("rank"),
        computed_ns=pl.col("start_ns") - pl.col("end_ns").shift().over("rank"),
    )
    last = calls.filter(pl.col("start_ns") == pl.max("start_ns").over("turn"))
    computing = recording.critical_path(region=region).filter(pl.col("mpi_function").is_null())
    runs = recording.regions().filter(name=region)
    for rank, start_ns, end_ns in runs.select("rank", "start_ns", "end_ns").rows():
        own = calls.filter(rank=rank)
        # Before its first call and after its last, the path may or may not be on this rank.
        edges_ns = own["start_ns"].min() - start_ns + end_ns - own["end_ns"].max()
        least_ns = last.filter(rank=rank)["computed_ns"].sum()
        assert least_ns <= computing.filter(rank=rank)["time_ns"].sum() <= least_ns + edges_ns


@pytest.mark.parametrize("region", [None, *REGIONS])
def test_the_path_is_as_long_as_the_run_and_names_the_working_line(worked, region):
    recording, _ = worked
    path = recording.critical_path(region=region)
    assert path["time_ns"].sum() == recording.efficiency(region=region)["runtime_ns"].item()
    assert ("work", "time.sleep(WORK_S)") in path.select("function", "code").rows()


def test_the_run_lasts_from_the_end_of_start_up_to_the_end_of_the_script(worked):
    recording, _ = worked
    ranks, calls = recording.ranks(), recording.calls()
    gathered_ns = calls.filter(function="MPI_Gatherv")["end_ns"].max()
    finalized_ns = calls.filter(function="MPI_Finalize")["start_ns"].max()
    end_ns = ranks["ready_ns"].min() + recording.efficiency()["runtime_ns"].item()
    assert gathered_ns < end_ns == ranks["exit_ns"].max() < finalized_ns
