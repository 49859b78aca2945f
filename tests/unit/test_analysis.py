"""Cases that a real run meets only by chance, on rows that are written out here."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.advice.cores import oversubscription
from mpiscope.analysis.mpit import process_sets, readings
from mpiscope.analysis.query import ordering
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.analysis.waits import wait_states, wait_times
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.writer import Writer

simulated = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "benchmarks/simulated.py"))
JOB, MS = simulated.Job(2, 40, 200_000_000), 10**6


def written(path, **tables):
    writer = Writer(path, JOB.info, 2**30)
    simulated.give(writer, JOB.definitions() | tables)
    writer.close(1000 * MS)
    return Reader(path).snapshot()


def test_rows_are_ordered_as_polars_orders_them():
    generator = np.random.default_rng(1)
    for widths in itertools.product([0, 2**20, 2**40, 2**63 - 1], repeat=3):
        columns = [generator.choice([-width, 0, width], 200) for width in widths]
        frame = pl.DataFrame(dict(zip("abc", columns, strict=True))).with_row_index()
        ordered = frame.sort(*"abc", maintain_order=True)
        assert frame[ordering.order(frame, *"abc")].equals(ordered)
        firsts = ordered.filter(ordering.firsts(ordered, *"ab"))
        assert firsts.equals(ordered.unique([*"ab"], keep="first", maintain_order=True))


def test_no_moment_of_a_call_counts_twice():
    spans = [
        (0, "late_receiver", 1, 0, 70),
        (0, "late_sender", 2, 0, 50),
        (0, "late_sender", 3, 0, 20),
        (0, "late_root", 4, 0, 10),
        (0, "no_progress", 5, 60, 100),
        (1, "no_progress", 6, 40, 45),
    ]
    rows = pl.DataFrame(
        spans, ["thread", "kind", "caused_by", "since_ns", "until_ns"], orient="row"
    )
    rows = rows.with_columns(pl.col("kind").cast(wait_states.KINDS), generation=0, rank=0, seq=7)
    shared = wait_states.with_wait_ns(rows, ["caused_by"])
    assert shared.rows() == [(2, 50), (1, 20), (5, 30), (6, 5)]


@pytest.mark.parametrize(("other_thread_until", "waited"), [(0, 298), (200, 100), (300, 0)])
def test_a_receiver_that_is_slow_to_return_still_waited_for_progress(
    tmp_path, other_thread_until, waited
):
    """Rank 1 is away from 2 to 300 ms, and again before rank 0 gets a core and returns."""
    posts, completes = int(Flag.POSTS), int(Flag.COMPLETES)
    calls = [
        (0, 0, 0, 1, 320, Op.RECEIVE, posts | completes, 1, None),
        (1, 1, 0, 0, other_thread_until, Op.NONE, 0, None, None),
        (1, 0, 0, 1, 2, Op.SEND, posts, 0, 1),
        (1, 0, 1, 300, 301, Op.SEND, completes, 0, 1),
        (1, 0, 2, 310, 330, Op.NONE, 0, None, None),
    ]
    names = ["rank", "thread", "seq", "start_ns", "end_ns", "op", "flags", "peer", "request"]
    same = {"generation": 0, "function": 1, "repeats": 1, "comm": 1, "tag": 0, "ordinal": 1}
    records = pl.DataFrame(calls, names, orient="row")
    snapshot = written(
        tmp_path, records=records.with_columns(pl.col("start_ns", "end_ns") * MS, **same)
    )
    found = wait_times.waits(snapshot).table.select("rank", "kind", "caused_by", "wait_ns").rows()
    assert found == [(0, "no_progress", 1, waited * MS)] * bool(waited)


def test_the_view_of_waits_stops_where_the_slowest_rank_was_last_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(wait_times, "_VIEWED_WHOLE", 0)
    monkeypatch.setattr(wait_times, "_VIEWED_WINDOW", 720)
    writer = Writer(tmp_path, JOB.info, 2**30)
    simulated.give(writer, JOB.definitions())
    ranks = simulated.Ranks(JOB, range(JOB.size))
    for number in range(8):
        tables = ranks.work()
        if number >= 3:
            # Rank 1's relay has fallen behind.
            tables["records"] = tables["records"].filter(rank=0)
            del tables["ranks"]
        simulated.give(writer, tables)
        writer.commit(ranks.now_ns)
    viewed = wait_times.waits_for_view(Reader(tmp_path).snapshot(), EVERYTHING)
    assert "from 0.40 to 0.60 s" in viewed.gaps[0]
    exact = mpiscope.open(tmp_path).waits(start_ns=400 * MS, end_ns=600 * MS)
    assert viewed.table["wait_ns"].sum() == exact["wait_ns"].sum() > 0
    writer.close(ranks.now_ns)


@pytest.mark.parametrize(
    ("cpus", "crowded"),
    [
        ([[0], [1], [2]], ()),
        ([[0, 1, 2]] * 3, ()),
        ([[0], [0, 1], [0, 1, 2]], ()),
        ([[0], [0], [1, 2, 3]], (0, 1)),
        ([[0, 1]] * 3, (0, 1, 2)),
    ],
)
def test_ranks_are_crowded_only_where_some_must_share_a_core(tmp_path, cpus, crowded):
    hosts = {"host": ["a"] * 3 + ["b"], "cpus": [*cpus, [0]]}
    ranks = pl.DataFrame({"generation": 0, "rank": range(4), **hosts})
    found = oversubscription(written(tmp_path, ranks=ranks))
    assert [each.ranks for each in found] == [crowded] * bool(crowded)
    assert all(each.message.startswith("On a, ranks 0") for each in found)


def test_nodes_with_one_host_name_share_no_cores(tmp_path):
    nodes = {"host": "localhost", "node": [0, 1], "cpus": [[0], [0]]}
    ranks = pl.DataFrame({"generation": 0, "rank": range(2), **nodes})
    assert oversubscription(written(tmp_path, ranks=ranks)) == []


def test_process_sets_are_grouped_by_their_last_members(tmp_path, monkeypatch):
    monkeypatch.setattr(process_sets, "_SETS_AT_A_TIME", 2)
    listed = [(0, [0, 1]), (1, [0, 1]), (2, [0, 1]), (3, None), (4, []), (0, [1, 0]), (5, [1, 0])]
    psets = pl.DataFrame(listed, ["rank", "members"], orient="row")
    psets = psets.with_columns(generation=0, name=pl.lit("set"), size=2, first_seen_ns=0)
    groups = process_sets.pset_groups(written(tmp_path, psets=psets)).table
    expected = [([0, 5], [1, 0]), ([1, 2], [0, 1]), ([3], None), ([4], [])]
    assert groups.select("ranks", "members").rows() == expected


@pytest.mark.parametrize("generation", [0, 1])
def test_a_restart_ends_sessions_and_subscriptions(tmp_path, generation):
    first = {"generation": [0], "rank": [0]}
    snapshot = written(
        tmp_path,
        ranks=pl.DataFrame({"generation": [0, generation], "rank": 0}),
        sessions=pl.DataFrame(first | {"session": 1, "start_ns": 5}),
        catalog=pl.DataFrame({"kind": ["event"], "name": "arrived"}),
        watches=pl.DataFrame(first | {"kind": "event", "name": "arrived", "active": True}),
    )
    snapshot.live = True
    still = [[0]] if generation == 0 else []
    assert process_sets.session_groups(snapshot).table["open"].to_list() == still
    assert readings.event_types(snapshot).table["ranks"].drop_nulls().to_list() == still
