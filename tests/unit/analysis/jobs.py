"""Writes the recording of a job from a description of what each rank has done and is doing.

    job = Job(2)
    job[0].did(send(1, tag=1)).finalizes()
    job[1].blocks_in(recv(0, tag=2))
    [finding] = job.hangs(now_s=5)

A rank is computing unless told otherwise. Times are in seconds, and calls block at 1 s by default.
Nothing checks that MPI could have got into the state that is described.
"""

import contextlib
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import polars as pl

from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.recording.codes import Flag, Op
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

WORLD, ANY, FILE = 1, None, "app.py"
MAIN_TID = 100


def ns(seconds):
    return round(seconds * 1e9)


class Call(NamedTuple):
    function: str
    op: int = Op.NONE
    comm: int | None = None
    peer: int | None = None
    tag: int | None = None
    flags: int = 0
    line: int = 1
    method: str | None = None
    # The lines that led to its own, outermost first.
    callers: tuple[int, ...] | None = None

    def by(self, method, *callers):
        """The same call, with its method and its path on record."""
        return self._replace(method=method, callers=callers)


def send(dest, tag=0, comm=WORLD, function="Send", line=1):
    modes = {"Ssend": Flag.SYNCHRONOUS, "Issend": Flag.SYNCHRONOUS, "Ibsend": Flag.BUFFERED}
    return Call(function, Op.SEND, comm, dest, tag, modes.get(function, 0), line)


def recv(source, tag=0, comm=WORLD, function="Recv", line=1):
    flags = Flag.ANY_SOURCE * (source is ANY) | Flag.ANY_TAG * (tag is ANY)
    op = Op.PROBE if function in ("Probe", "Iprobe") else Op.RECEIVE
    return Call(function, op, comm, source, tag, flags, line)


def collective(function="Barrier", root=None, comm=WORLD, line=1):
    return Call(function, Op.COLLECTIVE, comm, root, line=line)


class Rank:
    """The methods that describe what it does give the rank back, so that they can be chained."""

    def __init__(self, job, number):
        self._job, self._identity = job, {"generation": 0, "rank": number}
        self._rows = defaultdict(list)
        self._ranks_row = {"state": "computing", "thread_level": "single", "agent": False}
        self._channels = defaultdict(Counter)
        self._threads = {0: {}}
        self._polls = None
        self._completed = 0
        # When the relay read its pending operations, if not just after its last call began.
        self.pending_read_s = None
        # Calls that it has completed since then, which its counts lack.
        self.unread_calls = 0
        self.last_seen_s = None
        self.unseen_tids = []
        # Its CPU time at the relay's last three looks, while it is in a call.
        self.cpu_ns = (1, 2, 3)

    def did(self, *calls):
        """Made calls that have returned. A receive names the message that it got."""
        for call in calls:
            self._completed += 1
            times = {"start_ns": self._completed, "end_ns": self._completed, "repeats": 1}
            row = self._enter(call) | times | {"thread": 0, "seq": self._completed, "outside_ns": 0}
            self.add("records", **row | {"flags": call.flags | Flag.POSTS | Flag.COMPLETES})
            if call.op == Op.RECEIVE:
                self._channels[call.comm, call.peer, call.tag]["received"] += 1
        return self

    def posted(self, call):
        """Started a nonblocking operation. Gives its request."""
        self._completed += 1
        return self._pending(self._enter(call))

    def blocks_in(self, call, since_s=1, thread=0, **columns):
        row = self._enter(call)
        self._threads[thread] = row | {"start_ns": ns(since_s)} | columns
        if call.op == Op.RECEIVE:
            self._pending(row | {"waiter": thread})
        return self.has(state="in_mpi")

    def waits_for(self, *requests, function="Waitall", thread=0):
        for request in requests:
            request["waiter"] = thread
        return self.blocks_in(Call(function), thread=thread)

    def polls(self, call, *requests, every_s=1e-6, inside_s=0, cpu_share=1, until_s=None):
        """Has polled in vain since 1 s, with `inside_s` of each turn spent in MPI."""
        self._threads[0] = self._enter(call) | {"polling_since_ns": ns(1)}
        self._polls = every_s, inside_s, cpu_share, until_s
        for request in requests:
            request["polled_ns"] = ns(1)
        return self

    def finalizes(self):
        return self.blocks_in(Call("Finalize", flags=Flag.PAST_CALLBACKS))

    def joined(self, comm):
        self._channels[comm, None, None]["sent"] += 0

    def forgot(self, *comms):
        """Freed these communicators so long ago that their counts are gone."""
        for key in [key for key in self._channels if key[0] in comms]:
            del self._channels[key]
        return self

    def never_stood_still(self):
        """The relay has no counts of it."""
        self._channels.clear()
        self.pending_read_s = 0
        return self

    def raised(self, error, line):
        return self.has(error=error, error_file=FILE, error_line=line)

    def died(self, at_s):
        self.last_seen_s = at_s
        return self.has(state="dead")

    def has(self, **columns):
        """Sets columns of its row of `ranks`."""
        self._ranks_row |= columns
        return self

    def sampled(self, at_s, thread=0, kind="python", asleep=False, parked=False, line=1, code=""):
        """Its agent saw a thread."""
        text = f"  {FILE}, line {line}, in work\n    {code}".rstrip()
        stack = {"file": FILE, "line": line, "stack": text}
        state = {"kind": kind, "asleep": asleep or parked, "parked": parked}
        self.add("samples", time_ns=ns(at_s), tid=MAIN_TID + thread, **state, **stack)
        return self.has(agent=True)

    def add(self, table, **columns):
        """Gives it a row in any table."""
        self._rows[table].append(self._identity | columns)
        return self

    def _pending(self, row):
        self.add("pending", **row, request=len(self._rows["pending"]) + 1, posted_ns=0)
        return self._rows["pending"][-1]

    def _enter(self, call):
        """Counts a call as the probe does, and gives its columns."""
        place = self._job.number(call.function, call.line, call.method, call.callers)
        self.has(**place)
        row = {"op": int(call.op), "flags": int(call.flags), "bytes": 8, **place}
        row |= {"comm": call.comm, "peer": call.peer, "tag": call.tag}
        if call.op in (Op.SEND, Op.COLLECTIVE):
            route = (call.peer, call.tag) if call.op == Op.SEND else (None, None)
            channel = self._channels[call.comm, *route]
            channel["sent"] += 1
            channel["function"], channel["site"] = place["function"], place["site"]
            row["ordinal"] = channel["sent"]
        return row

    def rows(self, now_s):
        """Its rows of each table, as a relay would have reported them at that time."""
        seen_s = self.last_seen_s or now_s
        threads = [
            {"thread": number, "tid": MAIN_TID + number, "alive": True, **row}
            | {"progress": 0 if number else self._completed + self.unread_calls, "polled_ns": 0}
            for number, row in self._threads.items()
        ]
        activity = []
        if any("start_ns" in row for row in threads):
            activity = [
                {"time_ns": ns(seen_s) - 2 + look, "cpu_ns": cpu_ns, "idle_ns": 0}
                | {"calls": self._completed, "mpi_ns": 0}
                for look, cpu_ns in enumerate(self.cpu_ns)
            ]
        if self._polls:
            every_s, inside_s, cpu_share, until_s = self._polls
            polls = round(((until_s or seen_s) - 1) / every_s)
            threads[0] |= {"polls": polls, "polled_ns": ns(polls * inside_s)}
            threads[0]["last_end_ns"] = ns(until_s or seen_s)
            activity = [
                {"time_ns": ns(time_s), "cpu_ns": ns(time_s * cpu_share), "idle_ns": 0}
                | {"calls": self._completed, "mpi_ns": 0}
                for time_s in (seen_s - 1, seen_s)
            ]
        began_ns = max(row.get("start_ns") or ns(1) for row in threads)
        reading = {
            "time_ns": began_ns + 1 if self.pending_read_s is None else ns(self.pending_read_s),
            "progress": self._completed,
            "tids": [row["tid"] for row in threads] + self.unseen_tids,
        }
        present = {
            "ranks": [self._ranks_row | {"seen_ns": ns(seen_s)}],
            "threads": threads,
            "stills": [reading],
            "activity": activity,
            "channels": [
                {"comm": comm, "peer": peer, "tag": tag, "sent": 0, "received": 0, **counts}
                for (comm, peer, tag), counts in self._channels.items()
            ],
        }
        for table in present.keys() | self._rows.keys():
            own = [self._identity | row for row in present.get(table, ())]
            yield table, own + self._rows.get(table, [])


