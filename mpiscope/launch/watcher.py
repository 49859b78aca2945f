"""Following a recording from the process that started it, to say at once why the run hangs."""

import signal
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

from mpiscope._wording import printable
from mpiscope.analysis.finding import Finding

_PERIOD_S = 0.5
_MOST_REMEMBERED = 1000


class Watcher:
    """Calls `say` on its own thread with each new hang, then `on_certain` if it is certain."""

    def __init__(
        self,
        path: Path,
        say: Callable[[str], None],
        way_out: str | None = None,
        on_certain: Callable[[], None] = lambda: None,
    ) -> None:
        self._path = path
        self._say = say
        self._way_out = way_out
        self._on_certain = on_certain
        self._told: dict[Hashable, None] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mpiscope watcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _watch(self) -> None:
        # Signals are the main thread's, and the threads of Polars inherit this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        # A short job ends before it has paid for these imports.
        if self._closing.wait(2 * _PERIOD_S):
            return
        from mpiscope.analysis.hangs.causes import find_hangs
        from mpiscope.recording.reader import Reader

        try:
            reader, version = Reader(self._path), None
            while not self._closing.wait(_PERIOD_S):
                snapshot = reader.snapshot()
                if snapshot.version != version and snapshot.live:
                    version = snapshot.version
                    hangs = [hang for hang in find_hangs(snapshot) if not hang.evidence.over]
                    for hang in hangs:
                        self._tell(hang.generation, hang.finding)
                    if any(hang.finding.certain for hang in hangs):
                        self._on_certain()
        except Exception as error:
            self._say(f"Hangs are no longer watched for: {error}")

    def _tell(self, generation: int, finding: Finding) -> None:
        from mpiscope.analysis.diagnosis import title

        # A loop that waits for one slow rank on every turn is told of once.
        where = finding.sites[-1:] if finding.kind == "straggler" else finding.time_ns
        key = (generation, finding.kind, finding.certain, finding.culprits, where)
        if key not in self._told and not self._closing.is_set():
            self._told[key] = None
            if len(self._told) > _MOST_REMEMBERED:
                del self._told[next(iter(self._told))]
            advice = f"\n{self._way_out}" if self._way_out and finding.kind != "straggler" else ""
            self._say(f"{title(finding)}. {printable(finding.message)}{advice}")
