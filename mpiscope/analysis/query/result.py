"""What a query gives back."""

from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class QueryResult:
    """A table and, in sentences, each reason why it is incomplete."""

    table: pl.DataFrame
    gaps: tuple[str, ...] = ()
