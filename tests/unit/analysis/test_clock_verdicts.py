"""No wait between two nodes is reported that their clocks' error could account for."""

import polars as pl
import pytest

from mpiscope.analysis.query import clocks
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer

SECOND = 10**9


@pytest.mark.parametrize("one_name", [False, True])
def test_waits_finer_than_the_clocks_are_left_out_only_between_nodes(tmp_path, one_name):
    """Earlier recordings tell nodes apart by their names alone."""

    def named(frame):
        numbers = pl.col("host").replace_strict({"hub": 0, "a": 1, "b": 2})
        return frame.with_columns(node=numbers, host=pl.lit("localhost")) if one_name else frame

    writer = Writer(tmp_path, {}, 10**9)
    hosts = {"generation": 0, "rank": [0, 1, 2, 3], "host": ["hub", "a", "a", "b"]}
    writer.replace("ranks", named(pl.DataFrame(hosts)))
    stated = [("a", SECOND, 100), ("b", SECOND, 50), ("a", 5 * SECOND, 1000)]
    writer.append(
        "clocks", named(pl.DataFrame(stated, ["host", "time_ns", "uncertainty_ns"], orient="row"))
    )
    writer.close(9 * SECOND)
    snapshot = Reader(tmp_path).snapshot()
    waits = [
        (0, 1, 0, 100, False),
        (0, 1, 2 * SECOND, 101, True),
        (1, 3, 2 * SECOND, 150, False),
        (1, 3, 2 * SECOND, 151, True),
        (1, 3, 6 * SECOND, 151, False),
        (1, 2, 6 * SECOND, 1, True),
    ]
    columns = ["rank", "caused_by", "since_ns", "length_ns", "told"]
    spans = pl.DataFrame(waits, columns, orient="row").with_columns(
        generation=0, until_ns=pl.col("since_ns") + pl.col("length_ns")
    )
    assert clocks.drop_uncertain_waits(snapshot, spans).equals(spans.filter("told"))
    assert clocks.worst_uncertainty_ns(snapshot) == 1000
