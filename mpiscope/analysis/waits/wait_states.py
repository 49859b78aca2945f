"""The kinds of wait, and those of messages. Each is a function from matched calls to spans.

A span is a row with the waiting call, `kind`, `caused_by`, and `since_ns` and `until_ns`.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis.query import joining, ordering
from mpiscope.analysis.query.joining import Rows
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording.grouping import small_keys
from mpiscope.recording.schema import TABLES, Flag

# Where one call waits for several reasons at once, the time goes to the earliest kind here.
KINDS = pl.Enum(
    ["late_sender", "wait_at_collective", "late_root", "early_root", "late_receiver", "no_progress"]
)
CALL = ("thread", "seq", "function", "site", "context", "start_ns")
SPAN = pl.Schema(
    {name: TABLES["records"].columns[name] for name in (*RANK, *CALL, "comm", "tag")}
    | {"kind": KINDS, "caused_by": pl.Int32(), "since_ns": pl.Int64(), "until_ns": pl.Int64()}
)
NO_SPANS = SPAN.to_frame()
# A rank that leaves MPI for less than this is not said to hold up a transfer.
_ABSENCE_NS = 200_000


def late_messages(
    rows: pl.DataFrame, pairs: pl.DataFrame, probes: pl.DataFrame, matching_probes: list[int]
) -> pl.DataFrame:
    """Late senders and receivers. `pairs` has each message's channel, and the numbers of `rows` by
    which its send is `post` and `done`, and its receive `r_post` and `r_done`. With `probes`, it
    has the number of its `probe`."""
    if pairs.is_empty():
        return NO_SPANS
    post, done, r_post, r_done = _stages(pairs)
    start = rows["start_ns"].to_numpy()
    sent, is_posted = start[post], r_post >= 0
    unbuffered = rows["flags"].to_numpy()[post] & Flag.BUFFERED.value == 0
    spans = [
        _spans(pairs, "late_sender", rows, r_done, "source", sent),
        _spans(
            pairs,
            "late_receiver",
            rows,
            np.where(unbuffered & is_posted, done, -1),
            "dest",
            start[r_post],
        ),
    ]
    # Lowercase recv, and a probe before a receive, do their waiting in the probe.
    if (
        probing := np.isin(rows["function"].to_numpy()[r_post], matching_probes, kind="sort")
    ).any():
        spans.append(
            _spans(pairs, "late_sender", rows, np.where(probing, r_post, -1), "source", sent)
        )
    if probes.height:
        spans.append(
            _spans(pairs, "late_sender", probes, pairs["probe"].to_numpy(), "source", sent)
        )
    return pl.concat(spans)


def _stages(pairs: pl.DataFrame) -> list[Rows]:
    return [pairs[name].to_numpy() for name in ("post", "done", "r_post", "r_done")]


def _spans(
    pairs: pl.DataFrame,
    kind: str,
    rows: pl.DataFrame,
    calls: Rows,
    cause: str,
    until_ns: NDArray[np.int64],
    since_ns: NDArray[np.int64] | None = None,
) -> pl.DataFrame:
    """A span for each pair whose call, which is one of `rows`, was still blocked at `until_ns`."""
    start, end = (rows[name].to_numpy()[calls] for name in ("start_ns", "end_ns"))
    blocked = np.flatnonzero((calls >= 0) & (start < until_ns) & (until_ns <= end))
    comm, tag, caused_by = joining.take(pairs, ["comm", "tag", cause], blocked)
    return joining.take(rows, [*RANK, *CALL], calls[blocked]).hstack(
        [
            comm,
            tag,
            pl.Series("kind", [kind], KINDS).new_from_index(0, len(blocked)),
            caused_by.alias("caused_by"),
            pl.Series("since_ns", (start if since_ns is None else since_ns)[blocked]),
            pl.Series("until_ns", until_ns[blocked]),
        ]
    )


def absences(records: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The longer times that a rank spent outside MPI, between two calls with none lost, and each
    thread's last call, which belongs before the next `records`."""
    seq, repeats = records["seq"].to_numpy(), records["repeats"].to_numpy()
    calls = ordering.order(records, *RANK, "start_ns").astype(np.intp)
    calls = calls[np.flatnonzero((repeats > 0)[calls])]
    start, left = (records[name].to_numpy()[calls] for name in ("start_ns", "end_ns"))
    threads = small_keys([records], THREAD)[0][calls]
    follows = threads[1:] == threads[:-1]
    # A rank with several threads is outside MPI only once all of them are.
    falls = np.flatnonzero(left[1:] < left[:-1])
    ranks = records["rank"].to_numpy()
    if (ranks[calls[falls]] == ranks[calls[falls + 1]]).any():
        ends = joining.take(records, [*RANK, "end_ns"], calls)
        left = ends.select(pl.col("end_ns").cum_max().over(RANK))["end_ns"].to_numpy()
    long = np.flatnonzero(follows & (start[1:] - left[:-1] >= _ABSENCE_NS))
    long = long[seq[calls[long + 1]] == seq[calls[long]] + repeats[calls[long]]]
    away = joining.take(records, [*RANK, "start_ns"], calls[long + 1])
    away.columns = ["generation", "peer", "back_ns"]
    lasts = np.append(calls[:-1][~follows], calls[-1:])
    last = joining.take(records, records.columns, lasts).unique(THREAD, keep="last")
    return away.hstack([pl.Series("left_ns", left[long])]), last


