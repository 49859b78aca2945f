"""Ranks entered different collectives, or gave different roots."""

from collections.abc import Iterator

from mpiscope._wording import capitalized, listing, ranks_text
from mpiscope.analysis.finding import call_text
from mpiscope.analysis.hangs import explanation
from mpiscope.analysis.hangs.collectives import Mismatch
from mpiscope.analysis.hangs.evidence import Evidence
from mpiscope.analysis.hangs.explanation import MOST_CLAUSES
from mpiscope.analysis.hangs.wait_for import Cause, WaitForAnalysis


def find(analysis: WaitForAnalysis) -> Iterator[Cause]:
    evidence = analysis.evidence
    for mismatch, blocked in analysis.mismatches:
        if analysis.waited_long(blocked):
            text = (
                f"{explanation.who_waits_where(evidence, blocked)} {_explain(evidence, mismatch)}"
            )
            sites = [group.site for group in reversed(mismatch.groups)]
            sites += explanation.waiting_sites(evidence, blocked)
            yield Cause(blocked, mismatch.odd_ones, text, sites, others=mismatch.ranks)


def _explain(evidence: Evidence, mismatch: Mismatch) -> str:
    one_function = len({group.function for group in mismatch.groups}) == 1
    calls = [
        f"{ranks_text(group.ranks)} called {call_text(group.function, group.site)}"
        + (f" with rank {group.root} as root" if one_function else "")
        for group in mismatch.groups[:MOST_CLAUSES]
    ]
    text = (
        f"The ranks of {explanation.comm_text(evidence, mismatch.comm)} disagree on "
        f"{'the root of ' if one_function else ''}its collective number {mismatch.ordinal}: "
        f"{listing(calls, 'but')}."
    )
    if mismatch.odd_ones != mismatch.ranks:
        odd = "is the odd one out" if len(mismatch.odd_ones) == 1 else "are the odd ones out"
        text += f" {capitalized(ranks_text(mismatch.odd_ones))} {odd}."
    if (ordinal := mismatch.diverged_ordinal) is not None:
        places = [
            f"{ranks_text(group.ranks)} in {call_text(group.function, group.site)}"
            for group in mismatch.diverged_groups[:MOST_CLAUSES]
        ]
        text += f" Their lines had already parted at number {ordinal}: {listing(places)}."
    return text
