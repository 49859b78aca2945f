"""The stacks of a hang's ranks, merged into one tree."""

from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.analysis.hangs.stack_tree import merge_stacks, tree_lines, with_stacks

from .jobs import FILE, Job, collective, ns
from .sampled_jobs import native, own

IN_PETSC = [native("libpetsc", name) for name in ("KSPSolve", "PCApply", "MatMult")]


def add_path(job, first, frames):
    """Numbers the frames from `first` on, and gives the last number."""
    for at, frame in enumerate(frames):
        job[0].add("paths", path=first + at, parent=first + at - 1 if at else 0, **frame._asdict())
    return first + len(frames) - 1


def one_computes(table="thread_stacks", **columns):
    """Rank 3 runs native code on a thread of its own, and the agent has no stack of it."""
    job = Job(4)
    for rank, caller in enumerate((11, 11, 12)):
        job[rank].blocks_in(collective(line=3).by("Barrier", 20, caller))
    for tid, frames, state in (
        (1, [own("main", 40)], "sleeping"),
        (2, [own("solve", 7), *IN_PETSC], "running"),
    ):
        path = add_path(job, 100 * tid, frames)
        job[3].add(table, tid=tid, main=tid == 1, path=path, state=state, **columns)
    return job


def test_ranks_part_where_their_paths_do_and_the_busy_thread_of_the_cause_comes_first():
    with one_computes(name="solver", since_ns=0).snapshot() as snapshot:
        [hang] = find_hangs(snapshot)
        tree = merge_stacks([hang])
    assert list(tree_lines(tree.chief)) == [
        "Rank 3:",
        "  solve (app.py, line 7): solve_7()",
        "  3 frames of libpetsc, ending in MatMult",
        "  running, on the thread solver",
        "Ranks 0, 1 and 2:",
        "  work (app.py, line 20)",
        "  Rank 2:",
        "    work (app.py, line 12)",
        "    work (app.py, line 3)",
        "    waiting in Barrier",
        "  Ranks 0 and 1:",
        "    work (app.py, line 11)",
        "    work (app.py, line 3)",
        "    waiting in Barrier",
    ]
    assert list(tree_lines(tree.other_threads))[1:] == [
        "  main (app.py, line 40): main_40()",
        "  sleeping",
    ]
    assert "Rank 3 is still computing (app.py, line 7)" in hang.finding.message
    assert hang.finding.sites[0] == (FILE, 7)


def test_a_rank_that_was_killed_has_its_last_sample():
    job = one_computes("stack_samples", start_ns=ns(4), end_ns=ns(5), samples=100, time_ns=ns(1))
    for rank in job:
        rank.has(state="dead")
    with job.snapshot(live=False) as snapshot:
        [hang] = find_hangs(snapshot)
        assert "\n  Rank 3:\n    solve (app.py, line 7)" in with_stacks(hang)


def test_a_terminal_gets_no_tree_that_only_repeats_the_finding():
    job = Job(2)
    job[0].blocks_in(collective(line=3))
    job[1].blocks_in(collective("Bcast", root=0, line=4))
    with job.snapshot() as snapshot:
        [hang] = find_hangs(snapshot)
        assert with_stacks(hang) == hang.finding.message


def test_many_places_are_cut_short():
    job = Job(12)
    for rank in range(11):
        job[rank].blocks_in(collective(line=3).by("Barrier", 20 + rank))
    with job.snapshot() as snapshot:
        lines = list(tree_lines(merge_stacks(find_hangs(snapshot)).chief))
    assert lines[-1] == "Ranks 8, 9 and 10: in 3 other places"
