"""The views, on runs of this MPI and without a browser."""

import re

import numpy as np
import polars as pl
import pytest

from mpiscope.analysis import timeline
from mpiscope.analysis.hangs.causes import hang_after_ns
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard.views import VIEWS
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import FAMILIES


@pytest.fixture(scope="module")
def snapshot(showcase):
    return Reader(showcase.path).snapshot()


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize(
    "selection",
    [EVERYTHING, Selection(region="ring"), Selection(start_ns=10**15, end_ns=2 * 10**15)],
    ids=["whole", "region", "after the end"],
)
def test_every_view_is_complete_and_keeps_text_as_text(showcase, name, selection, draw):
    shown = draw(showcase.path, name, selection)
    assert shown.result.gaps == ()
    for card in shown.view.cards:
        assert not re.search("<img|<script", card.body.markup)


def test_shares_of_time_add_up(snapshot):
    steps = activity.over_time(snapshot, EVERYTHING).table
    assert steps.height > 1
    assert np.allclose(steps["mpi"] + steps["compute"] + steps["idle"], 1)


def test_timeline_has_each_call_and_message(showcase, draw):
    window = draw(showcase.path, "timeline", Selection(region="ring")).result.window
    assert window.calls["function"].to_list() == ["MPI_Sendrecv"] * 40
    assert sorted(window.messages["source", "dest"].rows()) == [(0, 1)] * 20 + [(1, 0)] * 20


@pytest.mark.parametrize("lanes", [1, 2])
def test_bins_hold_exactly_the_time_of_the_calls(showcase, snapshot, monkeypatch, lanes):
    monkeypatch.setattr(timeline, "MOST_CALLS", 0)
    monkeypatch.setattr(timeline, "MOST_LANES", lanes)
    calls = showcase.calls()
    # Both edges cut a call.
    start_ns, end_ns = (
        calls.filter(rank=0, function=name).select((pl.col("start_ns") + pl.col("end_ns")) // 2)
        .item(0, 0)
        for name in ("MPI_Sendrecv", "MPI_Barrier")
    )  # fmt: skip
    window = timeline.window(snapshot, EVERYTHING, start_ns, end_ns, 37)
    inside = pl.col("end_ns").clip(start_ns, end_ns) - pl.col("start_ns").clip(start_ns, end_ns)
    expected = np.zeros((len(FAMILIES), lanes))
    for family, rank, time_ns in calls.select("family", "rank", inside).rows():
        expected[FAMILIES.index(family), rank % lanes] += time_ns * lanes / 2
    assert window.by_family.sum(axis=2) * (end_ns - start_ns) / 37 == pytest.approx(expected, abs=9)


def test_a_crowded_span_is_drawn_from_summaries_and_says_so(showcase, monkeypatch, draw):
    for limit in ("FEW_RECORDS", "MOST_RECORDS", "_LAST_RESORT_RECORDS"):
        monkeypatch.setattr(timeline, limit, 10)
    monkeypatch.setattr("mpiscope.recording.snapshot.Snapshot.records_in", None)
    shown = draw(showcase.path, "timeline")
    assert "From summaries" in shown.text
    window = shown.result.window
    spent_ns = window.by_family.sum(axis=(0, 1)).mean() * (window.end_ns - window.start_ns)
    assert spent_ns == pytest.approx(showcase.profile()["total_ns"].sum(), rel=1e-3)


def test_a_rank_that_waits_for_itself_is_shown_in_its_call_and_in_the_graph(mpi, draw, wait_until):
    source = "from mpi4py import MPI\nMPI.COMM_WORLD.Recv(bytearray(1), 0)\n"
    run = mpi.start(mpi.script(source, "a_name_too_long_to_stand_beside_a_node.py"), ranks=1)
    reader = Reader(run.recording.path)

    def is_blocked():
        now = reader.snapshot()
        receiving = activity.rank_overview(now).filter(function="MPI_Recv")
        return (receiving["for_ns"] > hang_after_ns(now)).any() and len(activity.unmoved_ranks(now))

    wait_until(is_blocked, 90, "the rank to block")
    assert re.search(r"in MPI .* Recv a_name\w+.py, line 2", draw(run.path, "overview").text)

    shown = draw(run.path, "timeline")
    assert shown.result.window.in_flight["function"].to_list() == ["MPI_Recv"]
    assert shown.result.window.in_flight["sources"].to_list() == [[0]]
    assert "not yet returned" in shown.text
    assert shown.result.window.end_ns == shown.result.window.in_flight["end_ns"][0]

    graph = draw(run.path, "diagnosis").markup
    assert (graph.count("<circle"), graph.count("<polygon")) == (1, 1)
    assert ">a_name_too_l…e.py, line 2<" in graph
