"""4,096 simulated ranks on 64 nodes, and about a tenth of that, replayed in real time.

Each node has its own relay's link, over TCP with CURVE, to a real hub. A real dashboard follows
the recording. The ranks make 60 calls a second each, and in the end hang in a ring of receives.
"""

import asyncio
import contextlib
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np
import simulated
import zmq
from measuring import cpu_s, print_heading, print_row
from viewer import Viewer, peak_mib, print_growth, timed_ms

import mpiscope
from mpiscope.collect.client.collector import Collector
from mpiscope.collect.relay.batch_builder import DeltaEncoder, pack
from mpiscope.collect.relay.hub_socket import HubSocket
from mpiscope.collect.relay.uplink import Uplink
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.views import VIEWS
from mpiscope.protocol.batch import (
    NULLS,
    Batch,
    CommDefinition,
    LibraryInfo,
    PackedRows,
    SiteDefinition,
)
from mpiscope.protocol.relay_hub import RankClaim
from mpiscope.recording.schema import TABLES

NODES = (7, 64)
REFRESHES = 3
HANG_AFTER_S = 3
_ARRAYS = ("records", "totals", "traffic", "pending", "channels")


class Node:
    """Sends what the relay of one node would."""

    def __init__(self, ticket, job, number, poller):
        first = number * simulated.RANKS_A_NODE
        self.ranks = range(first, first + simulated.RANKS_A_NODE)
        elsewhere = msgspec.structs.replace(ticket, path="/nowhere/relay")
        self.uplink = Uplink(HubSocket(elsewhere, poller), time.monotonic())
        self.uplink.claims = [RankClaim(f"simulated {rank}", 0, rank) for rank in self.ranks]
        self._job, self._deltas = job, DeltaEncoder()

    def introduce(self, now_ns):
        batch = Batch(now_ns, library=LibraryInfo("Simulated ranks", "mpich", self._job.size))
        sites = self._job.definitions()["sites"].drop("site", "path", "method").rows()
        batch.sites = [SiteDefinition(*site) for site in sites]
        batch.comms = [CommDefinition(1, 0, 1, "MPI_COMM_WORLD", members=[(0, self._job.size, 1)])]
        for table, rows in simulated.Ranks(self._job, self.ranks, now_ns).readings().items():
            if table != "catalog" or 0 in self.ranks:
                batch.appended[table] = PackedRows(lists=rows.to_dict(as_series=False))
        self.uplink.claims = []
        self.uplink.send(batch)

    def send(self, tables, now_ns):
        batch = Batch(now_ns)
        for table, (ranks, columns) in tables.items():
            own = slice(*np.searchsorted(ranks, [self.ranks.start, self.ranks.stop]))
            part = {name: column[own] for name, column in columns.items()}
            rows = pack([part]) if table in _ARRAYS else PackedRows(lists=part)
            if TABLES[table].latest:
                batch.latest[table] = self._deltas.shorten(table, rows)
            else:
                batch.appended[table] = rows
        self.uplink.send(batch)


def as_sent(table, rows):
    """A table's ranks, and its columns as the wire has them."""
    rows = rows if rows["rank"].is_sorted() else rows.sort("rank", maintain_order=True)
    if table not in _ARRAYS:
        return rows["rank"].to_numpy(), rows.to_dict(as_series=False)
    filled = (c.fill_null(NULLS[c.name]) if c.has_nulls() else c for c in rows)
    return rows["rank"].to_numpy(), {column.name: column.to_numpy() for column in filled}


