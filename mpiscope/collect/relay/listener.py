"""A relay's connections to the processes of its node."""

import contextlib
import os
import socket
import struct

import psutil
import zmq

from mpiscope.collect.relay.checkpoint import Ledger
from mpiscope.collect.relay.peers import launch_of
from mpiscope.collect.relay.segment import BadSegmentError, Segment
from mpiscope.probe.layout import Phase
from mpiscope.protocol.wire import MOST_RANKS, Claim

# What a process sends when its program has ended, as in probe/relay.c.
_PARTING = b"x"
# What it sends if it could make no segment.
_UNWATCHED = b"u"


class Visitor:
    """A process that has loaded MPI. Its segment and ledger come with its first message."""

    segment: Segment
    ledger: Ledger

    def __init__(self, link: socket.socket, pid: int) -> None:
        self.link, self.pid = link, pid
        # No other segment of the run has this name. Empty until it has come.
        self.name = ""
        self.generation = 0
        self.hung_up = self._closed = False
        # It waits to be released before it exits.
        self.parting = False
        self._unsent = bytearray()

    def take_memory(self, segment: Segment, ledger: Ledger) -> None:
        self.segment, self.ledger = segment, ledger
        self.name = f"{socket.gethostname()} {self.pid} {segment.header['start_ticks']}"
        self.generation = max(int(segment.header["generation"]), 0)

    def claim(self) -> Claim | None:
        """None for a process that has loaded MPI but never begun to initialize it."""
        rank, spawned = int(self.segment.header["rank"]), bool(self.segment.header["spawned"])
        if not 0 <= rank < MOST_RANKS:
            return None
        world = None
        # A program that writes to stray addresses can spoil its notes.
        with contextlib.suppress(Exception):
            world = launch_of(self.segment.notes()[0], socket.gethostname()) if spawned else None
        return Claim(self.name, self.generation, rank, spawned, world)

    def is_alive(self) -> bool:
        if self.segment.header["phase"] == Phase.DETACHED:
            return False
        try:
            # A program may close our connection and run on.
            return not self.hung_up or psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def dismiss(self) -> None:
        if self.name and not self._closed:
            self.ledger.dismiss()

    def close(self) -> None:
        """Be done with its memory, for good. The connection stays until the process ends it."""
        self.dismiss()
        self._closed = True
        self.segment.close()
        self.ledger.close()
        del self.segment, self.ledger

    def tell(self, line: bytes = b"") -> None:
        """Sends as much as the process takes now. Later calls send the rest."""
        self._unsent += line
        with contextlib.suppress(OSError):
            del self._unsent[: self.link.send(self._unsent) if self._unsent else 0]

    def release(self) -> None:
        self.parting = False
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_WR)


class Doorway:
    def __init__(self, listener: socket.socket, poller: zmq.Poller) -> None:
        self._listener, self._poller = listener, poller
        listener.setblocking(False)
        poller.register(listener.fileno(), zmq.POLLIN)
        self.visitors: dict[int, Visitor] = {}
        # For the relay to take away: those whose segments have come, and what went wrong.
        self.arrivals: list[Visitor] = []
        self.complaints: list[str] = []
        self.unwatched = 0

    def serve(self, descriptor: int) -> Visitor | None:
        """Deals with a descriptor that is ready. Gives the visitor that has stirred, if any."""
        if descriptor == self._listener.fileno():
            self.accept()
            return None
        visitor = self.visitors[descriptor]
        self._receive(visitor)
        return visitor

    def accept(self) -> None:
        while True:
            try:
                link, _ = self._listener.accept()
            except OSError:
                return
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, uid, _ = struct.unpack("iII", credentials)
            if uid != os.geteuid():
                link.close()
                continue
            link.setblocking(False)
            visitor = self.visitors[link.fileno()] = Visitor(link, pid)
            self._poller.register(link.fileno(), zmq.POLLIN)
            self._receive(visitor)

    def _receive(self, visitor: Visitor) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(visitor.link, 4096, 2)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        visitor.parting |= _PARTING in data
        if data == _UNWATCHED:
            self.unwatched += 1
            self.complaints.append(
                "some processes run unwatched, because they got no shared memory to record in. "
                "See ulimit -f and -v, and the job's limit on memory."
            )
        if len(descriptors) == 2 and not visitor.name:
            self._welcome(visitor, *descriptors)
        else:
            for descriptor in descriptors:
                os.close(descriptor)
        if not data:
            visitor.hung_up, visitor.parting = True, False
            self._poller.unregister(visitor.link.fileno())
            del self.visitors[visitor.link.fileno()]
            visitor.link.close()

    def _welcome(self, visitor: Visitor, segment: int, ledger: int) -> None:
        try:
            visitor.take_memory(Segment(segment), Ledger(ledger))
        except (BadSegmentError, OSError) as error:
            os.close(ledger)
            self.complaints.append(f"process {visitor.pid} is not recorded: {error}.")
        else:
            self.arrivals.append(visitor)
