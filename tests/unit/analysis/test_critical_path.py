"""The critical path of jobs whose times are written out in ms."""

import random

import polars as pl
import pytest

from mpiscope.analysis.compute import critical_path, efficiency, samples
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.waits import accumulator
from mpiscope.recording.codes import Op

from .jobs import Job
from .sampled_jobs import CHEMISTRY, SOLVE, SampledJob
from .timed_jobs import COMPLETES, MS, POSTS, TimedJob, cells, imbalanced, pipeline, taking_turns


def late_receiver():
    job = TimedJob(2)
    job.message(0, (200, 450), 1, (400, 440))
    return job.finalize(600, 500)


def waiting_for_two():
    """Rank 0 waits for two requests at once, of which rank 2's is the later."""
    job, receive = TimedJob(3), {"op": int(Op.RECEIVE), "tag": 0, "ordinal": 1}
    for source, sent in ((1, 300), (2, 500)):
        job.call(0, "Irecv", 100, 100, flags=POSTS, peer=source, request=source, **receive)
        send = receive | {"op": int(Op.SEND), "flags": POSTS | COMPLETES, "peer": 0}
        job.call(source, "Send", sent, sent + 10, **send)
    for source, repeats in ((1, 0), (2, 1)):
        done = receive | {"flags": COMPLETES, "peer": source, "request": source}
        job.call(0, "Waitall", 200, 550, repeats=repeats, **done)
    return job.finalize(600, 310, 510)


def in_ms(table, *columns):
    return sorted(table.select(*columns, pl.col(r"^.*_ns$") / MS).rows(), key=str)


@pytest.mark.parametrize(
    ("job", "selection", "expected"),
    [
        (imbalanced, {}, [(1, 100, 800), (0, 800, 900)]),
        (taking_turns, {}, [(1, 100, 400), (0, 400, 900)]),
        (pipeline, {}, [(0, 100, 200), (1, 200, 350), (2, 350, 500)]),
        (late_receiver, {}, [(1, 100, 400), (0, 400, 600)]),
        (waiting_for_two, {}, [(2, 100, 500), (0, 500, 600)]),
        # Both ranks compute at the end of this span, but only rank 1 is waited for later.
        (taking_turns, {"start_ns": 120 * MS, "end_ns": 180 * MS}, [(1, 120, 180)]),
        (pipeline, {"ranks": [0, 2]}, [(2, 100, 500)]),
        (cells, {"start_ns": 1300 * MS}, [(0, 1300, 1400), (0, 3000, 3050), (1, 3050, 3400)]),
        (cells, {"region": "cell 1"}, [(0, 1000, 1200), (1, 1200, 1300), (0, 1300, 1400)]),
    ],
)
def test_the_path_passes_to_the_rank_that_was_waited_for(job, selection, expected):
    with job().snapshot(live=False) as snapshot:
        table, gaps = critical_path.segments(snapshot, Selection(**selection))
    assert (table.select("rank", pl.col("start_ns", "end_ns") / MS).rows(), gaps) == (expected, ())


def test_without_samples_computing_is_one_row_a_rank():
    with pipeline().snapshot(live=False) as snapshot:
        table, gaps = critical_path.critical_path(snapshot)
    assert in_ms(table, "rank", "line", "mpi_function") == [
        (0, None, None, 100),
        (1, 1, "MPI_Recv", 50),
        (1, None, None, 100),
        (2, 1, "MPI_Recv", 50),
        (2, None, None, 100),
    ]
    assert gaps == (samples.NO_SAMPLES,)


def test_samples_name_the_lines_on_the_path_and_no_others():
    job = SampledJob(2)
    job.step([(SOLVE, 100)], [(SOLVE, 100), (CHEMISTRY, 200)])
    job.step([(CHEMISTRY, 400)], [(SOLVE, 300)])
    with job.ended() as snapshot:
        table, gaps = critical_path.critical_path(snapshot)
    outside = table.filter(pl.col("mpi_function").is_null())
    assert in_ms(outside, "rank", "function", "line") == [
        (0, "chemistry", 9, 400),
        (1, "chemistry", 9, 200),
        (1, "solve", 5, 100),
    ]
    assert (table["time_ns"].sum(), gaps) == (720 * MS, ())


@pytest.mark.parametrize("seed", range(4))
def test_the_rows_add_up_whatever_the_records_say(seed):
    """These calls overlap, and ranks wait for each other in cycles."""
    generator, job = random.Random(seed), TimedJob(4)

    def span():
        start = generator.randrange(100, 900, 10)
        return start, start + generator.randrange(0, 200, 10)

    for _ in range(40):
        job.message(generator.randrange(4), span(), generator.randrange(4), span())
    job.region("part", *(span() for _ in range(4)))
    with job.finalize(1100, 1150, 1200, 1100).snapshot(live=False) as snapshot:
        part = efficiency.measure(snapshot, Selection(region="part")).runtime_ns
        lengths = {
            Selection(): 1100 * MS,
            Selection((1, 3), 333 * MS + 1, 777 * MS): 444 * MS - 1,
            Selection(region="part"): part,
        }
        for selection, length_ns in lengths.items():
            table = critical_path.critical_path(snapshot, selection).table
            assert (table["time_ns"].sum(), table["rank"].null_count()) == (length_ns, 0)


def test_lost_records_and_waits_that_cannot_be_measured_are_named():
    job = imbalanced(lose=True)
    job.call(0, "Win_fence", 110, 150)
    with job.snapshot(live=False) as snapshot:
        table, gaps = critical_path.critical_path(snapshot)
    assert table["time_ns"].sum() == 800 * MS
    assert gaps[0].startswith("Ranks 0 and 1 lost 2 call records")
    assert "in MPI_Win_fence, where waits cannot be measured" in gaps[1]


def test_the_start_of_a_run_with_too_many_waits_needs_a_span(monkeypatch):
    job = TimedJob(2)
    for start in range(100, 4100, 400):
        job.barrier([start + 100, start + 300], start + 400)
    monkeypatch.setattr(accumulator, "_MOST_SPANS", 8)
    with job.finalize(4100, 4100).snapshot(live=False) as snapshot:
        whole, gaps = critical_path.critical_path(snapshot)
        early, early_gaps = critical_path.segments(snapshot, Selection(end_ns=1150 * MS))
    assert in_ms(whole.filter(pl.col("rank").is_null())) == [(1900,)]
    assert whole["time_ns"].sum() == 4000 * MS
    assert "except from 2.00 to 4.10 s" in gaps[0]
    assert (in_ms(early, "rank"), early_gaps) == ([(1, 100, 1150)], ())


def test_before_any_rank_has_reported_there_is_no_path():
    with Job(0).snapshot() as snapshot:
        for ask in (critical_path.critical_path, critical_path.segments):
            table, [gap] = ask(snapshot, Selection())
            assert (table.height, gap.startswith("The selection holds no time")) == (0, True)
