"""Chooses the texts for the table `sources`: each once, and within limits of size.

A relay does this for the ranks of its node, and the hub again for all relays.
"""

import hashlib

from mpiscope.collect.naming import texts
from mpiscope.protocol.batch import Batch, Frame, SiteDefinition
from mpiscope.recording.schema import MOST_BYTES_A_SOURCE, MOST_BYTES_OF_SOURCES


class KeptSources:
    def __init__(self) -> None:
        self._digests: set[tuple[str, bytes]] = set()
        self._bytes = 0

    def admit(self, file: str, text: str) -> bool:
        """Whether the text is new and fits. It then counts as kept."""
        data = text.encode()
        key = file, hashlib.sha256(data).digest()
        room = min(MOST_BYTES_A_SOURCE, MOST_BYTES_OF_SOURCES - self._bytes)
        if key in self._digests or len(data) > room:
            return False
        self._digests.add(key)
        self._bytes += len(data)
        return True


class SourceSender:
    def __init__(self) -> None:
        self._kept = KeptSources()
        self._tried: set[tuple[str, texts.Text]] = set()

    def add_texts(self, batch: Batch) -> None:
        """Adds the texts of the user's own files and cells that the batch is the first to quote."""
        places: list[Frame | SiteDefinition] = [*(each.frame for each in batch.paths), *batch.sites]
        for place in places:
            for text in texts.own_texts(file := place.file or ""):
                if (file, text) not in self._tried and text.line(place.line) == place.code:
                    self._tried.add((file, text))
                    if self._kept.admit(file, whole := "\n".join(text.lines)):
                        batch.sources.append((file, whole))
