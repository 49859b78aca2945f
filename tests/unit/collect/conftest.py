"""A real hub and real relays in one thread, with made-up ranks, links and time."""

import contextlib
import ctypes
import itertools
import json
import mmap
import os
import secrets
import socket
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import zmq

from mpiscope.collect import clock
from mpiscope.collect.hub.core import Hub, HubState
from mpiscope.collect.hub.journal import Journal
from mpiscope.collect.hub.sockets import Incoming
from mpiscope.collect.hub.start import start_hub
from mpiscope.collect.relay.core import Relay, RelayState
from mpiscope.collect.relay.listener import RankListener
from mpiscope.collect.relay.segment import Segment, dtype_of
from mpiscope.collect.relay.uplink import Uplink
from mpiscope.probe import layout
from mpiscope.protocol import relay_hub, wire
from mpiscope.recording import directory
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES

RING_RECORDS = 16
STEP_S = 0.125
MAPPING = relay_hub.TickMapping(0, 0, 1.0)
# Not every build of Python has it in `os`.
memfd_create = ctypes.CDLL(None).memfd_create


class MemoryWriter:
    """Shows in `table` what a reader of the recording would see."""

    path = Path("/nowhere")

    def __init__(self):
        self.info, self.commits, self.closed = {}, 0, False
        self._given, self._committed = defaultdict(list), {}

    def append(self, table, frame):
        self._given[table] = [*self._given[table], frame]

    def has_rows(self, table):
        return bool(self._given[table])

    @property
    def version(self):
        return self.commits

    def replace(self, table, frame):
        self._given[table] = [frame]

    def job_size(self):
        return 1

    def update_info(self, info):
        self.info |= info

    def commit(self, now_ns):
        self._committed, self.commits = dict(self._given), self.commits + 1

    def close(self, now_ns):
        self.commit(now_ns)
        self.closed = True

    def table(self, name):
        return pl.concat(self._committed.get(name) or [pl.DataFrame(schema=TABLES[name].columns)])


class Mailbox(list):
    """The hub's route to a client or to a scripted relay."""

    is_connected = True

    def send(self, message):
        if self.is_connected:
            self.append(message)
        return self.is_connected


class Link:
    """A relay's socket. While it is `cut`, it loses all that is sent either way."""

    is_local = has_address = True

    def __init__(self, run):
        self._run = run
        self.cut = self.dead_hub = False
        self.route = Mailbox()

    def finish_connecting(self):
        return False

    def hub_is_dead(self):
        return self.dead_hub

    def send(self, *frames):
        if not self.cut:
            self._run.incoming.append(Incoming(self.route, False, list(map(memoryview, frames))))

    def receive(self):
        messages, self.route[:] = list(self.route), []
        return [] if self.cut else map(wire.encode, messages)


class Node:
    """A relay, with its `link` to the hub and the socket at which ranks reach it."""

    def __init__(self, run, prestarted):
        self.address, self._poller = f"\0mpiscope-test-{secrets.token_hex(8)}", zmq.Poller()
        server = run.stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(self.address)
        server.listen()
        self.link, self._listener = Link(run), RankListener(server, self._poller)
        self.uplink = Uplink(self.link, run.now, prestarted)
        self.relay, self.killed = Relay(self._listener, self.uplink), False

    def step(self, now):
        if not self.killed and self.relay.state is not RelayState.ENDED:
            self.relay.step([descriptor for descriptor, _ in self._poller.poll(0)], now)

    def close(self):
        for process in self.relay.ranks.open_processes():
            process.close()
        for process in self._listener.processes.values():
            process.link.close()


