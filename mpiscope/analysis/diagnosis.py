"""Everything that a snapshot gives reason to say about a run."""

from dataclasses import dataclass

from mpiscope.analysis import loss
from mpiscope.analysis.advice import advise
from mpiscope.analysis.finding import Finding
from mpiscope.analysis.hangs.causes import Hang, find_hangs
from mpiscope.recording.reader import Snapshot


@dataclass(frozen=True)
class Diagnosis:
    hangs: list[Hang]
    advice: list[Finding]
    gaps: tuple[str, ...]

    @property
    def findings(self) -> list[Finding]:
        return [*(hang.finding for hang in self.hangs), *self.advice]


def diagnose(snapshot: Snapshot) -> Diagnosis:
    hangs, advice = find_hangs(snapshot), advise(snapshot)
    return Diagnosis(hangs, advice, loss.damaged(snapshot))
