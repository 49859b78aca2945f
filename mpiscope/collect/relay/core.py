"""Decides when a relay reads its ranks, and when it ends. `now` is always monotonic seconds.

A round reads each rank once. A full one reads everything, and any other only the rings and the
notes, because one of them is filling. While the hub cannot take a batch the relay reads nothing.
Totals wait in the segments, and what the rings overwrite meanwhile is counted like any other loss.
"""

import enum
import socket
from collections.abc import Iterator

from mpiscope.collect.clock import Clock, now_ticks
from mpiscope.collect.relay.batch_builder import BatchBuilder
from mpiscope.collect.relay.listener import Connection, RankListener, RankProcess
from mpiscope.collect.relay.node_ranks import NodeRanks
from mpiscope.collect.relay.sender import BatchSender
from mpiscope.collect.relay.uplink import FIRST_CONTACT_S, Uplink, UplinkState
from mpiscope.protocol.client_hub import ExpectEnd, RunCommand, Stop, Sync

# A round costs the relay, the hub and the dashboard much the same, whatever it holds. Half of
# it is what the median call waits to be read.
_QUICK_ROUND_S, _SLOW_ROUND_S = 0.35, 1.0
# With no viewer, rounds are quick for so long after ranks have begun to work. A short run or cell
# would otherwise have few points in its plots over time.
_QUICK_START_S = 10.0
# Rounds of a larger job are longer, since one hub takes them all.
_RANKS_A_SECOND = 1024
# After a command, a rank that wakes the relay most likely has its reply.
_QUICK_REPLY_S = 1.0
# A process closes its connection a moment before it is seen to have ended.
_DYING_S = 0.03
# How long the calls of ranks that have ended are kept for a hub that is silent.
_GIVE_UP_S = 60.0
# How long a round waits for the names of sampled frames: if a client asked for it, and if it is the
# last of the run or of a rank. And how often it looks whether they have come.
_NAMES_FOR_SYNC_S, _NAMES_AT_END_S, _NAMES_POLL_S = 2.0, 10.0, 0.01


class RelayState(enum.Enum):
    RUNNING = enum.auto()
    # The run is over. The relay makes one more full round, and waits until the hub has it.
    STOPPING = enum.auto()
    ENDED = enum.auto()


