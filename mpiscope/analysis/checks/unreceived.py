"""Messages that were never received, and senders that run far ahead of their receivers."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, count_text, listing, ranks_text
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Call,
    Calls,
    comm_text,
    library_text,
    newest,
)
from mpiscope.analysis.checks.meetings import described_uses
from mpiscope.analysis.finding import Finding, Severity, fault
from mpiscope.analysis.matching.pairing import on_verified
from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording import Row
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot

_MANY_MESSAGES = 1000
# A burst that is received within this time is no backlog.
_LASTING_NS = 250_000_000


def unreceived_messages(snapshot: Snapshot) -> Iterator[Finding]:
    ranks = newest(snapshot, "ranks")
    finished = ranks.filter(~pl.col("late"), state="finished")
    # A rank that raised, or a job that crashed, leaves messages behind as a matter of course.
    if finished.is_empty() or not ranks["state"].is_in(["finished", "computing", "in_mpi"]).all():
        return
    lacking = newest(snapshot, "drops").filter(pl.col("name").is_in(["channels", "threads"]))
    ended = finished.join(unmoved_ranks(snapshot), on=RANK).join(lacking, on=RANK, how="anti")
    left = _left_over(snapshot, ended["rank"])
    calls = Calls(snapshot)
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in left.sort("rank", "peer", "tag").to_dicts():
        groups[calls.at(row["function"], row["site"]).line].append(row)
    # Engines are stopped, rather than run to their end.
    are_engines = snapshot.summary("activity")["idle_ns"].gt(0).any()
    for rows in list(groups.values())[:MOST_OF_A_KIND]:
        send = calls.at(rows[0]["function"], rows[0]["site"])
        senders, receivers = ({row[name] for row in rows} for name in ("rank", "peer"))
        count = sum(row["left"] for row in rows)
        tags = sorted({row["tag"] for row in rows})
        tag = f"tag {tags[0]}" if len(tags) == 1 else f"{len(tags):,} tags"
        receive = _last_receive(snapshot, calls, rows[0])
        message = (
            f"{capitalized(ranks_text(receivers))} never received {count_text(count, 'message')} "
            f"that {ranks_text(senders)} sent with {tag} on {comm_text(snapshot, rows[0]['comm'])}"
            f"{', the last of them' * (count > 1)} with {send.text}."
        )
        if receive is not None:
            message += f" Others from there were received with {receive.text}."
        message += f" Receive each message that is sent, with its own tag.{library_text([send])}"
        sites = [send.site, receive and receive.site]
        end_ns = ended.select(pl.max("seen_ns")).item()
        involved = senders | receivers
        severity: Severity = "warning" if are_engines else "error"
        yield fault("unreceived_message", severity, involved, sites, end_ns, message)


def _left_over(snapshot: Snapshot, ended: pl.Series) -> pl.DataFrame:
    """The senders' rows of `channels`, with how many messages were `left` on each."""
    channels = newest(snapshot, "channels").filter(
        on_verified(snapshot), pl.col("rank").is_in(ended.implode())
    )
    # A member without this row has lost its counts of the communicator.
    counted = channels.filter(pl.col("tag").is_null(), ~pl.col("unverified")).select("comm", "rank")
    channels = channels.drop_nulls(["peer", "tag"])
    received = channels.select("comm", "tag", "received", rank="peer", peer="rank")
    # A receive that was never completed may have taken one.
    pending = newest(snapshot, "pending").filter(op=int(Op.RECEIVE)).select("comm", peer="rank")
    return (
        channels.drop("received")
        .join(counted, on=["comm", "rank"], how="semi")
        .join(counted.rename({"rank": "peer"}), on=["comm", "peer"], how="semi")
        .join(pending, on=["comm", "peer"], how="anti")
        .join(received, on=["comm", "rank", "peer", "tag"], how="left")
        .with_columns(left=pl.col("sent") - pl.col("received").fill_null(0))
        .filter(pl.col("left") > 0)
    )


def _busiest(snapshot: Snapshot, calls: Calls, op: Op, rank: int, peers: list[int]) -> Call | None:
    """The call of a rank that has sent the most messages to these peers, or received them."""
    uses = described_uses(snapshot).filter(pl.col("peer").is_in(peers), op=int(op), rank=rank)
    uses = uses.filter(pl.col("generation") == pl.max("generation"))
    sites = uses.group_by("function", "site").agg(pl.sum("count")).sort("count", "site")
    return calls.at(*sites.row(-1)[:2]) if sites.height else None


def _last_receive(snapshot: Snapshot, calls: Calls, channel: Row) -> Call | None:
    return _busiest(snapshot, calls, Op.RECEIVE, channel["peer"], [channel["rank"]])


def message_backlog(snapshot: Snapshot) -> Iterator[Finding]:
    """Compares what had been sent to a rank by some time with the receives that it had posted a
    little later, so the figure is never too high."""
    generation = newest(snapshot, "ranks")["generation"].max()
    traffic = snapshot.summary("traffic").filter(pl.col("generation").eq_missing(generation))
    if traffic["messages"].sum() < _MANY_MESSAGES:
        return
    samples = snapshot.summary("activity").filter(generation=generation).drop_nulls("receives")
    # A rank that has finished keeps its last count.
    finished = samples.join(newest(snapshot, "ranks").filter(state="finished"), on=RANK, how="semi")
    lasting = finished.group_by("rank").agg(time_ns=pl.lit(2**62), receives=pl.max("receives"))
    samples = pl.concat([samples.select(lasting.columns), lasting], how="vertical_relaxed")
    sent = traffic.drop_nulls("peer").sort("last_ns")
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
        send = _busiest(snapshot, calls, Op.SEND, senders[0], [dest])
        receive = _busiest(snapshot, calls, Op.RECEIVE, dest, senders)
        if (lines := (send and send.line, receive and receive.line)) in said:
            continue
        said.add(lines)
        parts = [
            f"{ranks_text(senders)} sent most of them" + (f", with {send.text}" if send else "")
        ]
        parts += [f"rank {dest} receives with {receive.text}"] if receive else []
        message = (
            f"At least {peak['backlog']:,} messages have been waiting for rank {dest} at once, in "
            f"memory that MPI holds for them. {capitalized(listing(parts))}. Let the sender wait "
            "now and then, with a synchronous send or a reply, or send fewer and larger messages."
        )
        involved = [each for each in (send, receive) if each]
        sites, message = [each.site for each in involved], message + library_text(involved)
        ranks = [*senders, dest]
        yield fault("message_backlog", "warning", ranks, sites, peak["last_ns"], message, senders)
