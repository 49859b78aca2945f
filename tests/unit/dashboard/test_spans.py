"""A span of time: how it is typed, and how the views clip calls to it. The ranks are simulated."""

import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.compute.samples import NO_SAMPLES
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.waits import wait_times
from mpiscope.dashboard.page.filter import parse_time
from mpiscope.dashboard.widgets import units
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer

simulated = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/simulated.py"))
MS = 10**6
# Rank 3 computes until at least 600 ms. Ranks 0 and 2 wait for it in Waitall from before 560 ms.
# Rank 1 then waits in the Allreduce. From 1 s to 3 s, all four are in a Recv that hangs.
JOB = simulated.Job(4, 1, 1000 * MS)
IN_THE_WAIT = {"start_ns": 570 * MS, "end_ns": 590 * MS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("spans") / "run"
    simulated.record(path, JOB, rounds=1, hung_rounds=2)
    return mpiscope.open(path)


def test_every_view_has_the_calls_that_a_span_lies_inside_and_no_table_has(run, draw):
    span = Selection(**IN_THE_WAIT)
    assert sorted(draw(run.path, "timeline", span).result.window.calls["rank"]) == [0, 1, 2]
    assert "3 MPI calls 60 ms in MPI 0 B sent 0 B received" in draw(run.path, "overview", span).text
    sites = draw(run.path, "call_sites", span).result.table
    assert sites["call", "calls", "total_ns"].rows() == [
        ("MPI_Waitall", 2, 40 * MS),
        ("MPI_Allreduce", 1, 20 * MS),
    ]
    lines = draw(run.path, "waits", span).result.lines
    assert lines["kind", "ranks", "wait_ns"].rows() == [
        ("late_sender", [0, 2], 40 * MS),
        ("wait_at_collective", [1], 20 * MS),
    ]
    for table in (run.calls, run.profile, run.waits):
        assert table(**IN_THE_WAIT).is_empty()


def test_spans_that_follow_one_another_add_up_to_the_whole(run, draw):
    edges = [None, 500 * MS, 570 * MS, 590 * MS, 800 * MS, None]
    spans = [Selection(None, start, end) for start, end in itertools.pairwise(edges)]
    sums = pl.DataFrame(draw(run.path, "overview", span).result.sums for span in spans).sum()
    columns = ["total_ns", "sent_bytes", "received_bytes"]
    assert sums[columns].row(0) == run.profile()[columns].sum().row(0)
    waited = (draw(run.path, "waits", span).result.lines["wait_ns"].sum() for span in spans)
    assert sum(waited) == run.waits()["wait_ns"].sum()


def test_the_window_of_a_long_run_reaches_the_rank_that_ends_a_wait(run, monkeypatch):
    monkeypatch.setattr(wait_times, "_VIEWED_WHOLE", 0)
    viewed = wait_times.waits_for_view(Reader(run.path).snapshot(), Selection(**IN_THE_WAIT))
    assert sorted(viewed.table["rank", "wait_ns"].rows()) == [(rank, 20 * MS) for rank in range(3)]


def test_calls_that_have_not_returned_are_stated(run, draw):
    span = Selection(None, 1500 * MS, 2000 * MS)
    assert "2 s not yet returned" in draw(run.path, "overview", span).text
    assert "Calls not yet returned add up to 2 s" in draw(run.path, "waits", span).text


def test_a_lost_call_that_may_cross_an_edge_is_marked(tmp_path, draw):
    tables = JOB.definitions() | simulated.Ranks(JOB, range(4)).work()
    tables["records"] = tables["records"].filter(pl.col("rank") != 1)
    tables["drops"] = simulated.frame(
        "drops", rank=1, stage="ring", name="calls", count=6, start_ns=0, end_ns=910 * MS
    )
    writer = Writer(tmp_path, JOB.info, 2**24)
    simulated.give(writer, tables)
    writer.close(1000 * MS)
    for name in ("overview", "call_sites"):
        gap = draw(tmp_path, name, Selection(**IN_THE_WAIT)).result.gaps[0]
        assert gap.startswith("Records of rank 1 were lost at an edge")
        later = draw(tmp_path, name, Selection(start_ns=950 * MS)).result.gaps
        assert set(later) <= {NO_SAMPLES}


@pytest.mark.parametrize(
    ("typed", "time_ns", "shown"),
    [
        ("0", 0, "0"),
        (" 100.", 100 * 10**9, "100"),
        ("86400.000000001", 86_400 * 10**9 + 1, "86400.000000001"),
        ("20ms", 20 * MS, "0.02"),
        ("350 \u00b5s", 350_000, "0.00035"),
        (".5 us", 500, "0.0000005"),
        ("1e-6", 1000, "0.000001"),
    ],
)
def test_a_time_is_typed_and_shown_exactly(typed, time_ns, shown):
    assert parse_time(typed) == time_ns
    assert units.seconds(time_ns) == shown


@pytest.mark.parametrize("typed", ["-1", "1,5", "soon", "nan", "3 min"])
def test_what_is_no_time_is_refused(typed):
    with pytest.raises(mpiscope.Error, match=f"such as 1.5.*not “{typed}”"):
        parse_time(typed)
