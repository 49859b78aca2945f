"""A relay's end of its link to the hub, which delivers each batch once and in order.

A batch is kept until the hub has acknowledged it. A ping follows the batches before it down the
same connection, so its answer shows whether they were lost with an earlier one.
"""

import enum
import secrets
import socket
from collections import deque

from mpiscope.collect.clock import Clock, calibrate, now_ticks
from mpiscope.collect.relay.alignment import Alignment, Exchange
from mpiscope.collect.relay.hub_socket import HubSocket
from mpiscope.protocol import relay_hub, wire
from mpiscope.protocol.batch import Batch, encode_batch
from mpiscope.protocol.client_hub import Forwarded

# Less than a rank waits at its exit. The hub may still be starting when we first call.
FIRST_CONTACT_S = 8.0
_WINDOW_BYTES = 1 << 26
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
# The quickest of so many pings in a row sets the clock.
_FIRST_BURST, _BURST = 12, 3


class UplinkState(enum.Enum):
    """CONNECTING -> (UNREACHABLE ->) UP, which it stays even if the hub falls silent."""

    CONNECTING = enum.auto()
    UNREACHABLE = enum.auto()
    UP = enum.auto()


class Uplink:
    """Call `step` whenever the socket is ready, and by `due` at the latest."""

    def __init__(self, hub_socket: HubSocket, now: float, prestarted: bool = False) -> None:
        self.socket, self.prestarted = hub_socket, prestarted
        self._name = f"{socket.gethostname()} {secrets.token_hex(8)}"
        self._own_rate = 0.0 if hub_socket.is_local else calibrate().ns_per_tick
        # None until the hub has answered. On the hub's node there is nothing to align.
        self.clock: Clock | None = None
        self.alignment: Alignment | None = None
        self._burst: list[Exchange] = []
        self._pinged_ticks = self._resent_ticks = self._first_pong_ticks = 0

        self.sent = self.acked = 0
        self._unacked: deque[bytes] = deque()
        self.claims: list[relay_hub.RankClaim] = []
        self.questions: list[relay_hub.SpawnQuestion] = []
        # The answers to those two, for the relay to take away.
        self.assignments: list[relay_hub.RankAssignment] = []
        self.spawn_ranks: list[relay_hub.SpawnRanks] = []
        self.plan = relay_hub.StreamPlan()
        self.viewed = False
        self._started = self.heard = self.due = now

    def state(self, now: float) -> UplinkState:
        if self.clock is not None:
            return UplinkState.UP
        if self.socket.has_address and now - self.heard <= FIRST_CONTACT_S:
            return UplinkState.CONNECTING
        return UplinkState.UNREACHABLE

    def has_room(self) -> bool:
        waiting = self._unacked
        return len(waiting) < relay_hub.WINDOW and sum(map(len, waiting)) < _WINDOW_BYTES

    def ask(
        self,
        claims: list[relay_hub.RankClaim],
        questions: list[relay_hub.SpawnQuestion],
        now: float,
    ) -> None:
        """Has these go with every ping from now on, and at once if any of them is new."""
        any_new = not {*claims, *questions} <= {*self.claims, *self.questions}
        self.claims, self.questions = claims, questions
        if any_new:
            self._ping(now)

    def send(self, batch: Batch) -> None:
        self.sent += 1
        self._unacked.append(encode_batch(batch))
        self._send_batch(self.sent, self._unacked[-1])

    def step(self, now: float) -> list[Forwarded]:
        """Takes what the hub has sent, and pings it if that is due. Gives the clients' requests."""
        if self.socket.finish_connecting():
            self.due = now
        requests = []
        for payload in self.socket.receive():
            self.heard, received_ticks = now, now_ticks()
            match message := relay_hub.decode_from_hub(payload):
                case relay_hub.Ack():
                    self._forget_until(message.number)
                    self.plan, self.viewed = message.plan, message.viewed
                case relay_hub.Pong():
                    self._on_pong(message, received_ticks, now)
                case _:
                    requests.append(message)
        if now >= self.due:
            self._ping(now)
        return requests

    def _send_batch(self, number: int, data: bytes) -> None:
        # Encryption adds to a frame.
        step, view = wire.LONGEST_FRAME // 2, memoryview(data)
        pieces = [view[start : start + step] for start in range(0, len(data), step)]
        self.socket.send(wire.encode(relay_hub.BatchHeader(self._name, number)), *pieces)

    def _ping(self, now: float) -> None:
        # The rate is known the better, the longer it has been watched.
        pause_s = _LONGEST_PAUSE_S if self.socket.is_local else (now - self._started) / 4
        pause_s = 0.0 if self.claims or self.questions else pause_s
        self.due = now + min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self._pinged_ticks = now_ticks()
        ping = relay_hub.Ping(
            self._name, self._pinged_ticks, self.sent, self.claims, self.prestarted, self.questions
        )
        self.socket.send(wire.encode(ping))

    def _forget_until(self, number: int) -> None:
        while self.acked < number and self._unacked:
            self._unacked.popleft()
            self.acked += 1

    def _on_pong(self, pong: relay_hub.Pong, received_ticks: int, now: float) -> None:
        self._forget_until(pong.acked)
        self.plan = pong.plan
        self.assignments += pong.assignments
        self.spawn_ranks += pong.spawn_ranks
        # A ping from before the last resending says nothing of how that went.
        if pong.acked < pong.sent and pong.ticks > self._resent_ticks:
            for number, data in enumerate(self._unacked, self.acked + 1):
                self._send_batch(number, data)
            self._resent_ticks = now_ticks()
        if self.socket.is_local:
            self.clock = self.clock or Clock(pong.mapping)
            return
        # Pings from before the first answer may all have waited for the hub to start. A clock that
        # they had set would take minutes to slew.
        self._first_pong_ticks = self._first_pong_ticks or received_ticks
        if pong.ticks >= self._first_pong_ticks:
            self._burst.append(Exchange(pong.ticks, pong.now_ns, received_ticks))
        if len(self._burst) < (_BURST if self.clock else _FIRST_BURST):
            if pong.ticks == self._pinged_ticks:
                self._ping(now)
            return
        best = min(self._burst, key=lambda each: each.received_ticks - each.sent_ticks)
        self._burst = []
        if self.alignment is None:
            self.alignment = Alignment(self._own_rate, best)
            self.clock = self.alignment.clock
        else:
            self.alignment.add(best, now_ticks())
