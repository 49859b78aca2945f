"""A new table takes one definition: the writer, the budget and the reader follow its policy."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from mpiscope.recording import chunk_lists
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import COUNT, INT32, REMARK, TABLES, TIME
from mpiscope.recording.table import Loss, Sums, Table
from mpiscope.recording.writer import Writer

COLUMNS = {"generation": INT32, "rank": INT32, "start_ns": TIME, "end_ns": TIME, "faults": COUNT}
SPAN = ("start_ns", "end_ns")
STEPS = 20


@pytest.fixture
def round_trip(tmp_path, monkeypatch):
    """Defines the table `paging`, and gives the rows that were written and a snapshot."""

    def record(policy, budget_bytes=2**30):
        monkeypatch.setitem(TABLES, "paging", table := policy.with_columns(**COLUMNS))
        writer, generator, given = Writer(tmp_path, {}, budget_bytes), np.random.default_rng(1), []
        for step in range(STEPS):
            times = {"start_ns": [step * 10] * 200, "end_ns": [step * 10 + 9] * 200}
            places = {"generation": [0] * 200, "rank": np.arange(200) % 2}
            faults = generator.integers(2**40, size=200)
            given.append(pl.DataFrame({**places, **times, "faults": faults}).cast(table.columns))
            (writer.replace if table.latest else writer.append)("paging", given[-1])
            writer.commit(step)
        writer.close(STEPS)
        return given, Reader(tmp_path).snapshot()

    return record


def test_its_rows_come_back_from_merged_chunks(round_trip):
    given, snapshot = round_trip(Table())
    assert_frame_equal(snapshot.table("paging"), pl.concat(given))
    assert len(snapshot.manifest.tables["paging"]) == 1


def test_it_may_be_replaced_whole(round_trip):
    given, snapshot = round_trip(Table(latest=True))
    assert_frame_equal(snapshot.table("paging"), given[-1])


def test_it_may_be_summarized(round_trip, monkeypatch):
    monkeypatch.setattr(chunk_lists, "_SUMMARIZED_ROWS", 10)
    given, snapshot = round_trip(Table(span=SPAN, summary=Sums(("faults",)), most_rows=2000))
    facts = [pl.sum("faults"), pl.min("start_ns"), pl.max("end_ns")]
    expected = pl.concat(given).group_by("rank").agg(facts)
    for rows in (snapshot.summary("paging"), snapshot.table("paging")):
        assert_frame_equal(rows.group_by("rank").agg(facts), expected, check_row_order=False)
        assert rows.height <= 2000


def test_the_budget_takes_its_rows_only_if_it_may_and_counts_them(round_trip):
    given, snapshot = round_trip(Table(span=SPAN, loss=Loss("pages", "faults")), 20_000)
    kept, drops = snapshot.table("paging"), snapshot.table("drops")
    assert set(drops.select("stage", "name").rows()) == {("disk", "pages")}
    assert kept["faults"].sum() + drops["count"].sum() == pl.concat(given)["faults"].sum()
    assert drops["end_ns"].max() < kept["start_ns"].min()


def test_the_budget_spares_it_otherwise(round_trip):
    given, snapshot = round_trip(Table(span=SPAN), 20_000)
    assert_frame_equal(snapshot.table("paging"), pl.concat(given))


def test_it_may_gain_an_optional_column(round_trip, monkeypatch):
    given, before = round_trip(Table())
    monkeypatch.setitem(TABLES, "paging", TABLES["paging"].with_columns(cause=REMARK))
    expected = pl.concat(given).with_columns(cause=pl.lit(None, pl.String))
    assert_frame_equal(Reader(before.path).snapshot().table("paging"), expected)


def test_a_relay_reads_the_definitions_without_polars():
    check = "import sys, mpiscope.recording.schema; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
