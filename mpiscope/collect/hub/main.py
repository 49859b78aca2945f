"""The hub: the only writer of a run's recording, and the way from controllers to relays."""

import itertools
import shutil
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from mpiscope import _processes
from mpiscope.collect.clock import Clock, calibrate
from mpiscope.collect.hub.intake import Intake
from mpiscope.collect.hub.roster import Peer, Roster
from mpiscope.collect.hub.sockets import Message, Ports, Route
from mpiscope.protocol import wire
from mpiscope.recording.writer import Writer

# Many nodes report at as many different moments, and each commit rewrites the present of all.
_SHORTEST_COMMIT_S, _CROWDED_COMMIT_S = 0.1, 0.5
_COMMIT_S_A_NODE = 0.02
_LONGEST_COMMIT_S = 2.0
# An idle relay reports every second.
_OUT_OF_CONTACT_S = 4.0
_ORPHAN_PATIENCE_S = 5.0
# How long the end of a run waits for ranks whose node's relay may still be starting.
_STRAGGLER_S = 2.0
_LOOK_S = 0.5
_MOST_COMPLAINTS = 20


@dataclass
class _Request:
    """A sync or a command whose answer a controller waits for."""

    asker: Route
    message: wire.Sync | wire.Command
    deadline: float
    told: set[Peer] = field(default_factory=set)
    flushed: set[Peer] = field(default_factory=set)
    replies: dict[int, wire.Reply] = field(default_factory=dict)


