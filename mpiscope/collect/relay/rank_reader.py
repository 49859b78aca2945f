"""Reads one rank from outside, and takes it over from an earlier relay."""

import contextlib
import os
import socket
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.areas import AreaReader, Gap
from mpiscope.collect.relay.checkpoint import DamagedLedgerError, Mark
from mpiscope.collect.relay.columns import Converter
from mpiscope.collect.relay.listener import Visitor
from mpiscope.collect.relay.notes import Notes
from mpiscope.collect.relay.numbering import Numbering
from mpiscope.collect.relay.outbox import Outbox, Part
from mpiscope.collect.relay.peers import Peers
from mpiscope.collect.relay.rank_state import Status
from mpiscope.collect.relay.segment import Array, BadSegmentError, dtype_of
from mpiscope.probe import layout
from mpiscope.probe.layout import Lost
from mpiscope.protocol.wire import Grant
from mpiscope.recording import Row


class _Reading(NamedTuple):
    """What was copied from the segment."""

    whole: bool
    final: bool
    now_ns: int
    totals: list[tuple[Array, Array]]
    streams: list[tuple[Array, Gap | None]]
    still: tuple[Any, Any, int] | None
    # The lines, and the place after them.
    notes: tuple[list[str], int]


class RankReader:
    """`latest` has the rank's part of each table of the present, also once it has `ended`."""

    def __init__(self, visitor: Visitor, grant: Grant, clock: Clock, numbering: Numbering) -> None:
        self.visitor = visitor
        self._segment, self._ledger = visitor.segment, visitor.ledger
        self._header = self._segment.header
        self._pid = visitor.pid
        self._grant: Grant | None = grant
        self._readings = self._streamed = 0
        self.job_size = int(self._header["size"])
        self.start_ticks = int(self._header["start_ticks"])
        self._clock = clock
        self.identity: Row = {"generation": visitor.generation, "rank": grant.rank}
        self.peers = Peers(visitor.generation, grant.first_rank, self.job_size, clock)
        self.notes = Notes(self.identity, self.peers, clock, numbering)
        # A reading that waits for the hub to say who was spawned.
        self._held: _Reading | None = None
        # What has been reported of the rank is older than the last round.
        self.is_behind = False
        self.latest: dict[str, list[Part]] = {}
        self.ended = False
        self._areas: list[AreaReader] = []
        self.status = Status(visitor, self.identity, self.notes, self._areas, clock)
        self._first_ns = self._looked_ns = self.status.first_ns
        self._lost = [0] * len(Lost)
        self._progress, self._still_at = -1, (-1, -1)

    def read(self, out: Outbox) -> None:
        held, self.is_behind = self._held, True
        if held is not None and not out.batch.whole:
            return
        if self._grant is not None and not self.peers.study(self._ledger.notes()[0]):
            return
        self._held = reading = held or self._take(out)
        if self.peers.study(reading.notes[0]):
            self._held, self.is_behind = None, held is not None
            self._report(reading, out)

    def _take(self, out: Outbox) -> _Reading:
        """The order matters: totals, then the records that they count, then the notes that define
        what either refers to."""
        whole = out.batch.whole
        final = whole and not self.status.look()
        self.identity["rank"] = self.peers.first_rank + int(self._header["rank"])
        for number in range(len(self._areas), min(int(self._header["areas"]), layout.MAX_AREAS)):
            self._areas.append(AreaReader(self._segment.area(number), number))
        if self._grant is not None:
            self._resume(self._grant.mark, out)
            self._grant = None
        now_ns = self._clock.now_ns()
        totals = [area.take_totals(final) for area in self._areas] if whole else []
        streams = [area.take_records() for area in self._areas]
        still = self._read_still(final) if whole else None
        return _Reading(whole, final, now_ns, totals, streams, still, self._segment.notes())

    def _report(self, reading: _Reading, out: Outbox) -> None:
        whole, final, now_ns, totals, streams, still, notes = reading
        self._read_notes(*notes, out)
        requests = int(self._header["requests"])
        convert = Converter(self.identity, self.notes, self._clock, requests)
        polls: list[Part] = []
        for area, (records, gap) in zip(self._areas, streams, strict=True):
            if gap is not None:
                self._report_gap(out, area, gap)
            place = area.number, area.slot_keys(), area.streamed_bound()
            if len(records):
                out.append("records", convert.records(records, *place))
            if whole and len(poll := area.open_poll()):
                polls.append(convert.records(poll, *place))
        if not whole:
            self._leave_mark(out)
            return
        looked_ns = self._looked_ns, self._clock.now_ns()
        for area, (before, after) in zip(self._areas, totals, strict=True):
            if len(after):
                tables = convert.increments(before, after, area, looked_ns)
                for table, columns in zip(("totals", "traffic"), tables, strict=True):
                    out.append(table, columns)
        for part in polls if final else ():
            out.append("records", part)
        if polls or self.latest.get("open_polls"):
            self._replace(out, "open_polls", [] if final else polls)
        self._report_losses(out, looked_ns)
        self._looked_ns = now_ns
        if not final:
            self.status.seen_ns = now_ns
        for table, rows in self.status.describe(out, final, requests, self._lost).items():
            self._replace_rows(out, table, rows)
        if still is not None:
            self._describe_still(out, convert, *still)
        if any(len(after) for _, after in totals):
            self._readings += 1
            self._ledger.keep_totals(
                self._readings, [area.totals.tobytes() for area in self._areas]
            )
        self._leave_mark(out)
        if final:
            self.close()

    def _read_notes(self, lines: list[str], place: int, out: Outbox) -> None:
        if lines:
            definitions = self.notes.read(lines, out)
            self._ledger.keep_notes(definitions, self.notes.present(place))
            self._segment.release_notes(place)

    def _leave_mark(self, out: Outbox) -> None:
        places = [area.place() for area in self._areas]
        mark = Mark(places, self.notes.count, self._readings, self._lost, self._looked_ns)
        out.batch.marks[self.visitor.name] = msgspec.msgpack.encode(mark)

    def _resume(self, packed: bytes | None, out: Outbox) -> None:
        """Carry on from the last batch that the hub has of earlier relays, if there were any."""
        definitions, present = self._ledger.notes()
        if present.tail < self._header["notes_tail"]:
            raise DamagedLedgerError
        self._segment.release_notes(present.tail)
        self.notes.resume(definitions, present, out)
        mark = Mark([], 0, 0, self._lost, self._first_ns)
        if packed is not None:
            mark = msgspec.msgpack.decode(packed, type=Mark)
            self.status.resume(mark.looked_ns)
        self._readings, self._lost, self._looked_ns = mark.readings, mark.lost, mark.looked_ns
        totals = self._ledger.totals(mark.readings) if mark.readings else []
        # An area may be newer than the totals, or than the mark.
        for area, place in zip(self._areas, mark.places, strict=False):
            slots = totals[area.number] if area.number < len(totals) else b""
            area.resume(place, np.frombuffer(slots, dtype_of("slot")))
        if count := present.notes - mark.notes:
            what = {"stage": "transport", "name": "notes", "count": count}
            span = {"start_ns": mark.looked_ns, "end_ns": out.batch.now_ns}
            out.append("drops", [self.identity | what | span])

    def abandon(self, out: Outbox) -> None:
        """Stop reading a rank that may well run on."""
        known = self.identity | {"host": socket.gethostname(), "pid": self._pid}
        (rows,) = self.latest.get("ranks", [[known]])
        assert isinstance(rows, list)
        self._replace_rows(out, "ranks", [row | {"state": "unreachable"} for row in rows])
        self.status.state = "unreachable"
        self.close()

    def streamed(self) -> int:
        """How many calls the rank has put in its rings, whether or not they were read."""
        if not self.ended:
            with contextlib.suppress(BadSegmentError):
                areas = map(self._segment.area, range(min(self._header["areas"], layout.MAX_AREAS)))
                self._streamed = sum(int(area.header["streamed"][0]) for area in areas)
        return self._streamed

    def close(self) -> None:
        self.streamed()
        self.ended = True
        self.visitor.close()
        self._areas.clear()
        del self._segment, self._ledger, self._header

    def _replace(self, out: Outbox, table: str, parts: list[Part]) -> None:
        self.latest[table] = parts
        out.changed.add(table)

    def _replace_rows(self, out: Outbox, table: str, rows: list[Row]) -> None:
        if self.latest.get(table) != [rows]:
            self._replace(out, table, [rows])

    def _report_gap(self, out: Outbox, area: AreaReader, gap: Gap) -> None:
        start_ns = self._clock.time_ns(gap.after_ticks) if gap.after_ticks else self._first_ns
        span = {"start_ns": start_ns, "end_ns": self._clock.time_ns(gap.until_ticks)}
        what = {"thread": area.number, "stage": out.stage, "name": "calls", "count": gap.calls}
        out.append("drops", [self.identity | what | span])

    def _report_losses(self, out: Outbox, looked_ns: tuple[int, int]) -> None:
        lost = self._header["lost"].tolist()
        span = {"start_ns": looked_ns[0], "end_ns": looked_ns[1]}
        for kind in Lost:
            if count := lost[kind] - self._lost[kind]:
                what = {"stage": "ring", "name": kind.name.lower(), "count": count}
                out.append("drops", [self.identity | what | span])
        self._lost = lost

    def _read_still(self, final: bool) -> tuple[Any, Any, int] | None:
        """Pending operations and channels, if the rank has stood still since the last reading."""
        progress = sum(int(area.now["progress"]) for area in self._areas)
        stood_still, self._progress = progress == self._progress, progress
        # A call that has only just begun adds to both without any progress.
        made = sum(int(area.now["failed_polls"] + area.now["depth"]) for area in self._areas)
        # An unchanged reading keeps its first time, which shows how long it has held.
        if not (final or stood_still) or (progress, made) == self._still_at:
            return None
        pending, channels = self._segment.pending(), self._segment.channels()
        if progress != sum(int(area.area.header["progress"][0]) for area in self._areas):
            return None
        self._still_at = progress, made
        return pending, channels, progress

    def _describe_still(
        self, out: Outbox, convert: Converter, pending: Any, channels: Any, progress: int
    ) -> None:
        starts = np.array([0] + [area.now["current"]["start"] for area in self._areas], np.uint64)
        tids = None
        with contextlib.suppress(OSError):
            tids = [int(name) for name in os.listdir(f"/proc/{self._pid}/task")]
        still = {"progress": progress, "time_ns": self.status.seen_ns, "tids": tids}
        self._replace(out, "stills", [[self.identity | still]])
        self._replace(out, "pending", [convert.pending(pending, starts)])
        self._replace(out, "channels", [convert.channels(channels)])
