"""The relay: reads the segments of a node's ranks from outside, and sends batches to the hub.

When the hub cannot take a batch the relay reads nothing. Totals wait in the segments, and what the
rings overwrite meanwhile is counted like any other loss.
"""

import contextlib
import json
import os
import socket
import struct
import sys
import time
from dataclasses import dataclass, field

import zmq

from mpiscope import _processes
from mpiscope.collect import wire
from mpiscope.collect.clock import Clock
from mpiscope.collect.numbering import Numbering
from mpiscope.collect.outbox import Outbox, Part, pack
from mpiscope.collect.ranks import RankReader
from mpiscope.collect.segment import BadSegmentError, Segment

_BUSY_ROUND_S = 0.2
_IDLE_ROUND_S = 1.0
# After a command, a rank that wakes the relay most likely has its reply.
_QUICK_REPLY_S = 1.0
_QUEUED_BATCHES = 16


@dataclass
class _Connection:
    link: socket.socket
    pid: int
    # None until the segment has come.
    rank: RankReader | None = None
    unsent: bytearray = field(default_factory=bytearray)


class Relay:
    def __init__(self, listener: socket.socket, hub_address: str, origin_ns: int) -> None:
        self._listener = listener
        self._listener.setblocking(False)
        self._hub: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._hub.setsockopt(zmq.SNDHWM, _QUEUED_BATCHES)
        self._hub.setsockopt(zmq.RECONNECT_IVL, 20)
        self._hub.connect(hub_address)
        self._clock = Clock(origin_ns)
        self._numbering = Numbering()
        self._poller = zmq.Poller()
        self._poller.register(self._hub, zmq.POLLIN)
        self._poller.register(listener.fileno(), zmq.POLLIN)
        self._connections: dict[int, _Connection] = {}
        self._ranks: list[RankReader] = []
        self._claims: set[tuple[int, int]] = set()
        # Processes that have loaded MPI, and may yet turn out to be ranks.
        self._candidates: list[RankReader] = []
        self._flushes: list[int] = []
        self._refusals: list[tuple[int, int, wire.Reply]] = []
        self._awaiting_replies_until = 0.0
        self._due = 0.0
        self._woken = self._stopping = False

    def run(self) -> None:
        while not self._stopping and _processes.owner_alive():
            self._wait(max(self._due - time.monotonic(), 0.0))
            now = time.monotonic()
            whole = now >= self._due
            if not whole and not self._woken:
                continue
            if not self._hub.poll(100, zmq.POLLOUT):
                continue
            # An idle rank wakes us because its state has changed, and a busy one for its ring.
            whole |= now < self._awaiting_replies_until or not self._is_busy()
            self._woken = False
            self._send(whole)
        for _ in range(2):  # Connections that are still queued, then their segments.
            self._wait(0.0)
        # A hub that is behind may take long to catch up. If it has died, our owner ends us.
        patience_ms = 60_000 if _processes.owner_alive() else 5000
        if self._hub.poll(patience_ms, zmq.POLLOUT):
            self._send(whole=True, last=True)
        while self._hub.poll(patience_ms):
            if isinstance(wire.decode_at_relay(self._hub.recv()), wire.Done):
                break
        self._hub.close(linger=0)

    def _is_busy(self) -> bool:
        return any(rank.state in ("starting", "computing", "in_mpi") for rank in self._ranks)

    def _wait(self, timeout_s: float) -> None:
        for ready, _ in self._poller.poll(int(timeout_s * 1000 + 0.999)):
            if ready is self._hub:
                self._obey(wire.decode_at_relay(self._hub.recv()))
            elif ready == self._listener.fileno():
                self._accept()
            else:
                self._receive(self._connections[ready])

    def _accept(self) -> None:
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
            self._connections[link.fileno()] = _Connection(link, pid)
            self._poller.register(link.fileno(), zmq.POLLIN)

    def _receive(self, connection: _Connection) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(connection.link, 4096, 1)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        self._woken = True
        for descriptor in descriptors:
            try:
                segment = Segment(descriptor)
            except (BadSegmentError, OSError) as error:
                _say(f"process {connection.pid} is not recorded: {error}.")
                continue
            connection.rank = RankReader(segment, connection.pid, self._clock, self._numbering)
            self._candidates.append(connection.rank)
            self._due = min(self._due, time.monotonic() + _BUSY_ROUND_S)
        if not data:
            self._poller.unregister(connection.link.fileno())
            del self._connections[connection.link.fileno()]
            connection.link.close()
            if connection.rank is not None:
                connection.rank.hung_up = True
                self._due = min(self._due, time.monotonic() + 0.05)

    def _admit_candidates(self, out: Outbox) -> None:
        for rank in list(self._candidates):
            alive = rank.is_alive()
            if alive and not rank.joined:
                continue
            self._candidates.remove(rank)
            if rank.joined and rank.claim is not None and rank.claim not in self._claims:
                self._claims.add(rank.claim)
                self._ranks.append(rank)
                continue
            if rank.joined:
                # Its rank numbers are those of another job, and would be taken for this one's.
                loss = {"stage": "ring", "name": "processes", "count": 1}
                when = dict.fromkeys(("start_ns", "end_ns"), out.batch.now_ns)
                out.append("drops", [{"generation": rank.identity["generation"], **loss, **when}])
            rank.close()

    def _obey(self, message: wire.ToRelay) -> None:
        match message:
            case wire.Stop():
                self._stopping = True
            case wire.ExpectEnd():
                for rank in self._ranks:
                    rank.end_expected = rank.ended or rank.is_alive()
            case wire.Sync():
                self._flushes.append(message.request)
                self._due = 0.0
            case wire.Command():
                self._command(message)

    def _command(self, command: wire.Command) -> None:
        self._send(whole=True)
        told = self._tell_agents(command)
        for reader in self._ranks:
            generation, rank = reader.identity["generation"], reader.identity["rank"]
            if generation == command.generation and rank not in told:
                why = "has ended" if reader.ended or reader.hung_up else "runs no Python agent"
                self._refusals.append((command.request, rank, wire.Reply(error=f"the rank {why}")))
                self._due = 0.0
        until = time.monotonic() + min(command.timeout_s, _QUICK_REPLY_S)
        self._awaiting_replies_until = max(self._awaiting_replies_until, until)

    def _tell_agents(self, command: wire.Command) -> set[int]:
        line = json.dumps({"id": command.request, "name": command.name, "args": command.args})
        told = set()
        for connection in self._connections.values():
            reader = connection.rank
            if reader is None or reader.ended or not reader.notes.has_agent:
                continue
            generation, rank = reader.identity["generation"], reader.identity["rank"]
            if generation == command.generation and (
                command.ranks is None or rank in command.ranks
            ):
                connection.unsent += line.encode() + b"\n"
                self._flush_commands(connection)
                told.add(rank)
        return told

    def _flush_commands(self, connection: _Connection) -> None:
        with contextlib.suppress(OSError):
            del connection.unsent[: connection.link.send(connection.unsent)]

    def _send(self, whole: bool, last: bool = False) -> None:
        out = Outbox(self._clock.now_ns(), whole)
        self._admit_candidates(out)
        self._read_ranks(out)
        batch = out.batch
        if whole:
            batch.flushed, self._flushes = self._flushes, []
            self._due = time.monotonic() + (_BUSY_ROUND_S if self._is_busy() else _IDLE_ROUND_S)
        else:
            self._due = 0.0 if batch.replies else self._due
        for connection in self._connections.values():
            if connection.unsent:
                self._flush_commands(connection)
        batch.replies += self._refusals
        self._refusals = []
        batch.latest = {table: pack(self._parts_of(table)) for table in out.changed}
        batch.now_ns, batch.last = self._clock.now_ns(), last
        self._hub.send(wire.encode(out.close()), copy=False)

    def _read_ranks(self, out: Outbox) -> None:
        for rank in self._ranks:
            if rank.ended:
                continue
            try:
                rank.read(out)
            except Exception as error:
                # A program that writes to stray addresses can spoil its segment.
                _say(f"rank {rank.identity['rank']} is no longer recorded: {error!r}.")
                rank.abandon(out)

    def _parts_of(self, table: str) -> list[Part]:
        parts: list[Part] = []
        for rank in self._ranks:
            parts += [*rank.latest.get(table, ()), rank.notes.latest.get(table, [])]
        return parts


def _say(message: str) -> None:
    print(f"mpiscope: {message}", file=sys.stderr)


def main() -> None:
    settings = _processes.read_settings()
    listener = socket.socket(fileno=settings["listener"])
    Relay(listener, settings["hub_address"], settings["origin_ns"]).run()


if __name__ == "__main__":
    main()
