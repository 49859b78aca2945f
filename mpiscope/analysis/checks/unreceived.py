"""Messages that were never received, and collectives that some members never joined."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from mpiscope._wording import capitalized, count_text, ranks_text
from mpiscope.analysis.checks.backlog import busiest_call
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Calls,
    comm_text,
    library_text,
    newest,
)
from mpiscope.analysis.checks.meetings import mismatches
from mpiscope.analysis.finding import Finding, Severity, fault
from mpiscope.analysis.matching.pairing import on_verified
from mpiscope.analysis.query.activity import unmoved_ranks
from mpiscope.analysis.query.names import is_function
from mpiscope.analysis.query.operations import flagged
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot


def _ended(snapshot: Snapshot) -> pl.DataFrame:
    """The ranks whose last counts are whole, and whether each `has_finalized` or was cut short."""
    ranks = newest(snapshot, "ranks").with_columns(has_finalized=pl.col("state") == "finished")
    is_gone = pl.col("state").is_in(["finished", "dead"])
    if ranks.filter(is_gone).is_empty():
        return ranks.clear()
    # MPICH's MPI_Finalize fails if messages are left, and takes the job with it.
    finalizing = is_function(snapshot, "MPI_Finalize")
    refused = newest(snapshot, "faults").filter(finalizing)["rank"]
    past = newest(snapshot, "threads").filter(finalizing, flagged(Flag.PAST_CALLBACKS))["rank"]
    ranks = ranks.with_columns(pl.col("has_finalized") | pl.col("rank").is_in([*refused, *past]))
    # A rank that raised, or a job that crashed, leaves messages behind as a matter of course.
    has_crashed = pl.col("state") == "dead" if refused.is_empty() else pl.lit(False)
    if ranks.filter(has_crashed | pl.col("error").is_not_null()).height:
        return ranks.clear()
    lacking = newest(snapshot, "drops").filter(pl.col("name").is_in(["channels", "threads"]))
    ended = ranks.filter(is_gone, ~pl.col("late")).join(unmoved_ranks(snapshot), on=RANK)
    return ended.join(lacking, on=RANK, how="anti")


def _severity(snapshot: Snapshot) -> Severity:
    """Engines are stopped, rather than run to their end."""
    return "warning" if snapshot.summary("activity")["idle_ns"].gt(0).any() else "error"


def unjoined_collectives(snapshot: Snapshot) -> Iterator[Finding]:
    """A member that only sends, as to a root, may return without the others."""
    ended = _ended(snapshot)
    if ended.is_empty() or ended.height < newest(snapshot, "ranks").height:
        return
    counts = newest(snapshot, "channels").filter(pl.col("tag").is_null(), on_verified(snapshot))
    # A collective that has failed on some members only is not counted on those.
    failed = newest(snapshot, "faults").filter(problem="failed")["comm"].drop_nulls()
    # Where the members differ on an earlier one, that is the place to look.
    parted = [each.comm for each in mismatches(snapshot) if each.disagreement.subject == "function"]
    uneven = counts.filter(
        pl.n_unique("sent").over("comm") > 1, ~pl.col("comm").is_in([*failed, *parted])
    )
    calls, finalized = Calls(snapshot), ended.filter("has_finalized")["rank"].to_list()
    for rows in uneven.sort("sent", "rank").partition_by("comm")[:MOST_OF_A_KIND]:
        least, last = rows["sent"][0], rows.row(-1, named=True)
        ahead, behind = (rows.filter(sent=count)["rank"] for count in (last["sent"], least))
        if (behind := behind.filter(behind.is_in(finalized))).is_empty():
            continue
        call = calls.at(last["function"], last["site"])
        message = (
            f"{capitalized(ranks_text(ahead))} called {count_text(last['sent'], 'collective')} on "
            f"{comm_text(snapshot, last['comm'])}, ending with {call.text}, but "
            f"{ranks_text(behind)} called only {least:,}. All members must call each collective."
        ) + library_text([call])
        end_ns, severity = ended.select(pl.max("seen_ns")).item(), _severity(snapshot)
        yield fault(
            "collective_mismatch", severity, rows["rank"], [call.site], end_ns, message, behind
        )


def unreceived_messages(snapshot: Snapshot) -> Iterator[Finding]:
    if (ended := _ended(snapshot)).is_empty():
        return
    finalized = ended.filter("has_finalized")["rank"].implode()
    left = _left_over(snapshot, ended["rank"]).filter(pl.col("peer").is_in(finalized))
    calls = Calls(snapshot)
    groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in left.sort("rank", "peer", "tag").to_dicts():
        groups[calls.at(row["function"], row["site"]).line].append(row)
    for rows in list(groups.values())[:MOST_OF_A_KIND]:
        send = calls.at(rows[0]["function"], rows[0]["site"])
        senders, receivers = ({row[name] for row in rows} for name in ("rank", "peer"))
        count = sum(row["left"] for row in rows)
        tags = sorted({row["tag"] for row in rows})
        tag = f"tag {tags[0]}" if len(tags) == 1 else f"{len(tags):,} tags"
        receive = busiest_call(snapshot, calls, Op.RECEIVE, rows[0]["peer"], [rows[0]["rank"]])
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
        yield fault("unreceived_message", _severity(snapshot), involved, sites, end_ns, message)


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
