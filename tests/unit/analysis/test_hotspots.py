"""Exact time outside MPI, divided among lines and paths by simulated samples."""

import polars as pl
import pytest

from mpiscope.analysis.compute import samples
from mpiscope.analysis.compute.call_paths import call_paths
from mpiscope.analysis.compute.hotspots import by_line, hotspots, with_lines
from mpiscope.analysis.query.selection import EVERYTHING, Selection

from .jobs import Call
from .sampled_jobs import CHEMISTRY, SOLVE, SampledJob, installed, native, own
from .timed_jobs import MS

# The 10 ms between a rank's first being seen and MPI_Init.
START_UP = {None: 10}


def times(snapshot, selection=EVERYTHING, rank=0, gaps=0):
    """A rank's ms by function."""
    result = hotspots(snapshot, selection)
    assert len(result.gaps) == gaps, result.gaps
    sums = result.table.filter(rank=rank).group_by("function").agg(pl.sum("time_ns") / MS)
    return dict(sums.rows())


def uneven(**settings):
    job = SampledJob(2, **settings)
    for _ in range(3):
        job.step([(SOLVE, 100)], [(SOLVE, 100), (CHEMISTRY, 200)])
    return job


def test_each_line_has_its_time_and_what_was_not_sampled_has_no_line():
    with uneven().ended() as snapshot:
        table, gaps = hotspots(snapshot)
        chosen = hotspots(snapshot, Selection(ranks=[0])).table
    assert table.drop("generation").row(0) == (
        (1, "chemistry", "app.py", 9, "chemistry_9()", None, 600 * MS, 60, True)
    )
    assert table.select("rank", "line", pl.col("time_ns") // MS, "samples").rows()[1:] == [
        (0, 5, 300, 30),
        (1, 5, 300, 30),
        (0, None, 10, 0),
        (1, None, 10, 0),
    ]
    assert gaps == ()
    assert chosen.equals(table.filter(rank=0))
    spread = by_line(table).select("line", "ranks", "least_ns", "mean_ns", "most_ns", "most_rank")
    assert spread.rows()[:2] == [
        (9, 1, 0, 300 * MS, 600 * MS, 1),
        (5, 2, 300 * MS, 300 * MS, 300 * MS, 1),
    ]


def test_samples_only_divide_the_exact_time():
    job = SampledJob(1, sampling=False)
    job.call(0, "Barrier", 700, 1100)
    job[0].has(first_seen_ns=20 * MS)
    job._sampling = True
    # By chance, more samples fell in MPI than its 480 ms would give.
    job.sampled(0, (), 20, 1100, 780, function=1)
    job.sampled(0, SOLVE, 20, 1100, 100)
    job.sampled(0, CHEMISTRY, 20, 1100, 200)
    with job.ended(1100) as snapshot:
        assert times(snapshot) == {"solve": 200, "chemistry": 400}


def test_a_stretch_without_samples_is_not_spread_and_nor_are_stacks_that_were_not_read():
    job = SampledJob(1)
    job.sampled(0, SOLVE, 100, 400)
    job.sampled(0, (), 400, 450)
    with job.ended(2100) as snapshot:
        table = hotspots(snapshot).table
    assert table.select("line", "time_ns", "samples").rows() == [
        (None, 1710 * MS, 5),
        (5, 300 * MS, 30),
    ]


def test_without_samples_the_time_is_still_exact():
    with uneven(sampling=False).ended() as snapshot:
        assert times(snapshot, rank=1, gaps=1) == {None: 910}
        assert hotspots(snapshot).gaps == (samples.NO_SAMPLES,)


