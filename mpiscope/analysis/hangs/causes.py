"""Running the hang rules, and deciding whether what they find is certain."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import polars as pl

from mpiscope.analysis.cell_code import with_code
from mpiscope.analysis.file_folders import with_folders
from mpiscope.analysis.finding import Finding, Severity, known_paths, known_sites, paths_of
from mpiscope.analysis.hangs import explanation, graph
from mpiscope.analysis.hangs.dependencies import Dependency
from mpiscope.analysis.hangs.evidence import Evidence, may_hang
from mpiscope.analysis.hangs.rules import (
    collective_mismatch,
    deadlock,
    missing_rank,
    straggler,
    unmatched_message,
)
from mpiscope.analysis.hangs.wait_for import Cause, WaitForAnalysis
from mpiscope.recording.snapshot import Snapshot

# Each kind of hang and its rule, the most specific first.
HANGS: dict[str, Callable[[WaitForAnalysis], Iterable[Cause]]] = {
    "collective_mismatch": collective_mismatch.find,
    "unmatched_message": unmatched_message.find,
    "missing_rank": missing_rank.find,
    "deadlock": deadlock.find,
    "straggler": straggler.find,
}

_DEFAULT_HANG_AFTER_S = 3.0
_MANY_RANKS = 256
_REUSED_NS = 10_000_000_000


@dataclass(frozen=True)
class Hang:
    """A finding, with its part of the wait-for graph."""

    finding: Finding
    generation: int
    # For each rank that is held up, whom it waits for.
    dependencies: dict[int, list[Dependency]]
    evidence: Evidence


def hang_after_ns(snapshot: Snapshot) -> int:
    """How long a rank must have waited for that to be a hang."""
    return int(snapshot.info.get("hang_after_s", _DEFAULT_HANG_AFTER_S) * 1e9)


def find_hangs(snapshot: Snapshot) -> list[Hang]:
    """Why ranks of the newest generation have waited for `hang_after_ns` or longer."""
    if not may_hang(snapshot, hang_after_ns(snapshot)):
        return []
    cache = snapshot.reader_state(_Cache)
    result = cache.last
    if result is None or not result.holds_for(snapshot):
        hangs = list(_apply_rules(WaitForAnalysis(snapshot, hang_after_ns(snapshot))))
        hangs = [
            replace(hang, finding=with_code(snapshot, with_folders(snapshot, hang.finding)))
            for hang in hangs
        ]
        result = cache.last = _Result(hangs, snapshot.version, snapshot.now_ns, _progress(snapshot))
    return result.hangs


def _apply_rules(analysis: WaitForAnalysis) -> Iterator[Hang]:
    for kind, rule in HANGS.items():
        hangs = (_conclude(analysis, kind, cause) for cause in rule(analysis))
        yield from sorted(hangs, key=lambda hang: hang.finding.ranks)


def _conclude(analysis: WaitForAnalysis, kind: str, cause: Cause) -> Hang:
    """Add the ranks that are queued behind, and why it is only a suspicion if it is one."""
    evidence, waiters = analysis.evidence, set(cause.waiters)
    held, certain, message = cause.delayed, False, cause.text
    if held is None:
        behind = analysis.unmet.keys() - waiters
        if behind:
            behind = graph.reach(analysis.edges, waiters, backwards=True) - waiters
        held = {rank: analysis.unmet.get(rank, []) for rank in waiters | behind}
        certain = _is_proven(analysis, cause)
        if behind:
            message += f" {explanation.ranks_are(evidence, behind, 'queued behind')}"
        if not certain:
            involved = graph.reach(analysis.edges, waiters).union(waiters, cause.others)
            message += f" {explanation.suspicion(evidence, analysis.proof.doubts_about(involved))}"
    began_ns = min(wait.since_ns for rank in waiters for wait in evidence.ranks[rank].waits)
    ranks, culprits = tuple(sorted(held)), tuple(sorted(cause.culprits))
    sites, paths = known_sites(cause.sites), known_paths(paths_of(cause.sites))
    severity: Severity = "error" if certain else "warning"
    finding = Finding(kind, certain, ranks, culprits, sites, began_ns, message, severity, paths)
    return Hang(finding, evidence.generation, held, evidence)


def _is_proven(analysis: WaitForAnalysis, cause: Cause) -> bool:
    """Whether the culprits are halted, and so are ranks that wait for them."""
    halted = analysis.proof.halted
    proven = {rank: analysis.unmet[rank] for rank in halted.intersection(cause.waiters)}
    blamed = {*proven, *cause.others}
    if not blamed.issuperset(cause.culprits):
        blamed |= graph.reach(graph.edges_of(proven), proven)
    return bool(proven) and halted.issuperset(cause.others) and halted & blamed >= {*cause.culprits}


def _progress(snapshot: Snapshot) -> tuple[object, ...]:
    """A value that changes whenever a rank moves or ends."""
    threads = snapshot.table("threads").select("generation", "rank", "progress", "start_ns")
    return (
        snapshot.live,
        snapshot.table("ranks")["state"].to_list(),
        *map(pl.Series.to_list, threads),
    )


@dataclass(frozen=True)
class _Result:
    hangs: list[Hang]
    version: int
    now_ns: int
    progress: tuple[object, ...]

    def holds_for(self, snapshot: Snapshot) -> bool:
        """Analyzing thousands of ranks takes longer than a refresh may, so a certain result is
        reused for a while if nothing has moved. Only the waiting time that it states gets old."""
        return snapshot.version == self.version or (
            0 <= snapshot.now_ns - self.now_ns < _REUSED_NS
            and sum(len(hang.finding.ranks) for hang in self.hangs) > _MANY_RANKS
            and all(hang.finding.certain for hang in self.hangs)
            and _progress(snapshot) == self.progress
        )


class _Cache:
    """A reader's last result, which the banner and the Diagnosis view both ask for."""

    last: _Result | None = None
