"""Others have long waited for a rank that is still at work."""

import re
from collections.abc import Iterator

from mpiscope._wording import place_text
from mpiscope.analysis.finding import Site, call_text, site_of
from mpiscope.analysis.hangs import explanation, graph
from mpiscope.analysis.hangs.evidence import Evidence, Rank
from mpiscope.analysis.hangs.explanation import MOST_CLAUSES, current_samples, grouped
from mpiscope.analysis.hangs.wait_for import Cause, WaitForAnalysis

_FRAME = re.compile(r"^  (\S.*), line (\d+), in ", re.MULTILINE)


def find(analysis: WaitForAnalysis) -> Iterator[Cause]:
    stuck = analysis.graph.stuck
    waiting = {rank: analysis.graph.blamed(rank) for rank in analysis.graph.waits.keys() - stuck}
    # Of those that a wait could be ended by, only ranks that can still move count.
    waiting = graph.narrowed(waiting, lambda ranks: ranks - stuck)
    edges = graph.edges_of(waiting)
    for ranks in graph.connected_ranks(edges):
        overdue = [rank for rank in ranks if waiting.get(rank) and analysis.waited_long([rank])]
        culprits = {
            rank
            for rank in graph.reach(edges, overdue)
            if rank in analysis.ranks
            and not waiting.get(rank)
            and analysis.ranks[rank].row["state"] != "unreachable"
        }
        if culprits:
            held = graph.reach(edges, culprits, backwards=True) - culprits
            text, sites = _explain(analysis.evidence, held, sorted(culprits))
            yield Cause(held, culprits, text, sites, delayed={n: waiting[n] for n in held})


def _explain(evidence: Evidence, held: set[int], slow: list[int]) -> tuple[str, list[Site | None]]:
    text = explanation.who_waits_where(evidence, held)
    doings = {number: _doing(evidence, evidence.ranks[number]) for number in slow}
    for doing, ranks in grouped(slow, lambda number: doings[number][0])[:MOST_CLAUSES]:
        text += f" {explanation.ranks_are(evidence, ranks, doing)}"
    if not evidence.over:
        text += " This may just be slow, and clears when the matching call is made."
    samples = [row for n in slow for row in current_samples(evidence.ranks[n])[:1]]
    sites = [*map(site_of, samples), *(site for _, site in doings.values())]
    if samples:
        text += f"\nPython stack of rank {samples[0]['rank']}:\n{samples[0]['stack']}"
        sites += [Site(file, int(line)) for file, line in _FRAME.findall(samples[0]["stack"])]
    return text, [*sites, *explanation.waiting_sites(evidence, held)]


def _doing(evidence: Evidence, rank: Rank) -> tuple[str, Site | None]:
    """In words, with the line that they name."""
    last_site = evidence.sites.get(rank.row["site"])
    last = call_text(rank.row["function"], last_site)
    if rank.row["state"] == "starting":
        return "still starting", None
    if rank.waits:
        return f"still in {last}, which is not waiting for any rank", last_site
    samples = current_samples(rank)
    if site := next(filter(None, map(site_of, samples)), None):
        return f"still computing ({place_text(*site)})", site
    for thread in rank.stacks:
        frames = evidence.frames(thread["path"])[::-1]
        if own := next((f for f in frames if f.library is None and f.file and f.line), None):
            return f"still computing ({place_text(own.file, own.line)})", site_of(own._asdict())
    why = ", with no recent stack, as when a rank holds the GIL or gets no CPU time"
    unseen = rank.samples and not samples and not rank.stacks
    return f"still computing after {last}{why if unseen else ''}", last_site
