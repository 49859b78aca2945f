"""Ranks wait for each other."""

from collections.abc import Iterator

from mpiscope._wording import bytes_text, ranks_text
from mpiscope.analysis.finding import call_text
from mpiscope.analysis.hangs import explanation
from mpiscope.analysis.hangs.explanation import MOST_CLAUSES
from mpiscope.analysis.hangs.rules import unmatched_message
from mpiscope.analysis.hangs.wait_for import Cause, WaitForAnalysis
from mpiscope.recording.schema import Flag, Op


def find(analysis: WaitForAnalysis) -> Iterator[Cause]:
    for cycle in analysis.cycles:
        if unmatched_message.between(analysis, cycle, cycle):
            continue
        clauses = [_clause(analysis, rank, cycle) for rank in sorted(cycle)[:MOST_CLAUSES]]
        clauses += ["and so on"] * (len(cycle) > MOST_CLAUSES)
        whom = "itself" if len(cycle) == 1 else "each other"
        text = f"{explanation.have_waited(analysis.evidence, cycle)} for {whom}: "
        text += "; ".join(clauses) + "."
        operations = (each.operation for rank in cycle for each in analysis.unmet[rank])
        if all(each and each.op == Op.SEND for each in operations):
            text += (
                " A send may block until its receive is posted, and a large or synchronous one "
                "does: use Sendrecv, or post Irecv first."
            )
        yield Cause(cycle, cycle, text, explanation.waiting_sites(analysis.evidence, cycle))


def _clause(analysis: WaitForAnalysis, rank: int, cycle: frozenset[int]) -> str:
    dependency = next(each for each in analysis.unmet[rank] if not each.ranks.isdisjoint(cycle))
    operation, others = dependency.operation, dependency.ranks - {rank}
    whom = ranks_text(others or dependency.ranks, "and" if dependency.every else "or")
    if operation is None or operation.op == Op.COLLECTIVE:
        doing = f"waiting for {whom} to join in"
    elif operation.op == Op.SEND:
        doing = f"sending {bytes_text(operation.bytes)} to {whom}"
    else:
        doing = f"receiving from {'any rank' if operation.has(Flag.ANY_SOURCE) else whom}"
    wait = analysis.ranks[rank].wait_for(operation)
    return f"rank {rank} is in {call_text(wait.function, wait.site)}, {doing}"
