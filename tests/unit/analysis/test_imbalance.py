"""Imbalance, comparisons and savings name their lines, on simulated jobs."""

import random

import pytest

from mpiscope.analysis.advice.imbalance import find_imbalance
from mpiscope.analysis.comparison import compare, side_shown
from mpiscope.analysis.finding import Site
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.savings import savings

from .sampled_jobs import CHEMISTRY, SOLVE, SampledJob, installed, native, own
from .timed_jobs import MS

BARRIER = (own("<module>", 30, "comm.Barrier()"),)


def looping(size, slow, steps=10, usual=100, extra=200, sampling=True, stack=CHEMISTRY):
    """In each step all ranks solve, and the rank `slow(step)` has more to do before that."""
    job = SampledJob(size, sampling)
    job.site(BARRIER)
    for step in range(steps):
        job.step(*([(stack, extra * (slow(step) == rank)), (SOLVE, usual)] for rank in range(size)))
    return job


def found(job, **ending):
    with job.ended(**ending) as snapshot:
        return find_imbalance(snapshot)


@pytest.mark.parametrize(("size", "saving"), [(2, "1 s"), (4, "1.5 s")])
def test_a_slow_ranks_extra_time_has_its_line_and_its_cost(size, saving):
    finding = found(looping(size, lambda _: 1)).finding
    assert finding.message == (
        "Rank 1 computed for 3 s, against a median of 1 s. It spent an extra 2 s in chemistry "
        "(app.py, line 9). Meanwhile the others typically spent 2.1 s in MPI, most of all in "
        f"Barrier (app.py, line 30). Sharing the work out evenly would save up to {saving}."
    )
    assert finding.sites == (Site("app.py", 9), Site("app.py", 30))
    assert [[frame.line for frame in path] for path in finding.paths] == [[21, 9], [30]]


def test_without_samples_the_cost_is_still_known():
    uneven = found(looping(2, lambda _: 1, sampling=False))
    assert (uneven.saving_ns, uneven.finding.sites) == (1000 * MS, (Site("app.py", 30),))


def test_few_samples_are_said_to_be_few():
    job = SampledJob(2, sampling=False)
    job.step([(SOLVE, 100)], [(CHEMISTRY, 1100)])
    row = {"main": True, "state": "running", "start_ns": 100 * MS, "end_ns": 1200 * MS}
    job[1].add("stack_samples", **row, path=job.path(CHEMISTRY), samples=11, time_ns=1100 * MS)
    assert "line 9), judging by only 11 samples. " in found(job).finding.message


@pytest.mark.parametrize(("size", "saving_ms"), [(2, 1200), (4, 1800)])
@pytest.mark.parametrize("cpu_share", [1, 0.3])
def test_the_slow_rank_may_change_from_step_to_step(size, saving_ms, cpu_share):
    """The first step has no call before it, and is not counted."""
    uneven = found(looping(size, lambda step: step % size, steps=13), cpu_share=cpu_share)
    assert uneven.saving_ns == saving_ms * MS
    assert uneven.finding.culprits == uneven.finding.ranks == tuple(range(size))
    assert uneven.finding.sites == (Site("app.py", 9), Site("app.py", 30))
    assert "It spends the extra time in chemistry (app.py, line 9). " in uneven.finding.message


def test_a_line_is_not_blamed_where_each_row_of_samples_holds_many_steps():
    job = looping(2, lambda step: step % 2, steps=21, sampling=False)
    job._sampling = True
    for rank in range(2):
        job.sampled(rank, SOLVE, 410, job.now, 2000)
        job.sampled(rank, CHEMISTRY, 410, job.now, 2000)
    uneven = found(job)
    assert uneven.lines == []
    assert "The samples do not tell which line has the extra time" in uneven.finding.message


