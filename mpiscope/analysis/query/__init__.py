"""The public tables, and the selections that limit them to ranks, times or a region."""

from typing import NamedTuple

import polars as pl


class QueryResult(NamedTuple):
    """A table and, in sentences, each reason why it is incomplete."""

    table: pl.DataFrame
    gaps: tuple[str, ...] = ()
