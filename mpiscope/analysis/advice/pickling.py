"""Lines that pickle much with mpi4py's lowercase methods."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import bytes_text, count_text, place_text, ranks_text
from mpiscope.analysis.advice.compute_time import compute_times
from mpiscope.analysis.finding import Finding, advice, site_of
from mpiscope.analysis.query.names import is_function, with_names
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.snapshot import Snapshot

# Where a call's method is not on record, the line's own text tells.
_LOWERCASE = (
    r"\.(i?[bs]?send|i?recv|sendrecv|bcast|gather|scatter|allgather|alltoall|reduce|allreduce"
    r"|(?:ex)?scan|neighbor_all(?:gather|toall))\s*\("
)
# No lowercase method calls these, so on their line `.reduce(` is something else, such as NumPy's.
_NEVER_PICKLED = ("MPI_Reduce", "MPI_Allreduce", "MPI_Scan", "MPI_Exscan", "MPI_Sendrecv")
# Pickling happens outside MPI, and the time inside is mostly waiting, so only amounts tell. Either
# of these takes in the order of 0.1 s, and a rank must reach one for each so much that it computes.
_HOT_CALLS, _HOT_BYTES = 50_000, 100_000_000
_FOR_EACH_NS = 10_000_000_000
_MOST_LINES = 5


def pickled_hot_paths(snapshot: Snapshot) -> Iterator[Finding]:
    method = pl.coalesce(pl.format(".{}(", "method"), "code").str.extract(_LOWERCASE)
    # A library's method of the same name need not pickle, and has no uppercase form.
    sites = snapshot.table("sites").filter(method.is_not_null(), pl.col("library").is_null())
    if sites.is_empty():
        return
    by_site = (
        snapshot.summary("totals")
        .filter(
            pl.col("site").is_in(sites["site"].implode()),
            pl.col("total_ns").is_not_null(),
            ~is_function(snapshot, *_NEVER_PICKLED),
        )
        .group_by(*RANK, "function", "site")
        .agg(pl.sum("calls", "sent_bytes", "received_bytes"), pl.min("last_ns"))
    )
    size = pl.col("sent_bytes") + pl.col("received_bytes")
    lines = (
        with_names(snapshot, by_site)
        .group_by(*RANK, "function", "file", "line", method=method)
        .agg(pl.sum("calls"), pl.min("last_ns"), bytes=size.sum())
        .group_by(*RANK, "file", "line", "method")
        # One method is often two C calls, such as Mprobe and Mrecv.
        .agg(pl.max("calls"), pl.sum("bytes"), first_ns=pl.min("last_ns"))
        .with_columns(
            amount=pl.max_horizontal(pl.col("calls") / _HOT_CALLS, pl.col("bytes") / _HOT_BYTES)
        )
        .filter(pl.col("amount") >= 1)
    )
    if lines.is_empty():
        return
    computed = pl.concat(
        compute_times(snapshot, each).with_columns(generation=pl.lit(each, pl.Int32))
        for each in lines["generation"].unique()
    )
    lines = (
        lines.join(computed, on=RANK, how="left")
        .filter(pl.col("amount") * _FOR_EACH_NS >= pl.col("compute_ns").fill_null(0))
        .group_by("file", "line", "method")
        .agg("rank", pl.sum("calls", "bytes", "amount"), pl.min("first_ns"))
        .sort("amount", "file", "line", descending=[True, False, False])
    )
    for row in lines.head(_MOST_LINES).to_dicts():
        name = row["method"]
        message = (
            f"{place_text(row['file'], row['line'])} pickles its data with {name}(): "
            f"{bytes_text(row['bytes'])} in {count_text(row['calls'], 'MPI call')} on "
            f"{ranks_text(row['rank'])}. The pickling happens outside MPI, so it shows as "
            f"computing. {name.capitalize()}() on a NumPy array does no pickling."
        )
        yield advice("pickled_hot_path", row["rank"], [site_of(row)], row["first_ns"], message)
