"""Names native frames on a thread of its own, since reading a binary may take seconds."""

import logging
import os
import queue
import threading

from mpiscope import _processes
from mpiscope._log import survive
from mpiscope.collect import sources
from mpiscope.collect.naming.libraries import library_of
from mpiscope.protocol.batch import Frame

# The frames at each of a rank's words.
Names = dict[int, tuple[Frame, ...]]


def unnamed_frame(binary: str) -> Frame:
    return Frame(None, os.path.basename(binary), None, None, library_of(binary), native=True)


class FrameNamer:
    """Answers in the order in which it was asked."""

    def __init__(self) -> None:
        self.asked = self.answered = 0
        self._questions: queue.SimpleQueue[tuple[str, dict[int, int], Names]] = queue.SimpleQueue()

    def ask(self, binary: str, offsets: dict[int, int], names: Names) -> None:
        """Will add each word of `offsets` to `names`."""
        if not self.asked:
            with _processes.signals_blocked():
                threading.Thread(target=self._answer, daemon=True).start()
        self.asked += 1
        self._questions.put((binary, offsets, names))

    def _answer(self) -> None:
        while True:
            binary, offsets, names = self._questions.get()
            found: list[tuple[Frame, ...]] = [(unnamed_frame(binary),)] * len(offsets)
            with survive(f"naming frames of {binary}", Exception, level=logging.WARNING):
                found = sources.native_frames(binary, list(offsets.values()))
            names.update(zip(offsets, found, strict=True))
            self.answered += 1
