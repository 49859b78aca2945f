"""A recording of format 2 must always open. tests/fixtures/make_format_2.py has its job."""

import re
from pathlib import Path

import duckdb
import polars as pl
import pytest

import mpiscope

RANKS, STREAMED, ROUNDS, CALLS_A_ROUND, CVARS = 192, 128, 6, 6, 1000

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")


@pytest.fixture(scope="module")
def run(open_format):
    return open_format(2)


def test_each_call_is_in_the_stream_or_counted_as_left_out(run):
    snapshot = run._snapshot()
    assert any(chunk.is_of_relay for chunk in snapshot.manifest.tables["records"])
    assert sorted(snapshot.table("open_drops")["rank"]) == list(range(STREAMED, RANKS))
    counts = [run.calls().select("rank", count="repeats"), run.drops().select("rank", "count")]
    by_rank = pl.concat(counts).group_by("rank").sum()
    assert by_rank["count"].to_list() == [ROUNDS * CALLS_A_ROUND] * RANKS
    assert run.profile()["calls"].sum() == RANKS * ROUNDS * CALLS_A_ROUND
    assert (set(run.drops()["stage"]), snapshot.damage()) == ({"rate"}, [])


def test_each_rank_has_what_is_stored_once(run):
    assert run.cvars().group_by("rank").len()["len"].to_list() == [CVARS] * RANKS
    world = run.psets().filter(name="mpi://WORLD")["members"]
    assert world.to_list() == [list(range(RANKS))] * RANKS


@pytest.mark.parametrize("limits", [{}, {"ranks": [3, 70], "start_ns": 5 * 10**9}])
def test_a_scan_has_the_rows_of_calls(run, limits):
    calls, scan = run.calls(**limits), run.scan_calls(**limits)
    assert calls.height > 10
    assert scan.sort("rank", "seq").collect(engine="streaming").equals(calls)
    sends = scan.filter(function="MPI_Isend").select("peer")
    assert sends.collect().height == calls.filter(function="MPI_Isend").height
    assert sends.head(3).collect().height == 3


def test_a_scan_warns_of_a_chunk_that_it_finds_damaged(open_format):
    run = open_format(2)
    scan = run.scan_calls().select(pl.len())
    max(run.path.glob("records-*")).write_bytes(b"")
    with pytest.warns(mpiscope.IncompleteWarning, match="is damaged"):
        scan.collect()


def test_the_documented_queries_agree_with_the_tables(run):
    page = (Path(__file__).parents[3] / "docs/recording-format.md").read_text()
    totals, view, _ = re.findall(
        r'duckdb.sql\("""(.*?)"""', page.replace("app.mpiscope", str(run.path)), re.DOTALL
    )
    calls = run.calls().select("rank", pl.col("end_ns") - pl.col("start_ns"))
    by_function = run.profile().group_by("function").agg(pl.sum("calls"))
    with duckdb.connect() as database:
        assert {row[:2] for row in database.sql(totals).fetchall()} == set(by_function.rows())
        database.sql(view)
        found = database.sql("SELECT rank, duration_ns FROM calls").fetchall()
    assert sorted(found) == sorted(calls.rows())