def test_a_short_run_in_which_one_rank_has_all_the_work():
    pair = (native("lmp", "main"), native("liblammps", "PairLJCut::compute"))
    job = looping(2, lambda _: 0, steps=40, usual=0, extra=10, stack=pair)
    finding = found(job, cpu_share=0.3).finding
    assert (finding.culprits, finding.ranks) == ((0,), (1,))
    assert "extra time in PairLJCut::compute (liblammps.so). " in finding.message


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("work", [1, 5, 20])
def test_equal_work_on_a_busy_machine_is_no_imbalance(size, work):
    """After each 3 ms on a core, a rank waits for up to 12 ms."""
    generator, job = random.Random(size * work), SampledJob(size, sampling=False)

    def took():
        waits = sum(generator.random() < 1 / 3 for _ in range(work))
        return work + sum(generator.randint(0, 12) for _ in range(waits))

    for _ in range(300 // work):
        job.step(*([(SOLVE, took())] for _ in range(size)), barrier=1)
    assert found(job, cpu_share=1 / 3) is None


def test_two_long_stalls_are_no_imbalance():
    assert found(looping(2, {3: 0, 6: 1}.get, extra=2000)) is None


def test_ranks_that_do_not_wait_for_each_other_lose_nothing():
    job = SampledJob(2, sampling=False)
    for rank in range(2):
        now = 100
        for step in range(20):
            now += 100 + 80 * (step % 2 == rank)
            job.call(rank, "Bcast", now, now + 1)
            now += 1
        job.call(rank, "Send", now, now + 300)
    assert found(job, at=now + 300) is None


def compared(before, after):
    with before.ended() as old, after.ended() as new:
        comparison, gaps = compare(old, new)
    return comparison.lines, gaps


def test_a_comparison_puts_compute_on_the_line_where_it_was_spent():
    lines, gaps = compared(looping(2, lambda _: 1), looping(2, lambda _: None))
    columns = ("before_line", "line", "compute_ns", "wait_ns", "before_calls")
    assert set(lines.select(columns).rows()[:3]) == {
        (9, None, -1000 * MS, 0, 0),
        (30, 30, 0, -1000 * MS, 20),
        (5, 5, 0, 0, 0),
    }
    assert gaps == ()
    assert side_shown(lines.filter(before_line=9).row(0, named=True)) == ("before_", "earlier")
    assert side_shown(lines.filter(line=5).row(0, named=True)) == ("", "")


@pytest.mark.parametrize("sampling", [(True, False), (False, True), (False, False)])
def test_unless_both_have_samples_compute_goes_to_the_next_call(sampling):
    before = looping(2, lambda _: 1, sampling=sampling[0])
    lines, gaps = compared(before, looping(2, lambda _: None, sampling=sampling[1]))
    assert lines.select("line", "compute_ns", "wait_ns").row(0) == (30, -1000 * MS, -1000 * MS)
    assert ["Only one of the recordings has samples" in gap for gap in gaps] == [True] * any(
        sampling
    )


def saved(job, **selection):
    with job.ended() as snapshot:
        best, _ = savings(snapshot, Selection(**selection))
    return best


def test_an_imbalance_is_not_counted_again_as_waiting():
    best = saved(looping(2, lambda _: 1, usual=20))
    assert [(each.kind, each.site.line, each.saving_ns // MS) for each in best] == [
        ("imbalance", 9, 1000),
        ("line", 9, 1000),
        ("line", 5, 200),
    ]
    assert [each.message for each in best[:2]] == [
        "Sharing out the work of chemistry (app.py, line 9) evenly would save up to 1 s: rank 1 "
        "computes for longer.",
        "The mean rank spends 1 s in chemistry (app.py, line 9).",
    ]
    assert sum(each.share for each in best) == pytest.approx(2200 / 2390)


def test_in_a_selection_an_imbalance_shows_as_its_waits():
    best = saved(looping(2, lambda _: 1, usual=0), ranks=[0])
    assert [(each.kind, each.site.line, each.saving_ns // MS) for each in best] == [
        ("wait", 30, 2000),
        ("call", 30, 100),
    ]


def test_our_start_and_pythons_end_are_nothing_that_the_user_could_save():
    job, starting = SampledJob(1), (own("<module>", 3), installed("mpiscope", "start"))
    ending = (native("python", None)._replace(file="python"),)
    job.step([(starting, 500), (SOLVE, 100), (ending, 200)], barrier=1)
    assert [each.site.line for each in saved(job)] == [5]


def test_the_call_that_waits_goes_by_the_method_that_the_user_wrote():
    def job():
        made = looping(2, lambda _: 1, usual=0)
        made.site(BARRIER, method="allreduce")
        return made

    assert "most of all in allreduce (app.py, line 30)" in found(job()).finding.message
    assert "for others in allreduce (app.py, line 30)" in saved(job(), ranks=[0])[0].message


def test_a_job_that_has_done_nothing_has_nothing_to_save():
    assert saved(SampledJob(2)) == []
