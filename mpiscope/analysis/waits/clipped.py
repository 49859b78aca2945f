"""Clipping waits to a span of time, as the view does."""

import polars as pl

from mpiscope.analysis.query.clipping import overlap_ns
from mpiscope.analysis.query.selection import BoundSelection


class ClippedSelection(BoundSelection):
    """Selects the waits that overlap its span, wherever their calls began."""

    def calls(self, frame: pl.DataFrame) -> pl.DataFrame:
        overlaps = (pl.col("start_ns") < pl.col("to_ns")) & (pl.col("until_ns") > pl.col("from_ns"))
        return self.candidates(frame).filter(overlaps).drop("from_ns", "to_ns")

    def clip(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Cut each row's `wait_ns`, which ends at its `until_ns`, to the part within the span."""
        until = pl.col("until_ns")
        inside = overlap_ns(until - pl.col("wait_ns"), until)
        return self.candidates(lines).with_columns(wait_ns=inside).filter(pl.col("wait_ns") > 0)
