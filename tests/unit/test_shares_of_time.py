"""The latest steps of the shares of time, where ranks have been sampled at different moments."""

import polars as pl
import pytest

from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

S = 10**9


def frame(table, rows):
    return pl.from_dicts(rows, schema=TABLES[table].columns)


def steps(path, *ranks, closed=False):
    """A rank is its state, the second of its last sample, and that in which it was last seen."""
    writer, rows = Writer(path, {"size": len(ranks)}, 2**30), []
    for rank, (state, sampled_s, seen_s) in enumerate(ranks):
        who = {"generation": 0, "rank": rank}
        rows.append(who | {"state": state, "seen_ns": seen_s * S})
        for time_ns in (0, sampled_s * S):
            idle_ns = time_ns if state in ("idle", "failed") else 0
            sums = {"calls": 0, "mpi_ns": time_ns - idle_ns, "idle_ns": idle_ns}
            writer.append("activity", frame("activity", [who | sums | {"time_ns": time_ns}]))
    writer.replace("ranks", frame("ranks", rows))
    (writer.close if closed else writer.commit)(10 * S)
    return activity.over_time(Reader(path).snapshot(), EVERYTHING).table


@pytest.mark.parametrize("state", ["idle", "failed"])
def test_an_engine_is_idle_between_its_last_sample_and_when_it_was_last_seen(tmp_path, state):
    table = steps(tmp_path, ("in_mpi", 10, 10), (state, 8, 10))
    assert table["end_ns"].max() == 10 * S
    assert set(table["idle"]) == set(table["mpi"]) == {0.5}


def test_shares_end_where_a_node_has_yet_to_report(tmp_path):
    table = steps(tmp_path, ("in_mpi", 10, 10), ("idle", 8, 9))
    assert table["end_ns"].max() == 9 * S
    assert set(table["idle"]) == {0.5}


@pytest.mark.parametrize(
    ("other", "closed"),
    [(("dead", 9, 9), False), (("idle", 2, 2), False), (("failed", 9, 9), True)],
)
def test_a_rank_that_is_gone_or_long_silent_holds_nothing_up(tmp_path, other, closed):
    table = steps(tmp_path, ("in_mpi", 10, 10), other, closed=closed)
    assert table.select("end_ns", "mpi").row(-1) == (10 * S, 1)
