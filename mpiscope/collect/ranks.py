"""Reads one rank from outside: all of its segment, and what the system knows of its process."""

import contextlib
import os
import socket
import time
from itertools import chain, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mpiscope.collect.clock import Clock
from mpiscope.collect.columns import Converter
from mpiscope.collect.doorway import Visitor
from mpiscope.collect.lanes import Gap, LaneReader
from mpiscope.collect.ledger import DamagedLedgerError, Mark
from mpiscope.collect.notes import Notes
from mpiscope.collect.numbering import Numbering
from mpiscope.collect.outbox import Outbox, Part, Row
from mpiscope.collect.peers import Peers
from mpiscope.collect.segment import Array, dtype_of
from mpiscope.collect.wire import Grant
from mpiscope.probe import layout
from mpiscope.probe.layout import Lost, Phase
from mpiscope.recording.codes import THREAD_LEVELS

_IDLE_SAMPLE_NS = 2_000_000_000


def _process_cpu_ns(pid: int) -> int:
    # The number of a process's CPU clock, as clock_getcpuclockid makes it.
    return time.clock_gettime_ns(~pid << 3 | 2)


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
        self._readings = 0
        self.job_size, self.start_ticks = (
            int(self._header["size"]),
            int(self._header["start_ticks"]),
        )
        self._clock = clock
        self.identity: Row = {"generation": visitor.generation, "rank": grant.rank}
        self.peers = Peers(visitor.generation, grant.first_rank, self.job_size, clock)
        self.notes = Notes(self.identity, self.peers, clock, numbering)
        # A reading that waits for the hub to say who was spawned.
        self._held: _Reading | None = None
        # What has been reported of the rank is older than the last round.
        self.is_behind = False
        self.latest: dict[str, list[Part]] = {}
        self.state = "starting"
        self.ended = False
        # Set by the relay: the rank is about to be stopped.
        self.end_expected = False
        self._lanes: list[LaneReader] = []
        self._first_ns = self._looked_ns = self._seen_ns = clock.time_ns(self.start_ticks)
        self._lost = [0] * len(Lost)
        self._cpus: list[int] | None = None
        self._cpu_ns: int | None = None
        self._mpi_ns = 0
        self._progress, self._still_at = -1, (-1, -1)
        self._sampled: tuple[int, tuple[Any, ...]] = (0, ())

    def _is_alive(self) -> bool:
        if not self.visitor.is_alive():
            return False
        try:
            self._cpu_ns = _process_cpu_ns(self._pid)
            self._cpus = sorted(os.sched_getaffinity(self._pid))
        except OSError:
            return False
        return True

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
        final = whole and not self._is_alive()
        self.identity["rank"] = self.peers.first_rank + int(self._header["rank"])
        for number in range(len(self._lanes), min(int(self._header["lanes"]), layout.MAX_LANES)):
            self._lanes.append(LaneReader(self._segment.lane(number), number))
        if self._grant is not None:
            self._resume(self._grant.mark, out)
            self._grant = None
        now_ns = self._clock.now_ns()
        totals = [lane.take_totals(final) for lane in self._lanes] if whole else []
        streams = [lane.take_records() for lane in self._lanes]
        still = self._read_still(final) if whole else None
        return _Reading(whole, final, now_ns, totals, streams, still, self._segment.notes())

    def _report(self, reading: _Reading, out: Outbox) -> None:
        whole, final, now_ns, totals, streams, still, notes = reading
        self._read_notes(*notes, out)
        requests = int(self._header["requests"])
        convert = Converter(self.identity, self.notes, self._clock, requests)
        polls: list[Part] = []
        for lane, (records, gap) in zip(self._lanes, streams, strict=True):
            if gap is not None:
                self._report_gap(out, lane, gap)
            place = lane.number, lane.slot_keys(), lane.streamed_bound()
            if len(records):
                out.append("records", convert.records(records, *place))
            if whole and len(poll := lane.open_poll()):
                polls.append(convert.records(poll, *place))
        if not whole:
            self._leave_mark(out)
            return
        looked_ns = self._looked_ns, self._clock.now_ns()
        for lane, (before, after) in zip(self._lanes, totals, strict=True):
            if len(after):
                tables = convert.increments(before, after, lane.number, looked_ns)
                for table, columns in zip(("totals", "traffic"), tables, strict=True):
                    out.append(table, columns)
        for part in polls if final else ():
            out.append("records", part)
        if polls or self.latest.get("open_polls"):
            self._replace(out, "open_polls", [] if final else polls)
        self._report_losses(out, looked_ns)
        self._looked_ns = now_ns
        self._seen_ns = self._seen_ns if final else now_ns
        self._describe(out, final, requests)
        if still is not None:
            self._describe_still(out, convert, *still)
        if any(len(after) for _, after in totals):
            self._readings += 1
            self._ledger.keep_totals(
                self._readings, [lane.totals.tobytes() for lane in self._lanes]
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
        places = [lane.place() for lane in self._lanes]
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
            self._sampled = mark.looked_ns, (None,)
        self._readings, self._lost, self._looked_ns = mark.readings, mark.lost, mark.looked_ns
        totals = self._ledger.totals(mark.readings) if mark.readings else []
        for lane, place, slots in zip(self._lanes, mark.places, chain(totals, repeat(b""))):  # noqa: B905
            lane.resume(place, np.frombuffer(slots, dtype_of("slot")))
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
        self.state = "unreachable"
        self.close()

    def close(self) -> None:
        self.ended = True
        self.visitor.close()
        self._lanes = []
        del self._segment, self._ledger, self._header

    def _replace(self, out: Outbox, table: str, parts: list[Part]) -> None:
        self.latest[table] = parts
        out.changed.add(table)

    def _replace_rows(self, out: Outbox, table: str, rows: list[Row]) -> None:
        if self.latest.get(table) != [rows]:
            self._replace(out, table, [rows])

    def _report_gap(self, out: Outbox, lane: LaneReader, gap: Gap) -> None:
        start_ns = self._clock.time_ns(gap.after_ticks) if gap.after_ticks else self._first_ns
        span = {"start_ns": start_ns, "end_ns": self._clock.time_ns(gap.until_ticks)}
        what = {"thread": lane.number, "stage": out.stage, "name": "calls", "count": gap.calls}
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
        progress = sum(int(lane.now["progress"]) for lane in self._lanes)
        stood_still, self._progress = progress == self._progress, progress
        # A call that has only just begun adds to both without any progress.
        made = sum(int(lane.now["failed_polls"] + lane.now["depth"]) for lane in self._lanes)
        # An unchanged reading keeps its first time, which shows how long it has held.
        if not (final or stood_still) or (progress, made) == self._still_at:
            return None
        pending, channels = self._segment.pending(), self._segment.channels()
        if progress != sum(int(lane.lane.header["progress"][0]) for lane in self._lanes):
            return None
        self._still_at = progress, made
        return pending, channels, progress

    def _describe_still(
        self, out: Outbox, convert: Converter, pending: Any, channels: Any, progress: int
    ) -> None:
        starts = np.array([0] + [lane.now["current"]["start"] for lane in self._lanes], np.uint64)
        tids = None
        with contextlib.suppress(OSError):
            tids = [int(name) for name in os.listdir(f"/proc/{self._pid}/task")]
        still = {"progress": progress, "time_ns": self._seen_ns, "tids": tids}
        self._replace(out, "stills", [[self.identity | still]])
        self._replace(out, "pending", [convert.pending(pending, starts)])
        self._replace(out, "channels", [convert.channels(channels)])

    def _thread_row(self, lane: LaneReader, requests: int) -> Row:
        now, clock = lane.now, self._clock
        call, in_flight, polls = now["current"], now["depth"] > 0, int(now["polls"])
        row = self.identity | {
            "thread": lane.number,
            "tid": int(now["tid"]),
            "alive": bool(now["alive"]),
            "start_ns": clock.time_ns(int(call["start"])) if in_flight else None,
            "last_end_ns": clock.time_ns(int(call["end"])) if call["end"] else None,
            "progress": int(now["progress"]),
            "polls": polls,
            "polling_since_ns": clock.time_ns(int(now["polling_since"])) if polls else None,
            "polled_ns": clock.duration_ns(int(now["polled_ticks"])) if polls else 0,
        }
        if call["start"]:
            key = int(lane.lane.slots["key"][call["slot"] % layout.MAX_SLOTS])
            row |= {"function": key & 0xFFFF, "site": self.notes.sites.one(key >> 32)}
        if in_flight or polls:
            comm, peer, tag, ordinal, request, flags, op = call["operation"].item()
            row |= {
                "op": op,
                "flags": flags,
                "comm": self.notes.comms.one(comm) or None,
                "peer": self.peers.one(peer),
                "tag": tag if tag >= 0 else None,
                "ordinal": ordinal or None,
                "request": requests - ((requests - request) & 0xFFFFFFFF) if request else None,
                "bytes": int(call["detail"]),
            }
        return row

    def _state(self, final: bool, in_mpi: bool) -> str:
        said, phase = self.notes.state, self._header["phase"]
        if final:
            stopped = self.end_expected and self.notes.is_engine and said != "busy"
            if said == "failed" and (stopped or not self.notes.is_engine):
                return "failed"
            orderly = phase in (Phase.FINALIZED, Phase.DETACHED) or said == "exiting" or stopped
            return "finished" if orderly else "dead"
        if said == "failed":
            return "failed"
        if in_mpi:
            return "in_mpi"
        if said == "idle":
            return "idle"
        return "finished" if phase == Phase.FINALIZED and said != "busy" else "computing"

    def _counts(self) -> Row:
        kept = sum(lane.kept + int(lane.open_poll()["repeats"].sum()) for lane in self._lanes)
        dropped = sum(lane.dropped for lane in self._lanes)
        filtered = sum(int(lane.now["filtered"]) for lane in self._lanes)
        # A call is in flight until its record has been read.
        made = max(sum(int(lane.now["made"]) for lane in self._lanes), kept + dropped + filtered)
        in_flight = made - kept - dropped - filtered
        untracked = self._lost[Lost.THREADS]
        return {
            "made": made + untracked,
            "kept": kept,
            "filtered": filtered,
            "dropped": dropped + untracked,
            "in_flight": in_flight,
        }

    def _describe(self, out: Outbox, final: bool, requests: int) -> None:
        threads = [self._thread_row(lane, requests) for lane in self._lanes]
        flying = [row for row in threads if row["start_ns"] is not None]
        shown = min(flying, key=lambda row: row["start_ns"], default=None) or max(
            threads, key=lambda row: row["last_end_ns"] or 0, default={}
        )
        state = self._state(final, bool(flying))
        if state == "in_mpi" or (state == "dead" and flying):
            since_ns = shown["start_ns"]
        elif state == "failed":
            since_ns = self.notes.state_ns
        else:
            since_ns = max(shown.get("last_end_ns") or 0, self.notes.state_ns, self._first_ns)
        # The time of a dead rank's last call ends when the rank was last seen.
        end_ns = max([self._seen_ns, since_ns, *(row["last_end_ns"] or 0 for row in threads)])
        completed = sum(int(lane.now["mpi_ticks"]) for lane in self._lanes)
        mpi_ns = self._clock.duration_ns(completed) + sum(
            max(end_ns - row["start_ns"], 0) for row in flying
        )
        self._mpi_ns = max(self._mpi_ns, mpi_ns)
        self._seen_ns, self.state = end_ns, state
        level, counts = int(self._header["thread_level"]), self._counts()
        row = (
            self.identity
            | counts
            | self.notes.error
            | {
                "host": socket.gethostname(),
                "pid": self._pid,
                "cpus": self._cpus,
                "cpu_ns": self._cpu_ns,
                "state": state,
                "function": shown.get("function"),
                "site": shown.get("site"),
                "since_ns": since_ns,
                "mpi_ns": mpi_ns,
                "first_seen_ns": self._first_ns,
                "seen_ns": end_ns,
                "late": bool(self._header["late"]),
                "thread_level": THREAD_LEVELS[level] if level in range(4) else None,
                "agent": self.notes.has_agent,
            }
        )
        self._replace_rows(out, "ranks", [row])
        self._replace_rows(out, "threads", threads)
        self._replace_rows(out, "stacks", self._stack_rows(counts["made"]))
        self._sample(out, final)

    def _sample(self, out: Outbox, final: bool) -> None:
        calls = sum(int(lane.now["progress"] + lane.now["failed_polls"]) for lane in self._lanes)
        last_ns, last = self._sampled
        resting = self.notes.is_engine and self.notes.state != "busy"
        sample = calls, self._mpi_ns, resting
        if resting and sample == last and self._seen_ns - last_ns < _IDLE_SAMPLE_NS and not final:
            return
        rows = [] if last else [{"time_ns": self._first_ns, "calls": 0, "mpi_ns": 0, "idle_ns": 0}]
        sums = {
            "calls": calls,
            "mpi_ns": self._mpi_ns,
            "idle_ns": self.notes.idle_ns(self._seen_ns),
        }
        rows.append({"time_ns": self._seen_ns, "cpu_ns": self._cpu_ns or 0, **sums})
        out.append("activity", [self.identity | row for row in rows])
        self._sampled = self._seen_ns, sample

    def _stack_rows(self, made: int) -> list[Row]:
        recorder = {"tool": "recorder", "kind": "recorder", "origin": "always first"}
        counts = {"position": 0, "enabled": True, "calls": made, "passed_by": 0, "errors": 0}
        rows = [self.identity | recorder | counts | {"added_ns": self._first_ns}]
        for position, (number, enabled) in enumerate(self.notes.layers, 1):
            layers = [lane.lane.layers[number] for lane in self._lanes]
            calls, ticks, passed_by = (
                sum(int(layer[field]) for layer in layers)
                for field in ("calls", "self_ticks", "passed_by")
            )
            counts = {"calls": calls, "self_ns": self._clock.duration_ns(ticks)}
            place = {"position": position, "enabled": enabled, "passed_by": passed_by}
            rows.append(self.identity | self.notes.tools[number] | counts | place)
        return rows
