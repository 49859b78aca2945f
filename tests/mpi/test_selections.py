"""Tables limited to ranks, spans and regions, with and without lost records."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")

# Each message's size tells which it is, so a wrong pairing shows.
STEPS = """
import sys, time
import mpiscope
from mpi4py import MPI
comm, count, burst = MPI.COMM_WORLD, *map(int, sys.argv[1:])
data = memoryview(bytearray(count + 100))
def exchange(size):
    if comm.rank == 0:
        comm.Send(data[:size], 1, tag=size % 2)
    else:
        comm.Irecv(data, MPI.ANY_SOURCE, size % 2).Wait()
with mpiscope.region("solve"):
    for step in range(3):
        with mpiscope.region("step"):
            for size in range(step, count, 3):
                exchange(size)
            for _ in range(burst):
                MPI.COMM_SELF.Barrier()
        time.sleep(0.15)
comm.Barrier()
with mpiscope.region("calm"):
    for size in range(count, count + 20):
        exchange(size)
        time.sleep(0.02 * (comm.rank == 0))
"""
COUNT = 300
SUMS = ["calls", "total_ns", "max_ns", "sent_bytes", "received_bytes"]


@pytest.fixture(scope="module")
def whole(mpi):
    return mpi.record(mpi.script(STEPS), args=[COUNT, 0])


@pytest.fixture(scope="module")
def lossy(mpi):
    """Each step ends with calls that fill the ring hundreds of times, too fast for any relay."""
    return mpi.record(mpi.script(STEPS), args=[COUNT, 50_000], env={"MPISCOPE_RING_RECORDS": "256"})


def assert_profile_is_that_of_the_calls(run, **limits):
    key = ["rank", "function", "line"]
    took = pl.col("end_ns") - pl.col("start_ns")
    counted = (
        run.calls(**limits)
        .group_by(key)
        .agg(pl.sum("sent_bytes", "received_bytes"), calls=pl.sum("repeats"))
        .join(
            run.calls(**limits).group_by(key).agg(total_ns=took.sum(), max_ns=took.max()),
            on=key,
            nulls_equal=True,
        )
    )
    profile = run.profile(**limits).filter(pl.col("total_ns").is_not_null())
    # Totals and records are turned from ticks to nanoseconds apart.
    as_floats = [
        *key,
        pl.col("calls", "sent_bytes", "received_bytes"),
        pl.col("total_ns", "max_ns") * 1.0,
    ]
    assert_frame_equal(
        profile.select(as_floats).sort(key),
        counted.select(as_floats).sort(key),
        rel_tol=1e-3,
        abs_tol=1000,
    )
    sends = run.calls(**limits).filter(function="MPI_Send")
    matrix = run.comm_matrix(**limits).select("source", "dest", "messages", "bytes").rows()
    assert matrix == [(0, 1, sends.height, sends["sent_bytes"].sum())] * bool(sends.height)
    assert run.messages(**limits)["bytes"].to_list() == sends["sent_bytes"].to_list()


@pytest.mark.any_mpi
def test_any_span_is_exact(whole):
    pick, starts = random.Random(3), whole.calls()["start_ns"].to_list()
    for _ in range(15):
        start_ns, end_ns = sorted(pick.choice(starts) + pick.randrange(2) for _ in range(2))
        assert_profile_is_that_of_the_calls(whole, start_ns=start_ns, end_ns=end_ns)
    assert_profile_is_that_of_the_calls(whole, ranks=[1], start_ns=starts[9])
    assert_profile_is_that_of_the_calls(whole, region="step", end_ns=starts[150])
    assert whole.profile(start_ns=10**15).is_empty()


@pytest.mark.parametrize(
    ("region", "sizes"),
    [
        ("solve", range(COUNT)),
        ("step", range(COUNT)),
        *((("step", index), range(index, COUNT, 3)) for index in range(3)),
        (("calm", 0), range(COUNT, COUNT + 20)),
    ],
)
def test_a_region_has_its_own_calls(whole, region, sizes):
    assert whole.comm_matrix(region=region).row(0)[1:] == (0, 1, len(sizes), sum(sizes))
    assert_profile_is_that_of_the_calls(whole, region=region)


HELD_UP = """
import time
from mpi4py import MPI
comm = MPI.COMM_WORLD
time.sleep(1.5 * comm.rank)
for _ in range(10):
    comm.Recv(bytearray(8), 0) if comm.rank else comm.Ssend(bytearray(8), 1)
