"""Sends a simulated job to a real hub, over TCP with CURVE.

Each node has a real relay's builder, sender and link, so the messages and the files are a relay's.
Only reading the ranks' segments is left out. One process plays all nodes.
"""

import contextlib
import gc
import multiprocessing
import resource
import time

import msgspec
import numpy as np
import simulated
import zmq

from mpiscope.collect.client.collector import Collector
from mpiscope.collect.relay.batch_builder import BatchBuilder, DeltaEncoder, pack
from mpiscope.collect.relay.hub_socket import HubSocket
from mpiscope.collect.relay.record_files import FileState
from mpiscope.collect.relay.sender import BatchSender
from mpiscope.collect.relay.shared_rows import SharedRows
from mpiscope.collect.relay.uplink import Uplink
from mpiscope.protocol.batch import NULLS, CommDefinition, LibraryInfo, PackedRows, SiteDefinition
from mpiscope.protocol.relay_hub import RankClaim
from mpiscope.recording.schema import TABLES

HANG_AFTER_S = 3
_SETTLING_ROUNDS = 4
_ARRAYS = ("records", "totals", "traffic", "pending", "channels")


class _Builder(BatchBuilder):
    """It also takes rows that are packed already, since making each one's `dict` is slow."""

    def __init__(self, now_ns):
        super().__init__(now_ns, full=True)
        self.packed = {}

    def finish(self, shared=None):
        batch = super().finish(shared)
        batch.appended |= self.packed
        return batch


def _introduction(job):
    """What a relay makes of rank 0's first notes. The other ranks report the same."""
    out = BatchBuilder(0, full=True)
    out.batch.library = LibraryInfo("Simulated ranks", "mpich", job.size)
    sites = job.definitions()["sites"].drop("site", "path", "method")
    out.batch.sites = [SiteDefinition(*row) for row in sites.rows()]
    out.batch.comms = [CommDefinition(1, 0, 1, "MPI_COMM_WORLD", members=[(0, job.size, 1)])]
    for table, rows in simulated.Ranks(job, [0]).readings().items():
        out.append(table, rows.to_dicts())
    return out.finish(SharedRows())


