"""Reads one thread's area: its ring, its totals, and what it is doing now."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from mpiscope.collect.relay.segment import Array, ThreadArea, copy_of, copy_ring, dtype_of
from mpiscope.probe import layout

# A copy of something that is being written to is torn now and then, and is simply taken again.
_ATTEMPTS = 20


@dataclass(frozen=True)
class Gap:
    """Calls that the ring overwrote before they were read, or that were not streamed."""

    calls: int
    # 0 if nothing was kept before it.
    after_ticks: int
    until_ticks: int


def unwrap(low_bits: Array, latest: int) -> Array:
    """The values of a 32-bit field, given a count that is a little ahead of them all."""
    behind = np.uint32(latest & 0xFFFFFFFF) - low_bits
    return latest - behind.astype(np.int64)


def _is_intact(slots: Array) -> Array:
    """False for a slot that was copied in mid-update: its last word is the sum of the others."""
    words = slots.view(np.uint64).reshape(len(slots), -1)
    return words[:, :-1].sum(axis=1) == words[:, -1]  # type: ignore[no-any-return]


class AreaReader:
    def __init__(self, area: ThreadArea, number: int) -> None:
        self.area = area
        self.number = number
        self.now: Any = copy_of(area.header)[0]
        self.kept = self.dropped = 0
        # The calls since the thread was last streamed, if any. They are among the `dropped`.
        self.unstreamed: Gap | None = None
        self._tail = 0
        self._last_end = 0
        self.totals: Array = np.zeros(0, dtype_of("slot"))
        self._totals_read_at = (0, 0)
        # When the call began that was in flight at the reading of the totals, and at the one
        # before. 0 if there was none.
        self._in_flight_ticks = self.uncounted_ticks = 0

    def position(self) -> tuple[int, ...]:
        """With `totals`, all that another relay needs to `resume` from here."""
        read = self._tail, self.kept, self.dropped, self._last_end, self._in_flight_ticks
        return (*read, *(astuple(self.unstreamed) if self.unstreamed else ()))

    def resume(self, position: tuple[int, ...], totals: Array) -> None:
        self._tail, self.kept, self.dropped, self._last_end, self._in_flight_ticks, *gap = position
        self.unstreamed, self.totals = Gap(*gap) if gap else None, totals

    def leave_out(self, records: Array, before: Gap | None) -> None:
        """Counts what `take_records` has given as unstreamed."""
        calls = int(records["repeats"].sum())
        self.kept, self.dropped = self.kept - calls, self.dropped + calls
        self.area.header["dropped"] = self.dropped
        taken = Gap(calls, int(records["start"][0]), self._last_end) if calls else None
        if gaps := [gap for gap in (self.unstreamed, before, taken) if gap is not None]:
            calls = sum(gap.calls for gap in gaps)
            self.unstreamed = Gap(calls, gaps[0].after_ticks, gaps[-1].until_ticks)

    def _copy_header(self) -> None:
        """Sets `now` to a copy of the area's header, from between two updates if one can be had."""
        for _ in range(_ATTEMPTS):
            self.now = now = copy_of(self.area.header)[0]
            if now["made"] == now["streamed"] + now["filtered"] + now["depth"]:
                return

    def slot_keys(self) -> Array:
        return self.area.slots["key"][: self.area.header["slots_used"][0]]

    def take_totals(self, final: bool) -> tuple[Array, Array]:
        """The slots that have changed, as they were at the last reading and as they are."""
        self._copy_header()
        self.uncounted_ticks = self._in_flight_ticks
        self._in_flight_ticks = int(self.now["current"]["start"]) if self.now["depth"] else 0
        progress = int(self.now["made"]), int(self.now["depth"])
        if progress == self._totals_read_at and not final:
            return self.totals[:0], self.totals[:0]
        live = self.area.slots[: self.area.header["slots_used"][0]]
        if len(live) == 0:
            return self.totals, self.totals
        slots = copy_of(live)
        before = np.zeros_like(slots)
        before[: len(self.totals)] = self.totals[: len(slots)]
        torn = np.flatnonzero(~_is_intact(slots))
        for _ in range(_ATTEMPTS):
            if len(torn) == 0:
                break
            slots[torn] = live[torn]
            torn = torn[~_is_intact(slots[torn])]
        # Their thread has stopped in mid-update. It is read again next time, if there is one.
        if not final:
            slots[torn] = before[torn]
        self._totals_read_at = progress if len(torn) == 0 else (0, 0)
        self.totals = slots
        changed = slots["calls"] != before["calls"]
        return before[changed], slots[changed]

    def take_records(self) -> tuple[Array, Gap | None]:
        """The whole calls that are new in the ring, and those before them that were overwritten."""
        self._copy_header()
        ring, head = self.area.ring, int(self.now["head"])
        self.area.header["most_unread"] = max(int(self.now["most_unread"]), head - self._tail)
        first = min(max(self._tail, head - len(ring)), head)
        records = copy_ring(ring, first, head)
        # The writer may be in the middle of the record that follows its head.
        intact = int(self.area.header["head"][0]) - len(ring) + 1
        if intact > first:
            records, first = records[intact - first :], intact
        calls = np.flatnonzero(records["repeats"])
        if len(calls) == 0:
            return records[:0], None
        gap, start = None, 0
        if first > self._tail:
            # The first call may have lost rows that go with it, so it goes too.
            start = calls[0] + 1
            seq = unwrap(records["seq"][calls[0] : start], self.streamed_bound())[0]
            lost = int(seq) + int(records["repeats"][calls[0]]) - self.kept - self.dropped
            gap = Gap(lost, self._last_end, int(records["end"][calls[0]]))
            self.dropped += lost
        self._last_end = int(records["end"][calls[-1]])
        self._tail = first + int(calls[-1]) + 1
        records = records[start : calls[-1] + 1]
        self.kept += int(records["repeats"].sum())
        self.area.header["tail"], self.area.header["dropped"] = self._tail, self.dropped
        return records, gap

    def streamed_bound(self) -> int:
        """No record's `seq` is above this."""
        return int(self.now["made"]) + layout.MAX_SLOTS

    def open_poll(self) -> Array:
        """The unsuccessful polls that follow the last record taken: no row or one."""
        poll = np.array([self.now["open_poll"]])
        follows = poll["seq"][0] == (self.kept + self.dropped) & 0xFFFFFFFF
        return poll if poll["repeats"][0] and follows else poll[:0]
