"""Senders that run far ahead of their receivers."""

from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, ranks_text
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Call,
    Calls,
    library_text,
    newest,
)
from mpiscope.analysis.checks.meetings import described_uses
from mpiscope.analysis.finding import Finding, fault
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot

_MANY_MESSAGES = 1000
# A burst that is received within this time is no backlog.
_LASTING_NS = 250_000_000


def busiest_call(
    snapshot: Snapshot, calls: Calls, op: Op, rank: int, peers: list[int]
) -> Call | None:
    """The call of a rank that has sent the most messages to these peers, or received them."""
    uses = described_uses(snapshot).filter(pl.col("peer").is_in(peers), op=int(op), rank=rank)
    uses = uses.filter(pl.col("generation") == pl.max("generation"))
    sites = uses.group_by("function", "site").agg(pl.sum("count")).sort("count", "site")
    return calls.at(*sites.row(-1)[:2]) if sites.height else None


def message_backlog(snapshot: Snapshot) -> Iterator[Finding]:
    """Compares what had been sent to a rank by some time with the receives that it had posted a
    little later, so the figure is never too high."""
    generation = newest(snapshot, "ranks")["generation"].max()
    traffic = snapshot.summary("traffic").filter(pl.col("generation").eq_missing(generation))
    by_peer = traffic.group_by("peer").agg(pl.sum("messages"))
    busy = by_peer.filter(pl.col("messages") >= _MANY_MESSAGES)["peer"]
    if busy.is_empty():
        return
    samples = snapshot.summary("activity").filter(generation=generation).drop_nulls("receives")
    # A rank that has finished keeps its last count.
    finished = samples.join(newest(snapshot, "ranks").filter(state="finished"), on=RANK, how="semi")
    lasting = finished.group_by("rank").agg(time_ns=pl.lit(2**62), receives=pl.max("receives"))
    samples = pl.concat([samples.select(lasting.columns), lasting], how="vertical_relaxed")
    sent = traffic.drop_nulls("peer").filter(pl.col("peer").is_in(busy.implode())).sort("last_ns")
    peaks = (
        sent.select(
            "peer",
            "last_ns",
            sent=pl.col("messages").cum_sum().over("peer"),
            senders=pl.col("rank").is_first_distinct().cum_sum().over("peer"),
            time_ns=pl.col("last_ns") + _LASTING_NS,
        )
        .join_asof(
            samples.select("time_ns", "receives", peer="rank").sort("time_ns"),
            on="time_ns",
            by="peer",
            strategy="forward",
            check_sortedness=False,
        )
        .with_columns(backlog=pl.col("sent") - pl.col("receives"))
        .filter(pl.col("backlog") >= pl.max_horizontal(_MANY_MESSAGES, 100 * pl.col("senders")))
        .sort("backlog", descending=True)
        .unique("peer", keep="first", maintain_order=True)
    )
    calls, said = Calls(snapshot), set()
    for peak in peaks.head(MOST_OF_A_KIND).to_dicts():
        dest = peak["peer"]
        shares = sent.filter(pl.col("last_ns") <= peak["last_ns"], peer=dest).group_by("rank")
        by_sender = shares.agg(pl.sum("messages")).sort(
            "messages", "rank", descending=[True, False]
        )
        senders = by_sender.filter(pl.col("messages") * 2 >= pl.max("messages"))["rank"].to_list()
        send = busiest_call(snapshot, calls, Op.SEND, senders[0], [dest])
        receive = busiest_call(snapshot, calls, Op.RECEIVE, dest, senders)
        if (lines := (send and send.line, receive and receive.line)) in said:
            continue
        said.add(lines)
        message = (
            f"At least {peak['backlog']:,} messages have been waiting for rank {dest} at once, in "
            f"memory that MPI holds for them. {capitalized(ranks_text(senders))} sent most of them"
            + (f" with {send.text}" if send else "")
            + (f", and rank {dest} receives with {receive.text}" if receive else "")
            + ". Let the sender wait now and then, with a synchronous send or a reply, or send "
            "fewer and larger messages."
        )
        involved = [each for each in (send, receive) if each]
        sites, message = [each.site for each in involved], message + library_text(involved)
        ranks = [*senders, dest]
        yield fault("message_backlog", "warning", ranks, sites, peak["last_ns"], message, senders)