class Node:
    """Sends what the relay of one node would."""

    def __init__(self, ticket, job, number, shares_disk):
        first = number * simulated.RANKS_A_NODE
        self.ranks = range(first, first + simulated.RANKS_A_NODE)
        elsewhere = msgspec.structs.replace(ticket, path="/nowhere/relay")
        self.uplink = Uplink(HubSocket(elsewhere, zmq.Poller()), time.monotonic())
        self.uplink.claims = [RankClaim(f"simulated {rank}", 0, rank) for rank in self.ranks]
        # Its rate is by the time that the ranks have worked, which leaves out any hold-up.
        self.sender, self._worked_s = BatchSender(self.uplink, 0.0), 0.0
        if not shares_disk:
            self.sender.files.state = FileState.REFUSED
        self._job, self._number, self._deltas = job, number, DeltaEncoder()
        # For each rank that is not streamed: since when, until when, and its calls.
        self._unstreamed, self._has_open_drops = {}, False

    def step(self):
        self.uplink.step(time.monotonic())
        return self.sender.is_ready()

    def unacked(self):
        return self.uplink.sent - self.uplink.acked

    def introduce(self, first, now_ns):
        out, (reading,) = _Builder(now_ns), first.cvar_readings
        readings = [msgspec.structs.replace(reading, rank=rank) for rank in self.ranks]
        out.batch = msgspec.structs.replace(first, now_ns=now_ns, cvar_readings=readings)
        psets = {name: two * len(self.ranks) for name, two in first.appended["psets"].lists.items()}
        psets["rank"] = [rank for rank in self.ranks for _ in range(2)]
        psets["members"][1::2] = [[rank] for rank in self.ranks]
        out.packed["psets"] = PackedRows(lists=psets)
        if 0 in self.ranks:
            out.packed["catalog"] = first.appended["catalog"]
        self.uplink.claims = []
        self.sender.send(out, self._worked_s)

    def streamed_ranks(self):
        """How many of its ranks the hub lets it stream in the next round."""
        most = self.sender.most_records / (self._job.steps_a_round * simulated.RECORDS_A_STEP)
        return int(min(most, len(self.ranks)))

    def send(self, tables, now_ns, streamed):
        """`streamed` is None in a round without calls."""
        out = _Builder(now_ns)
        for table, (firsts, columns) in tables.items():
            own = slice(*firsts[self._number : self._number + 2])
            part = {name: column[own] for name, column in columns.items()}
            if table == "ranks" and self._has_open_drops:
                part["dropped"] = self._dropped
                part["kept"] = np.subtract(part["kept"], self._dropped).tolist()
            if own.start < own.stop:
                self._add(out, table, pack([part]) if table in _ARRAYS else PackedRows(lists=part))
        if streamed is not None:
            out.records = len(self.ranks) * self._job.steps_a_round * simulated.RECORDS_A_STEP
        self._report_losses(out, now_ns, streamed)
        self._worked_s += self._job.round_ns / 1e9
        self.sender.send(out, self._worked_s)

    def _add(self, out, table, rows):
        if TABLES[table].latest:
            out.batch.latest[table] = self._deltas.shorten(table, rows)
        else:
            out.packed[table] = rows

    def leave_out(self, streamed, now_ns):
        """Counts a round's calls of all ranks but the first so many."""
        calls = self._job.steps_a_round * simulated.CALLS_A_STEP
        for place in range(streamed, len(self.ranks)):
            if not self._has_open_drops:
                self._has_open_drops, self._dropped = True, [0] * len(self.ranks)
            start_ns, _, count = self._unstreamed.get(place, (now_ns - self._job.round_ns, 0, 0))
            self._unstreamed[place] = start_ns, now_ns, count + calls
        if self._has_open_drops:
            self._dropped = [n + calls * (at >= streamed) for at, n in enumerate(self._dropped)]

    def _report_losses(self, out, now_ns, streamed):
        if streamed is None:
            streamed = len(self.ranks) if self.sender.most_records else 0
        ended = {at: self._unstreamed.pop(at) for at in list(self._unstreamed) if at < streamed}
        if ended:
            self._add(out, "drops", self._drops(ended))
        if self._has_open_drops:
            self._add(out, "open_drops", self._drops(self._unstreamed))

    def _drops(self, stretches):
        if not stretches:
            return PackedRows()
        same = {"generation": 0, "thread": 0, "stage": "rate", "name": "calls"}
        lists = {name: [value] * len(stretches) for name, value in same.items()}
        lists["rank"] = [self.ranks.start + place for place in stretches]
        columns = map(list, zip(*stretches.values(), strict=True))
        return PackedRows(
            lists=lists | dict(zip(("start_ns", "end_ns", "count"), columns, strict=True))
        )


def _as_sent(table, rows, job):
    """Where each node's rows begin, and the table's columns as the wire has them."""
    rows = rows if rows["rank"].is_sorted() else rows.sort("rank", maintain_order=True)
    edges = np.arange(0, job.size + 1, simulated.RANKS_A_NODE)
    firsts = rows["rank"].to_numpy().searchsorted(edges).tolist()
    if table not in _ARRAYS:
        return firsts, {column.name: _as_list(column) for column in rows}
    filled = (c.fill_null(NULLS[c.name]) if c.has_nulls() else c for c in rows)
    return firsts, {column.name: column.to_numpy() for column in filled}


