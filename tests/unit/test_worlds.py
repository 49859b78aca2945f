"""Which call has spawned which world, in the orders that only several nodes bring about."""

from types import SimpleNamespace

import pytest

from mpiscope.collect.hub import worlds as module
from mpiscope.protocol.wire import Birth, Spawned, Spawning, World

JOB_SIZE = 4


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    stopped = SimpleNamespace(now_s=0, monotonic=lambda: stopped.now_s)
    monkeypatch.setattr(module, "time", stopped)
    return stopped


@pytest.fixture
def worlds():
    return module.Worlds()


def call(parent, start_ns, end_ns, count=1):
    return [
        Spawning(f"start {parent}", 0, start_ns, parent, ((parent, 1, 0),), parent, ""),
        Spawned(f"end {parent}", 0, end_ns, parent, count),
    ]


def birth(worlds, name, time_ns):
    return [Birth(name, 0, time_ns, worlds.first_rank(World(name, 1, 1), JOB_SIZE), None, "")]


def ask(worlds, questions):
    answers = worlds.answer(questions)
    return {kin.question: kin.ranks for kin in answers if not kin.question.startswith("start")}


def test_children_that_are_heard_first_wait_for_their_call(worlds):
    child = birth(worlds, "child", 5)
    assert ask(worlds, child) == {}
    assert ask(worlds, call(2, 0, 10)) == {"end 2": [(4, 1, 1)]}
    assert ask(worlds, child) == {"child": [(2, 1, 0)]}


def test_overlapping_calls_are_linked_by_elimination_once_all_is_heard(worlds, monkeypatch):
    questions = call(0, 0, 10) + call(1, 5, 15) + birth(worlds, "a", 3) + birth(worlds, "b", 8)
    assert ask(worlds, questions) == {}
    monkeypatch.setattr(module, "_PATIENCE_S", -1)
    assert ask(worlds, questions) == {
        "end 0": [(4, 1, 1)],
        "end 1": [(5, 1, 1)],
        "a": [(0, 1, 0)],
        "b": [(1, 1, 0)],
    }


def test_nothing_is_guessed_and_later_calls_are_not_affected(worlds, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_S", -1)
    questions = call(0, 0, 10) + call(1, 0, 10) + birth(worlds, "a", 3) + birth(worlds, "b", 8)
    assert ask(worlds, questions) == {"end 0": [], "end 1": [], "a": [], "b": []}
    later = call(2, 20, 30) + birth(worlds, "c", 25)
    assert ask(worlds, later) == {"end 2": [(6, 1, 1)], "c": [(2, 1, 0)]}


def test_a_world_on_several_nodes_is_put_together_unless_two_are_on_their_way(worlds):
    launches = [World("one 7", 3, 2), World("two 7", 3, 1), World("one 9", 3, 2)]
    assert [worlds.first_rank(each, JOB_SIZE) for each in launches] == [4, 4, 7]
    worlds.answer([call(0, 0, 10, 3)[0], call(1, 0, 10, 3)[0]])
    assert worlds.first_rank(World("two 9", 3, 1), JOB_SIZE) is None


@pytest.mark.parametrize("late", ["child", "parent"])
def test_a_side_that_is_known_to_be_on_its_way_is_waited_for(worlds, clock, late):
    (start, end), (child,) = call(2, 0, 10), birth(worlds, "child", 5)
    early = [start, end if late == "child" else child]
    for clock.now_s in (0, 10):
        assert ask(worlds, early) == {}
    assert ask(worlds, [start, end, child]) == {"end 2": [(4, 1, 1)], "child": [(2, 1, 0)]}


@pytest.mark.parametrize(("watched", "patience_s"), [(False, 2), (True, 15)])
def test_children_that_never_come_up_are_given_up(worlds, clock, watched, patience_s):
    if watched:
        birth(worlds, "child", 5)
    for clock.now_s in (0, patience_s):
        assert ask(worlds, call(2, 0, 10)) == {}
    clock.now_s += 1
    assert ask(worlds, call(2, 0, 10)) == {"end 2": []}
