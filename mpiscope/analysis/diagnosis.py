"""All the findings about a run: its hangs, and then advice."""

from dataclasses import dataclass

from mpiscope.analysis.advice.cores import oversubscription
from mpiscope.analysis.advice.imbalance import imbalance
from mpiscope.analysis.advice.memory_growth import memory_growth
from mpiscope.analysis.advice.nonlocal_calls import nonlocal_calls
from mpiscope.analysis.advice.pickling import pickled_hot_paths
from mpiscope.analysis.advice.requests import leaked_requests, truncated_receives
from mpiscope.analysis.callers import with_paths
from mpiscope.analysis.cell_code import with_code
from mpiscope.analysis.file_folders import with_folders
from mpiscope.analysis.finding import Finding
from mpiscope.analysis.hangs.causes import HANGS, Hang, find_hangs
from mpiscope.analysis.query import incomplete
from mpiscope.recording.snapshot import Snapshot

# Each takes a snapshot and gives its findings, which are shown in this order.
_ADVICE = (
    truncated_receives,
    leaked_requests,
    memory_growth,
    nonlocal_calls,
    oversubscription,
    imbalance,
    pickled_hot_paths,
)


@dataclass(frozen=True)
class Diagnosis:
    hangs: list[Hang]
    advice: list[Finding]
    gaps: tuple[str, ...]

    @property
    def findings(self) -> list[Finding]:
        return [*(hang.finding for hang in self.hangs), *self.advice]


def diagnose(snapshot: Snapshot) -> Diagnosis:
    hangs = find_hangs(snapshot)
    advice = [
        with_code(snapshot, with_folders(snapshot, with_paths(snapshot, finding)))
        for rule in _ADVICE
        for finding in rule(snapshot)
    ]
    return Diagnosis(hangs, advice, incomplete.damaged(snapshot))


def title(finding: Finding) -> str:
    """A heading for a finding, which says if it is only a suspicion."""
    words = finding.kind.replace("_", " ")
    suspected = finding.kind in HANGS and finding.kind != "straggler" and not finding.certain
    return f"Suspected {words}" if suspected else words.capitalize()
