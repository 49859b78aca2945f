"""The POP metrics of jobs whose times are written out in ms."""

import pytest

from mpiscope.analysis.compute import efficiency
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.waits import accumulator
from mpiscope.recording.codes import Flag, Op

from .jobs import Job, recv
from .timed_jobs import COMPLETES, MS, POSTS, TimedJob, cells, imbalanced, pipeline, taking_turns


def measured(job, live=False, for_view=False, **selection):
    with job.snapshot(live=live) as snapshot:
        return efficiency.measure(snapshot, Selection(**selection), for_view)


def figures(found):
    """Runtime and useful time in ms, load balance, serialization and transfer."""
    assert found.parallel == pytest.approx(found.load_balance * found.communication)
    assert found.communication == pytest.approx(found.serialization * found.transfer)
    ratios = found.load_balance, found.serialization, found.transfer
    return pytest.approx((found.runtime_ns / MS, found.useful_ns / MS, *ratios))


@pytest.mark.parametrize(
    ("job", "selection", "expected"),
    [
        (imbalanced, {}, (800, 800, 2 / 3, 1, 3 / 4)),
        (imbalanced, {"region": "step"}, (800, 800, 2 / 3, 1, 3 / 4)),
        (imbalanced, {"region": ("step", 1)}, (400, 400, 2 / 3, 1, 3 / 4)),
        (imbalanced, {"start_ns": 300 * MS, "end_ns": 700 * MS}, (400, 400, 2 / 3, 1, 3 / 4)),
        (imbalanced, {"start_ns": 0, "end_ns": 300 * MS}, (200, 300, 3 / 4, 1, 1)),
        (imbalanced, {"ranks": [0]}, (800, 200, 1, 1 / 3, 3 / 4)),
        (taking_turns, {}, (800, 800, 1, 2 / 3, 3 / 4)),
        (pipeline, {}, (400, 300, 1, 1 / 3, 3 / 4)),
        (cells, {}, (800, 650, 13 / 18, 9 / 14, 7 / 8)),
        (cells, {"region": "cell 2"}, (400, 450, 9 / 14, 7 / 8, 1)),
    ],
)
@pytest.mark.parametrize("for_view", [False, True])
def test_each_loss_shows_in_its_own_metric(job, selection, expected, for_view):
    found = measured(job(), for_view=for_view, **selection)
    assert figures(found) == expected
    assert (found.start_up_ns, found.gaps, found.estimate) == (100 * MS, (), None)


@pytest.mark.parametrize(("exit_ms", "runtime_ms"), [(600, 500), (300, 800), (950, 800)])
def test_shutting_down_does_not_count_unless_the_program_calls_mpi_in_it(exit_ms, runtime_ms):
    job = TimedJob(1)
    job.barrier([400], 500)
    job[0].has(exit_ns=exit_ms * MS)
    assert measured(job.finalize(900)).runtime_ns == runtime_ms * MS


def test_lost_records_cost_only_what_the_totals_cannot_tell():
    found = measured(imbalanced(lose=True))
    assert (found.parallel, found.communication) == (1 / 2, 3 / 4)
    assert (found.serialization, found.transfer) == (None, None)
    assert found.gaps[0].startswith("Ranks 0 and 1 lost 2 call records")
    before = measured(imbalanced(lose=True), region=("step", 0))
    assert (figures(before), before.gaps) == ((400, 400, 2 / 3, 1, 3 / 4), ())
    cut = measured(imbalanced(lose=True), end_ns=850 * MS)
    assert (cut.runtime_ns, cut.useful_ns, cut.parallel) == (750 * MS, None, None)


def test_a_region_whose_runs_were_lost_has_no_figures():
    job = imbalanced()
    job[0].add("drops", stage="ring", name="notes", count=1, start_ns=0, end_ns=200 * MS)
    found = measured(job, region="step")
    assert (found.runtime_ns, found.parallel, len(found.gaps)) == (None, None, 1)
    assert measured(job).parallel == 1 / 2


def test_time_between_the_polls_of_a_waiting_rank_is_not_useful():
    job, message = TimedJob(2), {"tag": 0, "ordinal": 1}
    receive = message | {"op": int(Op.RECEIVE), "peer": 1, "request": 1}
    job.call(0, "Irecv", 200, 200, flags=POSTS, **receive)
    job.call(0, "Test", 200, 1100, repeats=10**6, outside=700, flags=int(Flag.POLL))
    job.call(0, "Test", 1100, 1100, line=2, flags=COMPLETES, **receive)
    job.call(1, "Send", 1100, 1100, op=int(Op.SEND), flags=POSTS | COMPLETES, peer=0, **message)
    assert figures(measured(job.finalize(1100, 1100))) == (1000, 1100, 0.55, 1, 1)


def test_a_call_that_has_not_returned_is_not_useful():
    job = TimedJob(2)
    job[0].blocks_in(recv(1), since_s=0.1)
    found = measured(job, live=True)
    assert (figures(found), found.gaps) == ((4900, 4900, 1 / 2, 1, 1), ())
    job[1].blocks_in(recv(0), since_s=1.1)
    found = measured(job, live=True)
    assert figures(found) == (4900, 1000, 1 / 2, 10 / 49, 1)
    assert "3.9 s in a call of rank 1 that has not returned" in found.gaps[0]


def test_a_loop_of_polls_that_has_not_ended_is_named():
    job = TimedJob(2)
    job[0].polls(recv(1, function="Iprobe"))
    [gap] = measured(job, live=True).gaps
    assert gap.startswith("Rank 0 spent up to 4 s in a loop of polls that has not ended")


def test_calls_of_other_threads_and_outside_cells_are_named_and_left_out():
    job = cells()
    job.call(0, "Win_sync", 2000, 2100)
    job.call(1, "Win_sync", 3100, 3300, thread=1)
    found = measured(job)
    assert found.useful_ns == 650 * MS
    assert [gap.partition(" in MPI ")[0] for gap in found.gaps] == [
        "Rank 1 spent up to 200 ms",
        "Rank 0 spent up to 100 ms",
    ]


@pytest.mark.parametrize(("job", "selection"), [(Job(0), {}), (imbalanced(), {"end_ns": 50 * MS})])
def test_without_working_time_there_are_no_ratios(job, selection):
    found = measured(job, **selection)
    assert (found.runtime_ns, found.parallel, found.transfer) == (0, None, None)
    assert found.gaps[0].startswith("The selection holds no time in which a rank worked.")


def test_a_long_run_gets_an_estimate_that_says_so(monkeypatch):
    job = TimedJob(2)
    for start in range(100, 4100, 400):
        job.barrier([start + 100, start + 300], start + 400)
    monkeypatch.setattr(accumulator, "_MOST_SPANS", 8)
    with job.finalize(4100, 4100).snapshot(live=False) as snapshot:
        table, [gap] = efficiency.efficiency(snapshot)
    assert "estimates from its part from 2.00 to 4.10 s" in gap
    assert table.select("parallel", "transfer").row(0) == pytest.approx((1 / 2, 3 / 4))
