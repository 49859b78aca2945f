"""The views where ranks outnumber rows and pixels. The ranks are simulated."""

import re
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from bokeh.models import ColumnDataSource

import mpiscope
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording.writer import Writer

SIZES = (256, 1024)


@pytest.fixture(scope="module")
def simulated():
    return runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "simulated.py")


@pytest.fixture(scope="module")
def hung(simulated, tmp_path_factory):
    paths = {size: tmp_path_factory.mktemp("simulated") / "run" for size in SIZES}
    for size, path in paths.items():
        simulated["record"](path, simulated["Job"](size, 1, 2 * 10**9), rounds=2, hung_rounds=2)
    return paths


def sent(view):
    """The elements of markup and the values of plots that a browser gets."""
    figures = (card.shown_figure for card in view.cards if card.shown_figure is not None)
    sources = (source for figure in figures for source in figure.select({"type": ColumnDataSource}))
    values = (value for source in sources for column in source.data.values() for value in column)
    return sum(card.body.markup.count("</") for card in view.cards) + sum(map(np.size, values))


@pytest.mark.parametrize("name", VIEWS)
def test_four_times_the_ranks_send_no_more(hung, draw, name):
    few, many = (sent(draw(hung[size], name).view) for size in SIZES)
    assert 0 < many < 1.1 * few


def test_ranks_that_do_the_same_share_a_row(hung, draw):
    assert "0 to 255 in MPI 4 s MPI_Recv" in draw(hung[256], "overview").text
    shown = draw(hung[256], "overview", focus=Focus((77,))).text
    assert shown.index(" 77 in MPI") < shown.index(" 255 ranks in MPI")


def test_a_chosen_rank_gets_a_lane_among_its_neighbours(hung, draw):
    window = draw(hung[1024], "timeline", focus=Focus((1, 77))).result.window
    assert list(window.ranks) == [0, 1, 2, 3, 75, 76, 77, 78, 79]
    assert sorted(window.in_flight["rank"]) == list(window.ranks)


def test_a_long_cycle_is_drawn_closed(hung, draw):
    graph = draw(hung[256], "diagnosis").view.cards[1].body.markup
    assert (graph.count("<circle"), graph.count("<polygon")) == (8, 8)
    assert ">249\u00d7<" in graph


def test_other_nodes_clocks_and_silence_are_stated(simulated, tmp_path, draw):
    job = simulated["Job"](4, 1, 10**9)
    writer = Writer(tmp_path, job.info, 2**24)
    tables = job.definitions() | simulated["Ranks"](job, range(4)).work()
    far = pl.col("rank") >= 2
    tables["ranks"] = tables["ranks"].with_columns(
        host=pl.when(far).then(pl.lit("far")).otherwise("host"),
        state=pl.when(far).then(pl.lit("unreachable")).otherwise("state"),
    )
    tables["clocks"] = simulated["frame"]("clocks", host="far", time_ns=0, uncertainty_ns=40_000)
    simulated["give"](writer, tables)
    writer.close(2 * 10**9)
    assert "may be off by 40 µs" in draw(tmp_path, "timeline").text
    assert "clocks are within 40 µs" in draw(tmp_path, "waits").text
    page = mpiscope.open(tmp_path).view("overview")._html
    assert "Nothing has come from far since 1.000 s, so what is shown of ranks 2 and 3" in page


def test_sets_and_pvars_of_many_ranks_take_few_rows_and_lines(simulated, tmp_path, draw):
    ranks, frame = np.arange(20), simulated["frame"]
    writer = Writer(tmp_path, {"size": len(ranks)}, 2**24)
    own = frame(
        "psets", ranks.shape, generation=0, rank=ranks, name="mpi://SELF", size=1, first_seen_ns=0
    )
    level = {"name": "level", "var_class": "level"}
    tables = {
        "psets": own.with_columns(members=pl.concat_list("rank")),
        "catalog": frame("catalog", kind="pvar", provider="tool", **level),
        "pvars": frame(
            "pvars", ranks.shape, generation=0, rank=ranks, time_ns=5, value=ranks * 1.0, **level
        ),
    }
    simulated["give"](writer, tables)
    writer.close(10)
    assert draw(tmp_path, "sessions").text.count("mpi://SELF 0 to 19 each rank by itself") == 1
    shown = draw(tmp_path, "variables").text
    assert "Showing 12 of 20 ranks" in shown
    assert re.findall(r"rank (\d+):", shown) == [str(rank) for rank in range(8, 20)]
    assert re.findall(r"rank (\d+):", draw(tmp_path, "variables", focus=Focus((3,))).text) == ["3"]


def test_ranks_with_equal_stacks_are_drawn_once(simulated, tmp_path, draw):
    writer, ranks = Writer(tmp_path, {"size": 3}, 2**24), np.arange(3)
    counts = {"calls": 0, "errors": 0, "passed_by": 0, "added_ns": 0}
    job = simulated["Job"](3, 1, 10**9)
    tables = job.definitions() | simulated["Ranks"](job, ranks).work()
    delay = simulated["frame"](
        "stacks", ranks.shape, rank=ranks, position=1, tool="delay", kind="builtin",
        enabled=pl.Series([True, False, True]), **counts,
    )  # fmt: skip
    simulated["give"](writer, tables | {"stacks": pl.concat([tables["stacks"], delay])})
    writer.close(10**9)
    shown = draw(tmp_path, "tool_stack")
    enabled = [[layer["enabled"] for layer in stack] for stack in shown.result.stacks]
    assert enabled == [[True, True], [True, False]]
    assert re.search("Ranks 0 and 2 .* Rank 1 differs", shown.text)
    assert "<button" not in shown.markup
