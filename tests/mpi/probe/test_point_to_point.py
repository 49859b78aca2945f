import pickle

import polars as pl
import pytest

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")


@pytest.fixture
def run(calls_on_three):
    return calls_on_three


def calls(run, region, rank, *functions):
    table = run.calls(region=region, ranks=[rank]).filter(pl.col("function").is_in(functions))
    return table.select("function", "peer", "tag", "sent_bytes", "received_bytes").rows()


PICKLED = len(pickle.dumps("x" * 1000, pickle.HIGHEST_PROTOCOL))

# Source, dest, tag and bytes.
MESSAGES = {
    "modes": [(1, 0, 1, 11), (1, 0, 2, 12), (1, 0, 3, 13)],
    "proc_null": [],
    "wildcard": [(2, 0, 7, 21), (2, 0, 8, 22)],
    "shared_handles": [(1, 0, 1, 1), (1, 0, 2, 2), (1, 0, 3, 3)],
    "out_of_order": [(1, 0, 5, 31), (1, 0, 5, 32), (1, 0, 5, 33)],
    "cancel": [(1, 0, 6, 41)],
    "persistent": [(1, 0, 9, 51), (1, 0, 9, 52)] * 3,
    "matched_probe": [(2, 0, 4, 61), (2, 0, 4, 62)],
    "completions": [(1, 0, tag, tag + 1) for tag in range(40)],
    "sendrecv": [(r, (r + 1) % 3, *rest) for r in range(3) for rest in ((1, 70 + r), (2, 75))],
    "derived": [(1, 0, 0, 64)],
    "split": [(2, 0, 3, 81)],
    "inter": [(2, 0, 3, 82)],
    "pickle": [(1, 0, 3, PICKLED)],
}


@pytest.mark.parametrize("region", MESSAGES)
def test_messages_and_totals_are_exact(run, region):
    expected = MESSAGES[region]
    messages = run.messages(region=region)
    assert sorted(messages.select("source", "dest", "tag", "bytes").rows()) == sorted(expected)
    assert (messages["received_ns"] > messages["sent_ns"]).fill_null(False).all()

    matrix = run.comm_matrix(region=region)
    assert matrix["messages"].sum() == len(expected)
    profile = run.profile(region=region)
    for rank in range(3):
        own = profile.filter(rank=rank)
        sent = sum(size for source, _, _, size in expected if source == rank)
        assert own["sent_bytes"].sum() == matrix.filter(source=rank)["bytes"].sum() == sent
        received = sum(size for _, dest, _, size in expected if dest == rank)
        assert own["received_bytes"].sum() == received


def test_wildcards_are_resolved_although_the_status_is_ignored(run):
    assert calls(run, "wildcard", 0, "MPI_Recv", "MPI_Irecv", "MPI_Wait") == [
        ("MPI_Recv", 2, 7, 0, 21),
        ("MPI_Irecv", None, None, 0, 0),
        ("MPI_Wait", 2, 8, 0, 22),
    ]


def test_requests_that_share_a_handle_are_told_apart(run):
    assert [tag for _, _, tag, _, _ in calls(run, "shared_handles", 1, "MPI_Wait")] == [3, 2, 1]


@pytest.mark.parametrize(
    ("region", "functions"),
    [("out_of_order", ["MPI_Wait"]), ("matched_probe", ["MPI_Wait", "MPI_Mrecv"])],
)
def test_each_message_is_paired_with_the_call_that_got_it(run, region, functions):
    got = run.calls(region=region, ranks=[0]).filter(pl.col("function").is_in(functions))
    messages = run.messages(region=region)
    assert got["received_bytes"].is_sorted(descending=True)
    assert sorted(got.select("received_bytes", "end_ns").rows()) == sorted(
        messages.select("bytes", "received_ns").rows()
    )


