"""The kinds of lost time, each a function from matched calls to the spans that they waited.

A span is a row with the waiting call, `kind`, `caused_by`, and `since_ns` and `until_ns`.
"""

import polars as pl

from mpiscope.analysis.operations import flagged
from mpiscope.analysis.selection import RANK, THREAD
from mpiscope.recording.schema import Flag

# Where one call waits for several reasons at once, the time goes to the earliest kind here.
KINDS = pl.Enum(
    ["late_sender", "wait_at_collective", "late_root", "early_root", "late_receiver", "no_progress"]
)
SPAN = pl.Schema(
    {"generation": pl.Int32(), "rank": pl.Int32(), "thread": pl.Int32(), "seq": pl.Int64()}
    | {"function": pl.UInt16(), "site": pl.Int32(), "context": pl.Int32(), "start_ns": pl.Int64()}
    | {"kind": KINDS, "caused_by": pl.Int32(), "comm": pl.Int32(), "tag": pl.Int32()}
    | {"since_ns": pl.Int64(), "until_ns": pl.Int64()}
)
# A rank that leaves MPI for less than this is not said to hold up a transfer.
_ABSENCE_NS = 200_000
_CALL = ("thread", "seq", "function", "site", "context", "start_ns")

_COLLECTIVE_KINDS = {
    "wait_at_collective": r"i?(barrier|allreduce|allgatherv?|alltoall[vw]?|reduce_scatter(_block)?)"
    r"|comm_(split.*|dup.*|create)|(cart|graph)_create|cart_sub|dist_graph_create.*"
    r"|win_(create.*|allocate.*)|file_open",
    "late_root": r"i?(bcast|scatterv?)",
    "early_root": r"i?(reduce|gatherv?)",
}


def _spans(
    rows: pl.DataFrame, kind: str | pl.Expr, call: str, rank: str, cause: str, until: str | pl.Expr
) -> pl.DataFrame:
    """Spans from the start of the call whose columns begin with `call`, if it was still blocked."""
    until = pl.col(until) if isinstance(until, str) else until
    blocked = until.is_between(f"{call}start_ns", f"{call}end_ns", closed="right")
    spans = rows.filter(blocked).select(
        "generation",
        "comm",
        "tag",
        *(pl.col(f"{call}{name}").alias(name) for name in _CALL),
        rank=rank,
        caused_by=cause,
        since_ns=f"{call}start_ns",
        until_ns=until,
        kind=pl.lit(kind) if isinstance(kind, str) else kind,
    )
    return spans.select(SPAN.names()).cast(SPAN)


def late_messages(pairs: pl.DataFrame, matched_probe: list[int]) -> pl.DataFrame:
    """Late senders and receivers. `pairs` has the send's columns, and the receive's as `r_*`."""
    probing = pairs.filter(pl.col("r_post_function").is_in(matched_probe))
    return pl.concat(
        [
            _spans(pairs, "late_sender", "r_", "dest", "source", "start_ns"),
            # Lowercase recv, and a probe before a receive, do their waiting in the probe.
            _spans(probing, "late_sender", "r_post_", "dest", "source", "start_ns"),
            _spans(pairs, "late_sender", "r_probe_", "dest", "source", "start_ns"),
            _spans(
                pairs.filter(~flagged(Flag.BUFFERED)),
                "late_receiver",
                "done_",
                "source",
                "dest",
                "r_post_start_ns",
            ),
        ]
    )


def absences(calls: pl.DataFrame) -> pl.DataFrame:
    """The longer times that a rank spent outside MPI, between two calls with none lost."""
    ordered = calls.sort(*RANK, "start_ns")
    follows = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in THREAD)
    unbroken = pl.col("seq") == (pl.col("seq") + pl.col("repeats")).shift()
    return (
        ordered.with_columns(left_ns=pl.col("end_ns").cum_max().over(RANK).shift())
        .filter(follows, unbroken, pl.col("start_ns") - pl.col("left_ns") >= _ABSENCE_NS)
        .select("generation", "left_ns", peer="rank", back_ns="start_ns")
    )