def _as_list(column):
    if column.null_count() == len(column):
        return [None] * len(column)
    if column.name == "cpus":
        return column[: simulated.RANKS_A_NODE].to_list() * (len(column) // simulated.RANKS_A_NODE)
    return column.to_list()


def _replay(ticket, job, shares_disk, pipe):
    """Reports each round, and takes "hang" and "stop" from the pipe."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()
    count, nodes = job.size // simulated.RANKS_A_NODE, []
    zmq.Context.instance().set(zmq.MAX_SOCKETS, count + 16)

    def step_until(condition, some):
        while not all([node.step() and condition(node) for node in some]):  # noqa: C419
            time.sleep(0.002 if len(some) < 64 else 0.1)

    for first in range(0, count, 32):
        new = [Node(ticket, job, n, shares_disk) for n in range(first, min(first + 32, count))]
        step_until(lambda node: node.uplink.clock and node.uplink.assignments, new)
        nodes += new
    now_ns = nodes[0].uplink.clock.now_ns
    introduction = _introduction(job)
    for node in nodes:
        node.introduce(introduction, now_ns())
    step_until(lambda node: not node.unacked(), nodes)
    ranks, told, rounds = simulated.Ranks(job, range(job.size), now_ns()), [], 0
    while "stop" not in told:
        # The first round has all ranks' records. The job waits until the hub has chosen.
        most_unacked = 0 if rounds < _SETTLING_ROUNDS else 1
        step_until(lambda node, most=most_unacked: node.unacked() <= most, nodes)
        # A relay that is held up reads later, and never falls behind.
        ranks.now_ns = max(ranks.now_ns, now_ns() - job.round_ns // 2)
        if pipe.poll():
            told.append(pipe.recv())
            stuck_s = time.monotonic() + (ranks.now_ns - now_ns()) / 1e9
            pipe.send({"told": told[-1], "stuck_s": stuck_s})
        streamed = [None if told else node.streamed_ranks() for node in nodes]
        if told:
            tables = ranks.hang()
        else:
            rounds += 1
            tables = ranks.work((np.arange(simulated.RANKS_A_NODE) < np.c_[streamed]).ravel())
        tables = {table: _as_sent(table, rows, job) for table, rows in tables.items()}
        time.sleep(max(ranks.now_ns - now_ns(), 0) / 1e9)
        for node, most in zip(nodes, streamed, strict=True):
            if most is not None:
                node.leave_out(most, ranks.now_ns)
            node.send(tables, ranks.now_ns, most)
        writing = sum(node.sender.files.is_writing for node in nodes)
        pipe.send(
            {
                "rounds": rounds,
                "writing": writing,
                "streamed": sum(filter(None, streamed)),
            }
        )
    step_until(lambda node: True, nodes)
    for node in nodes:
        out = BatchBuilder(now_ns(), full=True)
        out.batch.last = True
        node.sender.send(out, time.monotonic())
    step_until(lambda node: not node.unacked(), nodes)
    pipe.send({"ended": True})


class Replay:
    """`last` has the latest of each thing that the nodes have reported."""

    def __init__(self, pipe, hub_pid):
        self._pipe, self.hub_pid, self.last = pipe, hub_pid, {}

    def wait_for(self, key):
        """Takes all reports so far, and then those up to the next that has the key."""
        while self._pipe.poll():
            self._take()
        return self._next(key)

    def tell(self, word):
        """Gives the time on the monotonic clock at which the ranks' last calls end."""
        self._pipe.send(word)
        return self._next("stuck_s")

    def stop(self):
        self.tell("stop")
        self._next("ended")

    def _next(self, key):
        while key not in (report := self._take()):
            pass
        return report[key]

    def _take(self):
        self.last |= (report := self._pipe.recv())
        return report


@contextlib.contextmanager
def replay(path, job, shares_disk=True):
    """The job runs from the first round on, until the end of the block."""
    path.mkdir()
    spawning = multiprocessing.get_context("spawn")
    pipe, far_end = spawning.Pipe()
    info = {"command": ["simulated"], "hang_after_s": HANG_AFTER_S}
    with contextlib.closing(Collector(path, info, job.size, 2**31, "127.0.0.1")) as collector:
        collector.wait_until_ready()
        arguments = collector.ticket, job, shares_disk, far_end
        nodes = spawning.Process(target=_replay, args=arguments, daemon=True)
        nodes.start()
        far_end.close()
        try:
            running = Replay(pipe, collector._hub.pid)
            running.wait_for("rounds")
            yield running
            running.stop()
            nodes.join()
        finally:
            nodes.kill()
