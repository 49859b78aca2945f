"""The views, on real recordings and without a browser."""

import asyncio
import re
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest

import mpiscope
from mpiscope.analysis import timeline
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.control.job import JobControl
from mpiscope.dashboard.page.shared_reader import SharedReader
from mpiscope.dashboard.plots import raster
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets import palette
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import FAMILIES
from mpiscope.recording.writer import Writer

FLOOD = """
from mpi4py import MPI
for _ in range(200_000):
    MPI.COMM_WORLD.Send(b"", MPI.PROC_NULL)
"""


@pytest.fixture(scope="module")
def snapshot(showcase):
    return Reader(showcase.path).snapshot()


@pytest.fixture(scope="module")
def lossy(mpi):
    return mpi.record(mpi.script(FLOOD), ranks=1, env={"MPISCOPE_RING_RECORDS": "256"})


@pytest.mark.parametrize("name", VIEWS)
def test_every_card_of_an_empty_recording_says_something(tmp_path, name, draw):
    Writer(tmp_path, {}, 2**20).close(0)
    shown = draw(tmp_path, name)
    assert all(
        re.search(r">[^<]+<", card.body.markup) for card in shown.view.cards if card.layout.visible
    )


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


def test_overview_has_the_totals_and_the_regions(showcase, draw):
    shown = draw(showcase.path, "overview").text
    assert f"{showcase.profile()['calls'].sum():,} MPI calls" in shown
    assert "40 KiB sent" in shown
    assert '<img src=x onerror="window.ran=1">' in shown


def test_shares_of_time_add_up(snapshot):
    steps = activity.over_time(snapshot, EVERYTHING).table
    assert steps.height > 1
    assert np.allclose(steps["mpi"] + steps["compute"] + steps["idle"], 1)


def test_messages_has_the_ring(showcase, draw):
    shown = draw(showcase.path, "messages")
    assert shown.result.matrix.messages.tolist() == [[0, 20], [20, 0]]
    assert shown.result.matrix.bytes.tolist() == [[0, 20 * 1024], [20 * 1024, 0]]
    assert "40 messages, 40 KiB in all" in shown.text


def test_call_sites_follow_the_filter(showcase, draw):
    assert "comm.Barrier()" in draw(showcase.path, "call_sites").text
    shown = draw(showcase.path, "call_sites", Selection(region="ring"))
    assert "comm.Barrier()" not in shown.text
    site = shown.result.table.row(0, named=True)
    assert (site["function"], site["calls"], site["ranks"]) == ("MPI_Sendrecv", 40, 2)
    assert site["least_ns"] + site["most_ns"] == site["total_ns"]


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


def test_a_column_is_as_high_as_its_share():
    shares = np.array([[[0.5, 0, 1e-6, 2]], [[0.25, 0, 0, 2]]])
    colors = np.array(raster.COLORS)[raster.paint(shares)]
    send, receive = (palette.FAMILY_COLORS[family] for family in FAMILIES[:2])
    assert (colors == f"{send}ff").sum(axis=0).tolist() == [12, 0, 1, 12]
    assert (colors == f"{receive}ff").sum(axis=0).tolist() == [6, 0, 0, 12]

    thin = np.array(raster.COLORS)[raster.paint(shares.repeat(100, axis=1))]
    assert thin[0].tolist() == [f"{send}bf", "#00000000", f"{send}0d", f"{send}ff"]


def test_a_call_that_has_not_returned_is_shown(mpi, wait_until, draw):
    run = mpi.start(mpi.script("from mpi4py import MPI\nMPI.COMM_WORLD.Probe(0)\n"), ranks=1)
    wait_until(lambda: run.recording.ranks().filter(state="in_mpi", function="MPI_Probe").height)
    assert re.search("in MPI .* MPI_Probe program.py, line 2", draw(run.path, "overview").text)
    shown = draw(run.path, "timeline")
    assert shown.result.window.in_flight["function"].to_list() == ["MPI_Probe"]
    assert "not yet returned" in shown.text
    assert shown.result.window.end_ns == shown.result.window.in_flight["end_ns"][0]


def test_loss_is_counted_shaded_and_marked(lossy, draw):
    lost = lossy.drops().filter(name="calls")["count"].sum()
    assert lost > 0
    assert f"{lost:,} dropped" in draw(lossy.path, "dropped").text
    assert draw(lossy.path, "timeline").result.window.holes["count"].sum() == lost
    page = lossy.view("timeline")._html
    assert f"{lost:,} calls dropped" in page
    assert "<b>Incomplete. </b>" in page
    assert "<b>Incomplete. </b>" not in lossy.view("call_sites")._html


def test_ranks_with_equal_stacks_are_drawn_once(mpi, tmp_path, wait_until, draw):
    run = mpi.start("until_told.py", 3, [tmp_path / "stop"], tools=["delay:seconds=0.00001"])
    wait_until(lambda: run.recording.stacks().filter(tool="delay").height == 3, 90)
    wait_until(lambda: run.recording.ranks()["agent"].fill_null(False).all(), 90)
    JobControl(run.collector, run.recording._snapshot).tools.enable("delay", False, ranks=1)
    wait_until(lambda: not run.recording.stacks()["enabled"].all())
    shown = draw(run.path, "tool_stack")
    assert [[layer["enabled"] for layer in stack] for stack in shown.result.stacks] == [
        [True, True],
        [True, False],
    ]
    assert re.search("Ranks 0 and 2 .* Rank 1 differs", shown.text)
    assert "<button" not in shown.view.cards[0].body.markup


def test_an_answer_is_computed_once_for_all_pages(showcase):
    feed, asked = SharedReader(Reader(showcase.path)), []

    def compute(snapshot, question):
        asked.append(question)
        return object()

    async def ask(*questions):
        return await asyncio.gather(
            *(feed.run(lambda snapshot, q=q: feed.cached(compute, snapshot, q)) for q in questions)
        )

    first, second, other = asyncio.run(ask("a", "a", "b"))
    assert first is second is not other
    assert asked == ["a", "b"]


@pytest.mark.parametrize("name", VIEWS)
def test_a_still_links_to_nothing(showcase, name):
    linked = []
    parser = HTMLParser()
    parser.handle_starttag = lambda _, pairs: linked.extend({"src", "href"} & dict(pairs).keys())
    parser.feed(showcase.view(name)._html)
    assert linked == []


def test_an_unknown_view_lists_the_known_ones(showcase):
    with pytest.raises(mpiscope.Error, match=r"no view named 'matrix'.*overview, timeline"):
        showcase.view("matrix")


@pytest.mark.parametrize("view", VIEWS.values())
def test_one_sentence_says_how_to_read_a_view(view):
    assert view.help_text.endswith(".")
    assert view.help_text.count(".") == 1


def test_a_rank_that_waits_for_itself_has_an_arrow_and_a_label_that_fits(mpi, draw, wait_until):
    source = "from mpi4py import MPI\nMPI.COMM_WORLD.Recv(bytearray(1), 0)\n"
    run = mpi.start(mpi.script(source, "a_name_too_long_to_stand_beside_a_node.py"), ranks=1)
    run.collector.wait_until_ready()
    wait_until(lambda: draw(run.path, "diagnosis").result.found.hangs, 90, "the hang")
    graph = draw(run.path, "diagnosis").view.cards[0].body.markup
    assert (graph.count("<circle"), graph.count("<polygon")) == (1, 1)
    assert ">a_name_too_l…e.py, line 2<" in graph