"""


@pytest.mark.any_mpi
def test_a_span_has_a_first_send_that_was_held_up_for_long(mpi):
    run = mpi.record(mpi.script(HELD_UP))
    starts = run.calls(ranks=0).filter(function="MPI_Ssend")["start_ns"]
    assert run.comm_matrix(end_ns=starts[5])["messages"].to_list() == [5]
    assert run.comm_matrix(start_ns=starts[1])["messages"].to_list() == [9]


def test_regions_list_each_run(whole):
    regions = whole.regions().filter(rank=0)
    steps = [("step", index) for index in range(3)]
    assert regions.select("name", "index").rows() == [("solve", 0), *steps, ("calm", 0)]
    for name, calls in regions.group_by("name").agg(pl.sum("calls")).rows():
        assert calls == whole.profile(region=name, ranks=0)["calls"].sum()


def assert_rightly_paired(messages, calls):
    paired = messages.drop_nulls("received_ns")
    ends = calls.filter(function="MPI_Wait").select("received_bytes", received_ns="end_ns")
    got = paired.join(ends, on="received_ns", how="left")
    assert got["received_bytes"].to_list() == got["bytes"].to_list()
    return paired.height


def test_every_message_is_paired_with_its_own_receive(whole):
    assert assert_rightly_paired(whole.messages(), whole.calls()) == COUNT + 20


def test_after_loss_exact_tables_do_not_warn(lossy):
    assert lossy.drops().filter(stage="ring")["count"].sum() > 0
    assert lossy.comm_matrix(region="solve").row(0)[3:] == (COUNT, sum(range(COUNT)))
    assert lossy.profile(region="step").filter(function="MPI_Wait")["calls"].sum() == COUNT


def test_after_loss_the_only_run_of_a_region_is_exact(lossy):
    assert lossy.comm_matrix(region=("solve", 0)).row(0)[3:] == (COUNT, sum(range(COUNT)))


def test_after_loss_the_stream_warns_and_pairs_nothing_wrongly(lossy):
    with pytest.warns(mpiscope.IncompleteWarning, match="lost .* call records.*ring") as warned:
        messages, calls, _ = lossy.messages(), lossy.calls(), lossy.waits()
    assert [each.filename for each in warned] == [__file__] * 3
    assert 20 <= assert_rightly_paired(messages, calls) < COUNT
    # A gap can begin long before the first call, and an edge there is exact.
    steps = lossy.regions().filter(rank=0, name="step").select("start_ns", "end_ns")
    gaps = lossy.drops().filter(rank=0, name="calls").join(steps, how="cross")
    in_steps = gaps.select(
        start_ns=pl.max_horizontal("start_ns", "start_ns_right"),
        end_ns=pl.min_horizontal("end_ns", "end_ns_right"),
    )
    gap = in_steps.sort(pl.col("end_ns") - pl.col("start_ns")).row(-1, named=True)
    with pytest.warns(mpiscope.IncompleteWarning, match="edge of the span"):
        lossy.profile(end_ns=(gap["start_ns"] + gap["end_ns"]) // 2)


def test_matching_recovers_after_loss(lossy):
    assert lossy.messages(region="calm")["received_ns"].count() == 20
    assert_profile_is_that_of_the_calls(lossy, region="calm")
    # Rank 0 sleeps between its sends, and rank 1 waits for each unless it is kept from its core.
    calls = lossy.calls(region="calm")
    sent_ns, asked_ns = (calls.filter(function=f)["start_ns"] for f in ("MPI_Send", "MPI_Wait"))
    late = lossy.waits(region=("calm", 0), ranks=1).filter(kind="late_sender", caused_by=0)
    assert late["wait_ns"].sum() == (sent_ns - asked_ns).clip(0).sum()


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"region": "stpe"}, "no region 'stpe'. Did you mean 'step'"),
        ({"region": "zzz"}, "such as 'calm', 'solve' and 'step'"),
        ({"region": ("step", 3)}, "no run 3. Its runs are 0 to 2"),
        ({"region": 3}, "a name, or a name and an index"),
        ({"ranks": [0, 5]}, "one or more of the ranks 0 to 1"),
        ({"ranks": range(10**12)}, "one or more of the ranks 0 to 1"),
        ({"region": ("step", 10**30)}, "a name, or a name and an index"),
        ({"end_ns": 10**400}, "must be nanoseconds"),
        ({"ranks": "all"}, "one or more of the ranks 0 to 1"),
        ({"start_ns": 5, "end_ns": 4}, "Swap them"),
        ({"start_ns": "1s"}, "must be nanoseconds"),
    ],
)
def test_a_bad_limit_says_what_would_do(whole, limits, message):
    for table in (whole.calls, whole.messages, whole.profile, whole.comm_matrix, whole.waits):
        with pytest.raises(mpiscope.Error, match=message):
            table(**limits)
