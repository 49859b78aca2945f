"""Spawned processes take the job's next ranks. The program's own pids say who is who."""

import pytest

import mpiscope

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")

# Open MPI must be allowed more processes than cores, and Intel MPI crashes unless it is forewarned.
MAY_SPAWN = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "I_MPI_SPAWN": "on",
}
FUTURES = """
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor(1) as pool:
        print(list(pool.map(pow, range(4), [2] * 4)))
"""


@pytest.fixture(autouse=True)
def _needs_spawn(mpi):
    if mpi.vendor == "MPICH" and mpi.version < (4, 1):
        pytest.skip("Debian's MPICH 4.0 cannot spawn, even unwatched")


def record(mpi, *args, ranks=2):
    """The recording, and the source, dest and tag of each message as the program saw it."""
    run = mpi.watch("spawning.py", ranks, args, env=MAY_SPAWN)
    assert run.status == 0, run.stderr
    rank_of = dict(run.recording.ranks().select("pid", "rank").rows())
    said = [line.split()[1:] for line in run.stdout.splitlines() if line.startswith("message")]
    messages = [(rank_of[int(one)], rank_of[int(other)], int(tag)) for one, other, tag in said]
    return run.recording, sorted(messages)


def paired(recording):
    return sorted(
        recording.messages().drop_nulls("received_ns").select("source", "dest", "tag").rows()
    )


def test_children_and_grandchildren_are_ranks(mpi):
    recording, messages = record(mpi, "family")
    assert recording.ranks().select("rank", "state").rows() == [(n, "finished") for n in range(5)]
    ring = [(3, 2, 2), (2, 1, 2), (1, 0, 2), (0, 3, 2)]
    assert messages == sorted([(1, 2, 1), (1, 3, 1), *ring, (2, 3, 3), (3, 2, 3), (4, 3, 4)])
    assert paired(recording) == messages
    assert recording.comm_matrix()["messages"].sum() == len(messages)
    assert set(recording.comm_matrix().select("source", "dest").rows()) == {m[:2] for m in messages}
    broadcasts = recording.calls().filter(function="MPI_Bcast")
    assert broadcasts["root"].to_list() == [3] * 4
    comms = recording.communicators()
    assert comms.filter(comm=broadcasts["comm"].unique().item())["members"].to_list() == [
        [3, 2, 1, 0]
    ]
    worlds = comms.filter(name="MPI_COMM_WORLD")["members"].to_list()
    assert sorted(worlds) == [[0, 1], [2, 3], [4]]
    assert recording.drops().is_empty()
    assert recording.info()["size"] == 2


def test_calls_at_once_are_told_apart_by_their_arguments(mpi):
    if mpi.vendor == "Open MPI":
        pytest.skip("Open MPI names the root, which tells them apart in any case")
    recording, messages = record(mpi, "at_once", "of rank {}")
    assert len(messages) == 2
    assert paired(recording) == messages


def test_equal_calls_at_once_are_never_mixed_up(mpi):
    recording, messages = record(mpi, "at_once", "same")
    assert recording.ranks()["rank"].to_list() == [0, 1, 2, 3]
    assert len(messages) == 2
    # Only Open MPI tells a child which rank has spawned it.
    if mpi.vendor == "Open MPI":
        assert paired(recording) == messages
    else:
        with pytest.warns(mpiscope.IncompleteWarning, match="rank in this job is not known"):
            assert paired(recording) == []


@pytest.mark.any_mpi
def test_futures_that_spawn_their_workers(mpi):
    run = mpi.watch(mpi.script(FUTURES), ranks=1, env=MAY_SPAWN)
    assert (run.status, run.stdout) == (0, "[0, 1, 4, 9]\n"), run.stderr
    assert run.recording.comm_matrix().select("source", "dest").rows() == [(0, 1), (1, 0)]
