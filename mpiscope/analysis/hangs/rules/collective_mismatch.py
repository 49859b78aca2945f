"""Ranks entered different collectives, or gave different roots."""

from collections.abc import Collection, Iterator, Sequence

from mpiscope._wording import capitalized, listing, place_text, ranks_text
from mpiscope.analysis.callers import parting_lines
from mpiscope.analysis.finding import Site, call_name, call_text
from mpiscope.analysis.hangs import explanation
from mpiscope.analysis.hangs.collectives import CallGroup, Divergence, Mismatch
from mpiscope.analysis.hangs.evidence import Evidence
from mpiscope.analysis.hangs.explanation import MOST_CLAUSES
from mpiscope.analysis.hangs.wait_for import Cause, WaitForAnalysis

# A sentence, and the lines that it names. Those of the smallest group come first.
Sentence = tuple[str, Sequence[Site | None]]


def find(analysis: WaitForAnalysis) -> Iterator[Cause]:
    for mismatch, blocked in analysis.mismatches:
        if analysis.waited_long(blocked):
            yield _cause(analysis.evidence, mismatch, blocked, mismatch.ranks)
    for mismatch, cycle in analysis.reduction_mismatches:
        yield _cause(analysis.evidence, mismatch, mismatch.ranks & analysis.unmet.keys(), cycle)


def _cause(
    evidence: Evidence, mismatch: Mismatch, blocked: Collection[int], rests_on: Collection[int]
) -> Cause:
    waiting = explanation.who_waits_where(evidence, blocked)
    sentences: list[Sentence] = [(waiting, explanation.waiting_sites(evidence, blocked))]
    sentences.append(_disagreement(evidence, mismatch))
    earlier = mismatch.divergence
    if earlier is not None and earlier.is_shift:
        sentences.append(_parted_earlier(earlier))
    else:
        sentences.append(_parting(mismatch.groups))
    # The last of these has the line to look at first.
    sites = [site for _, named in reversed(sentences) for site in named]
    if earlier is not None and not earlier.is_shift:
        sentences.append(_parted_earlier(earlier))
        sites += sentences[-1][1]
    text = " ".join(text for text, _ in sentences if text)
    return Cause(blocked, mismatch.odd_ones, text, sites, others=rests_on)


def _disagreement(evidence: Evidence, mismatch: Mismatch) -> Sentence:
    groups = mismatch.groups
    one_function = mismatch.ordinal is not None and len({group.function for group in groups}) == 1
    # A method may call several collectives, and ranks that are out of step be in different ones.
    one_name = len({call_name(group.function, group.site) for group in groups}) == 1
    sites = [group.site and group.site.called_from(None) for group in groups]
    calls = [
        f"{ranks_text(group.ranks)} called {call_text(group.function, site)}"
        + (
            f" with rank {group.root} as root"
            if one_function
            else f" for its {group.function}" * one_name
        )
        for group, site in zip(groups[:MOST_CLAUSES], sites, strict=False)
    ]
    which = (
        "its next collective"
        if mismatch.ordinal is None
        else f"its collective number {mismatch.ordinal}"
    )
    text = (
        f"The ranks of {explanation.comm_text(evidence, mismatch.comm)} disagree on "
        f"{'the root of ' if one_function else ''}{which}: {listing(calls, 'but')}."
    )
    if mismatch.odd_ones != mismatch.ranks:
        odd = "is the odd one out" if len(mismatch.odd_ones) == 1 else "are the odd ones out"
        text += f" {capitalized(ranks_text(mismatch.odd_ones))} {odd}."
    return text, sites[::-1]


def _parting(groups: Sequence[CallGroup]) -> Sentence:
    """Nothing, if the paths part only at the calls themselves."""
    groups = groups[:MOST_CLAUSES][::-1]
    sites = [group.site for group in groups]
    lines = parting_lines(sites)
    if list(lines) == sites:
        return "", []
    places = [
        f"{ranks_text(group.ranks)} came from {place_text(*line)}"
        for group, line in zip(groups, lines, strict=True)
        if line
    ]
    return f"Their paths part further out: {listing(places, 'but')}.", lines


def _parted_earlier(earlier: Divergence) -> Sentence:
    groups = earlier.groups[:MOST_CLAUSES]
    lines = parting_lines([group.site for group in groups])
    sites = [g.site and g.site.called_from(line) for g, line in zip(groups, lines, strict=True)]
    places = [
        f"{ranks_text(group.ranks)} in {call_text(group.function, site)}"
        for group, site in zip(groups, sites, strict=True)
    ]
    when = "an earlier one" if earlier.ordinal is None else f"number {earlier.ordinal}"
    return f"Their lines had already parted at {when}: {listing(places)}.", [*lines[::-1], *sites]
