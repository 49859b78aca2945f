"""The relay: reads the segments of a node's ranks from outside, and sends batches to the hub.

When the hub cannot take a batch the relay reads nothing. Totals wait in the segments, and what the
rings overwrite meanwhile is counted like any other loss.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

import zmq

from mpiscope import _processes
from mpiscope.collect.clock import Clock, now_ticks
from mpiscope.collect.relay.listener import Doorway, Visitor
from mpiscope.collect.relay.node_ranks import Ranks
from mpiscope.collect.relay.outbox import Outbox
from mpiscope.collect.relay.uplink import Uplink
from mpiscope.protocol import wire
from mpiscope.protocol.ticket import Ticket

# A round costs the relay, the hub and the dashboard much the same, whatever it holds. Half of
# this is what the median call waits to be read.
_BUSY_ROUND_S = 0.35
_IDLE_ROUND_S = 1.0
# Rounds of a larger job are longer, since one hub takes them all.
_RANKS_A_SECOND = 1024
# After a command, a rank that wakes the relay most likely has its reply.
_QUICK_REPLY_S = 1.0
# A process closes its connection a moment before it is seen to have ended.
_DYING_S = 0.03
# Both are less than a rank waits at its exit. The hub may still be starting when we first call.
_OUT_OF_CONTACT_S, _FIRST_CONTACT_S = 4.0, 8.0
# How long the calls of ranks that have ended are kept for a hub that is silent.
_PATIENCE_S = 60.0


class Relay:
    """A `resident` one is the owner's, and stays for the whole run. Others go with their ranks."""

    def __init__(self, listener: socket.socket, ticket: Ticket, resident: bool) -> None:
        self._ticket, self._resident = ticket, resident
        self._poller = zmq.Poller()
        self._doorway = Doorway(listener, self._poller)
        self._uplink = Uplink(ticket, self._poller, resident)
        self._ranks = Ranks()
        self._round: Iterator[Outbox] | None = None
        self._round_s = _BUSY_ROUND_S
        self._due = self._replies_until = 0.0
        self._looked = self._began = 0.0
        self._woken = self._stopping = False
        # Calls that are lost now are the link's or a dead relay's doing, not a small ring's.
        self._held_up = not resident
        # The numbers of the latest whole batch, and of one that was to be the last.
        self._whole = 0
        self._last: int | None = None
        # These wait for the next whole round, and then for the hub to have it.
        self._orders: list[wire.Sync | wire.Command] = []
        self._parting: list[Visitor] = []
        self._has_stderr = not resident

    def run(self) -> None:
        while not self._is_over():
            self._wait()
            for order in self._uplink.tend():
                self._obey(order)
            self._admit()
            self._mind_contact()
            self._looked = time.monotonic()
            if (clock := self._uplink.clock) is not None:
                self._send(clock)
                self._uplink.ask(self._ranks.questions())
        if self._stopping or self._uplink.hub_is_dead():
            for visitor in self._doorway.visitors.values():
                visitor.dismiss()

    def tally(self) -> list[tuple[int, int, int]]:
        """The generation, the number and the streamed calls of each rank."""
        return [
            (reader.identity["generation"], reader.identity["rank"], reader.streamed())
            for reader in self._ranks.readers
        ]

    def _is_over(self) -> bool:
        uplink = self._uplink
        if self._resident and not self._stopping and not _processes.owner_alive():
            self._obey(wire.Stop())
        if self._last is not None and uplink.taken >= self._last:
            self._doorway.accept()
            return self._stopping or not (self._doorway.visitors or self._doorway.arrivals)
        if uplink.silent_s() < _FIRST_CONTACT_S:
            return False
        if uplink.hub_is_dead() and (self._stopping or not self._resident):
            return True
        hopeless = uplink.silent_s() > _PATIENCE_S or not uplink.has_way
        return hopeless and (self._stopping or (not self._resident and self._ranks.are_gone()))

    def _wait(self) -> None:
        now = time.monotonic()
        # A round that was due at the last look waits for the hub, whose answer will wake us.
        until = min(self._uplink.due, self._due if self._due > self._looked else now + 0.5)
        for ready, _ in self._poller.poll(int(max(until - now, 0.0) * 1000 + 0.999)):
            if isinstance(ready, int) and (visitor := self._doorway.serve(ready)) is not None:
                self._woken = True
                if visitor.hung_up:
                    self._read_within(_DYING_S)

    def _read_within(self, seconds: float) -> None:
        self._due = min(self._due, time.monotonic() + seconds)

    def _obey(self, order: wire.Order) -> None:
        match order:
            case wire.ExpectEnd():
                self._ranks.expect_end()
            case wire.Stop() if not self._stopping:
                self._stopping, self._due, self._last = True, 0.0, None
                self._doorway.accept()
            case wire.Sync() | wire.Command():
                self._orders.append(order)
                self._due = 0.0

    def _admit(self) -> None:
        doorway, ranks, uplink = self._doorway, self._ranks, self._uplink
        if doorway.arrivals:
            self._last = self._last if self._stopping else None
            self._read_within(_BUSY_ROUND_S)
        ranks.candidates += doorway.arrivals
        ranks.complaints += doorway.complaints
        doorway.arrivals, doorway.complaints = [], []
        if uplink.clock is not None and self._round is None:
            if doorway.unwatched:
                ranks.count_unwatched(doorway.unwatched, uplink.clock)
                doorway.unwatched = 0
            while uplink.grants:
                if reader := ranks.admit(uplink.grants.pop(0), uplink.clock):
                    self._read_within(_BUSY_ROUND_S)
                    crowded_s = min(reader.job_size / _RANKS_A_SECOND, _IDLE_ROUND_S)
                    self._round_s = max(self._round_s, crowded_s)
                    if uplink.alignment is not None:
                        uplink.alignment.cover(reader.start_ticks)
        while uplink.kin:
            ranks.hear(uplink.kin.pop())
            self._due = 0.0
        uplink.claim(ranks.claims())
        uplink.ask(ranks.questions())

    def _mind_contact(self) -> None:
        """Lets parting ranks go, and says once if the hub cannot be reached at all."""
        uplink = self._uplink
        limit_s = _FIRST_CONTACT_S if uplink.clock is None else _OUT_OF_CONTACT_S
        lost = uplink.silent_s() > limit_s or not uplink.has_way
        if self._has_stderr and (lost or uplink.clock is not None):
            # The launcher waits for whoever holds the standard error of a rank.
            self._has_stderr = False
            with contextlib.suppress(OSError):
                if uplink.clock is None:
                    os.write(2, f"mpiscope: {self._ticket.no_contact()}\n".encode())
            os.dup2(1, 2)
        if uplink.taken >= self._whole and self._round is None:
            for visitor in self._parting:
                visitor.release()
            self._parting = []
        for visitor in self._doorway.visitors.values():
            if visitor.parting and lost:
                visitor.release()
            elif visitor.parting and visitor not in self._parting:
                self._due = 0.0

    def _send(self, clock: Clock) -> None:
        uplink = self._uplink
        self._round = self._round or self._next_round(clock)
        while self._round is not None and uplink.has_room():
            if (out := next(self._round, None)) is None:
                self._round = None
            else:
                uplink.send(out.close())
        self._held_up |= uplink.taken < uplink.sent and uplink.silent_s() > _IDLE_ROUND_S

    def _next_round(self, clock: Clock) -> Iterator[Outbox] | None:
        now, uplink = time.monotonic(), self._uplink
        # An idle rank wakes us because its state has changed, and a busy one for its ring.
        stirred = self._woken and (now < self._replies_until or not self._ranks.is_busy())
        if stirred or self._ranks.has_replies():
            self._due = 0.0
        # Not for long: the hub's answer may need what only another round would read.
        awaits_answer = bool(uplink.questions) and now < self._began + _BUSY_ROUND_S
        may_be_whole = uplink.taken >= self._whole and not (uplink.claims or awaits_answer)
        whole = now >= self._due and may_be_whole and not (self._stopping and self._last)
        if not uplink.has_room() or not (whole or self._woken):
            return None
        batches = self._ranks.read(clock, whole, "transport" if self._held_up else "ring")
        self._woken = self._held_up = False
        return self._whole_round(batches, clock) if whole else batches

    def _whole_round(self, batches: Iterator[Outbox], clock: Clock) -> Iterator[Outbox]:
        """Whatever was asked for before it began is answered by its last batch."""
        orders, self._orders, stopping = self._orders, [], self._stopping
        self._parting = [each for each in self._doorway.visitors.values() if each.parting]
        self._began = time.monotonic()
        self._due = self._began + _IDLE_ROUND_S
        for out in batches:
            if out.batch.whole:
                if self._ranks.are_behind():
                    # Another round must follow, once the hub has said who was spawned.
                    self._orders, self._parting, self._due = orders + self._orders, [], 0.0
                    orders, stopping = [], False
                self._whole = self._uplink.sent + 1
                self._state_uncertainty(out)
                out.batch.now_ns = clock.now_ns()
                out.batch.flushed = [each.request for each in orders if isinstance(each, wire.Sync)]
                out.batch.last = stopping or (not self._resident and self._ranks.are_done())
                self._last = self._whole if out.batch.last else None
                self._pass_on([each for each in orders if isinstance(each, wire.Command)], clock)
                self._read_within(self._round_s if self._ranks.is_busy() else _IDLE_ROUND_S)
            yield out

    def _state_uncertainty(self, out: Outbox) -> None:
        alignment = self._uplink.alignment
        if alignment is not None and (statement := alignment.statement(now_ticks())):
            row = dict(zip(("time_ns", "uncertainty_ns"), statement, strict=True))
            out.append("clocks", [{"host": socket.gethostname(), **row}])

    def _pass_on(self, commands: list[wire.Command], clock: Clock) -> None:
        for command in commands:
            if clock.now_ns() < command.until_ns:
                self._ranks.command(command)
                self._replies_until = time.monotonic() + _QUICK_REPLY_S