def no_progress(rows: pl.DataFrame, pairs: pl.DataFrame, away: pl.DataFrame) -> pl.DataFrame:
    """Calls that ended only once their peer, with its side posted, had come back into MPI. The
    `pairs` are as for `late_messages`, and all done."""
    post, done, r_post, r_done = _stages(pairs)
    starts, ends = rows["start_ns"].to_numpy(), rows["end_ns"].to_numpy()
    found = [NO_SPANS]
    # The waiting call; the peer, its posting call, and that in which it learned of completion.
    for call, peer, posting, learning in (
        (r_done, "source", post, done),
        (done, "dest", r_post, r_done),
    ):
        # The absence lies within the call, and between the peer's posting and its completion.
        start, end, posted = starts[call], ends[call], ends[posting]
        latest = np.minimum(end, ends[learning] - 1)
        roomy = np.flatnonzero((latest - np.maximum(start, posted) > _ABSENCE_NS) & (posting >= 0))
        if not len(roomy):
            continue
        times = {
            "call": call,
            "start_ns": start,
            "end_ns": end,
            "posted_ns": posted,
            "latest_ns": latest,
        }
        columns = [pl.Series(name, values[roomy]) for name, values in times.items()]
        back, since = pl.col("back_ns"), pl.max_horizontal("start_ns", "left_ns")
        held = (
            joining.take(pairs, ["generation", "comm", "tag", peer], roomy)
            .hstack(columns)
            .lazy()
            .sort("latest_ns")
            .join_asof(
                away.lazy().filter(back > start[roomy].min()).sort("back_ns"),
                left_on="latest_ns",
                right_on="back_ns",
                by_left=["generation", peer],
                by_right=["generation", "peer"],
                check_sortedness=False,
            )
            .filter(
                pl.col("posted_ns") <= pl.col("left_ns"),
                # A call that went on for longer after the return was not just waiting for it.
                back - since > pl.max_horizontal(pl.col("end_ns") - back, _ABSENCE_NS),
            )
            .with_columns(since_ns=since)
            .collect(engine="in-memory")
        )
        calls, until_ns, since_ns = (
            held[name].to_numpy() for name in ("call", "back_ns", "since_ns")
        )
        found.append(_spans(held, "no_progress", rows, calls, peer, until_ns, since_ns))
    return pl.concat(found)


def with_wait_ns(spans: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """Some columns and `wait_ns`, in which no moment of a call counts twice. The latest rank is the
    cause."""
    calls = small_keys([spans], [*THREAD, "seq"])[0]
    kinds = calls * len(KINDS.categories) + spans["kind"].to_physical().to_numpy()
    order = np.argsort(kinds, kind="stable")
    since, until = spans["since_ns"].to_numpy(), spans["until_ns"].to_numpy()
    # Of a call's spans of one kind, only the one that ends last is kept.
    firsts = np.flatnonzero(np.diff(kinds[order], prepend=-1))
    ordered = until[order]
    latest = np.maximum.reduceat(ordered, firsts)
    is_latest = ordered == latest.repeat(np.diff(firsts, append=len(order)))
    longest = np.maximum.reduceat(order * is_latest, firsts)
    calls, counted = calls[longest], since[longest]
    for back in range(1, len(KINDS.categories)):
        if not len(later := np.flatnonzero(calls[back:] == calls[:-back]) + back):
            break
        counted[later] = np.maximum(counted[later], latest[later - back])
    waited = np.flatnonzero(latest > counted)
    # Picking rows from many chunks is several times slower than joining the chunks first.
    picked = joining.take(spans.select(columns).rechunk(), columns, longest[waited])
    return picked.hstack([pl.Series("wait_ns", (latest - counted)[waited])])
