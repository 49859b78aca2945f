"""Reads one rank from outside, and takes it over from an earlier relay."""

import enum
import os
import socket
from typing import NamedTuple

import msgspec
import numpy as np

from mpiscope._log import survive
from mpiscope.collect.clock import Clock
from mpiscope.collect.numbering import Numbering
from mpiscope.collect.relay.areas import AreaReader, Gap
from mpiscope.collect.relay.batch_builder import BatchBuilder, Part
from mpiscope.collect.relay.checkpoint import DamagedCheckpointError, ReadPosition
from mpiscope.collect.relay.checks import CheckReader, CheckTables
from mpiscope.collect.relay.columns import Converter
from mpiscope.collect.relay.endings import EndingReader
from mpiscope.collect.relay.listener import RankProcess
from mpiscope.collect.relay.notes import NoteReader
from mpiscope.collect.relay.peers import PeerRanks
from mpiscope.collect.relay.rank_state import StateTracker
from mpiscope.collect.relay.segment import Array, BadSegmentError, dtype_of
from mpiscope.probe import layout
from mpiscope.probe.layout import Lost
from mpiscope.protocol.relay_hub import RankAssignment
from mpiscope.recording import Row


class ReaderState(enum.Enum):
    """NEW -> (RESUMING ->) CURRENT -> ENDED. Each spawn is a loop through HOLDING and BEHIND."""

    NEW = enum.auto()
    # An earlier relay's checkpoint has a spawn, about which the hub is being asked.
    RESUMING = enum.auto()
    CURRENT = enum.auto()
    # The last reading has a spawn, and is held back until the hub has said who took part.
    HOLDING = enum.auto()
    # The held reading has been reported, but it is older than the round.
    BEHIND = enum.auto()
    ENDED = enum.auto()


class _Standstill(NamedTuple):
    """What a rank that makes no progress is waiting for."""

    pending: Array
    channels: Array
    progress: int


class _Reading(NamedTuple):
    """What was copied from the segment."""

    full: bool
    # The process had ended.
    final: bool
    now_ns: int
    totals: list[tuple[Array, Array]]
    streams: list[tuple[Array, Gap | None]]
    standstill: _Standstill | None
    checks: CheckTables | None
    notes: list[str]
    notes_end: int


