"""Telling the user why a run hangs, as soon as its recording shows it."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING

from mpiscope._log import log, survive
from mpiscope._wording import printable
from mpiscope.analysis.finding import Finding
from mpiscope.launch.fault_reporter import FaultReporter
from mpiscope.recording.directory import MANIFEST

if TYPE_CHECKING:
    from mpiscope.analysis.hangs.clearing import HeldRanks
    from mpiscope.recording.snapshot import Snapshot

_PERIOD_S = 0.5
_MOST_REMEMBERED = 1000


class HangReporter:
    """Calls `say` once for each hang, with `advice` on how to end it, and `on_certain` after.

    It also says when a hang has cleared by itself. While it follows a recording, it has `faults`
    look at that too.
    """

    def __init__(
        self,
        say: Callable[[str], None],
        advice: str | None = None,
        on_certain: Callable[[], None] = lambda: None,
        faults: FaultReporter | None = None,
    ) -> None:
        self._say, self._advice, self._on_certain = say, advice, on_certain
        self._faults = faults
        self._reported: dict[Hashable, None] = {}
        self._held: HeldRanks | None = None
        self._stopping = threading.Event()

    def start(self, path: Path) -> None:
        """Follows a recording on a thread of its own, until `stop`."""
        self._thread = threading.Thread(
            target=self._follow, args=(path,), name="mpiscope hang reporter", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def look_at(self, snapshot: "Snapshot") -> None:
        from mpiscope.analysis.hangs.causes import find_hangs
        from mpiscope.analysis.hangs.clearing import held_ranks
        from mpiscope.analysis.hangs.stack_tree import with_stacks

        hangs = [hang for hang in find_hangs(snapshot) if not hang.evidence.over]
        # A straggler was only called slow, so there is nothing to take back.
        if stuck := [hang for hang in hangs if hang.finding.kind != "straggler"]:
            self._held = held_ranks(snapshot, stuck)
        elif self._held is not None and self._held.were_restarted(snapshot):
            self._held = None
        elif self._held is not None and self._held.went_on(snapshot):
            self._say(f"The hang has cleared. {self._held.went_on_text}")
            self._held = None
        by_finding = {hang.finding: hang for hang in hangs}
        self.report(
            [(hang.generation, hang.finding) for hang in hangs],
            lambda finding: with_stacks(by_finding[finding]),
        )

    def report(
        self, hangs: list[tuple[int, Finding]], explain: Callable[[Finding], str] = str
    ) -> None:
        """Takes the present hangs, each with its generation."""
        from mpiscope.analysis.diagnosis import title

        for generation, finding in hangs:
            straggler = finding.kind == "straggler"
            # A loop that waits for one slow rank on every turn is reported once.
            where = finding.sites[-1:] if straggler else finding.time_ns
            key = (generation, finding.kind, finding.certain, finding.culprits, where)
            if key not in self._reported and not self._stopping.is_set():
                self._reported[key] = None
                if len(self._reported) > _MOST_REMEMBERED:
                    del self._reported[next(iter(self._reported))]
                advice = f"\n{self._advice}" if self._advice and not straggler else ""
                self._say(f"{title(finding)}. {printable(explain(finding))}{advice}")
        if any(finding.certain for _, finding in hangs):
            self._on_certain()

    def _look_for_faults(self, snapshot: "Snapshot") -> None:
        # Ranks that are being stopped one by one look as if some had crashed.
        if self._faults is not None and not snapshot.info.get("restarting"):
            with survive("looking for faults", Exception, level=logging.WARNING):
                self._faults.look_if_due(snapshot, time.monotonic())

    def _follow(self, path: Path) -> None:
        # Signals are the main thread's, and the threads of Polars inherit this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A short job ends before it has paid for these imports.
        if self._stopping.wait(2 * _PERIOD_S):
            return
        # The hub makes the recording, and on a busy machine it may start long after the job.
        while not os.path.exists(path / MANIFEST):
            if self._stopping.wait(_PERIOD_S):
                return
        from mpiscope.recording.reader import Reader

        try:
            reader, version = Reader(path), None
            while not self._stopping.wait(_PERIOD_S):
                snapshot = reader.snapshot()
                if snapshot.version != version and snapshot.live:
                    version = snapshot.version
                    self._look_for_faults(snapshot)
                    self.look_at(snapshot)
        except Exception as error:
            log.warning("Failed while looking for hangs", exc_info=True)
            self._say(f"Hangs are no longer watched for: {printable(str(error))}")
