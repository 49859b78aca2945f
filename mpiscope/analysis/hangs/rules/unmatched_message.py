"""A receive waits while its peer's message lies under another tag or communicator.

This is the more specific explanation of some deadlocks and missing ranks, whose rules yield to it.
"""

from collections.abc import Collection, Iterator

from mpiscope._wording import ranks_text
from mpiscope.analysis.finding import call_text
from mpiscope.analysis.hangs import explanation
from mpiscope.analysis.hangs.dependencies import Strength
from mpiscope.analysis.hangs.wait_for import Abandoned, Cause, WaitForAnalysis
from mpiscope.recording.schema import Op


def find(analysis: WaitForAnalysis) -> Iterator[Cause]:
    causes = [between(analysis, cycle, cycle) for cycle in analysis.cycles]
    return filter(None, [*(in_abandoned(analysis, each) for each in analysis.abandoned), *causes])


def in_abandoned(analysis: WaitForAnalysis, group: Abandoned) -> Cause | None:
    # An exception or a death says more than a message that is waiting for its turn.
    if any(analysis.ranks[n].died or analysis.ranks[n].row["error"] for n in group.stopped):
        return None
    return between(analysis, group.waiters, group.stopped)


def between(
    analysis: WaitForAnalysis, waiters: Collection[int], senders: Collection[int]
) -> Cause | None:
    """The cause, if one of `waiters` waits while a message from one of `senders` is unmatched."""
    pairs = [
        (each.operation, message)
        for rank in sorted(filter(analysis.finder.counts.has_messages, waiters))
        for each in analysis.unmet[rank]
        if each.operation and each.operation.op in (Op.RECEIVE, Op.PROBE)
        if each.strength is Strength.REQUIRED
        for message in analysis.finder.counts.unexpected_messages(each.operation)[:1]
        if message["rank"] in senders
    ]
    if not pairs:
        return None
    evidence, (receive, message) = analysis.evidence, pairs[0]
    wait = analysis.ranks[receive.rank].wait_for(receive)
    wanted = "any tag" if receive.tag is None else f"tag {receive.tag}"
    sent = f"tag {message['tag']}"
    if message["comm"] != receive.comm:
        wanted += f" on {explanation.comm_text(evidence, receive.comm)}"
        sent += f" on {explanation.comm_text(evidence, message['comm'])}"
    if receive.site != wait.site:
        wanted += f", posted by {call_text(receive.function, receive.site)}"
    origin = evidence.sites.get(message["site"])
    source = "any rank" if receive.peer is None else f"rank {receive.peer}"
    text = (
        f"{explanation.have_waited(evidence, [receive.rank], wait.waited_ns)} in "
        f"{call_text(wait.function, wait.site)} for a message from {source} with {wanted}. "
        f"Rank {message['rank']} sent it one with {sent}, from "
        f"{call_text(message['function'], origin)}, which no receive matches."
    )
    receivers = {each.rank for each, _ in pairs}
    if others := receivers - {receive.rank}:
        text += f" The same goes for {ranks_text(others)}."
    culprits = receivers | {row["rank"] for _, row in pairs}
    return Cause(waiters, culprits, text, [wait.site, receive.site, origin])
