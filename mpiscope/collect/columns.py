"""Turns what was copied from a segment into columns of the recording's tables."""

from dataclasses import dataclass

import numpy as np

from mpiscope.collect.clock import Clock
from mpiscope.collect.lanes import unwrap
from mpiscope.collect.notes import Notes
from mpiscope.collect.outbox import Columns, Row
from mpiscope.collect.segment import Array
from mpiscope.collect.wire import NO_TIME
from mpiscope.probe import layout
from mpiscope.recording.codes import Flag


def _select(columns: Columns, rows: Array) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


@dataclass(frozen=True)
class Converter:
    """For one reading of one rank. `requests` is above the number of every request in it."""

    identity: Row
    notes: Notes
    clock: Clock
    requests: int

    def _start(self, count: int, **more: int) -> Columns:
        return {
            name: np.full(count, value, np.int32) for name, value in (self.identity | more).items()
        }

    def _places(self, keys: Array) -> Columns:
        return {
            "function": keys.astype(np.uint16),
            "site": self.notes.sites.many(keys >> 32),
            "context": self.notes.contexts.many((keys >> 16) & 0xFFFF),
        }

    def _operations(self, operations: Array) -> Columns:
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
        slots = np.ascontiguousarray(records["slot"])
        operations = self._operations(records["operation"])
        detail = records["detail"].astype(np.int64)
        polls = np.flatnonzero(operations["flags"] & Flag.POLL.value)
        outside_ns = np.zeros(len(records), np.int64)
        outside_ns[polls] = self.clock.durations_ns(records["detail"][polls])
        detail[polls] = 0
        return {
            **self._start(len(records), thread=thread),
            "seq": unwrap(records["seq"], streamed),
            **{
                name: column.take(slots, mode="clip")
                for name, column in self._places(slot_keys).items()
            },
            "start_ns": self.clock.times_ns(records["start"]),
            "end_ns": self.clock.times_ns(records["end"]),
            "repeats": records["repeats"],
            **operations,
            "sent_bytes": records["sent_bytes"].view(np.int64),
            "received_bytes": records["received_bytes"].view(np.int64),
            "capacity_bytes": detail,
            "outside_ns": outside_ns,
            "error": records["error"],
        }

    def increments(
        self, before: Array, after: Array, thread: int, looked_ns: tuple[int, int]
    ) -> tuple[Columns, Columns]:
        """Rows of totals and of traffic. `looked_ns` is when the relay looked last, and now."""
        clock, keys = self.clock, after["key"]
        timed = after["last_start"] != 0
        first = before["last_start"] == 0
        last_ns = np.where(timed, clock.times_ns(after["last_start"]), looked_ns[1])
        after_ns = np.where(timed & ~first, clock.times_ns(before["last_start"]), looked_ns[0])
        # A first call began after the last look, or was in flight then.
        longest_ns = clock.durations_ns(after["max_ticks"])
        after_ns[timed & first] = np.minimum(after_ns - longest_ns, last_ns)[timed & first] - 1

        def rise(field: str) -> Array:
            return (after[field] - before[field]).astype(np.int64)  # type: ignore[no-any-return]

        places = self._places(keys)
        common = self._start(len(keys), thread=thread) | {
            "context": places["context"],
            "after_ns": after_ns,
            "last_ns": last_ns,
        }
        total_ns = clock.durations_ns(after["ticks"]) - clock.durations_ns(before["ticks"])
        totals = (
            common
            | places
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
        is_traffic = places["function"] >= layout.TRAFFIC
        return _select(totals, ~is_traffic), _select(traffic, is_traffic)

    def pending(self, pending: Array, call_starts: Array) -> Columns:
        """`call_starts` has the start of each lane's present call, after a 0 for no lane."""
        waiter = pending["waiter"].astype(np.int32)
        # A blocking receive is posted by the call that waits for it.
        posted = np.where(
            pending["posted"] != 0, pending["posted"], call_starts.take(waiter, mode="clip")
        )
        places = self._places(pending["key"])
        return {
            **self._start(len(pending)),
            "function": places["function"],
            "site": places["site"],
            "posted_ns": self._times(posted),
            **self._operations(pending["operation"]),
            "bytes": pending["bytes"].view(np.int64),
            "waiter": waiter - 1,
            "polled_ns": self._times(pending["polled"]),
        }

    def channels(self, channels: Array) -> Columns:
        places = self._places(channels["key"])
        has_sent = channels["key"] != 0
        return {
            **self._start(len(channels)),
            "comm": self.notes.comms.many(channels["comm"]),
            "peer": self.notes.peers.many(channels["peer"]),
            **{name: channels[name] for name in ("tag", "sent", "received")},
            "function": np.where(has_sent, places["function"].astype(np.int32), -1),
            "site": places["site"],
            "unverified": channels["unverified"],
        }