class Relay:
    """A prestarted relay stays for the whole run. One that a rank started ends with its ranks."""

    def __init__(self, listener: RankListener, uplink: Uplink) -> None:
        self.state = RelayState.RUNNING
        self._listener, self._uplink, self._stays = listener, uplink, uplink.prestarted
        self.ranks = NodeRanks()
        self._sender = BatchSender(uplink, uplink.heard)
        # The rest of the round that is under way.
        self._round: Iterator[BatchBuilder] | None = None
        self._quick_round_s = _QUICK_ROUND_S
        # Since when every full round has found a rank at work.
        self._busy_since: float | None = None
        # When the next full round is due, and when the last one began.
        self._due = self._began = 0.0
        self._stepped = self._replies_until = 0.0
        # A rank has asked for a round since the last one.
        self._woken = False
        # What `drops` blames for calls that the rings lose now: their size, or a link or relay.
        self._loss_stage = "ring" if uplink.prestarted else "transport"
        # The numbers of the latest full batch, and of one that was to be the last.
        self._full_batch = 0
        self._last_batch: int | None = None
        # These wait for the next full round, and then for the hub to have it.
        self._requests: list[Sync | RunCommand] = []
        self._exiting: list[RankProcess] = []

    def timeout_s(self, now: float) -> float:
        """How long the next `step` can wait, if no socket is ready."""
        # A round that was due at the last step waits for the hub, whose answer will wake us.
        due = self._due if self._due > self._stepped else now + 0.5
        return max(min(self._uplink.due, due) - now, 0.0)

    def step(self, ready: list[int], now: float) -> None:
        """Does all that is due. `ready` are those of the listener's descriptors that have input."""
        self._stepped = now
        for process in filter(None, map(self._listener.serve, ready)):
            self._woken = True
            if process.connection is Connection.HUNG_UP:
                self._read_by(now + _DYING_S)
        for request in self._uplink.step(now):
            match request:
                case ExpectEnd():
                    self.ranks.expect_end()
                case Stop():
                    self.stop()
                case Sync() | RunCommand():
                    self._requests.append(request)
                    self._read_by(now)
        self._admit_ranks(now)
        self._let_ranks_exit(now)
        if (clock := self._uplink.clock) is not None:
            self._send_batches(clock, now)
            # Otherwise a round that waits for the hub would pass for a suspension of this node.
            if now >= self._due or self._round is not None:
                self.ranks.look_for_suspension()
            self._uplink.ask(self._uplink.claims, self.ranks.questions(), now)
        if self._may_end(now):
            if self.state is RelayState.STOPPING or self._uplink.socket.hub_is_dead():
                for process in self.ranks.open_processes() + self._listener.arrivals:
                    process.checkpoint.forbid_successor()
            self.state = RelayState.ENDED

    def stop(self) -> None:
        if self.state is RelayState.RUNNING:
            self.state, self._last_batch = RelayState.STOPPING, None
            self._read_by(self._stepped)
            self._listener.accept()

    def end_with_ranks(self) -> None:
        """For a prestarted relay whose owner has died, and so will never stop it."""
        self._stays = False

    def _read_by(self, deadline: float) -> None:
        self._due = min(self._due, deadline)

    def _may_end(self, now: float) -> bool:
        uplink, stopping = self._uplink, self.state is RelayState.STOPPING
        if self._last_batch is not None and uplink.acked >= self._last_batch:
            self._listener.accept()
            return stopping or not (self._listener.processes or self._listener.arrivals)
        silent_s = now - uplink.heard
        if silent_s < FIRST_CONTACT_S or (self._stays and not stopping):
            return False
        if uplink.socket.hub_is_dead():
            return True
        if silent_s <= _GIVE_UP_S and uplink.socket.has_address:
            return False
        return stopping or not any(each.is_alive() for each in self.ranks.open_processes())

    def _admit_ranks(self, now: float) -> None:
        """Claims ranks for new processes, and takes the hub's answers about ranks and spawns."""
        listener, ranks, uplink = self._listener, self.ranks, self._uplink
        if listener.arrivals:
            self._read_by(now + _QUICK_ROUND_S)
            if self.state is RelayState.RUNNING:
                self._last_batch = None
        ranks.candidates += listener.arrivals
        ranks.warnings += listener.warnings
        listener.arrivals, listener.warnings = [], []
        if uplink.clock is not None and self._round is None:
            if listener.unwatched:
                ranks.count_unrecorded(listener.unwatched, uplink.clock)
                listener.unwatched = 0
            while uplink.assignments:
                if reader := ranks.assign(uplink.assignments.pop(0), uplink.clock):
                    self._read_by(now + _QUICK_ROUND_S)
                    crowded_s = min(reader.job_size / _RANKS_A_SECOND, _SLOW_ROUND_S)
                    self._quick_round_s = max(self._quick_round_s, crowded_s)
                    if uplink.alignment is not None:
                        uplink.alignment.cover(reader.start_ticks)
        while uplink.spawn_ranks:
            ranks.take_answer(uplink.spawn_ranks.pop())
            self._read_by(now)
        uplink.ask(ranks.claims(), ranks.questions(), now)

    def _let_ranks_exit(self, now: float) -> None:
        """A rank may exit once the hub has its last calls, or if the hub was never in reach.

        A hub that has fallen silent may be back at any moment. The rank limits its own wait.
        """
        if self._uplink.acked >= self._full_batch and self._round is None:
            while self._exiting:
                self._exiting.pop().allow_exit()
        for process in self._listener.exiting():
            if self._uplink.state(now) is UplinkState.UNREACHABLE:
                process.allow_exit()
            elif process not in self._exiting:
                self._read_by(now)

    def _send_batches(self, clock: Clock, now: float) -> None:
        uplink = self._uplink
        self._round = self._round or self._next_round(clock, now)
        while self._sender.is_ready() and self._round is not None:
            if (out := next(self._round, None)) is None:
                self._round = None
                continue
            number = self._sender.send(out, now)
            if out.batch.full:
                self._full_batch, self._last_batch = number, number if out.batch.last else None
        if uplink.acked < uplink.sent and now - uplink.heard > _SLOW_ROUND_S:
            self._loss_stage = "transport"

    def _next_round(self, clock: Clock, now: float) -> Iterator[BatchBuilder] | None:
        uplink = self._uplink
        # An idle rank wakes us because its state has changed, and a busy one for its ring.
        has_news = self._woken and (now < self._replies_until or not self.ranks.any_busy())
        if has_news or self.ranks.replies:
            self._read_by(now)
        # Not for long: the hub's answer may need what only another round would read.
        awaits_answer = bool(uplink.questions) and now < self._began + _QUICK_ROUND_S
        awaits_hub = uplink.acked < self._full_batch or bool(uplink.claims) or awaits_answer
        sent_last = self.state is RelayState.STOPPING and self._last_batch is not None
        full = now >= self._due and not awaits_hub and not sent_last
        stopping = self.state is RelayState.STOPPING
        if full and uplink.has_room() and self._awaits_names(now, stopping):
            self._due, full = now + _NAMES_POLL_S, False
        if not uplink.has_room() or not (full or self._woken):
            return None
        batches = self.ranks.read(
            clock,
            full,
            self._loss_stage,
            stopping,
            self._sender.most_records,
            self._sender.batch_bytes,
        )
        self._woken, self._loss_stage = False, "ring"
        return self._full_round(batches, clock) if full else batches

    def _awaits_names(self, now: float, stopping: bool) -> bool:
        if stopping or self._listener.exiting():
            return self.ranks.awaits_names(now, _NAMES_AT_END_S)
        syncs = any(isinstance(request, Sync) for request in self._requests)
        return syncs and self.ranks.awaits_names(now, _NAMES_FOR_SYNC_S)

    def _full_round(self, batches: Iterator[BatchBuilder], clock: Clock) -> Iterator[BatchBuilder]:
        """Whatever was asked for before the round began is answered by its last batch."""
        requests, self._requests = self._requests, []
        stopping = self.state is RelayState.STOPPING
        self._exiting = self._listener.exiting()
        self._began, self._due = self._stepped, self._stepped + _SLOW_ROUND_S
        for out in batches:
            if out.batch.full:
                if self.ranks.any_behind():
                    # Another round must follow, once the hub has said who was spawned.
                    self._requests, self._exiting = requests + self._requests, []
                    requests, stopping = [], False
                    self._read_by(self._stepped)
                self._end_round(out, requests, stopping, clock)
            yield out

    def _end_round(
        self, out: BatchBuilder, requests: list[Sync | RunCommand], stopping: bool, clock: Clock
    ) -> None:
        # A round that had to wait for room ends in a later step than it began in.
        now, alignment = self._stepped, self._uplink.alignment
        if alignment is not None and (bound := alignment.new_uncertainty(now_ticks())):
            row = {"host": socket.gethostname(), "time_ns": bound[0], "uncertainty_ns": bound[1]}
            out.append("clocks", [row])
        out.batch.now_ns = clock.now_ns()
        has_more = self.ranks.open_processes() or self.ranks.holds_samples()
        out.batch.last = stopping or not (self._stays or has_more)
        for request in requests:
            if isinstance(request, Sync):
                out.batch.synced.append(request.id)
            elif out.batch.now_ns < request.until_ns:
                self.ranks.send_command(request)
                self._replies_until = now + _QUICK_REPLY_S
        self._read_by(now + self._choose_round_s(now))

    def _choose_round_s(self, now: float) -> float:
        if not self.ranks.any_busy():
            self._busy_since = None
            return _SLOW_ROUND_S
        if self._busy_since is None:
            self._busy_since = now
        is_quick = self._uplink.viewed or now < self._busy_since + _QUICK_START_S
        return self._quick_round_s if is_quick else _SLOW_ROUND_S