def no_progress(pairs: pl.DataFrame, away: pl.DataFrame) -> pl.DataFrame:
    """Calls that ended only once their peer, with its side posted, had come back into MPI."""
    away = away.sort("back_ns")
    found = []
    # The waiting call and rank; the peer, when it had posted, and when it learned of completion.
    for call, rank, peer, posted, done in (
        ("r_", "dest", "source", "end_ns", "done_end_ns"),
        ("done_", "source", "dest", "r_post_end_ns", "r_end_ns"),
    ):
        start, end = pl.col(f"{call}start_ns"), pl.col(f"{call}end_ns")
        since = pl.max_horizontal(start, "left_ns")
        rows = (
            pairs.filter(end - start >= _ABSENCE_NS, pl.col(posted) < pl.col(done))
            .sort(end)
            .join_asof(
                away,
                left_on=f"{call}end_ns",
                right_on="back_ns",
                by_left=["generation", peer],
                by_right=["generation", "peer"],
                check_sortedness=False,
            )
            .filter(
                pl.col(posted) <= pl.col("left_ns"),
                pl.col(done) > pl.col("back_ns"),
                # A call that went on for longer after the return was not just waiting for it.
                pl.col("back_ns") - since > pl.max_horizontal(end - pl.col("back_ns"), _ABSENCE_NS),
            )
            .with_columns(since_ns=since)
        )
        spans = _spans(rows, "no_progress", call, rank, peer, "back_ns")
        found.append(spans.with_columns(rows["since_ns"]))
    return pl.concat(found)


def collective_kinds(functions: pl.DataFrame) -> pl.DataFrame:
    """The `kind` of wait that each function can have, as `post_function`."""
    name = pl.col("name").str.strip_prefix("MPI_").str.to_lowercase()
    kinds = [
        pl.when(name.str.contains(f"^({pattern})$")).then(pl.lit(kind))
        for kind, pattern in _COLLECTIVE_KINDS.items()
    ]
    return functions.select(post_function="function", kind=pl.coalesce(kinds)).unique()


def late_collectives(entries: pl.DataFrame) -> pl.DataFrame:
    """Waits in collectives that all their ranks have entered.

    An entry has `kind`, `root`, `entered_ns`, the call that completes it, and the `side` of an
    inter-communicator that it is on and the one that it `awaits`.
    """
    instance = ["generation", "comm", "ordinal"]
    last = entries.group_by(*instance, awaits="side").agg(
        last_ns=pl.max("entered_ns"), last=pl.col("rank").get(pl.col("entered_ns").arg_max())
    )
    roots = entries.select(*instance, root="rank", root_ns="entered_ns")
    rows = entries.join(last, on=[*instance, "awaits"]).join(
        roots, on=[*instance, "root"], how="left"
    )
    for_last = (pl.col("kind") == "wait_at_collective") | (
        (pl.col("kind") == "early_root") & (pl.col("rank") == pl.col("root"))
    )
    for_root = (pl.col("kind") == "late_root") & (pl.col("rank") != pl.col("root"))
    return pl.concat(
        [
            _spans(rows.filter(for_last), pl.col("kind"), "", "rank", "last", "last_ns"),
            _spans(rows.filter(for_root), pl.col("kind"), "", "rank", "root", "root_ns"),
        ]
    )


def share_out(spans: pl.DataFrame) -> pl.DataFrame:
    """Add `wait_ns`, so that no moment of a call counts twice. The last to come is the cause."""
    call = [*THREAD, "seq"]
    longest = spans.sort("until_ns").unique([*call, "kind"], keep="last").sort(*call, "kind")
    counted = pl.col("until_ns").cum_max().shift().over(call)
    waited = pl.col("until_ns") - pl.max_horizontal("since_ns", counted)
    return longest.with_columns(wait_ns=waited).filter(pl.col("wait_ns") > 0)