def test_other_threads_count_beside_the_main_one_while_they_work():
    job = SampledJob(1)
    job.sampled(0, SOLVE, 100, 1100, state="sleeping")
    job.sampled(0, CHEMISTRY, 100, 1100, 400, main=False)
    job.sampled(0, CHEMISTRY, 100, 1100, 600, main=False, state="sleeping")
    job.sampled(0, (native("libgomp", "gomp_barrier_wait_end"),), 100, 1100, main=False)
    job.call(0, "Recv", 100, 1100, thread=1)
    with job.ended(1100) as snapshot:
        table = hotspots(snapshot).table
    assert table.select("function", pl.col("time_ns") // MS, "main").rows() == [
        ("solve", 1000, True),
        ("chemistry", 400, False),
        (None, 10, True),
    ]


def test_a_call_in_flight_and_a_suspension_are_not_time_outside_mpi():
    job = SampledJob(1)
    job.sampled(0, SOLVE, 100, 400)
    job[0].add("activity", time_ns=900 * MS, calls=1, mpi_ns=0, suspended_compute_ns=500 * MS)
    job[0].blocks_in(Call("Barrier"), since_s=0.9)
    job.sampled(0, (), 900, 3000, function=1)
    with job.ended(3000, live=True) as snapshot:
        assert times(snapshot) == {"solve": 300} | START_UP


def engine():
    """It is first idle at 149 ms, and runs two cells."""
    job = SampledJob(1, engines=True)
    for name, stack, start, end in (
        ("cell 1", SOLVE, 1000, 1400),
        ("cell 2", CHEMISTRY, 3000, 3200),
    ):
        job.open_region = name
        job.sampled(0, stack, start, end)
        job.region(name, (start, end))
    job[0].add("activity", time_ns=4000 * MS, calls=1, mpi_ns=0, idle_ns=(4000 - 149 - 600) * MS)
    return job.snapshot(4)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (EVERYTHING, {"solve": 400, "chemistry": 200}),
        (Selection(region="cell 2"), {"chemistry": 200}),
        (Selection(start_ns=900 * MS, end_ns=2000 * MS), {"solve": 400}),
    ],
)
def test_an_engines_idle_time_and_start_up_do_not_count(selection, expected):
    with engine() as snapshot:
        assert times(snapshot, selection) == expected


def two_runs():
    """A region runs twice, around other work. One row of samples holds both runs."""
    job = SampledJob(1)
    job.sampled(0, SOLVE, 400, 600)
    job.open_region = "step"
    job.sampled(0, CHEMISTRY, 100, 700, 400)
    job.region("step", (100, 400))
    job.region("step", (600, 700))
    return job.ended(700)


@pytest.mark.parametrize(
    ("selection", "expected", "is_guessed"),
    [
        (Selection(region="step"), {"chemistry": 400}, False),
        (Selection(region=("step", 1)), {"chemistry": 100}, True),
        (Selection(region="step", end_ns=500 * MS), {"chemistry": 300}, True),
        (Selection(start_ns=100 * MS), {"chemistry": 400, "solve": 200}, False),
        (Selection(start_ns=5000 * MS), {}, False),
    ],
)
def test_a_row_that_a_selection_cuts_counts_in_part_and_says_so(selection, expected, is_guessed):
    with two_runs() as snapshot:
        assert times(snapshot, selection, gaps=is_guessed) == expected


def test_a_span_has_the_part_of_a_call_that_lies_in_it():
    with uneven().ended() as snapshot:
        # Rank 0 is in its first barrier from 200 to 410 ms.
        span = Selection(start_ns=300 * MS, end_ns=510 * MS)
        assert times(snapshot, span, gaps=1) == {"solve": 100}


LAMMPS = (native("lmp", "main"), native("liblammps", "Verlet::run"))
PAIR = native("liblammps", "PairLJCut::compute")


