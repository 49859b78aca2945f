"""Many ranks wait alike, and one differs in a single respect, which must not be overlooked."""

import random

import pytest

from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.analysis.hangs.doubts import Doubt
from mpiscope.analysis.hangs.stack_tree import merge_stacks
from mpiscope.dashboard.widgets import wait_graph
from mpiscope.dashboard.widgets.focus import Focus

from .jobs import Job, collective, ns, recv

SIZE = 24
TOOL = {"position": 1, "tool": "own", "kind": "python", "enabled": True}
# What is changed of a rank that waits, and the doubt that this must raise about it.
DOUBTS = {
    "late": (lambda rank: rank.has(late=True), Doubt.LATE),
    "tool": (lambda rank: rank.add("stacks", **TOOL), Doubt.TOOL),
    "tool removed": (
        lambda rank: rank.add("stack_changes", time_ns=ns(2), change="removed"),
        Doubt.TOOL,
    ),
    "lost requests": (
        lambda rank: rank.add("drops", stage="ring", name="requests", count=1, start_ns=0),
        Doubt.INCOMPLETE,
    ),
    "thread": (
        lambda rank: rank.has(thread_level="multiple").sampled(4, thread=1, asleep=True),
        Doubt.THREADS,
    ),
    "unseen thread": (
        lambda rank: rank.has(thread_level="multiple").unseen_tids.append(999),
        Doubt.UNSEEN_THREADS,
    ),
    "read last": (lambda rank: setattr(rank, "pending_read_s", 5), Doubt.SEEN_ONCE),
}


def ring(_):
    job = Job(SIZE)
    for rank in range(SIZE):
        job[rank].blocks_in(recv((rank + 1) % SIZE))
    return job


def barrier(odd):
    """Rank 0 is missing from it, and waits for the rank that will differ."""
    job = Job(SIZE)
    job[0].blocks_in(recv(odd))
    for rank in range(1, SIZE):
        job[rank].blocks_in(collective())
    return job


def odd_rank(seed):
    """Never the first or the last, which would be likeliest to stand for the others."""
    return random.Random(seed).randrange(2, SIZE - 1)


@pytest.mark.parametrize("stuck", [ring, barrier])
@pytest.mark.parametrize("respect", DOUBTS)
def test_a_doubt_about_one_rank_is_kept(stuck, respect):
    odd, (change, doubt) = odd_rank(respect), DOUBTS[respect]
    job = stuck(odd)
    assert [(each.kind, each.certain) for each in job.hangs()] == [("deadlock", True)]
    change(job[odd])
    [finding] = job.hangs()
    assert (finding.kind, finding.certain, len(finding.ranks)) == ("deadlock", False, SIZE)
    assert finding.message.endswith(f"This is a suspicion: rank {odd} is {doubt}.")


@pytest.mark.parametrize("stuck", [ring, barrier])
def test_one_rank_whose_reading_is_older_than_its_call_may_yet_act(stuck):
    job = stuck(odd := odd_rank("reading"))
    job[odd].pending_read_s = 0.5
    assert [(each.kind, each.culprits) for each in job.hangs()] == [("straggler", (odd,))]


USUAL = collective("Allreduce", line=5).by("Allreduce", 10)
PLACES = {
    "line": USUAL._replace(line=6),
    "path": USUAL.by("Allreduce", 11),
}


@pytest.mark.parametrize("respect", PLACES)
def test_one_rank_in_another_place_is_shown_apart(respect):
    job, odd = Job(SIZE), odd_rank(respect)
    job[0].finalizes()
    for rank in range(1, SIZE):
        job[rank].blocks_in(PLACES[respect] if rank == odd else USUAL)
    with job.snapshot() as snapshot:
        [hang] = find_hangs(snapshot)
        branches = merge_stacks([hang]).chief
    others = tuple(rank for rank in range(1, SIZE) if rank != odd)
    assert [each.ranks for each in branches[0].branches or branches] == [(odd,), others]
    assert f"Rank {odd} has waited" in hang.finding.message
    # The picture names no callers.
    has_own_node = f"<title>rank {odd}: " in wait_graph.draw(hang, Focus())
    assert has_own_node == (respect == "line")
