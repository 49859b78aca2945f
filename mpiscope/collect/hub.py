"""The hub: the only writer of a run's recording, and the way from controllers to relays."""

import itertools
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import zmq

from mpiscope import _processes
from mpiscope.collect import wire
from mpiscope.collect.intake import Intake, Node
from mpiscope.recording.writer import Writer

_SHORTEST_COMMIT_S = 0.1
_LONGEST_COMMIT_S = 2.0
# An idle relay reports every second.
_OUT_OF_CONTACT_S = 4.0
_ORPHAN_PATIENCE_S = 5.0
_QUEUED_MESSAGES = 16


@dataclass
class _Request:
    """A sync or a command whose answer a controller waits for."""

    asker: bytes
    message: wire.Sync | wire.Command
    deadline: float
    # Relays that have not been told yet have nothing to say.
    told: set[bytes] = field(default_factory=set)
    flushed: set[bytes] = field(default_factory=set)
    replies: dict[int, wire.Reply] = field(default_factory=dict)


class Hub:
    def __init__(self, address: str, writer: Writer, size: int | None, origin_ns: int) -> None:
        self._writer = writer
        self._intake = Intake(writer, size)
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.RCVHWM, _QUEUED_MESSAGES)
        self._socket.bind(address)
        self._nodes: dict[bytes, Node] = {}
        self._heard: dict[bytes, float] = {}
        self._requests: dict[int, _Request] = {}
        self._numbers = itertools.count(1)
        # The run's time less CLOCK_MONOTONIC, which drifts a little from the ranks' clock.
        self._offset_ns = -origin_ns
        self._now_ns = 0
        self._committed = self._due = 0.0
        self._stop_by: float | None = None
        self._patience_s = 0.0
        self._ended: set[bytes] = set()

    def run(self) -> None:
        while not self._has_ended():
            deadlines = [self._due, *(request.deadline for request in self._requests.values())]
            timeout_s = min(max(min(deadlines) - time.monotonic(), 0.0), 0.5)
            if self._socket.poll(int(timeout_s * 1000 + 0.999)):
                sender, payload = self._socket.recv_multipart(copy=False)
                self._receive(sender.bytes, payload.buffer)
            if self._patience_s != _ORPHAN_PATIENCE_S and not _processes.owner_alive():
                self._stop(_ORPHAN_PATIENCE_S)
            ready = [number for number, request in self._requests.items() if self._is_done(request)]
            if ready or time.monotonic() >= self._due:
                self._commit()
            for number in ready:
                self._answer(self._requests.pop(number))
        for relay, node in self._nodes.items():
            self._intake.set_reachable(node, relay in self._ended)
        self._intake.publish(closing=True)
        self._writer.close(self._time_ns())
        self._socket.close(linger=1000)
        zmq.Context.instance().term()

    def _has_ended(self) -> bool:
        if self._stop_by is None or self._socket.poll(0):
            return False
        return (
            bool(self._nodes) and self._ended == set(self._nodes)
        ) or time.monotonic() > self._stop_by

    def _time_ns(self) -> int:
        self._now_ns = max(self._now_ns, time.monotonic_ns() + self._offset_ns)
        return self._now_ns

    def _commit(self) -> None:
        now = time.monotonic()
        # After a pause of our own, the relays' batches are still queued.
        if not self._socket.poll(0):
            for relay, node in self._nodes.items():
                heard = now - self._heard[relay] < _OUT_OF_CONTACT_S or relay in self._ended
                self._intake.set_reachable(node, heard)
        self._intake.publish()
        self._writer.commit(self._time_ns())
        self._committed = now
        self._due = now + _LONGEST_COMMIT_S

    def _receive(self, sender: bytes, payload: memoryview) -> None:
        try:
            message = wire.decode_at_hub(payload)
        except msgspec.DecodeError as error:
            print(f"mpiscope: the hub ignored a message: {error}.", file=sys.stderr)
            return
        match message:
            case wire.Batch():
                self._take(sender, message)
                return
            case wire.Sync() | wire.Command():
                self._forward(sender, message)
                return
            case wire.Update():
                self._writer.update_info(message.info)
                self._intake.sources |= message.sources
                if message.generation is not None:
                    self._intake.generation = message.generation
                if message.info:
                    self._commit()
            case wire.ExpectEnd():
                for relay in self._nodes:
                    self._send(relay, message)
            case wire.Stop():
                self._stop(message.patience_s)
        self._send(sender, wire.Answer())

    def _send(self, receiver: bytes, message: object) -> None:
        self._socket.send_multipart([receiver, wire.encode(message)])

    def _stop(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._stop_by = time.monotonic() + patience_s
        for relay in self._nodes:
            self._send(relay, wire.Stop())

    def _take(self, relay: bytes, batch: wire.Batch) -> None:
        if relay not in self._nodes:
            self._nodes[relay] = Node()
            self._intake.nodes.append(self._nodes[relay])
            for request in self._requests.values():
                self._tell(relay, request)
            if self._stop_by is not None:
                self._send(relay, wire.Stop())
        now = self._heard[relay] = time.monotonic()
        if self._stop_by is not None:
            self._stop_by = now + self._patience_s
        self._offset_ns = max(self._offset_ns, batch.now_ns - time.monotonic_ns())
        self._intake.set_reachable(self._nodes[relay], True)
        self._intake.take(self._nodes[relay], batch)
        for number, rank, reply in batch.replies:
            if number in self._requests:
                self._requests[number].replies[rank] = reply
        for number in batch.flushed:
            if number in self._requests:
                self._requests[number].flushed.add(relay)
        if batch.last:
            self._ended.add(relay)
            self._send(relay, wire.Done())
        if batch.whole:
            self._due = min(self._due, max(now, self._committed + _SHORTEST_COMMIT_S))

    def _forward(self, asker: bytes, message: wire.Sync | wire.Command) -> None:
        message.request = next(self._numbers)
        if isinstance(message, wire.Command):
            message.generation = self._intake.generation
        request = _Request(asker, message, time.monotonic() + message.timeout_s)
        self._requests[message.request] = request
        for relay in self._nodes.keys() - self._ended:
            self._tell(relay, request)

    def _tell(self, relay: bytes, request: _Request) -> None:
        request.told.add(relay)
        self._send(relay, request.message)

    def _ranks_asked(self, command: wire.Command) -> list[int]:
        return list(range(self._intake.size or 0)) if command.ranks is None else command.ranks

    def _is_done(self, request: _Request) -> bool:
        if time.monotonic() >= request.deadline:
            return True
        if isinstance(request.message, wire.Command):
            return request.replies.keys() >= set(self._ranks_asked(request.message))
        return bool(self._nodes) and request.told <= request.flushed | self._ended

    def _answer(self, request: _Request) -> None:
        answer = wire.Answer()
        if isinstance(request.message, wire.Command):
            late = wire.Reply(error=f"no answer came within {request.message.timeout_s:g} s")
            asked = self._ranks_asked(request.message)
            answer.replies = {rank: request.replies.get(rank, late) for rank in asked}
        else:
            for relay in request.told - request.flushed:
                answer.silent += self._intake.running_ranks(self._nodes[relay])
        self._send(request.asker, answer)


def main() -> None:
    settings = _processes.read_settings()
    try:
        writer = Writer(Path(settings["path"]), settings["info"], settings["budget_bytes"])
        Hub(settings["address"], writer, settings["size"], settings["origin_ns"]).run()
    finally:
        # The owner may be gone, and nobody else knows of it.
        if not _processes.owner_alive():
            shutil.rmtree(settings["run_directory"], ignore_errors=True)


if __name__ == "__main__":
    main()
