import signal

import polars as pl
import pytest

import mpiscope

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")


@pytest.fixture
def run(calls_on_two):
    return calls_on_two


def test_trivial_queries_are_counted_and_kept_out_of_the_stream(run):
    profile = run.profile(region="queries", ranks=[0])
    assert profile.select("function", "code", "calls").rows() == [
        ("MPI_Wtime", "MPI.Wtime()", 1000)
    ]
    assert run.calls(region="queries").is_empty()


def test_unsuccessful_polls_in_a_row_share_a_record(run):
    calls = run.calls(region="polls", ranks=[0]).head(3)
    assert calls.select("function", "repeats").rows() == [
        ("MPI_Iprobe", 500),
        ("MPI_Irecv", 1),
        ("MPI_Test", 300),
    ]
    assert run.profile(region="polls", ranks=[0]).filter(function="MPI_Test")["calls"].item() == 300


def test_a_call_from_a_callback_is_recorded_inside_the_call_that_ran_it(run):
    frees = run.calls(region="callback", ranks=[0]).filter(function="MPI_Comm_free")
    outer, inner = frees.sort("start_ns").rows(named=True)
    assert outer["start_ns"] < inner["start_ns"] <= inner["end_ns"] < outer["end_ns"]
    assert outer["code"] == "outer.Free()"
    assert outer["comm"] != inner["comm"]


def test_code_that_takes_the_address_of_dead_code_gets_its_own_line(run):
    calls = run.calls(region="short-lived code", ranks=[0])
    assert calls.select("file", "line").rows() == [(f"made {n}", n + 1) for n in range(50)]


def test_one_instruction_may_call_many_functions_with_types_that_reuse_a_handle(run):
    profile = run.profile(region="one instruction", ranks=[0])
    calls = dict(profile.select("function", "calls").rows())
    assert [calls[f"MPI_{name}"] for name in ("Send", "Ssend", "Bcast")] == [40, 40, 40]
    sent = run.calls(region="one instruction", ranks=[0]).filter(function="MPI_Bcast")["sent_bytes"]
    assert sent.to_list() == [each for size in range(1, 21) for each in (size, 2)]


def test_a_forked_child_is_no_rank(run):
    assert run.profile(region="fork").is_empty()
    assert "in the child" not in run.regions()["name"]
    assert run.ranks()["rank"].to_list() == [0, 1]


def test_threads_call_at_once_and_every_message_is_paired(run):
    messages = run.messages(region="threads")
    expected = [(rank, tag, size) for rank in (0, 1) for tag in range(3) for size in range(1, 101)]
    assert sorted(messages.select("source", "tag", "bytes").rows()) == expected
    waits = run.calls(region="threads").filter(function="MPI_Wait")
    assert sorted(waits.select("rank", "tag", "received_bytes", "end_ns").rows()) == sorted(
        messages.select("dest", "tag", "bytes", "received_ns").rows()
    )


def test_regions_nest_and_repeat(run):
    regions = run.regions().filter(pl.col("name").is_in(["outer", "inner"]), rank=0)
    assert sorted(regions.select("name", "index", "calls").rows()) == [
        *(("inner", index, 1) for index in range(3)),
        ("outer", 0, 4),
    ]
    assert run.profile(region="inner")["calls"].sum() == 6
    assert run.profile(region="outer")["calls"].sum() == 8


def test_the_totals_are_the_sums_of_the_stream(run):
    calls = run.calls().filter(function="MPI_Send")
    total = run.profile().filter(function="MPI_Send")
    durations = calls["end_ns"] - calls["start_ns"]
    assert total["calls"].sum() == calls.height
    # Each time is rounded to a nanosecond by itself.
    assert total["total_ns"].sum() == pytest.approx(durations.sum(), abs=calls.height)
    assert total["max_ns"].max() == pytest.approx(durations.max(), abs=2)


FLOOD = """
from mpi4py import MPI
import numpy as np
comm, data = MPI.COMM_SELF, [np.zeros(3), 3, MPI.DOUBLE]
for _ in range(30_000):
    requests = [comm.Irecv([np.zeros(3), 3, MPI.DOUBLE], 0), comm.Isend(data, 0)]
    MPI.Wtime()
    MPI.Request.Waitall(requests)
    comm.Iprobe() or comm.Iprobe()
"""


@pytest.mark.any_mpi
def test_a_tiny_ring_loses_records_but_no_totals(mpi):
    run = mpi.record(mpi.script(FLOOD), env={"MPISCOPE_RING_RECORDS": "256"})
    profile = run.profile()
    for function, calls, sent, received in [
        ("MPI_Isend", 30_000, 720_000, 0),
        ("MPI_Waitall", 30_000, 0, 720_000),
        ("MPI_Iprobe", 60_000, 0, 0),
    ]:
        rows = profile.filter(function=function).select("calls", "sent_bytes", "received_bytes")
        assert rows.rows() == [(calls, sent, received)] * 2
    assert run.comm_matrix()["messages"].to_list() == [30_000] * 2

    with pytest.warns(mpiscope.IncompleteWarning, match="lost .* call records") as warned:
        stream = run.calls()
    # While a hub on a busy machine is behind, the loss is put down to that.
    stages = set(run.drops()["stage"])
    assert stages <= {"ring", "transport"}
    assert ("MPISCOPE_RING_RECORDS" in str(warned[0].message)) == ("ring" in stages)
    for counts in run.ranks().iter_rows(named=True):
        own = pl.col("rank") == counts["rank"]
        kept = stream.filter(own)["repeats"].sum()
        dropped = run.drops().filter(own, name="calls")["count"].sum()
        filtered = profile.filter(own, pl.col("total_ns").is_null())["calls"].sum()
        assert dropped > 0
        assert profile.filter(own)["calls"].sum() == counts["made"] == kept + filtered + dropped
        found = [counts[name] for name in ("kept", "filtered", "dropped", "in_flight")]
        assert found == [kept, filtered, dropped, 0]
        # The ring overwrites its oldest records, so the last calls are always there.
        assert stream.filter(own).sort("seq")["function"][-1] == "MPI_Finalize"


