import polars as pl
import pytest

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")

# Bytes sent by ranks 0, 1 and 2, and bytes received. In place, they are the same.
BYTES = {
    "Barrier": ([0, 0, 0], [0, 0, 0]),
    "Bcast": ([0, 20, 0], [20, 0, 20]),
    "Gather": ([8, 8, 8], [0, 24, 0]),
    "Gatherv": ([4, 8, 12], [0, 24, 0]),
    "Scatter": ([0, 24, 0], [8, 8, 8]),
    "Scatterv": ([0, 24, 0], [4, 8, 12]),
    "Allgather": ([8, 8, 8], [24, 24, 24]),
    "Allgatherv": ([4, 8, 12], [24, 24, 24]),
    "Alltoall": ([24, 24, 24], [24, 24, 24]),
    "Alltoallv": ([24, 24, 24], [12, 24, 36]),
    "Alltoallv in place": ([24, 24, 24], [24, 24, 24]),
    "Alltoallw": ([13, 13, 13], [3, 12, 24]),
    "Reduce": ([20, 20, 20], [0, 20, 0]),
    "Allreduce": ([20, 20, 20], [20, 20, 20]),
    "Scan": ([20, 20, 20], [20, 20, 20]),
    "Exscan": ([20, 20, 20], [0, 20, 20]),
    "Reduce_scatter": ([24, 24, 24], [4, 8, 12]),
    "Reduce_scatter_block": ([24, 24, 24], [8, 8, 8]),
    "Neighbor_allgather": ([8, 8, 8], [16, 16, 16]),
    "Neighbor_allgatherv": ([8, 8, 8], [0, 8, 8]),
    "Neighbor_alltoall": ([16, 16, 16], [16, 16, 16]),
    "Neighbor_alltoallv": ([12, 0, 0], [0, 4, 8]),
    "Neighbor_alltoallw": ([8, 8, 8], [8, 8, 8]),
    "Bcast inter": ([0, 20, 0], [0, 0, 20]),
    "Gather inter": ([0, 0, 8], [0, 8, 0]),
    "Reduce inter": ([0, 0, 20], [0, 20, 0]),
    "Allgather inter": ([8, 8, 8], [8, 8, 16]),
}


@pytest.fixture
def run(calls_on_three):
    return calls_on_three


def test_every_collective_has_the_bytes_of_its_own_buffers(run):
    regions = {name for name in run.regions()["name"] if "/" in name}
    assert {name.split("/")[0].removesuffix(" in place") for name in regions} >= {
        case.removesuffix(" in place") for case in BYTES
    }
    found, expected = {}, {}
    for region in regions:
        case = region.split("/")[0]
        expected[region] = BYTES.get(case) or BYTES[case.removesuffix(" in place")]
        sums = run.profile(region=region).group_by("rank").agg(pl.col("^.*_bytes$").sum())
        sums = sums.sort("rank")
        found[region] = sums["sent_bytes"].to_list(), sums["received_bytes"].to_list()
    assert found == expected


@pytest.mark.parametrize(
    ("region", "roots"),
    [("Bcast/blocking", [1, 1, 1]), ("Bcast inter/blocking", [None, 1, 1])],
)
def test_the_root_is_a_rank_in_the_job(run, region, roots):
    calls = run.calls(region=region).filter(function="MPI_Bcast").sort("rank")
    assert calls["root"].to_list() == roots
    assert calls["peer"].null_count() == 3
    assert calls["comm"].n_unique() == 1


def test_collectives_are_not_point_to_point_traffic(run):
    assert run.comm_matrix(region="collectives").is_empty()
