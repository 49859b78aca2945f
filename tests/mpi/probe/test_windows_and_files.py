import polars as pl
import pytest

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")

# Bytes sent and received by each rank.
ONE_SIDED = {
    "Put": (12, 0),
    "Get": (0, 16),
    "Accumulate": (20, 0),
    "Get_accumulate": (24, 24),
    "Get_accumulate no_op": (0, 24),
    "Fetch_and_op": (4, 4),
    "Compare_and_swap": (8, 4),
    "Rput": (28, 0),
    "Rget": (0, 32),
}
OTHERS = {
    "Put nowhere": (0, 0),
    "Write_at_all": (40, 0),
    "Write_at derived": (24, 0),
    "Iwrite_at": (8, 0),
    "Read_at past the end": (0, 20),
    "Iread_at": (0, 12),
    "Read_at_all split": (0, 16),
    "Write_at_all split": (20, 0),
}


@pytest.fixture
def run(calls_on_two):
    return calls_on_two


@pytest.mark.parametrize(("region", "sizes"), (ONE_SIDED | OTHERS).items())
def test_bytes(run, region, sizes):
    for table in (run.profile(region=region), run.calls(region=region)):
        sums = table.group_by("rank").agg(pl.sum("sent_bytes", "received_bytes")).drop("rank")
        assert sums.rows() == [sizes, sizes]


@pytest.mark.parametrize("region", ONE_SIDED)
def test_the_target_is_a_rank_in_the_job(run, region):
    calls = run.calls(region=region).filter(function=f"MPI_{region.split()[0]}")
    assert sorted(calls.select("rank", "peer").rows()) == [(0, 1), (1, 0)]


def test_windows_and_files_belong_to_their_communicator(run):
    made_on = run.communicators().filter(made_by="MPI_Comm_split")["comm"].item()
    calls = run.calls().filter(pl.col("function").is_in(["MPI_Put", "MPI_File_write_at_all"]))
    assert set(calls["comm"]) == {made_on}


def test_the_librarys_own_calls_are_not_the_programs(run):
    calls = run.calls(region="Write_at_all")
    assert calls["function"].to_list() == ["MPI_File_write_at_all"] * 2