def replay(ticket, job, pipe):
    """Reports "begun", and once told to hang, when the hang will have lasted long enough."""
    poller = zmq.Poller()
    nodes = [Node(ticket, job, n, poller) for n in range(job.size // simulated.RANKS_A_NODE)]

    def step_until(condition):
        while True:
            for node in nodes:
                node.uplink.step(time.monotonic())
            if condition():
                return
            poller.poll(20)

    step_until(lambda: all(node.uplink.clock and node.uplink.assignments for node in nodes))
    now_ns = nodes[0].uplink.clock.now_ns
    for node in nodes:
        node.introduce(now_ns())
        step_until(lambda node=node: node.uplink.acked == node.uplink.sent)
    ranks, told, rounds, behind_ns = simulated.Ranks(job, range(job.size), now_ns()), [], 0, 0
    pipe.send("begun")
    while "stop" not in told:
        if pipe.poll():
            told.append(pipe.recv())
            pipe.send(time.monotonic() + (ranks.now_ns - now_ns()) / 1e9 + HANG_AFTER_S)
        rounds += not told
        tables = ranks.hang() if told else ranks.work()
        tables = {table: as_sent(table, rows) for table, rows in tables.items()}
        step_until(lambda: now_ns() >= ranks.now_ns and all(n.uplink.has_room() for n in nodes))
        behind_ns = max(behind_ns, now_ns() - ranks.now_ns)
        for node in nodes:
            node.send(tables, ranks.now_ns)
    for node in nodes:
        node.uplink.send(Batch(now_ns(), last=True))
    step_until(lambda: all(node.uplink.acked == node.uplink.sent for node in nodes))
    pipe.send((rounds, behind_ns))


async def browse(url, pipe, figures):
    for view in VIEWS:
        opening = asyncio.ensure_future(Viewer.open(url, view))
        figures["first"].append(await timed_ms(opening))
        for _ in range(REFRESHES):
            # By then there is news, so the server does not hold the request.
            await asyncio.sleep(1.2)
            figures[view].append(await timed_ms(opening.result().refresh()))
        opening.result().close()
    viewer = await Viewer.open(url, "overview")
    pipe.send("hang")
    due = await asyncio.to_thread(pipe.recv)
    while "Deadlock" not in await viewer.refresh():
        assert time.monotonic() < due + 60, "the hang was not found"
    figures["banner"].append(1000 * (time.monotonic() - due))
    viewer.close()


def measure(path, nodes):
    job, figures = simulated.Job(nodes * simulated.RANKS_A_NODE, 10, 10**9), defaultdict(list)
    path.mkdir()
    spawning = multiprocessing.get_context("spawn")
    pipe, far_end = spawning.Pipe()
    info = {"command": ["simulated"], "hang_after_s": HANG_AFTER_S}
    with contextlib.closing(Collector(path, info, job.size, 2**31, "127.0.0.1")) as collector:
        collector.wait_until_ready()
        relays = spawning.Process(target=replay, args=(collector.ticket, job, far_end), daemon=True)
        relays.start()
        far_end.close()
        with contextlib.closing(DashboardProcess(path)) as dashboard:
            pipe.recv()
            url, hub = dashboard.url, collector._hub.pid
            start, before_s = time.monotonic(), cpu_s(hub)
            asyncio.run(browse(url, pipe, figures))
            figures["share"].append(100 * (cpu_s(hub) - before_s) / (time.monotonic() - start))
            figures["hub"].append(peak_mib(hub))
            figures["dashboard"].append(peak_mib(dashboard._process.pid))
        run, start = mpiscope.open(path), time.monotonic()
        hang = run.diagnose()[0]
        figures["diagnose"].append(1000 * (time.monotonic() - start))
        assert (hang.kind, len(hang.ranks)) == ("deadlock", job.size)
        pipe.send("stop")
        pipe.recv()
        rounds, behind_ns = pipe.recv()
        relays.join()
    assert mpiscope.open(path).profile()["calls"].sum() == rounds * job.calls_a_round
    figures["behind"].append(behind_ns / 1e6)
    return figures


def main(*nodes):
    small, large = map(int, nodes or NODES)
    with tempfile.TemporaryDirectory() as folder:
        tenth, full = measure(Path(folder, "tenth"), small), measure(Path(folder, "full"), large)
    ranks = simulated.RANKS_A_NODE
    print_heading(f"{large * ranks:,} simulated ranks (x: against {small * ranks:,})")
    rows = [
        *((view, f"ms to refresh {view}", 250) for view in VIEWS),
        ("first", "ms to a page's first view", None),
        ("diagnose", "ms for diagnose() of the hang", 2000),
        ("banner", "ms from a hang to its banner", 2000),
        ("hub", "MiB of the hub, at its peak", 1024),
        ("share", "% of a core, the hub", None),
        ("dashboard", "MiB of the dashboard, at its peak", None),
    ]
    for key, name, limit in rows:
        print_growth(name, tenth[key], full[key], limit)
    print_row("ms that the replay fell behind, at most", f"{full['behind'][0]:,.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
