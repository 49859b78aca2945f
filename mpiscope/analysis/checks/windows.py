"""One-sided calls that reach beyond their target's part of a window."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import ranks_text
from mpiscope.analysis.checks.calls import MOST_OF_A_KIND, Calls, library_text, newest
from mpiscope.analysis.finding import Finding, fault
from mpiscope.analysis.matching.pairing import on_verified
from mpiscope.recording.snapshot import Snapshot


def accesses_beyond(snapshot: Snapshot) -> pl.DataFrame:
    """Those rows of `window_reaches`, with their `end`, and the part's `size` and `unit`."""
    reaches = newest(snapshot, "window_reaches")
    if reaches.is_empty():
        return reaches
    reaches = reaches.filter(on_verified(snapshot))
    parts = reaches.filter(pl.col("peer").is_null()).select(
        "comm",
        "ordinal",
        pl.col("function", "site").name.prefix("made_"),
        peer="rank",
        unit="displacement",
        size="bytes",
    )
    return (
        reaches.join(parts, on=["comm", "ordinal", "peer"])
        .with_columns(end=pl.col("displacement") * pl.col("unit") + pl.col("bytes"))
        .filter(pl.col("end") > pl.col("size"))
        .sort("time_ns")
    )


def beyond_windows(snapshot: Snapshot) -> Iterator[Finding]:
    calls = Calls(snapshot)
    for rows in accesses_beyond(snapshot).partition_by("function", "site")[:MOST_OF_A_KIND]:
        row = rows.row(0, named=True)
        access = calls.at(row["function"], row["site"])
        made = calls.at(row["made_function"], row["made_site"])
        others = set(rows["rank"]) - {row["rank"]}
        message = (
            f"Rank {row['rank']} reached up to byte {row['end']:,} of rank {row['peer']}'s part of "
            f"a window with {access.text}, but that part has {row['size']:,} bytes from "
            f"{made.text}."
            + f" So did {ranks_text(others)}." * bool(others)
            + f" A displacement counts in the target's unit, here of {row['unit']:,} bytes."
            + library_text([access])
        )
        ranks, sites = [*rows["rank"], *rows["peer"]], [access.site, made.site]
        yield fault("mpi_error", "error", ranks, sites, row["time_ns"], message, rows["rank"])
