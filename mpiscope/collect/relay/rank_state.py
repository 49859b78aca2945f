"""What a rank is doing now: its rows of `ranks`, `threads`, `stacks`, `activity` and `memory`."""

import os
import socket
from typing import Any

from mpiscope import _processes
from mpiscope._log import survive
from mpiscope.collect.clock import Clock
from mpiscope.collect.relay.areas import AreaReader
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.listener import RankProcess
from mpiscope.collect.relay.notes import NoteReader
from mpiscope.collect.relay.suspension import SuspensionMeter, main_thread
from mpiscope.probe import layout
from mpiscope.probe.layout import Lost, Phase
from mpiscope.recording import Row
from mpiscope.recording.codes import THREAD_LEVELS

_IDLE_SAMPLE_NS = 2_000_000_000


def _spent_ns(thread: Row, now_ns: int) -> int:
    """The time of a thread's call in flight. MPI may have returned before the recorder is done."""
    start_ns: int = thread["start_ns"]
    end_ns: int = thread["last_end_ns"] or 0
    return max((end_ns if end_ns > start_ns else now_ns) - start_ns, 0)


class StateTracker:
    """`identity`, `notes` and `areas` are those that the rank's reader keeps up to date."""

    def __init__(
        self,
        process: RankProcess,
        identity: Row,
        notes: NoteReader,
        areas: list[AreaReader],
        clock: Clock,
    ) -> None:
        self._process, self._pid = process, process.pid
        self.identity, self.notes, self._areas, self._clock = identity, notes, areas, clock
        self.first_ns = self.seen_ns = clock.time_ns(int(self._header["start_ticks"]))
        self.state = "starting"
        # The rank is about to be stopped on purpose.
        self.end_expected = False
        self._cpus: list[int] | None = None
        self._cpu_ns: int | None = None
        self._mpi_ns = 0
        self.suspension = SuspensionMeter(self.first_ns)
        self._sampled: tuple[int, tuple[Any, ...]] = (0, ())
        # The latest sample of an idle engine, if it was left out for saying nothing new.
        self._left_out: list[Row] = []

    @property
    def _header(self) -> Any:
        return self._process.segment.header

    def resume(self, sampled_ns: int) -> None:
        """Carries on after the last sample of activity that an earlier relay has sent."""
        self._sampled = sampled_ns, (None,)

    def poll_process(self) -> bool:
        """Reads the process's CPU time and affinity. False if it has ended."""
        if self._process.is_alive():
            self.look_for_suspension()
            with survive("reading a rank's CPU time", OSError):
                self._cpu_ns = _processes.cpu_ns(self._pid)
                self._cpus = sorted(os.sched_getaffinity(self._pid))
                return True
        return False

    def look_for_suspension(self) -> None:
        if self.suspension.is_due(now_ns := self._clock.now_ns()):
            with survive("reading whether a rank is suspended", OSError):
                self.suspension.look(now_ns, main_thread(self._pid))

    def _thread_row(self, area: AreaReader, requests: int) -> Row:
        now, clock = area.now, self._clock
        call, in_flight, polls = now["current"], now["depth"] > 0, int(now["polls"])
        row = self.identity | {
            "thread": area.number,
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
            key = int(area.area.slots["key"][call["slot"] % layout.MAX_SLOTS])
            row |= {"function": key & 0xFFFF, "site": self.notes.sites.one(key >> 32)}
        if in_flight or polls:
            comm, peer, tag, ordinal, request, flags, op = call["operation"].item()
            row |= {
                "op": op,
                "flags": flags,
                "comm": self.notes.comms.one(comm) or None,
                "peer": self.notes.peers.one(peer),
                "tag": tag if tag >= 0 else None,
                "ordinal": ordinal or None,
                "request": requests - ((requests - request) & 0xFFFFFFFF) if request else None,
                "bytes": int(call["detail"]),
            }
        return row

    def _state(self, final: bool, in_mpi: bool) -> str:
        said, phase = self.notes.state, self._header["phase"]
        if final:
            stopped = self.end_expected and self.notes.is_between_cells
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

    def _counts(self, untracked: int) -> Row:
        kept = sum(area.kept + int(area.open_poll()["repeats"].sum()) for area in self._areas)
        dropped = sum(area.dropped for area in self._areas)
        filtered = sum(int(area.now["filtered"]) for area in self._areas)
        # A call is in flight until its record has been read.
        made = max(sum(int(area.now["made"]) for area in self._areas), kept + dropped + filtered)
        in_flight = made - kept - dropped - filtered
        return {
            "made": made + untracked,
            "kept": kept,
            "filtered": filtered,
            "dropped": dropped + untracked,
            "in_flight": in_flight,
        }

    def describe(
        self, out: BatchBuilder, final: bool, requests: int, lost: list[int]
    ) -> dict[str, list[Row]]:
        """Gives the rank's rows of the tables of the present, and appends its activity."""
        threads = [self._thread_row(area, requests) for area in self._areas]
        in_flight = [row for row in threads if row["start_ns"] is not None]
        shown = min(in_flight, key=lambda row: row["start_ns"], default=None) or max(
            threads, key=lambda row: row["last_end_ns"] or 0, default={}
        )
        state = self._state(final, bool(in_flight))
        if state == "in_mpi" or (state == "dead" and in_flight):
            since_ns = shown["start_ns"]
        elif state == "failed":
            since_ns = self.notes.state_ns
        else:
            since_ns = max(shown.get("last_end_ns") or 0, self.notes.state_ns, self.first_ns)
        # The time of a dead rank's last call ends when the rank was last seen.
        end_ns = max([self.seen_ns, since_ns, *(row["last_end_ns"] or 0 for row in threads)])
        completed = sum(int(area.now["mpi_ticks"]) for area in self._areas)
        mpi_ns = self._clock.duration_ns(completed) + sum(
            _spent_ns(row, end_ns) for row in in_flight
        )
        self._mpi_ns = max(self._mpi_ns, mpi_ns)
        self.seen_ns, self.state = end_ns, state
        level, counts = int(self._header["thread_level"]), self._counts(lost[Lost.THREADS])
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
                "first_seen_ns": self.first_ns,
                "seen_ns": end_ns,
                "ready_ns": self.notes.ready_ns,
                "exit_ns": self.notes.exit_ns,
                "late": bool(self._header["late"]),
                "thread_level": THREAD_LEVELS[level] if level in range(4) else None,
                "agent": self.notes.has_agent,
            }
        )
        self._sample_activity(out, final)
        return {"ranks": [row], "threads": threads, "stacks": self._stack_rows(counts["made"])}

    def _sample_activity(self, out: BatchBuilder, final: bool) -> None:
        calls = sum(
            int(area.now[name]) for area in self._areas for name in ("progress", "failed_polls")
        )
        last_ns, last = self._sampled
        sample = calls, self._mpi_ns, self.notes.state_ns
        idle_ns = self.notes.idle_ns(self.seen_ns)
        self.suspension.assign(self.seen_ns, self._mpi_ns, idle_ns)
        sums = {
            "calls": calls,
            "mpi_ns": self._mpi_ns,
            "idle_ns": idle_ns,
            "suspended_compute_ns": self.suspension.compute_ns,
            "suspended_mpi_ns": self.suspension.mpi_ns,
            "receives": int(self._header["receives_posted"]),
        }
        rows = [{"time_ns": self.seen_ns, "cpu_ns": self._cpu_ns or 0, **sums}]
        if not last:
            rows.insert(0, {"time_ns": self.first_ns, "calls": 0, "mpi_ns": 0, "idle_ns": 0})
        elif sample != last:
            # Without it, the change would be spread over the idle time before it.
            rows = self._left_out + rows
        elif self.notes.is_between_cells and self.seen_ns - last_ns < _IDLE_SAMPLE_NS and not final:
            self._left_out = rows
            return
        out.append("activity", [self.identity | row for row in rows])
        self._sampled, self._left_out = (self.seen_ns, sample), []
        if not final and (sizes := self._process.memory.read(self.seen_ns)) is not None:
            span = {"start_ns": self.seen_ns, "end_ns": self.seen_ns}
            out.append(
                "memory", [self.identity | span | sizes | {"calls": calls, "idle_ns": idle_ns}]
            )

    def _stack_rows(self, made: int) -> list[Row]:
        recorder = {"tool": "recorder", "kind": "recorder", "origin": "always first"}
        counts = {"position": 0, "enabled": True, "calls": made, "passed_by": 0, "errors": 0}
        rows = [self.identity | recorder | counts | {"added_ns": self.first_ns}]
        for position, (number, enabled) in enumerate(self.notes.layers, 1):
            layers = [area.area.layers[number] for area in self._areas]
            calls, ticks, passed_by = (
                sum(int(layer[field]) for layer in layers)
                for field in ("calls", "self_ticks", "passed_by")
            )
            counts = {"calls": calls, "self_ns": self._clock.duration_ns(ticks)}
            place = {"position": position, "enabled": enabled, "passed_by": passed_by}
            rows.append(self.identity | self.notes.tools[number] | counts | place)
        return rows
