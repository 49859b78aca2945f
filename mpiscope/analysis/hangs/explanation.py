"""The phrases that the explanations of several kinds of hang share."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

from mpiscope._wording import capitalized, ranks_text
from mpiscope.analysis.finding import Site, call_text
from mpiscope.analysis.hangs.evidence import FRESH_NS, Evidence, Rank
from mpiscope.analysis.query.names import comm_name
from mpiscope.recording import Row

# How many ranks, or groups of them, an explanation describes one by one.
MOST_CLAUSES = 4


def current_samples(rank: Rank) -> list[Row]:
    """The rank's own Python threads, the busiest first, if the agent has seen them lately."""
    fresh = [row for row in rank.samples if rank.seen_ns - row["time_ns"] < FRESH_NS]
    ours = [row for row in fresh if row["kind"] == "python" and row["stack"]]
    return sorted(ours, key=lambda row: (row["parked"], row["asleep"], row["tid"]))


def grouped(ranks: Iterable[int], describe: Callable[[int], str]) -> list[tuple[str, list[int]]]:
    """Each distinct description, with the ranks that it fits."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[describe(rank)].append(rank)
    return list(groups.items())


def have_waited(evidence: Evidence, ranks: Collection[int], waited_ns: int | None = None) -> str:
    """As in "Ranks 0 and 1 have waited 3 s". The time defaults to the least among them."""
    if waited_ns is None:
        waited_ns = min(evidence.ranks[number].longest_wait.waited_ns for number in ranks)
    have = "had" if evidence.over else "has" if len(ranks) == 1 else "have"
    time = f"{waited_ns // 10**9:,} s" if waited_ns >= 10**9 else "briefly"
    return f"{capitalized(ranks_text(ranks))} {have} waited {time}"


def ranks_are(evidence: Evidence, ranks: Collection[int], what: str) -> str:
    """A sentence such as "Ranks 0 and 1 are queued behind.", in the past tense after the job."""
    return f"{capitalized(_are(evidence, ranks, what))}."


def _are(evidence: Evidence, ranks: Collection[int], what: str) -> str:
    one, many = ("was", "were") if evidence.over else ("is", "are")
    return f"{ranks_text(ranks)} {one if len(ranks) == 1 else many} {what}"


def who_waits_where(evidence: Evidence, waiters: Collection[int]) -> str:
    texts: dict[Hashable, str] = {}

    def where(number: int) -> str:
        wait = evidence.ranks[number].longest_wait
        if (key := wait.place) not in texts:
            doing = "polling with" if wait.polling else "in"
            texts[key] = f"{doing} {call_text(wait.function, wait.site)}"
        return texts[key]

    groups = grouped(sorted(waiters), where)
    text = [f"{have_waited(evidence, ranks)} {place}." for place, ranks in groups[:MOST_CLAUSES]]
    if rest := [number for _, ranks in groups[MOST_CLAUSES:] for number in ranks]:
        text.append(ranks_are(evidence, rest, "waiting elsewhere"))
    return " ".join(text)


def suspicion(evidence: Evidence, doubts: Mapping[int, str]) -> str:
    groups = grouped(sorted(doubts), doubts.__getitem__)[:MOST_CLAUSES]
    why = "; ".join(_are(evidence, ranks, reason) for reason, ranks in groups)
    return "This is a suspicion: " + (why or "another rank's next call may clear it") + "."


def waiting_sites(evidence: Evidence, ranks: Iterable[int]) -> list[Site | None]:
    """Each once, in the order of the ranks."""
    sites = (wait.site for number in sorted(ranks) for wait in evidence.ranks[number].waits)
    return list({site and site.number: site for site in sites}.values())


def comm_text(evidence: Evidence, comm: int | None) -> str:
    return comm_name(comm, None if comm is None else evidence.comms.get(comm))
