"""The wait-for graph's counting fixpoint, held against the plain definition."""

import random

import pytest

from mpiscope.analysis.hangs import graph
from mpiscope.analysis.hangs.dependencies import Dependency, Strength
from mpiscope.analysis.hangs.digraph import Digraph
from mpiscope.analysis.hangs.threads import Wait


def wait(rank, any_of=False):
    return Wait(rank, 0, "MPI_Waitall", None, None, 0, 0, False, any_of, ())


def stuck_by_definition(needs, stopped):
    stuck = {*needs, *stopped}

    def met(need):
        return (all if need.every else any)(rank not in stuck for rank in need.ranks)

    for _ in needs:
        for rank, waits in needs.items():
            if any((any if each.any_of else all)(map(met, wanted)) for each, wanted in waits):
                stuck.discard(rank)
    return stuck


@pytest.mark.parametrize("seed", range(5))
def test_stuck_ranks_are_those_that_nothing_can_release(seed):
    pick = random.Random(seed)

    def need():
        ranks = frozenset(pick.sample(range(8), pick.randint(1, 3)))
        return Dependency(None, ranks, Strength.REQUIRED, every=pick.random() < 0.5)

    def thread(rank):
        return wait(rank, pick.random() < 0.3), [need() for _ in range(pick.randint(1, 3))]

    for _ in range(200):
        needs = {rank: [thread(rank) for _ in range(pick.randint(1, 2))] for rank in range(6)}
        stopped = pick.sample([6, 7], pick.randint(0, 2))
        found = graph.WaitForGraph(needs, stopped)
        assert found.stuck == stuck_by_definition(needs, stopped)
        cycles = found.cycles(graph.edges_of(found.unmet()))
        for cycle in cycles:
            assert stuck_by_definition({rank: needs[rank] for rank in cycle}, ()) == cycle
        # With no rank stopped, whatever is stuck has a cycle to blame.
        assert stopped or bool(cycles) == bool(found.stuck)


def closure(pairs, nodes):
    found = {*pairs, *((node, node) for node in nodes)}
    for between in nodes:
        found |= {(a, b) for a in nodes for b in nodes if {(a, between), (between, b)} <= found}
    return found


def test_components_and_reach_follow_their_definitions():
    pick, nodes = random.Random(0), range(8)
    for _ in range(300):
        targets = {node: pick.sample(nodes, pick.randint(0, 2)) for node in pick.sample(nodes, 8)}
        edges = Digraph(targets)
        pairs = {(node, target) for node in nodes for target in targets[node]}
        leads = closure(pairs, nodes)
        assert edges.reach([0]) == {b for a, b in leads if a == 0}
        assert edges.reversed.reach([0]) == {a for a, b in leads if b == 0}
        mutual = {(a, b) for a, b in leads if (b, a) in leads}
        linked = closure(pairs | {(b, a) for a, b in pairs}, nodes)
        for parts, related in (
            (edges.strong_components(), mutual),
            (edges.weak_components(), linked),
        ):
            assert sorted((a, b) for part in parts for a in part for b in part) == sorted(related)


def test_thousands_queued_behind_two_are_not_in_their_cycle():
    barrier = Dependency(None, frozenset([1]), Strength.REQUIRED, every=True)
    needs = {rank: [(wait(rank), [barrier])] for rank in range(4096)}
    needs[1] = [(wait(1), [Dependency(None, frozenset([0]), Strength.REQUIRED)])]
    found = graph.WaitForGraph(needs, ())
    assert len(found.stuck) == 4096
    assert found.cycles(graph.edges_of(found.unmet())) == [{0, 1}]
