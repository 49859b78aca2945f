"""What the hub does with each message, and when it commits. `now` is always monotonic seconds."""

import enum
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from mpiscope._log import hint, log, say
from mpiscope.collect.clock import Clock
from mpiscope.collect.hub import streams
from mpiscope.collect.hub.ingest import Ingester
from mpiscope.collect.hub.journal import Entry, Journal
from mpiscope.collect.hub.relays import LinkState, RankRegistry, RelayLink
from mpiscope.collect.hub.sockets import HeldRoute, Incoming, Route
from mpiscope.protocol import client_hub, relay_hub, wire
from mpiscope.protocol.batch import Batch, decode_batch
from mpiscope.protocol.client_hub import Reply, Response, RunCommand, Stop, Sync
from mpiscope.recording.directory import FIRST_RELAY, viewer_stamp
from mpiscope.recording.writer import Writer

# Many nodes report at as many different moments, and each commit rewrites the present of all.
_SHORTEST_COMMIT_S, _CROWDED_COMMIT_S = 0.1, 0.5
_COMMIT_S_A_NODE, _COMMIT_S_A_RANK = 0.02, 2**-15
_LONGEST_COMMIT_S = 2.0
# An idle relay reports every second.
_OUT_OF_CONTACT_S = 4.0
# How long the end of a run waits for ranks whose node's relay may still be starting.
_STRAGGLER_S = 2.0
_LONGEST_STEP_S = 0.5
# How long a hub whose owner has died waits for a silent relay.
_ORPHAN_TIMEOUT_S = 5.0
# Longer than a dashboard's slowest round of refreshes.
_VIEWED_S = 6.0
_MOST_WARNINGS = 20


class HubState(enum.Enum):
    RECORDING = enum.auto()
    # It waits for each relay's last batch.
    STOPPING = enum.auto()
    CLOSED = enum.auto()


@dataclass
class _OpenRequest:
    """A sync or a command whose response a client waits for."""

    client: Route
    message: Sync | RunCommand
    deadline: float
    sent_to: set[RelayLink] = field(default_factory=set)
    synced: set[RelayLink] = field(default_factory=set)
    replies: dict[int, Reply] = field(default_factory=dict)


