"""Lines that spend much on mpi4py's lowercase methods."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import bytes_text, count_text, duration_text, place_text, ranks_text
from mpiscope.analysis.finding import Finding, advice, site_of
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.selection import RANK
from mpiscope.analysis.query.span_edges import CALLS
from mpiscope.recording.snapshot import Snapshot

# In C, pickled calls look like any others: only the line's own text tells.
_LOWERCASE = (
    r"\.(i?[bs]?send|i?recv|sendrecv|bcast|gather|scatter|allgather|alltoall|reduce|allreduce"
    r"|(?:ex)?scan|neighbor_all(?:gather|toall))\s*\("
)
_HOT_CALLS = 2_000
_HOT_NS = 100_000_000
# Bytes a second of a line's time, below which it was waiting rather than moving objects.
_HOT_RATE = 20e6
_MOST_LINES = 5


def pickled_hot_paths(snapshot: Snapshot) -> Iterator[Finding]:
    method = pl.col("code").str.extract(_LOWERCASE)
    sites = snapshot.table("sites").filter(method.is_not_null())["site"]
    if sites.is_empty():
        return
    by_site = (
        snapshot.summary("totals")
        .filter(pl.col("site").is_in(sites.implode()), pl.col("total_ns").is_not_null())
        .group_by(*RANK, "function", "site")
        .agg(pl.sum(*CALLS.sums), pl.min("last_ns"))
    )
    lines = (
        with_names(snapshot, by_site)
        .group_by(*RANK, "function", "file", "line", method=method)
        .agg(pl.sum(*CALLS.sums), pl.min("last_ns"))
        .with_columns(pl.min("last_ns").over("file", "line"))
        .group_by(*RANK, "file", "line", "method")
        # One method is often two C calls, such as Mprobe and Mrecv.
        .agg(
            pl.sum("calls", "total_ns"),
            bytes=(pl.col("sent_bytes") + pl.col("received_bytes")).sum(),
            most=pl.max("calls"),
            first_ns=pl.min("last_ns"),
        )
        .filter(
            (pl.col("most") >= _HOT_CALLS)
            | (
                (pl.col("total_ns") >= _HOT_NS)
                & (pl.col("bytes") * 1e9 / pl.col("total_ns") >= _HOT_RATE)
            )
        )
        .group_by("file", "line", "method")
        .agg("rank", pl.sum("calls", "total_ns", "bytes"), pl.min("first_ns"))
        .sort("total_ns", descending=True)
    )
    for row in lines.head(_MOST_LINES).to_dicts():
        name = row["method"]
        message = (
            f"{place_text(row['file'], row['line'])} pickles its data with {name}(): "
            f"{count_text(row['calls'], 'MPI call')}, {bytes_text(row['bytes'])} and "
            f"{duration_text(row['total_ns'])} in MPI on {ranks_text(row['rank'])}, the pickling "
            f"itself aside. {name.capitalize()}() on a NumPy array does no pickling."
        )
        yield advice("pickled_hot_path", row["rank"], [site_of(row)], row["first_ns"], message)
