"""Putting names in place of the numbers that a recording stores."""

import polars as pl

from mpiscope.recording.reader import Snapshot

# Of a table whose `function` is a name.
IS_INIT = pl.col("function").is_in(["MPI_Init", "MPI_Init_thread", "MPI_Session_init"])


def with_function(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """Turn `function` into its name, and add `family`."""
    functions = snapshot.table("functions").unique("function", keep="last")
    names = functions.select("function", "family", function_name="name")
    named = frame.join(names, on="function", how="left", maintain_order="left")
    return named.with_columns(function="function_name").drop("function_name")


def with_site(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """Add the `file`, `line`, `caller` and `code` of each `site`."""
    sites = snapshot.table("sites").unique("site", keep="last")
    return frame.join(sites, on="site", how="left", maintain_order="left")


def with_names(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    return with_site(snapshot, with_function(snapshot, frame))