class Hub:
    """`networked` says that ranks may be on nodes whose relays have yet to call.

    The state in the journal is this object, pickled.
    """

    def __init__(
        self,
        writer: Writer,
        journal: Journal,
        size: int | None,
        mapping: relay_hub.TickMapping,
        networked: bool,
        stream_rate: int = relay_hub.STREAM_RATE,
    ) -> None:
        self._stream_rate = stream_rate
        self.state = HubState.RECORDING
        self._writer, self._journal, self._networked = writer, journal, networked
        self._mapping, self._clock = mapping, Clock(mapping)
        self._ingester = Ingester(writer, size)
        self._registry = RankRegistry()
        self._links: dict[str, RelayLink] = {}
        self._requests: dict[int, _OpenRequest] = {}
        self._stepped = self._committed = self._commit_due = 0.0
        # A relay's silence does not count while the hub itself is stopped or held up.
        self._listening_since = 0.0
        # A sync has waited in vain for the unseen ranks of this generation.
        self._given_up: int | None = None
        self._stop = Stop()
        # It does not stop the relays, which end with their ranks.
        self._awaits_ranks_end = False
        self._stopping_since = self._stop_sent = 0.0
        self._viewer_stamp, self._viewed_until = viewer_stamp(writer.path), 0.0
        self._warned: set[str] = set()
        self._replaying = self._rewrite_due = False
        journal.rewrite(0, self)

    def __getstate__(self) -> dict[str, Any]:
        """Clients see their connections end with a hub, so no open request is kept."""
        return vars(self) | {"_writer": None, "_journal": None, "_requests": {}, "_stepped": 0.0}

    def resume(self, writer: Writer, journal: Journal, entries: Iterable[Entry]) -> None:
        """Carries on from the journal, with a writer that has resumed the recording."""
        self._writer, self._journal, self._replaying = writer, journal, True
        self._ingester.write_to(writer)
        committed = writer.version
        for version, now, from_client, frames in entries:
            self._receive(Incoming(HeldRoute(), from_client, frames), now)
            if version < committed:
                self._ingester.discard_uncommitted()
            # Commits that failed have used up versions too.
            writer.version = max(writer.version, version)
        for link in self._links.values():
            link.route = HeldRoute()
        self._replaying, self._commit_due = False, 0.0

    def timeout_s(self, now: float) -> float:
        """How long the next `step` can wait, if no message comes."""
        due = min([self._commit_due, *(request.deadline for request in self._requests.values())])
        return min(max(due - now, 0), _LONGEST_STEP_S)

    def step(self, messages: Iterable[Incoming], now: float) -> None:
        """Handles the messages, and does all that is due."""
        if now - self._stepped > 3 * _LONGEST_STEP_S:
            self._listening_since = now
        self._stepped = now
        for message in messages:
            self._receive(message, now)
        ready = [id for id, request in self._requests.items() if self._is_ready(request, now)]
        if ready or now >= self._commit_due:
            self._commit(now)
        for id in ready:
            self._respond(self._requests.pop(id))
        if self.state is HubState.STOPPING:
            self._send_stop(now)
            if not self._awaits_relays(now):
                self._close()

    def stop(self, stop: Stop, now: float) -> None:
        self.state, self._stop = HubState.STOPPING, stop
        self._stopping_since, self._stop_sent = now, 0.0

    def lose_owner(self, await_ranks: bool, now: float) -> None:
        """Closes the recording of an owner that has died: at once, or when the ranks have ended."""
        self._writer.update_info({"owner_died": True})
        self._awaits_ranks_end = await_ranks
        self.stop(Stop(_ORPHAN_TIMEOUT_S, await_prestarted=True), now)

    def _active(self) -> list[RelayLink]:
        return [link for link in self._links.values() if link.state is LinkState.ACTIVE]

    def _send_stop(self, now: float) -> None:
        """Again and again, in case it is lost. That also shows a relay that has been killed."""
        if not self._awaits_ranks_end and now > self._stop_sent + _LONGEST_STEP_S:
            self._stop_sent = now
            for link in self._active():
                if not link.route.send(self._stop):
                    self._drop(link, now)

    def _drop(self, link: RelayLink, now: float) -> None:
        link.move_to(LinkState.DROPPED)
        # A successor could not tell that from the messages alone.
        self._commit_due, self._rewrite_due = now, True

    def _awaits_relays(self, now: float) -> bool:
        links, since = self._links.values(), max(self._stopping_since, self._listening_since)
        deadlines = [max(link.heard, since) + self._stop.timeout_s for link in self._active()]
        if self._stop.await_prestarted and not any(link.prestarted for link in links):
            deadlines.append(since + self._stop.timeout_s)
        if self._awaits_ranks(links) and self._registry.counts[self._ingester.generation]:
            deadlines.append(since + _STRAGGLER_S)
        return any(now < deadline for deadline in deadlines)

    def _close(self) -> None:
        for link in self._links.values():
            self._ingester.present.set_reachable(link.tables, link.state is LinkState.DONE)
        self._ingester.publish(closing=True)
        self._writer.close(self._clock.now_ns())
        self.state = HubState.CLOSED

    def _may_miss_ranks(self, reached: Iterable[RelayLink]) -> bool:
        """Only the prestarted relay is there before its ranks. Any other may be yet to call."""
        if self._networked or not all(link.prestarted for link in self._links.values()):
            return True
        return all(link.state is LinkState.DROPPED for link in reached)

    def _awaits_ranks(self, reached: Iterable[RelayLink]) -> bool:
        generation = self._ingester.generation
        missing = self._registry.counts[generation] < (self._ingester.size or 0)
        return missing and self._given_up != generation and self._may_miss_ranks(reached)

    def _commit(self, now: float) -> None:
        for link in self._links.values():
            silent = now > max(link.heard, self._listening_since) + _OUT_OF_CONTACT_S
            if link.state is LinkState.DROPPED or (link.state is LinkState.ACTIVE and silent):
                self._ingester.present.set_reachable(link.tables, False)
        if (stamp := viewer_stamp(self._writer.path)) != self._viewer_stamp:
            self._viewer_stamp, self._viewed_until = stamp, now + _VIEWED_S
        streaming = (link.stream for link in self._active())
        streams.choose(streaming, self._stream_rate, self._ingester.size or 0)
        self._ingester.publish()
        version = self._writer.version
        self._writer.commit(self._clock.now_ns())
        self._committed, self._commit_due = now, now + _LONGEST_COMMIT_S
        if self._rewrite_due or self._journal.is_long():
            self._rewrite_due = False
            self._journal.rewrite(version, self)

    def _warn(self, text: str, error: BaseException | None = None) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            if self._replaying:
                return
            shown = "".join(each if each.isprintable() else " " for each in text[:1000])
            log.warning("%s", shown, exc_info=error)
            say(shown if error is None else f"{shown} {hint()}")

    def _receive(self, incoming: Incoming, now: float) -> None:
        route, from_client, frames = incoming
        decode = client_hub.decode_request if from_client else relay_hub.decode_from_relay
        try:
            message = decode(frames[0])
        except wire.MALFORMED as error:
            self._warn("the hub has ignored a message that it does not understand.", error)
            return
        if not (self._replaying or isinstance(message, Sync | RunCommand | client_hub.ExpectEnd)):
            self._journal.append(Entry(self._writer.version, now, from_client, frames))
        match message:
            case relay_hub.Ping():
                self._on_ping(route, message, now)
            case relay_hub.BatchHeader():
                self._on_batch(route, message, frames[1:], now)
            case Sync() | RunCommand():
                self._open_request(route, message, now)
            case client_hub.Update():
                self._writer.update_info(message.info)
                self._ingester.sources |= message.sources
                if message.generation is not None:
                    self._ingester.generation = message.generation
                if message.info and not self._replaying:
                    self._commit(now)
                route.send(Response())
            case client_hub.ExpectEnd():
                for link in self._active():
                    link.route.send(message)
                route.send(Response())
            case Stop():
                self.stop(message, now)
                route.send(Response())

    def _on_ping(self, route: Route, ping: relay_hub.Ping, now: float) -> None:
        now_ns = self._clock.now_ns()
        if ping.relay not in self._links:
            parts = self._ingester.add_node(), streams.NodeStream(FIRST_RELAY + len(self._links))
            self._links[ping.relay] = RelayLink(ping.relay, route, now, *parts, ping.prestarted)
        link = self._links[ping.relay]
        link.connect(route)
        if ping.claims:
            link.move_to(LinkState.ACTIVE)
        pong = relay_hub.Pong(ping.ticks, ping.sent, link.acked, now_ns, self._mapping)
        pong.assignments = self._registry.assign(link, ping.claims, self._ingester.size, now)
        pong.spawn_ranks = self._registry.answer(ping.questions, now)
        if ping.claims:
            link.stream.allow(self._stream_rate, self._ingester.size or 0)
        pong.plan = self._plan(link)
        route.send(pong)
        for request in self._requests.values():
            self._forward(request, link)

    def _on_batch(
        self,
        route: Route,
        header: relay_hub.BatchHeader,
        frames: Sequence[bytes | memoryview],
        now: float,
    ) -> None:
        link = self._links.get(header.relay)
        # Any other is a repeat, or follows one that was lost and will come again.
        if link is None or header.number != link.acked + 1:
            return
        link.connect(route)
        link.heard, link.acked = now, header.number
        if link.state is not LinkState.DROPPED:
            self._ingest(link, frames, now)
        route.send(relay_hub.Ack(link.acked, self._plan(link), now < self._viewed_until))

    def _plan(self, link: RelayLink) -> relay_hub.StreamPlan:
        if link.state is LinkState.DROPPED:
            return relay_hub.StreamPlan(most_records=0)
        return link.stream.plan(self._writer.path, self._writer.job_size(), link.tables)

    def _ingest(self, link: RelayLink, frames: Sequence[bytes | memoryview], now: float) -> None:
        try:
            batch = decode_batch(frames[0] if len(frames) == 1 else b"".join(frames))
            link.stream.take(batch, self._writer.path)
            chunk = None if batch.written is None else link.stream.chunk_of(batch.written)
            # The budget may have taken a chunk of the journal since.
            if chunk is not None and not self._replaying:
                streams.check_file(self._writer.path, chunk)
            self._ingester.ingest(link.tables, batch, chunk)
        except (Exception, pl.exceptions.PanicException) as error:
            # Its later batches build on this one.
            self._drop(link, now)
            lost = f"node {link.name.partition(' ')[0]} is no longer recorded."
            self._warn(f"{lost} Its relay sent bad data: {error!r}.", error)
        else:
            self._after_batch(link, batch, now)

    def _after_batch(self, link: RelayLink, batch: Batch, now: float) -> None:
        self._registry.positions |= batch.positions
        for warning in batch.warnings:
            self._warn(warning)
        for id, rank, reply in batch.replies:
            if id in self._requests:
                self._requests[id].replies[rank] = reply
        for id in self._requests.keys() & batch.synced:
            self._requests[id].synced.add(link)
        if batch.full:
            link.move_to(LinkState.DONE if batch.last else LinkState.ACTIVE)
            # What a cut link has held up says nothing of the present.
            if batch.last or self._clock.now_ns() - batch.now_ns < _OUT_OF_CONTACT_S * 1e9:
                self._ingester.present.set_reachable(link.tables, True)
            crowded_s = min(len(self._links) * _COMMIT_S_A_NODE, _CROWDED_COMMIT_S)
            large_s = (self._ingester.size or 0) * _COMMIT_S_A_RANK
            soonest = self._committed + max(_SHORTEST_COMMIT_S, crowded_s, large_s)
            self._commit_due = min(self._commit_due, max(now, soonest))

    def _open_request(self, client: Route, message: Sync | RunCommand, now: float) -> None:
        # Not a count: answers to an earlier hub's requests may still be on their way.
        message.id = secrets.randbits(62)
        if isinstance(message, RunCommand):
            message.generation = self._ingester.generation
            message.until_ns = self._clock.now_ns() + int(message.timeout_s * 1e9)
        self._requests[message.id] = _OpenRequest(client, message, now + message.timeout_s)
        for link in self._links.values():
            self._forward(self._requests[message.id], link)

    def _forward(self, request: _OpenRequest, link: RelayLink) -> None:
        is_due = link.state is LinkState.ACTIVE and link not in request.sent_to
        if is_due and link.route.send(request.message):
            request.sent_to.add(link)

    def _ranks_of(self, command: RunCommand) -> Sequence[int]:
        return range(self._ingester.size or 0) if command.ranks is None else command.ranks

    def _is_ready(self, request: _OpenRequest, now: float) -> bool:
        if now >= request.deadline:
            return True
        if isinstance(request.message, RunCommand):
            return all(rank in request.replies for rank in self._ranks_of(request.message))
        waiting = any(link.state is LinkState.ACTIVE for link in request.sent_to - request.synced)
        return bool(self._links) and not waiting and not self._awaits_ranks(request.sent_to)

    def _respond(self, request: _OpenRequest) -> None:
        response = Response()
        if isinstance(request.message, RunCommand):
            late = Reply(error=f"no answer came within {request.message.timeout_s:g} s")
            ranks = self._ranks_of(request.message)
            response.replies = {rank: request.replies.get(rank, late) for rank in ranks}
        else:
            for link in self._links.values():
                if link not in request.synced and link.state is not LinkState.DONE:
                    response.silent += link.tables.running_ranks(self._ingester.generation)
            generation, size = self._ingester.generation, self._ingester.size or 0
            if self._registry.counts[generation] < size:
                response.unseen = self._registry.unseen(generation, size)
                if self._may_miss_ranks(request.synced):
                    response.silent += response.unseen
                    self._given_up = generation
        request.client.send(response)