@pytest.mark.any_mpi
def test_a_bad_ring_size_is_refused(mpi):
    with pytest.raises(mpiscope.Error, match="MPISCOPE_RING_RECORDS must be a whole number"):
        mpi.start("calls/stream.py", env={"MPISCOPE_RING_RECORDS": "many"})


EXCHANGE = """
from mpi4py import MPI
comm = MPI.COMM_WORLD
sent, got, other = bytearray(7), bytearray(50), 1 - comm.rank
comm.Isendrecv(sent, other, 3, got, other, 3).Wait()
"""


def test_a_size_that_mpi_does_not_tell_is_marked_as_missing(mpi):
    if mpi.vendor == "Open MPI":
        pytest.skip("Open MPI gives MPI_Isendrecv a status")
    run = mpi.record(mpi.script(EXCHANGE))
    with pytest.warns(mpiscope.IncompleteWarning, match="no status"):
        assert run.profile()["sent_bytes"].sum() == 14


TRAFFIC = """
import random
from mpi4py import MPI
comm = MPI.COMM_WORLD
backwards = comm.Split(0, -comm.rank)
random.seed(5)
for _ in range(60):
    on, (source, dest) = random.choice([comm, backwards]), random.sample(range(3), 2)
    data, how = bytearray(random.randrange(100_000)), random.choice(["Send", "Issend", "send"])
    if on.rank == source:
        (getattr(on, how)(data, dest) or MPI.REQUEST_NULL).Wait()
    elif on.rank == dest:
        on.recv(source=source) if how == "send" else on.Recv(data, source)
# What a collective sends is no traffic, for either.
comm.allgather(0)
"""


def test_totals_agree_with_open_mpis_own_monitoring(mpi, tmp_path):
    if mpi.vendor != "Open MPI":
        pytest.skip("only Open MPI has monitoring counters")
    cvars = {
        "pml_monitoring_enable": 2,
        "pml_monitoring_enable_output": 3,
        "pml_monitoring_filename": str(tmp_path / "counters"),
    }
    run = mpi.record(mpi.script(TRAFFIC), ranks=3, cvars=cvars)
    lines = [line.split() for file in tmp_path.iterdir() for line in file.read_text().splitlines()]
    counted = [(int(f[1]), int(f[2]), int(f[5]), int(f[3])) for f in lines if f[:1] == ["E"]]
    assert sum(messages for _, _, messages, _ in counted) == 60
    matrix = run.comm_matrix().select("source", "dest", "messages", "bytes")
    assert sorted(matrix.rows()) == sorted(counted)


@pytest.mark.any_mpi
def test_nothing_is_lost_when_the_hub_is_behind_at_the_end(mpi):
    run = mpi.start(mpi.script(FLOOD), env={"MPISCOPE_RING_RECORDS": "256"})
    run.collector.wait_until_ready()
    run.collector._hub.send_signal(signal.SIGSTOP)
    try:
        assert run.process.wait(90) == 0
    finally:
        run.collector._hub.send_signal(signal.SIGCONT)
    recording = run.wait().recording
    assert recording.ranks()["state"].to_list() == ["finished"] * 2
    assert recording.profile().filter(function="MPI_Isend")["calls"].to_list() == [30_000] * 2


SLOW_AGENT = """
import os, time
from mpiscope.rank.agent import Agent

def start(agent, start=Agent.on_mpi_up):
    open("starting", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    start(agent)

Agent.on_mpi_up = start
from mpi4py import MPI
"""


@pytest.mark.any_mpi
def test_the_agents_start_is_not_time_in_mpi(mpi, wait_until):
    run = mpi.start(mpi.script(SLOW_AGENT), ranks=1)
    wait_until((run.path.parent / "starting").exists)
    wait_until(lambda: not run.collector.sync() and run.recording.ranks()["made"].sum())
    assert run.recording.ranks().select("state", "in_flight").rows() == [("computing", 0)]
    (run.path.parent / "go").touch()
    recording = run.wait().recording
    own_ns = recording.profile()["total_ns"].sum()
    assert 0 < recording.ranks()["mpi_ns"].item() < own_ns + 1000


CONSTRUCTING = """
from mpi4py import MPI
package = {}
source = "class Solver:\\n def __init__(self, comm): comm.Barrier()"
exec(compile(source, "/site-packages/solver.py", "exec"), package)
Solver = package["Solver"]
for _ in range(100):
    Solver(MPI.COMM_WORLD)
"""


@pytest.mark.any_mpi
def test_a_call_in_a_packages_constructor_counts_on_the_line_that_constructs(mpi):
    """Once the loop is warm, Python 3.13 and later put a frame of their own between the two."""
    program = mpi.script(CONSTRUCTING)
    barriers = mpi.record(program, ranks=1).profile().filter(function="MPI_Barrier")
    assert barriers.select("file", "code", "calls").rows() == [
        (str(program), "Solver(MPI.COMM_WORLD)", 100)
    ]