class Hub:
    """`networked` says that ranks may be on nodes whose relays have yet to call."""

    def __init__(
        self, ports: Ports, writer: Writer, size: int | None, line: wire.Line, networked: bool
    ) -> None:
        self._ports, self._writer = ports, writer
        self._line, self._clock = line, Clock(line)
        self._networked = networked
        self._intake = Intake(writer, size)
        self._roster = Roster()
        self._requests: dict[int, _Request] = {}
        self._numbers = itertools.count(1)
        self._committed = self._due = 0.0
        # A relay's silence counts only while we listen.
        self._listening_since = 0.0
        # A sync has waited in vain for the unseen ranks of this generation.
        self._given_up: int | None = None
        self._stop: wire.Stop | None = None
        self._stopped = self._reminded = 0.0
        self._said: set[str] = set()

    def run(self) -> None:
        looked = time.monotonic()
        while not self._has_ended():
            deadlines = [self._due, *(request.deadline for request in self._requests.values())]
            messages = self._ports.receive(min(max(min(deadlines) - time.monotonic(), 0), _LOOK_S))
            if (now := time.monotonic()) - looked > 3 * _LOOK_S:
                self._listening_since = now
            looked = now
            for message in messages:
                self._receive(message)
            if self._stop is None and not _processes.owner_alive():
                self._begin_to_stop(wire.Stop(_ORPHAN_PATIENCE_S))
            ready = [number for number, request in self._requests.items() if self._is_done(request)]
            if ready or time.monotonic() >= self._due:
                self._commit()
            for number in ready:
                self._answer(self._requests.pop(number))
        for peer in self._roster.peers.values():
            self._intake.set_reachable(peer.node, peer.done)
        self._intake.publish(closing=True)
        self._writer.close(self._clock.now_ns())

    def _begin_to_stop(self, stop: wire.Stop) -> None:
        self._stop, self._stopped, self._reminded = stop, time.monotonic(), 0.0

    def _has_ended(self) -> bool:
        if self._stop is None:
            return False
        now, waiting = time.monotonic(), False
        remind = now > self._reminded + _LOOK_S
        self._reminded = now if remind else self._reminded
        since = max(self._stopped, self._listening_since)
        for peer in self._roster.active():
            # Again and again, in case it is lost. That also shows a relay that has been killed.
            if remind and not peer.route.send(self._stop):
                peer.barred = True
            waiting |= peer.is_active and now < max(peer.heard, since) + self._stop.patience_s
        if self._stop.resident and not any(peer.resident for peer in self._roster.peers.values()):
            waiting |= now < since + self._stop.patience_s
        peers = self._roster.peers.values()
        if self._awaits_ranks(peers) and self._roster.count(self._intake.generation):
            waiting |= now < since + _STRAGGLER_S
        return not waiting

    def _may_miss_ranks(self, reached: Iterable[Peer]) -> bool:
        """Only the resident relay is there before its ranks. Any other may be yet to call."""
        has_resident = any(peer.resident and not peer.barred for peer in reached)
        has_others = any(not peer.resident for peer in self._roster.peers.values())
        return self._networked or has_others or not has_resident

    def _awaits_ranks(self, reached: Iterable[Peer]) -> bool:
        generation = self._intake.generation
        missing = self._roster.count(generation) < (self._intake.size or 0)
        return missing and self._given_up != generation and self._may_miss_ranks(reached)

    def _commit(self) -> None:
        now = time.monotonic()
        for peer in self._roster.peers.values():
            silent = now > max(peer.heard, self._listening_since) + _OUT_OF_CONTACT_S
            if (silent or peer.barred) and not peer.done:
                self._intake.set_reachable(peer.node, False)
        self._intake.publish()
        self._writer.commit(self._clock.now_ns())
        self._committed = now
        self._due = now + _LONGEST_COMMIT_S

    def _say(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MOST_COMPLAINTS:
            self._said.add(message)
            shown = "".join(each if each.isprintable() else " " for each in message[:1000])
            print(f"mpiscope: {shown}", file=sys.stderr, flush=True)

    def _receive(self, message: Message) -> None:
        decode = wire.decode_from_owner if message.from_owner else wire.decode_from_relay
        try:
            content = decode(message.frames[0])
        except wire.MALFORMED:
            self._say("the hub has ignored a message that it does not understand.")
            return
        match content:
            case wire.Ping():
                self._on_ping(message.route, content)
            case wire.Envelope():
                self._on_batch(message.route, content, message.frames[1:])
            case wire.Sync() | wire.Command():
                self._forward(message.route, content)
            case _:
                self._obey(content)
                message.route.send(wire.Answer())

    def _obey(self, order: wire.Update | wire.ExpectEnd | wire.Stop) -> None:
        match order:
            case wire.Update():
                self._writer.update_info(order.info)
                self._intake.sources |= order.sources
                if order.generation is not None:
                    self._intake.generation = order.generation
                if order.info:
                    self._commit()
            case wire.ExpectEnd():
                for peer in self._roster.active():
                    peer.route.send(order)
            case wire.Stop():
                self._begin_to_stop(order)

    def _on_ping(self, route: Route, ping: wire.Ping) -> None:
        now_ns = self._clock.now_ns()
        peer = self._roster.peers.get(ping.relay)
        if peer is None:
            peer = Peer(ping.relay, route, time.monotonic(), resident=ping.resident)
            self._roster.peers[ping.relay] = peer
            self._intake.nodes.append(peer.node)
        peer.route = route
        peer.done &= not ping.claims
        grants = self._roster.grants(peer, ping.claims, self._intake.size)
        kin = self._roster.kin(ping.questions)
        route.send(wire.Pong(ping.ticks, ping.sent, peer.taken, now_ns, self._line, grants, kin))
        for request in self._requests.values():
            self._tell(peer, request)

    def _on_batch(self, route: Route, envelope: wire.Envelope, frames: list[memoryview]) -> None:
        peer = self._roster.peers.get(envelope.relay)
        # Any other is a repeat, or follows one that was lost and will come again.
        if peer is None or envelope.number != peer.taken + 1:
            return
        peer.route, peer.heard, peer.taken = route, time.monotonic(), envelope.number
        route.send(wire.Taken(peer.taken))
        if peer.barred:
            return
        try:
            batch = wire.decode_batch(frames[0] if len(frames) == 1 else b"".join(frames))
            self._intake.take(peer.node, batch)
        except (Exception, pl.exceptions.PanicException) as error:
            # Its later batches build on this one.
            peer.barred, peer.done, self._due = True, False, 0.0
            host = peer.name.partition(" ")[0]
            self._say(f"node {host} is no longer recorded. Its relay sent bad data: {error!r}")
            return
        self._note(peer, batch)

    def _note(self, peer: Peer, batch: wire.Batch) -> None:
        self._roster.marks |= batch.marks
        for complaint in batch.complaints:
            self._say(complaint)
        for number, rank, reply in batch.replies:
            if number in self._requests:
                self._requests[number].replies[rank] = reply
        for number in batch.flushed:
            if number in self._requests:
                self._requests[number].flushed.add(peer)
        if batch.whole:
            peer.done = batch.last
            # What a cut link has held up says nothing of the present.
            if batch.last or self._clock.now_ns() - batch.now_ns < _OUT_OF_CONTACT_S * 1e9:
                self._intake.set_reachable(peer.node, True)
            crowded_s = min(len(self._roster.peers) * _COMMIT_S_A_NODE, _CROWDED_COMMIT_S)
            soonest = self._committed + max(_SHORTEST_COMMIT_S, crowded_s)
            self._due = min(self._due, max(peer.heard, soonest))

    def _forward(self, asker: Route, message: wire.Sync | wire.Command) -> None:
        message.request = next(self._numbers)
        if isinstance(message, wire.Command):
            message.generation = self._intake.generation
            message.until_ns = self._clock.now_ns() + int(message.timeout_s * 1e9)
        request = _Request(asker, message, time.monotonic() + message.timeout_s)
        self._requests[message.request] = request
        for peer in self._roster.peers.values():
            self._tell(peer, request)

    def _tell(self, peer: Peer, request: _Request) -> None:
        if peer.is_active and peer not in request.told and peer.route.send(request.message):
            request.told.add(peer)

    def _ranks_asked(self, command: wire.Command) -> list[int]:
        return list(range(self._intake.size or 0)) if command.ranks is None else command.ranks

    def _is_done(self, request: _Request) -> bool:
        if time.monotonic() >= request.deadline:
            return True
        if isinstance(request.message, wire.Command):
            asked = request.message.ranks
            enough = len(request.replies) >= (self._intake.size or 0 if asked is None else 0)
            return enough and request.replies.keys() >= set(self._ranks_asked(request.message))
        waiting = any(peer.is_active for peer in request.told - request.flushed)
        return bool(self._roster.peers) and not waiting and not self._awaits_ranks(request.told)

    def _answer(self, request: _Request) -> None:
        answer = wire.Answer()
        if isinstance(request.message, wire.Command):
            late = wire.Reply(error=f"no answer came within {request.message.timeout_s:g} s")
            asked = self._ranks_asked(request.message)
            answer.replies = {rank: request.replies.get(rank, late) for rank in asked}
        else:
            for peer in self._roster.peers.values():
                if peer not in request.flushed and not peer.done:
                    answer.silent += self._intake.running_ranks(peer.node)
            generation, size = self._intake.generation, self._intake.size or 0
            if self._roster.count(generation) < size:
                answer.unseen = self._roster.unseen(generation, size)
                if self._may_miss_ranks(request.flushed):
                    answer.silent += answer.unseen
                    self._given_up = generation
        request.asker.send(answer)


def main() -> None:
    settings = _processes.read_settings()
    _processes.keep_freed_memory()
    # Each node costs a descriptor, and so does anybody who merely connects.
    _processes.allow_all_descriptors()
    try:
        ports = Ports(settings["control_address"], settings["relay_address"])
        if network := settings["network"]:
            ports.open_to_network(**network)
        line = calibrate(settings["origin_ns"])
        writer = Writer(Path(settings["path"]), settings["info"], settings["budget_bytes"])
        Hub(ports, writer, settings["size"], line, networked=bool(network)).run()
        ports.close()
    finally:
        # The owner may be gone, and nobody else knows of it.
        if not _processes.owner_alive():
            shutil.rmtree(settings["run_directory"], ignore_errors=True)


if __name__ == "__main__":
    main()
