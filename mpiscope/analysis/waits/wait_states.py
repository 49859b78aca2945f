"""The kinds of wait, and those of messages. Each is a function from matched calls to spans.

A span is a row with the waiting call, `kind`, `caused_by`, and `since_ns` and `until_ns`.
"""

from collections.abc import Iterable

import polars as pl

from mpiscope.analysis.query import ordering
from mpiscope.analysis.query.operations import flagged
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording.schema import TABLES, Flag

# Where one call waits for several reasons at once, the time goes to the earliest kind here.
KINDS = pl.Enum(
    ["late_sender", "wait_at_collective", "late_root", "early_root", "late_receiver", "no_progress"]
)
_CALL = ("thread", "seq", "function", "site", "context", "start_ns")
SPAN = pl.Schema(
    {name: TABLES["records"].columns[name] for name in (*RANK, *_CALL, "comm", "tag")}
    | {"kind": KINDS, "caused_by": pl.Int32(), "since_ns": pl.Int64(), "until_ns": pl.Int64()}
)
NO_SPANS = SPAN.to_frame()
# A rank that leaves MPI for less than this is not said to hold up a transfer.
_ABSENCE_NS = 200_000


def spans_of(
    rows: pl.LazyFrame,
    kind: str,
    call: str,
    rank: str,
    cause: str,
    until: pl.Expr,
    since: str | None = None,
) -> pl.LazyFrame:
    """Spans of the call whose columns begin with `call`, if it was still blocked at `until`."""
    blocked = until.is_between(f"{call}start_ns", f"{call}end_ns", closed="right")
    columns = {name: pl.col(f"{call}{name}") for name in _CALL} | {
        "rank": pl.col(rank),
        "kind": pl.lit(kind, KINDS),
        "caused_by": pl.col(cause),
        "since_ns": pl.col(since or f"{call}start_ns"),
        "until_ns": until,
    }
    return rows.filter(blocked).select(**{name: columns.get(name, pl.col(name)) for name in SPAN})


def collect(spans: Iterable[pl.LazyFrame]) -> pl.DataFrame:
    """The rows have dozens of columns, and a query copies only those that it uses."""
    return pl.concat(each.collect(engine="in-memory") for each in spans)


def late_messages(pairs: pl.DataFrame, matched_probe: list[int]) -> pl.DataFrame:
    """Late senders and receivers. `pairs` has the send's columns, and the receive's as `r_*`."""
    if pairs.is_empty():
        return NO_SPANS
    rows, sent, posted = pairs.lazy(), pl.col("start_ns"), pl.col("r_post_start_ns")
    unbuffered = rows.filter(~flagged(Flag.BUFFERED))
    spans = [
        spans_of(rows, "late_sender", "r_", "dest", "source", sent),
        spans_of(unbuffered, "late_receiver", "done_", "source", "dest", posted),
    ]
    # Lowercase recv, and a probe before a receive, do their waiting in the probe.
    probing = rows.filter(pl.col("r_post_function").is_in(matched_probe))
    spans.append(spans_of(probing, "late_sender", "r_post_", "dest", "source", sent))
    if "r_probe_start_ns" in pairs:
        spans.append(spans_of(rows, "late_sender", "r_probe_", "dest", "source", sent))
    return collect(spans)


def absences(calls: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The longer times that a rank spent outside MPI, between two calls with none lost, and each
    thread's last call, which belongs before the next `calls`."""
    ordered = calls[ordering.order(calls, *RANK, "start_ns")]
    follows = ~ordering.firsts(ordered, *THREAD)
    left = pl.col("end_ns")
    # A rank with several threads is outside MPI only once all of them are.
    if ((ordered["end_ns"].diff() < 0) & ~ordering.firsts(ordered, *RANK)).any():
        left = left.cum_max().over(RANK)
    unbroken = pl.col("seq") == (pl.col("seq") + pl.col("repeats")).shift()
    away = (
        ordered.lazy()
        .with_columns(left_ns=left.shift(), unbroken=unbroken & follows)
        .filter("unbroken", pl.col("start_ns") - pl.col("left_ns") >= _ABSENCE_NS)
        .select("generation", "left_ns", peer="rank", back_ns="start_ns")
    )
    last = ordered.filter(ordering.lasts(ordered, *THREAD)).unique(THREAD, keep="last")
    return away.collect(engine="in-memory"), last


def no_progress(pairs: pl.DataFrame, away: pl.DataFrame) -> pl.DataFrame:
    """Calls that ended only once their peer, with its side posted, had come back into MPI."""
    found = []
    # The waiting call and rank; the peer, when it had posted, and when it learned of completion.
    for call, rank, peer, posted, done in (
        ("r_", "dest", "source", "end_ns", "done_end_ns"),
        ("done_", "source", "dest", "r_post_end_ns", "r_end_ns"),
    ):
        start, end = pl.col(f"{call}start_ns"), pl.col(f"{call}end_ns")
        since = pl.max_horizontal(start, "left_ns")
        # The absence lies within the call, and between the peer's posting and its completion.
        room = pl.col("latest_ns") - pl.max_horizontal(start, posted)
        timed = pairs.with_columns(latest_ns=pl.min_horizontal(end, pl.col(done) - 1))
        if not timed.select((room > _ABSENCE_NS).any()).item():
            continue
        rows = (
            timed.lazy()
            .filter(room > _ABSENCE_NS)
            .sort("latest_ns")
            .join_asof(
                away.lazy().sort("back_ns"),
                left_on="latest_ns",
                right_on="back_ns",
                by_left=["generation", peer],
                by_right=["generation", "peer"],
                check_sortedness=False,
            )
            .filter(
                pl.col(posted) <= pl.col("left_ns"),
                # A call that went on for longer after the return was not just waiting for it.
                pl.col("back_ns") - since > pl.max_horizontal(end - pl.col("back_ns"), _ABSENCE_NS),
            )
            .with_columns(since_ns=since)
        )
        found.append(spans_of(rows, "no_progress", call, rank, peer, pl.col("back_ns"), "since_ns"))
    return collect(found) if found else NO_SPANS


def with_wait_ns(spans: pl.DataFrame) -> pl.DataFrame:
    """Add `wait_ns`, so that no moment of a call counts twice. The latest rank is the cause."""
    call = [*THREAD, "seq"]
    # Picking rows from many chunks is several times slower than joining the chunks first.
    spans = spans.rechunk()
    order = pl.Series(ordering.order(spans, *call, "kind", "until_ns"))
    is_last = ordering.lasts(spans.select(*call, "kind")[order], *call, "kind")
    longest = spans[order.filter(is_last)]
    # A call has at most a row of each kind. A window over each of so many calls is far slower.
    number = pl.lit(ordering.firsts(longest, *call).cum_sum())
    counted = (
        pl.when(number == number.shift(back)).then(pl.col("until_ns").shift(back))
        for back in range(1, len(KINDS.categories))
    )
    waited = pl.col("until_ns") - pl.max_horizontal("since_ns", *counted)
    return longest.with_columns(wait_ns=waited).filter(pl.col("wait_ns") > 0)
