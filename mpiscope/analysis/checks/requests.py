"""Requests that were never completed, and receives that had too little room."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, count_text, ranks_text
from mpiscope.analysis.finding import Finding, advice, call_text, site_of
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.matching.stages import Stages
from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.methods import ONLY_METHOD
from mpiscope.analysis.query.names import is_function, with_error_class, with_names, with_site
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

# The default buffer of mpi4py's lowercase irecv.
_IRECV_BYTES = 32_768
_IS_TRUNCATED = pl.col("error_class") == "MPI_ERR_TRUNCATE"
_MOST_OF_A_KIND = 5
_MOST_RECORDS = 1_000_000


def leaked_requests(snapshot: Snapshot) -> Iterator[Finding]:
    threads = snapshot.table("threads")
    finalizing = threads.filter(is_function(snapshot, "MPI_Finalize")).drop_nulls("start_ns")
    finished = snapshot.table("ranks").filter(state="finished")
    if finalizing.is_empty() and finished.is_empty():
        return
    ended = pl.concat([finalizing.select(RANK), finished.select(RANK)])
    ended = ended.join(unmoved_ranks(snapshot), on=RANK)
    leaks = (
        _with_library(snapshot, snapshot.table("pending").join(ended, on=RANK, how="semi"))
        .filter(pl.col("waiter").is_null() | pl.col("polled_ns").is_not_null())
        .group_by("function", "file", "line", "library")
        .agg("rank", pl.min("posted_ns"), ONLY_METHOD)
        .sort("posted_ns")
    )
    for row in leaks.head(_MOST_OF_A_KIND).to_dicts():
        who = f"{capitalized(ranks_text(row['rank']))} reached MPI_Finalize"
        requests = count_text(len(row["rank"]), "request")
        call = call_text(row["function"], site_of(row))
        if library := row["library"]:
            message = (
                f"{who} with {requests} that the library {library} made with {call} and never "
                f"completed. Unless {library} hands its requests to you, or has a call to shut it "
                "down, this is for its authors to fix and needs no change in your code."
            )
        else:
            message = (
                f"{who} with {requests} from {call} never completed. Wait for each request, and "
                "keep its buffer until then: an unfinished one may send or receive nothing."
            )
        sites, posted_ns = [site_of(row)], row["posted_ns"]
        yield advice("leaked_request", row["rank"], sites, posted_ns, message, severity="warning")


def truncations(snapshot: Snapshot) -> pl.DataFrame:
    """The first records of receives that failed for lack of room."""
    failed = with_error_class(snapshot, snapshot.failed_records(_MOST_RECORDS))
    return failed.filter(is_op(Op.RECEIVE), _IS_TRUNCATED)


def truncated_receives(snapshot: Snapshot) -> Iterator[Finding]:
    failed = (
        with_site(snapshot, snapshot.failed_records(_MOST_RECORDS))
        .filter(is_op(Op.RECEIVE), flagged(Flag.COMPLETES))
        .sort("start_ns")
        .unique(["file", "line", "caller", "capacity_bytes"], keep="first", maintain_order=True)
        .head(_MOST_OF_A_KIND)
    )
    if failed.is_empty():
        return
    # Look back a limited way for the calls that posted these receives and sent their messages.
    channels = failed.select("generation", "comm", "tag", rank="peer", peer="rank")
    ends = failed["end_ns"].to_list()
    spans = [(snapshot.reach_back(end, _MOST_RECORDS // len(ends)) or 0, end) for end in ends]
    rows = []
    for batch in snapshot.records_in(spans):
        batch = pairing.point_to_point(batch)
        rows.append(batch.join(failed, on=[*RANK, "request"], how="semi"))
        sending = batch.filter(is_op(Op.SEND), flagged(Flag.POSTS))
        rows.append(sending.join(channels, on=channels.columns, how="semi"))
    records = pl.concat(rows)
    stages = Stages(records)
    sent = pairing.sends(stages).filter(pl.col("ordinal").is_not_null())
    sent = with_names(snapshot, sent).select(
        *pairing.MESSAGE, pl.col("bytes", "function", "file", "line", "method").name.prefix("send_")
    )
    received = pairing.receives(stages).with_columns(
        function=pl.coalesce("post_function", "function"), site=pl.coalesce("post_site", "site")
    )
    too_small = pl.col("send_bytes") > pl.col("capacity_bytes")
    truncated = (
        _with_library(snapshot, with_error_class(snapshot, received))
        .join(sent, on=pairing.MESSAGE, how="left")
        .filter(too_small | _IS_TRUNCATED)
        .sort("start_ns")
    )
    for row in truncated.head(_MOST_OF_A_KIND).to_dicts():
        origin = site_of({name: row[f"send_{name}"] for name in ("file", "line", "method")})
        size = "more" if row["send_bytes"] is None else f"{row['send_bytes']:,} bytes"
        sent_by = f" with {call_text(row['send_function'], origin)}" if origin else ""
        if row["library"]:
            fix = (
                f"The library {row['library']} made that receive: check the sizes that you give it."
            )
        elif (
            "irecv" in (row["method"] or row["code"] or "")
            and row["capacity_bytes"] == _IRECV_BYTES
        ):
            fix = (
                "Lowercase irecv holds only 32 KiB by default: "
                "pass it a larger buffer, or use recv."
            )
        else:
            fix = "Give the receive a larger buffer, or probe for the size first."
        message = (
            f"Rank {row['dest']}'s {call_text(row['function'], site_of(row))} had room for "
            f"{row['capacity_bytes']:,} bytes, but rank {row['source']} sent {size}{sent_by}. {fix}"
        )
        ranks, sites = [row["dest"]], [site_of(row), origin]
        yield advice("truncated_receive", ranks, sites, row["start_ns"], message, severity="error")


def _with_library(snapshot: Snapshot, calls: pl.DataFrame) -> pl.DataFrame:
    """As `with_names`, and add the `library` that made each call, if the program did not."""
    # In a compiled program, a site in a shared library that has no lines is named after that.
    shared = pl.when(pl.col("line").is_null()).then(pl.col("file").str.extract(r"^([^/]+?)\.so\b"))
    sites = snapshot.table("sites").select("site", library=pl.coalesce("library", shared))
    return with_names(snapshot, calls).join(sites.unique("site"), on="site", how="left")
