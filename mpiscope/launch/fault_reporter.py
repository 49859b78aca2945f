"""Telling the user what is wrong with a run, once for each fault, as soon as it shows."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpiscope._wording import printable
from mpiscope.protocol.hang_reports import FaultText

if TYPE_CHECKING:
    from mpiscope.recording.snapshot import Snapshot

# These change all the time in a job that runs.
_GROWING_TABLES = ("signature_uses", "objects", "window_reaches", "traffic", "records")
# How long to wait after a look, as a multiple of the time that it took: once a rank has done
# something new, and while the job only goes on as before.
_WAIT_IF_NEW, _WAIT_IF_STEADY = 10, 100
_LONGEST_WAIT_S = 30


def fault_texts(snapshot: "Snapshot") -> list[FaultText]:
    """The errors and the warnings."""
    from mpiscope.analysis.checks.rules import find_faults
    from mpiscope.analysis.diagnosis import title
    from mpiscope.analysis.query.selection import newest_generation

    return [
        FaultText(
            newest_generation(snapshot),
            each.kind,
            frozenset(map(repr, each.sites)),
            f"{title(each)}. {printable(each.message)}",
            each.severity == "error",
        )
        for each in find_faults(snapshot)
        if each.severity != "advice"
    ]


def _is_same(earlier: FaultText, later: FaultText) -> bool:
    facts = {(each.generation, each.kind, each.is_error) for each in (earlier, later)}
    has_grown = earlier.lines <= later.lines if earlier.lines else not later.lines
    return len(facts) == 1 and has_grown


class FaultReporter:
    """Calls `say` once for each fault. Any thread may use it."""

    def __init__(self, say: Callable[[FaultText], None]) -> None:
        self._say = say
        self._lock = threading.Lock()
        self._said: list[FaultText] = []
        self._seen: tuple[object, object] = None, None
        self._looked_s = self._cost_s = 0.0

    def report(self, faults: list[FaultText]) -> None:
        with self._lock:
            new = [each for each in faults if not any(_is_same(old, each) for old in self._said)]
            self._said += new
            for each in new:
                self._say(each)

    def look_if_due(self, snapshot: "Snapshot", now_s: float) -> None:
        """For one thread, which follows the recording."""
        from mpiscope.analysis.checks.rules import fault_chunks

        chunks, states = snapshot.manifest.tables, set(snapshot.table("ranks")["state"])
        faults = fault_chunks(snapshot)
        # Some faults are said only after a while, in case they turn out to be a hang.
        age = None if states <= {"idle", "failed", "finished"} else snapshot.now_ns // (2 * 10**9)
        growing = [age, *(chunks.get(name) for name in _GROWING_TABLES)]
        factor = _WAIT_IF_NEW if faults != self._seen[0] else _WAIT_IF_STEADY
        is_due = now_s >= self._looked_s + min(factor * self._cost_s, _LONGEST_WAIT_S)
        if is_due and (faults, growing) != self._seen:
            is_first, began_s = self._seen[0] is None, time.perf_counter()
            self._seen, self._looked_s = (faults, growing), now_s
            self.report(fault_texts(snapshot))
            # The first look pays for the imports.
            self._cost_s = 0.0 if is_first else time.perf_counter() - began_s
