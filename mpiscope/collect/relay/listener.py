"""A relay's connections to the processes of its node."""

import enum
import logging
import os
import select
import socket
import struct

import psutil
import zmq

from mpiscope import _processes
from mpiscope._log import log, survive
from mpiscope.collect.clock import now_ticks
from mpiscope.collect.relay.checkpoint import Checkpoint
from mpiscope.collect.relay.memory import MemoryMeter
from mpiscope.collect.relay.sampler import SampledProcess
from mpiscope.collect.relay.segment import BadSegmentError, Segment
from mpiscope.probe.layout import Phase
from mpiscope.protocol.probe_notes import SpawnedNote, spawn_notes
from mpiscope.protocol.relay_hub import RankClaim, WorldPart
from mpiscope.protocol.wire import MOST_RANKS

# What the probe's relay.c sends when the program has ended, and if it could make no segment.
_EXITING, _UNWATCHED = b"x", b"u"


class Connection(enum.Enum):
    OPEN = enum.auto()
    # The program has ended, and its process waits to hear that the hub has its calls.
    EXITING = enum.auto()
    HUNG_UP = enum.auto()


class RankProcess:
    """A process that has loaded MPI. Its segment and checkpoint come with its first message."""

    segment: Segment
    checkpoint: Checkpoint

    def __init__(self, link: socket.socket, pid: int) -> None:
        self.link, self.pid = link, pid
        self.started_ns = _processes.started_ns(pid)
        self.connection = Connection.OPEN
        self.hung_up_ticks: int | None = None
        # No other segment of the run has this name. Empty until the segment has come.
        self.name = ""
        self.generation = 0
        self.sampled: SampledProcess | None = None
        self._unsent = bytearray()

    def take_memory(self, segment: Segment, checkpoint: Checkpoint) -> None:
        self.segment, self.checkpoint = segment, checkpoint
        self.name = f"{socket.gethostname()} {self.pid} {segment.header['start_ticks']}"
        self.generation = max(int(segment.header["generation"]), 0)
        # Made at once, while the process still shows its cgroup.
        self.memory = MemoryMeter(self.pid, earlier_kills=int(segment.header["oom_kills"]))

    def claim(self) -> RankClaim | None:
        """None for a process that has loaded MPI but never begun to initialize it."""
        rank, spawned = int(self.segment.header["rank"]), bool(self.segment.header["spawned"])
        if not 0 <= rank < MOST_RANKS:
            return None
        return RankClaim(
            self.name, self.generation, rank, spawned, self._world() if spawned else None
        )

    def _world(self) -> WorldPart | None:
        # A program that writes to stray addresses can spoil its notes.
        with survive("reading a spawned process's notes", Exception, level=logging.WARNING):
            for note in spawn_notes(self.segment.notes()[0]):
                if isinstance(note, SpawnedNote) and note.size > 0:
                    if note.on_node is None:
                        return WorldPart(note.name, note.size, note.size)
                    return WorldPart(f"{socket.gethostname()} {note.name}", note.size, note.on_node)
        return None

    def is_alive(self) -> bool:
        if self.segment.header["phase"] == Phase.DETACHED:
            return False
        if self.connection is not Connection.HUNG_UP:
            return True
        # A program may close our connection and run on.
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def close(self) -> None:
        """Be done with its memory, for good. The connection stays until the process ends it."""
        if self.sampled is not None:
            self.sampled.close()
        self.checkpoint.forbid_successor()
        self.segment.close()
        self.checkpoint.close()
        del self.segment, self.checkpoint

    def send(self, line: bytes = b"") -> None:
        """Sends as much as the process takes now. Later calls send the rest."""
        self._unsent += line
        if self._unsent:
            with survive("sending a command to a rank", OSError):
                del self._unsent[: self.link.send(self._unsent)]

    def allow_exit(self) -> None:
        if self.connection is Connection.EXITING:
            self.connection = Connection.OPEN
            with survive("letting a rank exit", OSError):
                self.link.shutdown(socket.SHUT_WR)


class RankListener:
    """Accepts the processes of this user, and registers its sockets with `poller`."""

    def __init__(self, server: socket.socket, poller: zmq.Poller) -> None:
        self._server, self._poller = server, poller
        server.setblocking(False)
        poller.register(server.fileno(), zmq.POLLIN)
        # Unlike the poller, this keeps the order of its events, which tells who died first.
        self._hang_ups = select.epoll()
        # Those that are connected, by descriptor.
        self.processes: dict[int, RankProcess] = {}
        # For the relay to take away: those whose segments have come, and what went wrong.
        self.arrivals: list[RankProcess] = []
        self.warnings: list[str] = []
        self.unwatched = 0

    def exiting(self) -> list[RankProcess]:
        return [each for each in self.processes.values() if each.connection is Connection.EXITING]

    def serve(self, descriptor: int) -> RankProcess | None:
        """Deals with a descriptor that is ready. Gives the process that woke the relay, if any."""
        if descriptor == self._server.fileno():
            self.accept()
            return None
        process = self.processes[descriptor]
        self._receive(process)
        return process

    def accept(self) -> None:
        while True:
            try:
                link, _ = self._server.accept()
            except OSError as error:
                if not isinstance(error, BlockingIOError):
                    log.debug("Cannot accept a process: %s", error)
                return
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, uid, _ = struct.unpack("iII", credentials)
            if uid != os.geteuid():
                link.close()
                continue
            link.setblocking(False)
            process = self.processes[link.fileno()] = RankProcess(link, pid)
            self._poller.register(link.fileno(), zmq.POLLIN)
            self._hang_ups.register(link, select.EPOLLRDHUP | select.EPOLLONESHOT)
            self._receive(process)

    def _receive(self, process: RankProcess) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(process.link, 4096, 3)
        except BlockingIOError:
            return
        except OSError as error:
            log.debug("The connection to process %d is broken: %s", process.pid, error)
            data, descriptors = b"", []
        if _EXITING in data:
            process.connection = Connection.EXITING
        if data == _UNWATCHED:
            self.unwatched += 1
            self.warnings.append(
                "some processes run unwatched, because they got no shared memory to record in. "
                "See ulimit -f and -v, and the job's limit on memory."
            )
        if len(descriptors) >= 2 and not process.name:
            self._map_memory(process, *descriptors)
            del descriptors[:2]
        for descriptor in descriptors:
            os.close(descriptor)
        if process.sampled is not None:
            process.sampled.wake()
        if not data:
            for descriptor, _ in self._hang_ups.poll(0):
                self.processes[descriptor].hung_up_ticks = now_ticks()
            self._hang_ups.unregister(process.link)
            process.connection = Connection.HUNG_UP
            self._poller.unregister(process.link.fileno())
            del self.processes[process.link.fileno()]
            process.link.close()

    def _map_memory(
        self, process: RankProcess, segment: int, checkpoint: int, memory: int | None = None
    ) -> None:
        """`memory` is the process's own, if it is to be sampled and could open that."""
        try:
            process.take_memory(Segment(segment), Checkpoint(checkpoint))
        except (BadSegmentError, OSError) as error:
            os.close(checkpoint)
            self.warnings.append(f"process {process.pid} is not recorded: {error}.")
        else:
            if process.segment.header["sample_rate"]:
                process.sampled = SampledProcess(process.pid, segment, memory)
            self.arrivals.append(process)