def test_ranks_are_those_of_the_job_on_any_communicator(run):
    assert calls(run, "split", 0, "MPI_Recv") == [("MPI_Recv", 2, 3, 0, 81)]
    assert calls(run, "inter", 2, "MPI_Send") == [("MPI_Send", 0, 3, 82, 0)]
    comms = run.communicators()
    backwards = comms.filter(comm=run.messages(region="split")["comm"][0]).row(0, named=True)
    assert backwards["members"] == [2, 1, 0]
    assert backwards["parent"] == comms.filter(name="MPI_COMM_WORLD")["comm"].item()


def test_an_object_sent_in_parts_is_several_messages(run):
    messages = run.messages(region="pkl5")
    assert messages.height > 1
    assert messages["bytes"].max() == 1_000_000
    assert messages["received_ns"].null_count() == 0


def test_failed_calls_carry_their_error_and_spoil_no_pairing(run):
    sends = run.calls(region="errors", ranks=[1]).filter(function="MPI_Send")
    receives = run.calls(region="errors", ranks=[0]).filter(function="MPI_Recv")
    assert (sends["error"] != 0).to_list() == [True, False, False]
    assert sends["sent_bytes"].to_list() == [0, 91, 92]
    assert (receives["error"] != 0).to_list() == [True, False]
    messages = run.messages(region="errors").sort("sent_ns")
    assert messages["received_ns"].to_list() == receives["end_ns"].to_list()


def test_partitioned_transfers_count_once(run):
    if "partitioned" not in run.regions()["name"]:
        pytest.skip("this MPI is older than partitioned communication")
    profile = run.profile(region="partitioned")
    assert (profile["sent_bytes"].sum(), profile["received_bytes"].sum()) == (400, 400)
    assert run.comm_matrix(region="partitioned").select("source", "dest", "bytes").rows() == [
        (1, 0, 400)
    ]


def test_an_exchange_that_does_not_wait_has_its_bytes_where_mpi_gives_a_status(mpi, run):
    if mpi.vendor != "Open MPI" or mpi.version[0] < 5:
        pytest.skip("only Open MPI 5 has MPI_Isendrecv with a status")
    profile = run.profile(region="isendrecv")
    assert (profile["sent_bytes"].sum(), profile["received_bytes"].sum()) == (21, 21)


def test_calls_carry_their_line_and_its_code(run):
    call = run.calls(region="pickle", ranks=[1]).filter(function="MPI_Send").row(0, named=True)
    assert call["code"] == 'world.send("x" * 1000, 0, 3)'
    with open(call["file"]) as source:
        assert source.readlines()[call["line"] - 1].strip() == call["code"]
    # These come from inside an installed package, and land on the line that called it.
    assert set(run.calls(region="pkl5", ranks=[0])["code"]) == {
        "pkl5.Intracomm(world).recv(source=1)"
    }


REUSED_HANDLES = """
import random
from mpi4py import MPI

order = random.Random(1)
comms = []
for size in range(1, 61):
    comms.append((MPI.COMM_SELF.Dup(), size))
    for comm, own_size in comms * 2:
        comm.Sendrecv(bytes(own_size), 0, 0, bytearray(own_size), 0, 0)
    while comms and order.random() < 0.45:
        comms.pop(order.randrange(len(comms)))[0].Free()

tags = range(1, 2001)
requests = [MPI.COMM_SELF.Irecv(bytearray(tag), 0, tag) for tag in tags]
for tag in order.sample(tags, len(tags)):
    MPI.COMM_SELF.Send(bytes(tag), 0, tag)
    requests[tag - 1].Wait()
"""


def test_handles_lead_to_their_own_objects_as_many_come_and_go(mpi):
    """Each communicator has a size of message to itself, and so has each request."""
    run = mpi.record(mpi.script(REUSED_HANDLES), ranks=1)
    pairs = run.messages().filter(tag=0).select("comm", "bytes").unique()
    assert pairs.height == pairs["comm"].n_unique() == pairs["bytes"].n_unique() == 60
    waits = run.calls().filter(function="MPI_Wait").select("tag", "received_bytes")
    assert sorted(waits.rows()) == [(tag, tag) for tag in range(1, 2001)]
