"""Joins and groups by whole numbers give what Polars' own do."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from mpiscope.analysis.query import joining
from mpiscope.recording.grouping import Groups

KEY = ["a", "b", "c"]
VALUES = {
    "close": [0, 1, 2],
    "with nulls": [-1, 0, 1, None],
    "far apart": [0, 7, 10**6, None],
    "extreme": [-(2**63), 0, 2**63 - 1, None],
    "null": [None],
}


def table(generator, values, name):
    count = generator.choice([0, 1, 4, 40])
    keys = {column: generator.choices(values, k=count) for column in KEY}
    return pl.DataFrame(keys, dict.fromkeys(KEY, pl.Int64)).with_row_index(name)


@pytest.mark.parametrize("kind", VALUES)
def test_joins_and_groups_agree_with_polars(kind):
    generator = random.Random(0)
    for _ in range(40):
        left, right = (table(generator, VALUES[kind], name) for name in ("left", "right"))
        for how in ("inner", "left"):
            expected = left.join(right, on=KEY, how=how)
            assert_frame_equal(joining.join(left, right, KEY, how), expected, check_row_order=False)
        firsts = left.join(right.unique(KEY, keep="first"), on=KEY, how="left").sort("left")
        assert_frame_equal(joining.join_first(left, right, KEY), firsts)
        assert list(joining.is_in(left, right, KEY)) == list(firsts["right"].is_not_null())
        sizes = left.with_columns(size=pl.len().over(KEY))["size"]
        assert list(joining.group_sizes(left, KEY)) == list(sizes)


@pytest.mark.parametrize("kind", VALUES)
def test_sums_by_group_agree_with_polars(kind):
    generator, value = random.Random(0), pl.col("value")
    for _ in range(20):
        rows = table(generator, VALUES[kind], "row")
        values = generator.choices([-5, 0, 2**53 + 1, None], k=rows.height)
        rows = rows.with_columns(value=pl.Series(values, dtype=pl.Int64))
        rows = rows.with_columns(positive=value > 0)
        groups = Groups(rows, KEY)
        found = groups.table(
            groups.sum("value"),
            groups.max("positive"),
            least=groups.min("value"),
            most=groups.max("value"),
        )
        expected = rows.group_by(KEY, maintain_order=True).agg(
            pl.when(value.count() > 0).then(value.sum()),
            pl.max("positive"),
            least=value.min(),
            most=value.max(),
        )
        assert_frame_equal(found, expected)
        assert_frame_equal(found.select(KEY)[groups.numbers], rows.select(KEY))
