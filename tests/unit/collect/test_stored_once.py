"""What many ranks report alike is stored once, and what all have freed is forgotten."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpiscope
from mpiscope.analysis.mpit import process_sets, settings
from mpiscope.collect import numbering
from mpiscope.collect.hub import communicators
from mpiscope.collect.numbering import RunTranslation
from mpiscope.protocol import wire

SIZE = 8
DEFAULTS = {f"cvar_{number:02}": "0" for number in range(20)}


def bring_up(rank):
    rank.note("library", version="Open MPI", abi="openmpi", size=SIZE)
    rank.note("monitoring", active=True, environment=[])


def report_cvars(run, rank, values):
    bring_up(rank)
    text = {"kind": "cvar", "description": "", "binding": 0, "quality": 0, "count": 8}
    text |= {"datatypes": ["MPI_CHAR"], "choices": []}
    added = [text | {"index": index, "name": name} for index, name in enumerate(values)]
    rank.note("catalog", added=added, gone=[], categories=[])
    raw = [(index, value.encode().hex()) for index, value in enumerate(values.values())]
    rank.note("cvar_values", ticks=run.ticks(), written=False, values=raw)


def report_psets(run, rank, **members):
    bring_up(rank)
    same = {"first_seen_ticks": run.ticks(), "session": 1}
    for name, ranks in members.items():
        ranges = [(each, 1, 0) for each in ranks]
        rank.note("pset", name=name, size=len(ranks), members=ranges, **same)


def test_each_rank_gets_back_its_own_cvars_and_psets(start, tmp_path):
    run = start(SIZE, path=tmp_path)
    nodes = [run.node(), run.node(prestarted=False)]
    ranks = [run.rank(nodes[number // 4], number) for number in range(SIZE)]
    # One differs by node, one on a single rank, and one changes later.
    cvars = [DEFAULTS | {"cvar_00": f"node {number // 4}"} for number in range(SIZE)]
    cvars[5]["cvar_01"] = ""
    world, shuffled = list(range(SIZE)), [7, 0, 1, 2, 6, 4, 5, 3]
    for number, rank in enumerate(ranks):
        report_cvars(run, rank, cvars[number])
        report_psets(run, rank, world=world, mixed=shuffled if number else world, own=[number])
    run.wait(0.5)
    report_cvars(run, ranks[2], {"cvar_02": "1"})
    cvars[2]["cvar_02"] = "1"
    run.wait(0.5)

    recording = mpiscope.open(tmp_path)
    expected = [(rank, *item) for rank, values in enumerate(cvars) for item in values.items()]
    assert recording.cvars().select("rank", "name", "value").rows() == expected
    psets = recording.psets()
    assert "member_list" not in psets.columns
    assert psets.filter(name="world")["members"].to_list() == [world] * SIZE
    assert psets.filter(name="mixed")["members"].to_list() == [world, *[shuffled] * (SIZE - 1)]
    assert psets.filter(name="own")["members"].to_list() == [[rank] for rank in world]

    snapshot = recording._snapshot()
    stored = [snapshot.table(name).height for name in ("cvar_lists", "cvars", "member_lists")]
    assert stored == [len(DEFAULTS), 4 + 1 + 1, 2]
    present = {row[:2]: row[2:] for row in settings.present_values(snapshot).rows()}
    assert present["cvar_00", "node 1"] == (False, [4, 5, 6, 7])
    assert present["cvar_01", ""] == (False, [5])
    assert present["cvar_02", "1"] == (True, [2])
    assert present["cvar_02", "0"] == (False, [0, 1, 3, 4, 5, 6, 7])
    assert len(present) == len(DEFAULTS) + 3
    groups = process_sets.pset_groups(snapshot).table.filter(name="mixed")
    assert groups.select("members", "ranks").rows() == [(world, [0]), (shuffled, world[1:])]


@given(st.lists(st.integers(0, 9)))
def test_ranges_stand_for_any_list_of_ranks(ranks):
    assert wire.expand(wire.ranges_of(ranks)) == ranks


@given(st.lists(st.integers(1, 6)))
def test_runs_translate_as_a_table_would(shared):
    numbers = RunTranslation()
    for local, number in enumerate(shared, 1):
        numbers.define(local, number)
    asked, expected = range(-1, len(shared) + 2), [0, 0, *shared, 0]
    assert list(map(numbers.one, asked)) == numbers.many(np.array(asked)).tolist() == expected


@pytest.fixture
def two_nodes(start, tmp_path, monkeypatch):
    monkeypatch.setattr(communicators, "_REMEMBERED", 4)
    run = start(2, path=tmp_path)
    return run, [run.rank(run.node(prestarted=not number), number) for number in (0, 1)]


def make_and_free(run, ranks, numbers, made_by=None):
    same = {"rival": 0, "parent": 0, "members": [[0, 2, 1]], "made_by": made_by}
    for rank in ranks:
        for number in numbers:
            rank.note("comm", comm=number, key=100 + number, **same)
            rank.note("comm_freed", comm=number)
    run.wait(0.5)


def test_the_hub_does_not_grow_with_communicators_that_all_members_have_freed(two_nodes):
    run, ranks = two_nodes
    sizes = []
    for first in (1, 301, 601):
        make_and_free(run, ranks, range(first, first + 300))
        sizes.append(len(pickle.dumps(run.hub)))
    assert sizes[2] - sizes[1] < 100
    assert mpiscope.open(run.path).communicators()["comm"].to_list() == list(range(1, 901))


def test_a_communicator_keeps_its_number_for_a_late_node_and_for_a_successor(two_nodes):
    run, ranks = two_nodes
    for rank in ranks:
        make_and_free(run, [rank], range(1, 21))
    run.nodes[1].killed = True
    ranks[1].join(run.node(prestarted=False))
    make_and_free(run, ranks, [21])
    ranks[0].note("comm_name", comm=1, name="late")
    run.wait(0.5)
    run.replace_hub()
    make_and_free(run, ranks, [22])
    run.wait(2.5)
    found = mpiscope.open(run.path).communicators().select("comm", "name", "members", "freed")
    assert found.rows() == [(n, "late" if n == 1 else None, [0, 1], True) for n in range(1, 23)]


def test_a_relay_forgets_freed_communicators_and_its_late_rank_still_gets_their_numbers(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(numbering, "_RELEASED_KEPT", 4)
    run = start(2, path=tmp_path)
    node = run.node()
    for rank in [run.rank(node, number) for number in (0, 1)]:
        make_and_free(run, [rank], range(1, 21), "MPI_Comm_dup")
        run.wait(1)
        assert len(node.relay.ranks._numbering.known) == 4
    readers = node.relay.ranks.readers
    assert [reader.notes._comm_keys for reader in readers] == [{}, {}]
    (link,) = run.hub._links.values()
    shared = [link.tables.numbers["comm"].many(r.notes.comms.many(np.arange(21))) for r in readers]
    assert np.array(shared).tolist() == [list(range(21))] * 2
    assert mpiscope.open(run.path).communicators()["freed"].to_list() == [True] * 20