@pytest.mark.parametrize(
    ("stack", "function", "inside"),
    [
        ((*SOLVE, installed("numpy", "dot")), "solve", "numpy"),
        ((*SOLVE, installed("numpy", "dot"), native("numpy", "dgemm")), "solve", "dgemm"),
        ((*SOLVE, native("numpy", None)), "solve", "numpy"),
        ((*SOLVE, native("python", "long_mul")), "solve", None),
        ((*SOLVE, installed("scipy", "quad"), own("density", 3)), "density", None),
        ((*SOLVE, own("solve.<locals>.<genexpr>", 5)), "solve", None),
        ((own("<listcomp>", 2),), "<module>", None),
        ((installed("solver", "run"), native("numpy", "dgemm")), "run", "dgemm"),
        ((*LAMMPS, PAIR), "PairLJCut::compute", None),
        ((*LAMMPS, PAIR, native("libm", "pow")), "PairLJCut::compute", "pow"),
        ((*LAMMPS, PAIR, native("liblammps", None)), "PairLJCut::compute", "liblammps"),
        ((native(None, "main"), PAIR), "PairLJCut::compute", None),
        ((native(None, "main"), native(None, "solve"), PAIR), "solve", "PairLJCut::compute"),
        ((native(None, "main"), native("libm", "pow")), "main", "pow"),
        ((native("libc", "start_thread"), native("libc", "read")), "read", None),
    ],
)
def test_the_frame_that_a_path_counts_under(stack, function, inside):
    job = SampledJob(1)
    job.sampled(0, stack, 100, 400)
    with job.ended(400) as snapshot:
        assert hotspots(snapshot).table.select("function", "inside").row(0) == (function, inside)


def test_intervals_are_divided_as_the_samples_around_each_are():
    job = SampledJob(2)
    # Rank 0 is mostly in MPI for a second, and then never.
    job.sampled(0, SOLVE, 1000, 2000, 100)
    job.sampled(0, (), 1000, 2000, 900, function=1)
    job.sampled(0, SOLVE, 2000, 3000, 250)
    job.sampled(0, CHEMISTRY, 2000, 3000, 750)
    wanted = [(0, 1100, 1200), (0, 2000, 2200), (0, 2900, 3150), (1, 1000, 1500)]
    spans = pl.DataFrame(wanted, ["rank", "start_ns", "end_ns"], orient="row").select(
        pl.lit(0, pl.Int32).alias("generation"),
        pl.col("rank").cast(pl.Int32),
        pl.col("start_ns", "end_ns") * MS,
    )
    with job.ended(3200) as snapshot:
        found = with_lines(snapshot, samples.divide(snapshot, spans))
        assert samples.divide(snapshot, spans.clear()).is_empty()
    assert set(found.select("rank", "function", pl.col("time_ns") / MS).rows()) == {
        (0, "solve", 175),
        (0, "chemistry", 225),
        (0, None, 150),
        (1, None, 500),
    }


def paths_of(snapshot, rank):
    table = call_paths(snapshot, Selection(ranks=[rank])).table
    return {
        (tuple(frame["line"] for frame in path), function): (calls, time_ns // MS, wait_ns)
        for path, function, calls, time_ns, wait_ns in table.select(
            "path", "mpi_function", "calls", "time_ns", "wait_ns"
        ).rows()
    }


def test_call_paths_have_exact_calls_with_their_waits_and_the_sampled_rest():
    job = uneven()
    job.site((own("<module>", 22), own("gsum", 30)))
    with job.ended() as snapshot:
        assert paths_of(snapshot, 0) == {
            ((22, 30), "MPI_Barrier"): (3, 630, 600 * MS),
            ((99,), "MPI_Init"): (1, 80, 0),
            ((20, 5), None): (None, 300, None),
            ((), None): (None, 10, None),
        }
        assert call_paths(snapshot).table.height == 9


def test_a_recording_without_paths_has_one_frame_for_each_site():
    job = uneven(sampling=False)
    job.site((own("<module>", 22), own("gsum", 30)))
    with job.ended() as snapshot:
        table, gaps = call_paths(snapshot, Selection(ranks=[0]))
    assert table["path"].to_list()[:2] == [[{"function": "gsum", "file": "app.py", "line": 30}], []]
    assert gaps == (samples.NO_SAMPLES,)
