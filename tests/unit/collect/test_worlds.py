"""Which call has spawned which world, in the orders that only several nodes bring about."""

import pytest

from mpiscope.collect.hub.worlds import SpawnedWorlds
from mpiscope.protocol.relay_hub import SpawnBegan, SpawnReturned, WorldPart, WorldStarted

JOB_SIZE = 4


@pytest.fixture
def worlds():
    return SpawnedWorlds()


def call(parent, start_ns, end_ns, count=1):
    return [
        SpawnBegan(f"start {parent}", 0, start_ns, parent, ((parent, 1, 0),), parent, ""),
        SpawnReturned(f"end {parent}", 0, end_ns, parent, count),
    ]


def world(worlds, name, time_ns):
    return [
        WorldStarted(name, 0, time_ns, worlds.first_rank(WorldPart(name, 1, 1), JOB_SIZE), None, "")
    ]


def ask(worlds, questions, now=0):
    answers = worlds.answer(questions, now)
    return {each.question: each.ranks for each in answers if not each.question.startswith("start")}


def test_children_that_are_heard_first_wait_for_their_call(worlds):
    child = world(worlds, "child", 5)
    assert ask(worlds, child) == {}
    assert ask(worlds, call(2, 0, 10)) == {"end 2": [(4, 1, 1)]}
    assert ask(worlds, child) == {"child": [(2, 1, 0)]}


def test_overlapping_calls_are_linked_by_elimination_once_all_is_heard(worlds):
    questions = call(0, 0, 10) + call(1, 5, 15) + world(worlds, "a", 3) + world(worlds, "b", 8)
    assert ask(worlds, questions) == {}
    assert ask(worlds, questions, now=3) == {
        "end 0": [(4, 1, 1)],
        "end 1": [(5, 1, 1)],
        "a": [(0, 1, 0)],
        "b": [(1, 1, 0)],
    }


def test_nothing_is_guessed_and_later_calls_are_not_affected(worlds):
    questions = call(0, 0, 10) + call(1, 0, 10) + world(worlds, "a", 3) + world(worlds, "b", 8)
    assert ask(worlds, questions) == {}
    assert ask(worlds, questions, now=3) == {"end 0": [], "end 1": [], "a": [], "b": []}
    later = call(2, 20, 30) + world(worlds, "c", 25)
    assert ask(worlds, later, now=3) == {"end 2": [(6, 1, 1)], "c": [(2, 1, 0)]}


def test_a_world_on_several_nodes_is_put_together_unless_two_are_on_their_way(worlds):
    launches = [WorldPart("one 7", 3, 2), WorldPart("two 7", 3, 1), WorldPart("one 9", 3, 2)]
    assert [worlds.first_rank(each, JOB_SIZE) for each in launches] == [4, 4, 7]
    worlds.answer([call(0, 0, 10, 3)[0], call(1, 0, 10, 3)[0]], 0)
    assert worlds.first_rank(WorldPart("two 9", 3, 1), JOB_SIZE) is None


@pytest.mark.parametrize("late", ["child", "parent"])
def test_a_side_that_is_known_to_be_on_its_way_is_waited_for(worlds, late):
    (start, end), (child,) = call(2, 0, 10), world(worlds, "child", 5)
    early = [start, end if late == "child" else child]
    for now in (0, 10):
        assert ask(worlds, early, now) == {}
    assert ask(worlds, [start, end, child], 10) == {"end 2": [(4, 1, 1)], "child": [(2, 1, 0)]}


@pytest.mark.parametrize(("watched", "wait_s"), [(False, 2), (True, 15)])
def test_children_that_never_come_up_are_given_up(worlds, watched, wait_s):
    if watched:
        world(worlds, "child", 5)
    for now in (0, wait_s):
        assert ask(worlds, call(2, 0, 10), now) == {}
    assert ask(worlds, call(2, 0, 10), wait_s + 1) == {"end 2": []}