class Job:
    """`info` is that of the recording, such as `hang_after_s` and `exit_status`."""

    def __init__(self, size, **info):
        self._info = {"size": size, **info}
        self._ranks = [Rank(self, number) for number in range(size)]
        self._functions, self._sites, self._paths, self._comms = {}, {}, {}, []
        self.comm(range(size), name="MPI_COMM_WORLD")

    def __getitem__(self, number):
        return self._ranks[number]

    def comm(self, members, **columns):
        """Makes a communicator, and gives its number."""
        row = {"generation": 0, "comm": len(self._comms) + 1, "members": list(members)}
        self._comms.append(row | {"verified": True} | columns)
        for number in (*members, *columns.get("remote", ())):
            self[number].joined(row["comm"])
        return row["comm"]

    def number(self, function, line, method=None, callers=None):
        path = 0
        for each in () if callers is None else (*callers, line):
            path = self._paths.setdefault((path, each), len(self._paths) + 1)
        site = self._sites.setdefault((line, path, method), line + 1000 * path)
        number = self._functions.setdefault(f"MPI_{function}", len(self._functions) + 1)
        return {"function": number, "site": site}

    @contextlib.contextmanager
    def snapshot(self, now_s=5, live=True):
        tables = defaultdict(list, communicators=self._comms)
        tables["functions"] = [{"function": n, "name": name} for name, n in self._functions.items()]
        tables["sites"] = [
            {"site": site, "file": FILE, "line": line, "path": path, "method": method}
            for (line, path, method), site in self._sites.items()
        ]
        tables["paths"] = [
            {"path": path, "parent": parent, "function": "work", "file": FILE, "line": line}
            for (parent, line), path in self._paths.items()
        ]
        for rank in self._ranks:
            for table, rows in rank.rows(now_s):
                tables[table] += rows
        with tempfile.TemporaryDirectory() as folder:
            writer = Writer(Path(folder), self._info, budget_bytes=2**22)
            for table, rows in tables.items():
                if rows:
                    give = writer.replace if TABLES[table].latest else writer.append
                    give(table, pl.from_dicts(rows, TABLES[table].columns))
            (writer.commit if live else writer.close)(ns(now_s))
            try:
                yield Reader(Path(folder)).snapshot()
            finally:
                writer.close(ns(now_s))

    def hangs(self, now_s=5, live=True):
        """The findings that explain why it hangs, while it runs or once it has ended."""
        with self.snapshot(now_s, live) as snapshot:
            return [hang.finding for hang in find_hangs(snapshot)]