class Rank:
    """Writes a segment as the probe would, with one thread and one call site."""

    def __init__(self, run, rank, size, spawned):
        self._run, self._files = run, [memfd_create(b"segment", 0), memfd_create(b"checkpoint", 0)]
        for file in self._files:
            run.stack.callback(os.close, file)
        area_bytes = layout.RING_OFFSET + layout.PAGE_BYTES
        os.ftruncate(self._files[0], layout.AREAS_OFFSET + area_bytes)
        self._memory = mmap.mmap(self._files[0], 0)
        self.header = np.frombuffer(self._memory, dtype_of("header"), 1)[0]
        fields = {"magic": layout.MAGIC, "version": layout.VERSION, "phase": layout.Phase.UP}
        fields |= {"rank": rank, "size": size, "spawned": spawned, "areas": 1}
        # The start also tells this segment from the others of the process.
        fields |= {"area_bytes": area_bytes, "start_ticks": run.ticks()}
        for name, value in fields.items():
            self.header[name] = value
        thread = np.frombuffer(self._memory, dtype_of("thread_area"), 1, layout.AREAS_OFFSET)
        thread["ring_records"], thread["slots_used"] = RING_RECORDS, 1
        segment = Segment(os.dup(self._files[0]))
        self._area = segment.area(0)
        segment.close()
        self.note("frame", frame=1, file="app.py", line=3, function="main")
        self.note("site", site=1, line=1)

    def join(self, node):
        self.socket = self._run.stack.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.connect(node.address)
        self.socket.setblocking(False)
        socket.send_fds(self.socket, [b"\n"], self._files)
        return self

    def note(self, kind, **fields):
        line = json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode() + b"\n"
        start = layout.NOTES_OFFSET + int(self.header["notes_head"])
        self._memory[start : start + len(line)] = line
        self.header["notes_head"] += len(line)

    def call(self, times=1, peer=-1):
        thread, slot, key = self._area.header[0], self._area.slots[0], 1 << 32
        for _ in range(times):
            record = self._area.ring[thread["head"] % RING_RECORDS]
            record["start"] = record["end"] = self._run.ticks()
            record["seq"], record["repeats"], record["operation"]["peer"] = thread["head"], 1, peer
            for counter in ("head", "made", "streamed", "progress"):
                thread[counter] += 1
        slot["key"], slot["calls"], slot["check"] = key, thread["made"], key + thread["made"]

    def wake_relay(self):
        self.socket.send(b"\n")

    def end(self):
        self.header["phase"] = layout.Phase.DETACHED
        self.socket.close()

    def received(self):
        """What the relay has sent: None for nothing, and no bytes if the rank may exit."""
        with contextlib.suppress(BlockingIOError):
            return self.socket.recv(4096)
        return None

    def may_start_a_relay(self):
        return os.pread(self._files[1], 1, 0) != b"x"


class Run:
    """Nothing happens but in `wait`. A tick is a nanosecond.

    With a `path`, the hub writes a real recording there.
    """

    def __init__(self, stack, size, networked, path):
        self.stack, self.now, self._size, self._reads = stack, 100.0, size, itertools.count()
        self.recording, self.incoming, self.nodes = MemoryWriter(), [], []
        self.path, self.hub_is_stopped = path, False
        self._journal = [stack.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(2)]  # noqa: SIM115
        if path is None:
            self.hub = Hub(self.recording, Journal(self._journal), size, MAPPING, networked)
        else:
            self._lock = directory.lock(path)
            stack.callback(os.close, self._lock)
            self.replace_hub()

    def replace_hub(self):
        """As after a kill, which loses the messages that the hub has yet to take."""
        settings = {"path": self.path, "info": {}, "budget_bytes": 2**20, "size": self._size}
        settings |= {"network": None, "journal": self._journal, "lock": os.dup(self._lock)}
        self.incoming, self.hub = [], start_hub(settings, MAPPING)

    def ticks(self):
        return int(self.now * 1e9) + next(self._reads)

    def node(self, prestarted=True):
        self.nodes.append(Node(self, prestarted))
        self.stack.callback(self.nodes[-1].close)
        return self.nodes[-1]

    def rank(self, node, rank=0, size=None, spawned=False):
        return Rank(self, rank, size or self._size, spawned).join(node)

    def post(self, *frames, from_client=False, route=None):
        """Sends the hub a message. Gives the list to which its answers will come."""
        route = Mailbox() if route is None else route
        data = [each if isinstance(each, bytes) else wire.encode(each) for each in frames]
        self.incoming.append(Incoming(route, from_client, data))
        return route

    def request(self, message):
        return self.post(message, from_client=True)

    def wait(self, seconds=0.0):
        """Lets that much time pass, and all messages arrive that are due by then."""
        for step in range(round(seconds / STEP_S) + 1):
            self.now += STEP_S if step else 0
            for _ in range(4):
                for node in self.nodes:
                    node.step(self.now)
                if not self.hub_is_stopped and self.hub.state is not HubState.CLOSED:
                    messages, self.incoming = self.incoming, []
                    self.hub.step(messages, self.now)

    def column(self, table, name, **where):
        frame = (Reader(self.path).snapshot() if self.path else self.recording).table(table)
        return (frame.filter(**where) if where else frame)[name].to_list()


@pytest.fixture
def start(monkeypatch):
    """`start(size=1, networked=False, path=None)` gives a `Run`."""
    with contextlib.ExitStack() as stack:

        def start(size=1, networked=False, path=None):
            run = Run(stack, size, networked, path)
            monkeypatch.setattr(clock, "_sample", lambda: (run.ticks(), 0))
            return run

        yield start
