"""Others wait for a rank that raised, died, finished its cell or reached MPI_Finalize."""

from collections.abc import Iterator

from mpiscope._wording import capitalized, place_text, ranks_text
from mpiscope.analysis.cell_code import is_cell
from mpiscope.analysis.finding import Site, call_text
from mpiscope.analysis.hangs import explanation
from mpiscope.analysis.hangs.dependencies import Strength
from mpiscope.analysis.hangs.evidence import Evidence, State
from mpiscope.analysis.hangs.explanation import MOST_CLAUSES
from mpiscope.analysis.hangs.rules import unmatched_message
from mpiscope.analysis.hangs.wait_for import Abandoned, Cause, WaitForAnalysis
from mpiscope.recording.schema import Op


def find(analysis: WaitForAnalysis) -> Iterator[Cause]:
    for group in analysis.abandoned:
        if not unmatched_message.in_abandoned(analysis, group):
            yield _explain(analysis.evidence, group)


def _explain(evidence: Evidence, group: Abandoned) -> Cause:
    if all(each.strength is Strength.PROGRESS for each in group.dependencies):
        failure = "left the transfer unfinished"
    elif all(not d.operation or d.operation.op == Op.COLLECTIVE for d in group.dependencies):
        failure = "never got there"
    else:
        failure = "never made the matching call"
    sites = explanation.waiting_sites(evidence, group.waiters)
    file = next((site.file for site in sites if site and not is_cell(site.file)), None)
    raised_first = sorted(group.stopped, key=lambda n: (not evidence.ranks[n].row["error"], n))
    endings = explanation.grouped(raised_first, lambda n: _how_it_ended(evidence, n, file))
    text = [explanation.who_waits_where(evidence, group.waiters)] + [
        f"{capitalized(ranks_text(ranks))} {failure}: {'each' if ranks[1:] else 'it'} {ending}."
        for ending, ranks in endings[:MOST_CLAUSES]
    ]
    sites += [_ended_at(evidence, number) for number in raised_first]
    return Cause(group.waiters, group.stopped, " ".join(text), sites)


def _how_it_ended(evidence: Evidence, number: int, named_file: str | None) -> str:
    rank, site = evidence.ranks[number], _ended_at(evidence, number)
    row = rank.row
    if row["error"]:
        name, _, detail = row["error"].partition(": ")
        place = site and (f"line {site.line}" if site.file == named_file else place_text(*site))
        detail = f" ({detail.splitlines()[0][:200]})" if detail.strip() else ""
        return f"raised {name}{detail}" + (f" at {place}" if place else "")
    last = call_text(row["function"], site)
    if rank.died:
        return f"died {'in' if rank.inside else 'after'} {last}"
    if rank.state is State.IDLE:
        return "finished its cell, or was not given it"
    return f"called {last}" if rank.inside == "MPI_Abort" else "reached MPI_Finalize"


def _ended_at(evidence: Evidence, number: int) -> Site | None:
    """The line that raised, or that of the last call of a rank that died or aborted."""
    rank = evidence.ranks[number]
    row = rank.row
    if row["error"]:
        return Site(row["error_file"], row["error_line"]) if row["error_file"] else None
    return evidence.sites.get(row["site"]) if rank.died or rank.inside == "MPI_Abort" else None
