"""Turns what was copied from a segment into columns of the recording's tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.areas import AreaReader, unwrap
from mpiscope.collect.relay.batch_builder import Columns
from mpiscope.collect.relay.notes import NoteReader
from mpiscope.collect.relay.segment import Array
from mpiscope.probe import layout
from mpiscope.protocol.batch import NO_TIME
from mpiscope.recording import Row
from mpiscope.recording.codes import Flag

_MANY_RECORDS, _RECORDS_A_ROW = 1024, 64


def _select(columns: Columns, rows: Array) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _varying_bits(records: Array) -> Any:
    """A record with each bit set that is not the same in them all. With few, simply every bit."""
    words = records.view(np.uint64)
    if len(records) < _MANY_RECORDS:
        return np.full(records.itemsize, 0xFF, np.uint8).view(records.dtype)[0]
    # Wide rows, or NumPy would spend its time on the outer loop. The last overlaps the others.
    width = _RECORDS_A_ROW * records.itemsize // words.itemsize
    rows, last = words[: len(words) // width * width].reshape(-1, width), words[-width:]
    some, every = (
        join.reduce(join(join.reduce(rows), last).reshape(_RECORDS_A_ROW, -1))
        for join in (np.bitwise_or, np.bitwise_and)
    )
    return (some ^ every).view(records.dtype)[0]


def _fields(rows: Array, varying: Any = None) -> Columns:
    """Each field by its own name. One that does not vary has a single value."""
    fields: Columns = {}
    for name in rows.dtype.names or ():
        if rows.dtype[name].names:
            fields |= _fields(rows[name], None if varying is None else varying[name])
        else:
            fields[name] = rows[name] if varying is None or varying[name] else rows[name][:1]
    return fields


@dataclass(frozen=True)
class Converter:
    """For one reading of one rank. `requests` is above the number of every request in it."""

    identity: Row
    notes: NoteReader
    clock: Clock
    requests: int

    def _identity_columns(self, count: int, **more: int) -> Columns:
        return {
            name: np.full(count, value, np.int32) for name, value in (self.identity | more).items()
        }

    def _key_columns(self, keys: Array) -> Columns:
        return {
            "function": keys.astype(np.uint16),
            "site": self.notes.sites.many(keys >> 32),
            "context": self.notes.contexts.many((keys >> 16) & 0xFFFF),
        }

    def _operations(self, operations: Columns) -> Columns:
        request = np.ascontiguousarray(operations["request"])
        return {
            "op": operations["op"].astype(np.uint8),
            "flags": operations["flags"],
            "comm": self.notes.comms.many(operations["comm"]),
            "peer": self.notes.peers.many(operations["peer"]),
            "tag": operations["tag"],
            "ordinal": operations["ordinal"],
            "request": np.where(request != 0, unwrap(request, self.requests), 0),
        }

    def _times(self, ticks: Array) -> Array:
        return np.where(ticks != 0, self.clock.times_ns(ticks), NO_TIME)

    def records(self, records: Array, thread: int, slot_keys: Array, streamed: int) -> Columns:
        """Most columns of a fast stream have one value. Those are views that repeat it."""
        fields = _fields(records, _varying_bits(records))
        slots = np.ascontiguousarray(fields["slot"])
        is_poll = fields["flags"] & Flag.POLL.value != 0
        capacity_bytes, outside_ns = fields["detail"].view(np.int64), np.zeros(1, np.int64)
        if is_poll.any():
            outside_ns = self.clock.durations_ns(fields["detail"] * is_poll)
            capacity_bytes = capacity_bytes * ~is_poll
        columns = {
            **self._identity_columns(1, thread=thread),
            "seq": unwrap(fields["seq"], streamed),
            **{
                name: column.take(slots, mode="clip")
                for name, column in self._key_columns(slot_keys).items()
            },
            "start_ns": self.clock.times_ns(records["start"]),
            "end_ns": self.clock.times_ns(records["end"]),
            "repeats": fields["repeats"],
            **self._operations(fields),
            "sent_bytes": fields["sent_bytes"].view(np.int64),
            "received_bytes": fields["received_bytes"].view(np.int64),
            "capacity_bytes": capacity_bytes,
            "outside_ns": outside_ns,
            "error": fields["error"],
        }
        return {
            name: column if len(column) == len(records) else np.broadcast_to(column, len(records))
            for name, column in columns.items()
        }

    def increments(
        self, before: Array, after: Array, area: AreaReader, span_ns: tuple[int, int]
    ) -> tuple[Columns, Columns]:
        """Rows of totals and of traffic. `span_ns` runs from the last full reading to this one."""
        clock, keys = self.clock, after["key"]
        timed = after["last_start"] != 0
        first = before["last_start"] == 0
        last_ns = np.where(timed, clock.times_ns(after["last_start"]), span_ns[1])
        after_ns = np.where(timed & ~first, clock.times_ns(before["last_start"]), span_ns[0])
        # A first call ended after the last reading, or was the one that showed as in flight then:
        # MPI may have returned from that long before the recorder got to count it.
        longest_ns = clock.durations_ns(after["max_ticks"])
        earliest_ns = np.minimum(after_ns - longest_ns, last_ns)
        if area.uncounted_ticks:
            earliest_ns = np.minimum(earliest_ns, clock.time_ns(area.uncounted_ticks))
        after_ns[timed & first] = earliest_ns[timed & first] - 1

        def rise(field: str) -> Array:
            return (after[field] - before[field]).astype(np.int64)  # type: ignore[no-any-return]

        key_columns = self._key_columns(keys)
        common = self._identity_columns(len(keys), thread=area.number) | {
            "context": key_columns["context"],
            "after_ns": after_ns,
            "last_ns": last_ns,
        }
        total_ns = clock.durations_ns(after["ticks"]) - clock.durations_ns(before["ticks"])
        totals = (
            common
            | key_columns
            | {
                "calls": rise("calls"),
                "total_ns": np.where(timed, total_ns, NO_TIME),
                "max_ns": np.where(timed & (first | (rise("max_ticks") > 0)), longest_ns, NO_TIME),
                "sent_bytes": rise("sent_bytes"),
                "received_bytes": rise("received_bytes"),
            }
        )
        traffic = common | {
            "peer": self.notes.peers.many((keys >> 32).astype(np.int32) - 1),
            "size_class": keys.astype(np.uint8),
            "messages": rise("calls"),
            "bytes": rise("sent_bytes"),
        }
        is_traffic = key_columns["function"] >= layout.TRAFFIC
        return _select(totals, ~is_traffic), _select(traffic, is_traffic)

    def pending(self, pending: Array, call_starts: Array) -> Columns:
        """`call_starts` has the start of each area's present call, after a 0 for no area."""
        waiter = pending["waiter"].astype(np.int32)
        # A blocking receive is posted by the call that waits for it.
        posted = np.where(
            pending["posted"] != 0, pending["posted"], call_starts.take(waiter, mode="clip")
        )
        key_columns = self._key_columns(pending["key"])
        return {
            **self._identity_columns(len(pending)),
            "function": key_columns["function"],
            "site": key_columns["site"],
            "posted_ns": self._times(posted),
            **self._operations(_fields(pending["operation"])),
            "bytes": pending["bytes"].view(np.int64),
            "waiter": waiter - 1,
            "polled_ns": self._times(pending["polled"]),
        }

    def channels(self, channels: Array) -> Columns:
        key_columns = self._key_columns(channels["key"])
        has_sent = channels["key"] != 0
        return {
            **self._identity_columns(len(channels)),
            "comm": self.notes.comms.many(channels["comm"]),
            "peer": self.notes.peers.many(channels["peer"]),
            **{name: channels[name] for name in ("tag", "sent", "received")},
            "function": np.where(has_sent, key_columns["function"].astype(np.int32), -1),
            "site": key_columns["site"],
            "unverified": channels["unverified"],
        }
