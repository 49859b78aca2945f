"""All the findings about a run: its hangs, its faults, and then advice."""

from dataclasses import dataclass

from mpiscope.analysis.advice.cores import oversubscription
from mpiscope.analysis.advice.imbalance import imbalance
from mpiscope.analysis.advice.memory_growth import memory_growth
from mpiscope.analysis.advice.nonlocal_calls import nonlocal_calls
from mpiscope.analysis.advice.pickling import pickled_hot_paths
from mpiscope.analysis.callers import with_paths
from mpiscope.analysis.cell_code import with_code
from mpiscope.analysis.checks.faults import unchecked
from mpiscope.analysis.checks.rules import find_faults
from mpiscope.analysis.file_folders import with_folders
from mpiscope.analysis.finding import Finding, kind_text
from mpiscope.analysis.hangs.causes import HANGS, Hang, find_hangs
from mpiscope.analysis.query import incomplete
from mpiscope.recording.snapshot import Snapshot

# Each takes a snapshot and gives its findings, which are shown in this order.
_ADVICE = (
    memory_growth,
    nonlocal_calls,
    oversubscription,
    imbalance,
    pickled_hot_paths,
)


@dataclass(frozen=True)
class Diagnosis:
    hangs: list[Hang]
    faults: list[Finding]
    advice: list[Finding]
    gaps: tuple[str, ...]

    @property
    def findings(self) -> list[Finding]:
        return [*(hang.finding for hang in self.hangs), *self.faults, *self.advice]


def diagnose(snapshot: Snapshot) -> Diagnosis:
    hangs = find_hangs(snapshot)
    advice = [
        with_code(snapshot, with_folders(snapshot, with_paths(snapshot, finding)))
        for rule in _ADVICE
        for finding in rule(snapshot)
    ]
    faults = find_faults(snapshot)
    return Diagnosis(hangs, faults, advice, (*unchecked(snapshot), *incomplete.damaged(snapshot)))


def title(finding: Finding) -> str:
    """A heading for a finding, which says if it is only a suspicion."""
    words = kind_text(finding.kind)
    suspected = finding.kind in HANGS and finding.kind != "straggler" and not finding.certain
    return f"Suspected {words.lower()}" if suspected else words
