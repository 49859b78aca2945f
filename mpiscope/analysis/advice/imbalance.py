"""Ranks that compute for so much longer that the others wait."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, duration_text, ranks_text
from mpiscope.analysis.advice.compute_time import compute_times
from mpiscope.analysis.finding import Finding, advice, call_text, site_of
from mpiscope.analysis.query.names import INITS, is_function, with_names
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.recording.snapshot import Snapshot

_UNEVEN_NS = 500_000_000
_UNEVEN_SHARE = 0.2


def imbalance(snapshot: Snapshot) -> Iterator[Finding]:
    generation = newest_generation(snapshot)
    totals = snapshot.summary("totals").lazy().filter(generation=generation)
    # Starting and ending take uneven time on any busy machine.
    calls = totals.filter(~is_function(snapshot, *INITS, "MPI_Finalize"))
    ranks = (
        compute_times(snapshot, generation)
        .lazy()
        .join(calls.group_by("rank").agg(pl.sum("total_ns")), on="rank")
        .with_columns(total_ns=(pl.col("total_ns") - pl.col("suspended_mpi_ns")).clip(0))
        .collect(engine="in-memory")
    )
    if ranks.height < 2:
        return
    most_ns, usual_ns = ranks.select(
        most=pl.max("compute_ns"), usual=pl.col("compute_ns").quantile(0.5, "lower")
    ).row(0)
    excess_ns = most_ns - usual_ns
    heavy = pl.col("compute_ns") > usual_ns + excess_ns / 2
    slow, others = ranks.filter(heavy), ranks.filter(~heavy)
    # Uneven work costs nothing unless the others spend the difference in MPI.
    waited_ns = others.select(pl.median("total_ns")).item()
    if excess_ns < max(_UNEVEN_NS, most_ns * _UNEVEN_SHARE) or waited_ns < excess_ns / 2:
        return
    theirs = calls.filter(pl.col("rank").is_in(others["rank"].implode()))
    by_site = theirs.group_by("function", "site").agg(pl.sum("total_ns"))
    top = (
        with_names(snapshot, by_site.collect(engine="in-memory"))
        .group_by("function", "file", "line")
        .agg(pl.sum("total_ns"))
        .sort("total_ns")
        .row(-1, named=True)
    )
    message = (
        f"{capitalized(ranks_text(slow['rank']))} computed for {'up to ' * (slow.height > 1)}"
        f"{duration_text(most_ns)}, against a median of {duration_text(usual_ns)}. Meanwhile the "
        f"others typically spent {duration_text(waited_ns)} in MPI, most of all in "
        f"{call_text(top['function'], site_of(top))}. Share the work out more evenly."
    )
    began_ns = ranks.select(pl.min("began_ns")).item()
    culprits = slow["rank"].to_list()
    yield advice("imbalance", others["rank"].to_list(), [site_of(top)], began_ns, message, culprits)
