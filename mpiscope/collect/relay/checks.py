"""Reads the tables that the checks keep in a rank: faults, uses, windows and objects."""

from typing import NamedTuple

import numpy as np

from mpiscope.collect.clock import Clock, now_ticks
from mpiscope.collect.relay.batch_builder import Columns, Part
from mpiscope.collect.relay.notes import NoteReader
from mpiscope.collect.relay.segment import Array, Segment
from mpiscope.probe.layout import Kind
from mpiscope.recording import Row
from mpiscope.recording.codes import Problem

# Counts change with each call, and a table of the present is written whole. So they are read only
# this often, and more rarely where the job has more than so many rows.
_PERIOD_NS, _ROWS_A_PERIOD = 1_500_000_000, 20_000
_MANY_REQUESTS, _LONG_PENDING_NS = 1000, 2_000_000_000
_PROBLEMS = {int(each): each.name.lower() for each in Problem}
_KINDS = {int(each): each.name.lower() for each in Kind}


class CheckTables(NamedTuple):
    faults: Array
    uses: Array
    reaches: Array
    object_sites: Array
    # Requests that nothing has waited for in a while, if there are many.
    unwaited: Array


class CheckReader:
    def __init__(self, identity: Row, notes: NoteReader, clock: Clock, job_size: int) -> None:
        self._identity, self._notes, self._clock = identity, notes, clock
        self._job_size = job_size
        self._read_ns = -_PERIOD_NS
        self._rows: list[int] = []
        self._reported: dict[str, bytes] = {}

    def copy(self, segment: Segment, now_ns: int, at_rest: bool, final: bool) -> CheckTables | None:
        """None if it is not yet time."""
        rows = segment.check_rows()
        periods = sum(rows) * self._job_size / _ROWS_A_PERIOD
        wait_ns = _PERIOD_NS * (periods if rows != self._rows else max(periods, 1))
        if not at_rest and now_ns < self._read_ns + min(wait_ns, 20 * _PERIOD_NS):
            return None
        self._read_ns, self._rows = now_ns, rows
        faults, uses, reaches, object_sites = segment.check_tables()
        unwaited = segment.pending(if_more_than=_MANY_REQUESTS)
        if len(unwaited):
            ticks = np.maximum(unwaited["posted"], unwaited["polled"])
            age_ns = self._clock.time_ns(now_ticks()) - self._clock.times_ns(ticks)
            unwaited = unwaited[(unwaited["waiter"] == 0) & (final | (age_ns > _LONG_PENDING_NS))]
        return CheckTables(faults, uses, reaches, object_sites, unwaited)

    def changes(self, found: CheckTables) -> dict[str, Part]:
        """The rank's part of each table that has changed. Its notes must have been read."""
        parts: dict[str, Part] = {}
        if self._has_changed("faults", found.faults):
            parts["faults"] = [self._fault(row) for row in found.faults]
        if self._has_changed("signature_uses", found.uses):
            parts["signature_uses"] = self._uses(found.uses[found.uses["span"] != 0])
        if self._has_changed("window_reaches", found.reaches):
            parts["window_reaches"] = self._reaches(found.reaches)
        if self._has_changed("objects", found.object_sites, found.unwaited["key"]):
            parts["objects"] = self._objects(found.object_sites) + self._requests(found.unwaited)
        return parts

    def _has_changed(self, table: str, *arrays: Array) -> bool:
        before = self._reported.get(table, b"")
        self._reported[table] = b"".join(array.tobytes() for array in arrays)
        return self._reported[table] != before

    def _row(self, key: int, ticks: int, **fields: object) -> Row:
        time_ns = self._clock.time_ns(int(ticks))
        return self._identity | self._notes.call(int(key)) | {"time_ns": time_ns} | fields

    def _fault(self, fault: Array) -> Row:
        notes, problem, value = self._notes, int(fault["problem"]), int(fault["value"])
        has_failed = problem in (Problem.FAILED, Problem.FATAL)
        return self._row(
            int(fault["key"]),
            int(fault["ticks"]),
            problem=_PROBLEMS.get(problem, "unknown"),
            **notes.call(int(fault["other_key"]), "other_"),
            comm=notes.comms.one(int(fault["comm"])) or None,
            count=int(fault["count"]),
            value=value,
            other_value=int(fault["other_value"]),
            error=notes.arguments.error(value) if has_failed else None,
            arguments=notes.arguments.describe(fault["arguments"]),
            text=fault["text"].tobytes().partition(b"\0")[0].decode(errors="replace") or None,
        )

    def _uses(self, uses: Array) -> Columns:
        return {
            **{name: np.full(len(uses), value, np.int32) for name, value in self._identity.items()},
            "signature": uses["signature"].astype(np.int32),
            "comm": self._notes.comms.many(uses["comm"]),
            "peer": self._notes.peers.many(uses["peer"]),
            **{name: uses[name] for name in ("tag", "first", "stride")},
            "last": uses["span"].astype(np.uint32),
            "count": (uses["span"] >> 32).astype(np.uint32),
        }

    def _reaches(self, reaches: Array) -> list[Row]:
        sums = reaches["key"] + reaches["displacement"] + reaches["bytes"]
        return [
            self._row(key, ticks, displacement=displacement, bytes=size)
            | {"comm": self._notes.comms.one(comm), "ordinal": ordinal}
            | {"peer": self._notes.peers.one(peer)}
            for comm, ordinal, peer, ticks, key, displacement, size, _ in reaches[
                sums == reaches["check"]
            ].tolist()
        ]

    def _objects(self, sites: Array) -> list[Row]:
        return [
            self._row(key, ticks, kind=_KINDS.get(kind, "unknown"), made=made, live=live)
            for key, kind, ticks, made, live in sites[sites["live"] > 0].tolist()
        ]

    def _requests(self, unwaited: Array) -> list[Row]:
        oldest_first = unwaited[np.argsort(unwaited["posted"])]
        without_regions = oldest_first["key"] & ~np.uint64(0xFFFF0000)
        keys, firsts, counts = np.unique(without_regions, return_index=True, return_counts=True)
        return [
            self._row(key, ticks, kind="pending request", live=int(count))
            for key, ticks, count in zip(keys, oldest_first["posted"][firsts], counts, strict=True)
        ]