class RankReader:
    """`latest` has the rank's part of each table of the present, also once it has ended."""

    def __init__(
        self, process: RankProcess, assignment: RankAssignment, clock: Clock, numbering: Numbering
    ) -> None:
        self.process, self._assignment, self._clock = process, assignment, clock
        self._segment, self._checkpoint = process.segment, process.checkpoint
        self._header = self._segment.header
        self.state = ReaderState.NEW
        self._held: _Reading | None = None
        self._totals_version = self._streamed = 0
        self.job_size = int(self._header["size"])
        self.start_ticks = int(self._header["start_ticks"])
        self.identity: Row = {"generation": process.generation, "rank": assignment.rank}
        self.peers = PeerRanks(process.generation, assignment.first_rank, self.job_size, clock)
        self.notes = NoteReader(self.identity, self.peers, clock, numbering, process.started_ns)
        self.latest: dict[str, list[Part]] = {}
        self._areas: list[AreaReader] = []
        self.tracker = StateTracker(process, self.identity, self.notes, self._areas, clock)
        self._numbering = numbering
        self._checks = CheckReader(self.identity, self.notes, clock, self.job_size)
        # The time of the last full reading.
        self._read_ns = self.tracker.first_ns
        self._lost = [0] * len(Lost)
        self._progress, self._standstill_at = -1, (-1, -1)

    @property
    def is_behind(self) -> bool:
        return self.state in (ReaderState.RESUMING, ReaderState.HOLDING, ReaderState.BEHIND)

    @property
    def ended(self) -> bool:
        return self.state is ReaderState.ENDED

    def read(self, out: BatchBuilder) -> None:
        resuming = self.state in (ReaderState.NEW, ReaderState.RESUMING)
        if resuming and not self.peers.resolve(self._checkpoint.load_notes()[0]):
            self.state = ReaderState.RESUMING
            return
        if self.state is ReaderState.HOLDING and not out.batch.full:
            return
        reading = self._held or self._copy(out, resuming)
        if not self.peers.resolve(reading.notes):
            self.state, self._held = ReaderState.HOLDING, reading
            return
        self.state, self._held = ReaderState.BEHIND if self._held else ReaderState.CURRENT, None
        self._report(reading, out)

    def _copy(self, out: BatchBuilder, resuming: bool) -> _Reading:
        """The order matters: totals, then the records that they count, then the notes that define
        what either refers to."""
        full = out.batch.full
        final = full and not self.tracker.poll_process()
        self.identity["rank"] = self.peers.first_rank + int(self._header["rank"])
        for number in range(len(self._areas), min(int(self._header["areas"]), layout.MAX_AREAS)):
            self._areas.append(AreaReader(self._segment.area(number), number))
        if resuming:
            self._resume(out)
        now_ns = self._clock.now_ns()
        totals = [area.take_totals(final) for area in self._areas] if full else []
        streams = [area.take_records() for area in self._areas]
        standstill = self._copy_standstill(final) if full else None
        at_rest = final or standstill is not None or self.notes.is_between_cells
        checks = self._checks.copy(self._segment, now_ns, at_rest, final) if full else None
        notes = self._segment.notes()
        return _Reading(full, final, now_ns, totals, streams, standstill, checks, *notes)

    def _report(self, reading: _Reading, out: BatchBuilder) -> None:
        full, final, now_ns, totals, streams, standstill, checks, notes, notes_end = reading
        if notes:
            definitions = self.notes.read(notes, out)
            self._checkpoint.save_notes(definitions, self.notes.save(notes_end))
            self._segment.release_notes(notes_end)
        requests = int(self._header["requests"])
        convert = Converter(self.identity, self.notes, self._clock, requests)
        polls: list[Part] = []
        for area, (records, gap) in zip(self._areas, streams, strict=True):
            thread = area.number, area.slot_keys(), area.streamed_bound()
            if len(streamed := self._report_losses(out, area, records, gap)):
                columns = convert.records(streamed, *thread)
                out.append("records", columns)
                if rows := self.notes.arguments.new_error_classes(columns["error"]):
                    out.append("error_classes", [self.identity | row for row in rows])
            if full and len(poll := area.open_poll()):
                polls.append(convert.records(poll, *thread))
        unstreamed = [self._gap_row("rate", a, a.unstreamed) for a in self._areas if a.unstreamed]
        if unstreamed or "open_drops" in self.latest:
            self._replace_rows(out, "open_drops", unstreamed)
        if not full:
            self._report_position(out)
            return
        span_ns = self._read_ns, self._clock.now_ns()
        for area, (before, after) in zip(self._areas, totals, strict=True):
            if len(after):
                tables = convert.increments(before, after, area, span_ns)
                for table, columns in zip(("totals", "traffic"), tables, strict=True):
                    out.append(table, columns)
        for part in polls if final else ():
            out.append("records", part)
        if polls or self.latest.get("open_polls"):
            self._replace(out, "open_polls", [] if final else polls)
        before_lost, self._lost = self._lost, self._header["lost"].tolist()
        for kind in Lost:
            count = self._lost[kind] - before_lost[kind]
            self._report_drop(out, "ring", kind.name.lower(), count, span_ns)
        self._read_ns = now_ns
        if not final:
            self.tracker.seen_ns = now_ns
        for table, rows in self.tracker.describe(out, final, requests, self._lost).items():
            self._replace_rows(out, table, rows)
        if standstill is not None:
            self._report_standstill(out, convert, standstill)
        for table, part in self._checks.changes(checks).items() if checks else ():
            self._replace(out, table, [part])
        if final:
            ending = EndingReader(self.process, self.tracker, self._clock, self._numbering)
            ending.report(out, [area.now for area in self._areas])
        if any(len(after) for _, after in totals):
            self._totals_version += 1
            slots = [area.totals.tobytes() for area in self._areas]
            self._checkpoint.save_totals(self._totals_version, slots)
        self._report_position(out)
        if final:
            self._close()

    def _report_position(self, out: BatchBuilder) -> None:
        areas, notes = [area.position() for area in self._areas], self.notes.count
        position = ReadPosition(areas, notes, self._totals_version, self._lost, self._read_ns)
        position.suspended_ns = self.tracker.suspension.compute_ns, self.tracker.suspension.mpi_ns
        out.batch.positions[self.process.name] = msgspec.msgpack.encode(position)

    def _resume(self, out: BatchBuilder) -> None:
        """Carries on from the last batch that the hub has of earlier relays, if there were any."""
        definitions, saved = self._checkpoint.load_notes()
        if saved.tail < self._header["notes_tail"]:
            raise DamagedCheckpointError
        self._segment.release_notes(saved.tail)
        self.notes.resume(definitions, saved, out)
        out.batch.resumed |= bool(definitions)
        start = ReadPosition([], 0, 0, self._lost, self._read_ns)
        if self._assignment.position is not None:
            start = msgspec.msgpack.decode(self._assignment.position, type=ReadPosition)
            self.tracker.resume(start.read_ns)
            self.tracker.suspension.resume(start.read_ns, start.suspended_ns)
        self._totals_version = version = start.totals_version
        self._lost, self._read_ns = start.lost, start.read_ns
        totals = self._checkpoint.load_totals(version) if version else []
        # An area may be newer than the totals, or than the position.
        for area, position in zip(self._areas, start.areas, strict=False):
            slots = totals[area.number] if area.number < len(totals) else b""
            area.resume(position, np.frombuffer(slots, dtype_of("slot")))
        span_ns = start.read_ns, out.batch.now_ns
        self._report_drop(out, "transport", "notes", saved.count - start.notes, span_ns)

    def abandon(self, out: BatchBuilder) -> None:
        """Stops reading a rank that may well run on."""
        known = self.identity | {"host": socket.gethostname(), "pid": self.process.pid}
        (rows,) = self.latest.get("ranks", [[known]])
        assert isinstance(rows, list)
        self._replace_rows(out, "ranks", [row | {"state": "unreachable"} for row in rows])
        self._close()

    def streamed(self) -> int:
        """How many calls the rank has put in its rings, whether or not they were read."""
        if not self.ended:
            with survive("counting a rank's calls", BadSegmentError):
                areas = map(self._segment.area, range(min(self._header["areas"], layout.MAX_AREAS)))
                self._streamed = sum(int(area.header["streamed"][0]) for area in areas)
        return self._streamed

    def _close(self) -> None:
        self.streamed()
        self.state = ReaderState.ENDED
        self.process.close()
        self._areas.clear()
        del self._segment, self._checkpoint, self._header

    def _replace(self, out: BatchBuilder, table: str, parts: list[Part]) -> None:
        self.latest[table] = parts
        out.changed.add(table)

    def _replace_rows(self, out: BatchBuilder, table: str, rows: list[Row]) -> None:
        if self.latest.get(table) != [rows]:
            self._replace(out, table, [rows])

    def _report_losses(
        self, out: BatchBuilder, area: AreaReader, records: Array, gap: Gap | None
    ) -> Array:
        """Gives the records that go into the stream."""
        out.records += len(records)
        if out.records > out.most_records or not out.most_records:
            area.leave_out(records, gap)
            return records[:0]
        for stage, lost in (("rate", area.unstreamed), (out.loss_stage, gap)):
            if lost is not None and lost.calls:
                out.append("drops", [self._gap_row(stage, area, lost)])
        area.unstreamed = None
        return records

    def _gap_row(self, stage: str, area: AreaReader, gap: Gap) -> Row:
        time_ns = self._clock.time_ns
        start_ns = time_ns(gap.after_ticks) if gap.after_ticks else self.tracker.first_ns
        drop = {"thread": area.number, "stage": stage, "name": "calls", "count": gap.calls}
        return self.identity | drop | {"start_ns": start_ns, "end_ns": time_ns(gap.until_ticks)}

    def _report_drop(
        self, out: BatchBuilder, stage: str, name: str, count: int, span: tuple[int, int]
    ) -> None:
        if count:
            drop = {"stage": stage, "name": name, "count": count}
            out.append("drops", [self.identity | drop | {"start_ns": span[0], "end_ns": span[1]}])

    def _copy_standstill(self, final: bool) -> _Standstill | None:
        """None unless the rank has ended, or has made no progress since the last reading."""
        progress = sum(int(area.now["progress"]) for area in self._areas)
        stood_still, self._progress = progress == self._progress, progress
        # A call that has only just begun changes both tables without any progress.
        made = sum(int(area.now["failed_polls"] + area.now["depth"]) for area in self._areas)
        # An unchanged standstill keeps its first time, which shows how long it has lasted.
        if not (final or stood_still) or (progress, made) == self._standstill_at:
            return None
        pending, channels = self._segment.pending(), self._segment.channels()
        if progress != sum(int(area.area.header["progress"][0]) for area in self._areas):
            return None
        self._standstill_at = progress, made
        return _Standstill(pending, channels, progress)

    def _report_standstill(self, out: BatchBuilder, convert: Converter, found: _Standstill) -> None:
        starts = np.array([0] + [area.now["current"]["start"] for area in self._areas], np.uint64)
        tids = None
        with survive("listing a rank's threads", OSError):
            listed = map(int, os.listdir(f"/proc/{self.process.pid}/task"))
            tids = [tid for tid in listed if tid != self._header["executor_tid"]]
        row = {"progress": found.progress, "time_ns": self.tracker.seen_ns, "tids": tids}
        self._replace(out, "stills", [[self.identity | row]])
        self._replace(out, "pending", [convert.pending(found.pending, starts)])
        self._replace(out, "channels", [convert.channels(found.channels)])
