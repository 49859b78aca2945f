"""Sends a relay's batches, with their records in them or in a file of the recording."""

import math

from mpiscope.collect.kept_sources import SourceSender
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.record_files import RecordFiles
from mpiscope.collect.relay.shared_rows import SharedRows
from mpiscope.collect.relay.uplink import Uplink
from mpiscope.protocol.batch import Batch

# A round goes on in another batch once one has this much: for the hub, and for a file.
_BATCH_BYTES, _FILE_BYTES = 1 << 23, 1 << 26
_DEFINITIONS = ("paths", "sites", "sources", "contexts", "comms", "resumed")


class BatchSender:
    """A file has the recording's numbers. So a batch may have to wait while its definitions go
    ahead, until the hub has answered them."""

    def __init__(self, uplink: Uplink, now: float) -> None:
        self._uplink = uplink
        self.files = RecordFiles(allowed=not uplink.socket.is_local)
        self._sources, self._shared = SourceSender(), SharedRows()
        self._waiting: Batch | None = None
        # The records since the last full round, and when that ended.
        self._records, self._since = 0, now

    @property
    def batch_bytes(self) -> int:
        return _FILE_BYTES if self.files.is_writing else _BATCH_BYTES

    @property
    def most_records(self) -> float:
        """How many more the hub lets it stream before the end of a full round."""
        most = self._uplink.plan.most_records
        return math.inf if most is None else max(most - self._records, 0)

    def is_ready(self) -> bool:
        """Sends the batch that waits, if it can. Says whether `send` can take another."""
        uplink = self._uplink
        self.files.take(uplink.plan.grant)
        if self._waiting is not None and uplink.acked == uplink.sent:
            batch, self._waiting = self._waiting, None
            self._send(batch)
        return self._waiting is None and uplink.has_room()

    def send(self, out: BatchBuilder, now: float) -> int:
        """Gives the number that the batch has, or will have."""
        self._sources.add_texts(out.batch)
        batch = out.finish(self._shared)
        self._records += out.records
        if batch.full:
            # A round that was asked for may follow another at once.
            rate = min(int(self._records / max(now - self._since, 0.1)), 2**31 - 1)
            batch.stream = self.files.report(self._records, rate)
            self._records, self._since = 0, now
        if self.files.will_write(batch) and self.files.lacks_numbers(batch):
            ahead = Batch(batch.now_ns, full=False)
            for name in _DEFINITIONS:
                empty = getattr(ahead, name)
                setattr(ahead, name, getattr(batch, name))
                setattr(batch, name, empty)
            self._send(ahead)
            self._waiting = batch
            return self._uplink.sent + 1
        self._send(batch)
        return self._uplink.sent

    def _send(self, batch: Batch) -> None:
        if self.files.will_write(batch) and not self.files.lacks_numbers(batch):
            self.files.write(batch)
        self.files.note_definitions(batch)
        self._uplink.send(batch)
