"""Where a run would stand still if nothing were buffered."""

import random

from mpiscope.analysis.checks.replay import Dependency, cycles


def waits_of(programs):
    """Each thread's program lists the thread that each of its calls meets. The n-th call of one
    for another meets the n-th of that one for it."""
    waits = []
    for thread, program in enumerate(programs):
        for seq, other in enumerate(program):
            theirs = [at for at, each in enumerate(programs[other]) if each == thread]
            on_seq = theirs[program[:seq].count(other)]
            waits.append(Dependency(thread, seq, other, on_seq, 1, None, None, 0, True))
    return waits


def stands_still(programs):
    left = [list(program) for program in programs]
    while pairs := [
        (a, each[0]) for a, each in enumerate(left) if each and left[each[0]][:1] == [a]
    ]:
        for thread in pairs[0]:
            del left[thread][0]
    return any(left)


def test_a_ring_is_one_cycle():
    [cycle] = cycles(waits_of([[1, 2], [2, 0], [0, 1]]))
    assert sorted((each.thread, each.seq) for each in cycle) == [(0, 0), (1, 0), (2, 0)]


def test_there_is_a_cycle_exactly_where_meeting_calls_stand_still():
    rng, outcomes = random.Random(1), []
    for _ in range(500):
        programs = [[] for _ in range(4)]
        for _ in range(rng.randint(1, 10)):
            one, other = rng.sample(range(4), 2)
            programs[one].append(other)
            programs[other].append(one)
        rng.shuffle(rng.choice(programs))
        outcomes.append(stands_still(programs))
        assert bool(list(cycles(waits_of(programs)))) == outcomes[-1], programs
        kept = [each for each in waits_of(programs) if rng.random() < 0.7]
        assert outcomes[-1] or not list(cycles(kept))
    assert 50 < sum(outcomes) < 450


def test_a_receive_from_any_source_closes_no_cycle():
    waits = waits_of([[1, 2], [2, 0], [0, 1]])
    assert list(cycles([waits[0]._replace(any_source=True), *waits[1:]])) == []
