"""A relay's end of its link to the hub, which delivers each batch once and in order.

A batch is kept until the hub has taken it. A ping follows the batches before it down the same
connection, so its answer shows whether they were lost with an earlier one.
"""

import contextlib
import os
import secrets
import socket
import time
from collections import deque

import zmq

from mpiscope.collect.clock import Clock, calibrate, now_ticks
from mpiscope.collect.relay.alignment import Alignment, Exchange
from mpiscope.protocol import wire
from mpiscope.protocol.ticket import Remote, Ticket

_WINDOW_BYTES = 1 << 26
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
# The quickest of so many pings in a row sets the clock.
_FIRST_BURST, _BURST = 12, 3
# TCP itself would try a cut link ever more rarely, and notice late that it is back.
_DEAD_LINK_MS = 5000
_CONNECT_MS = 2000


def _dealer() -> zmq.Socket[bytes]:
    dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    dealer.setsockopt(zmq.LINGER, 0)
    # It takes messages only while it has a connection whose handshake has succeeded.
    dealer.setsockopt(zmq.IMMEDIATE, 1)
    dealer.setsockopt(zmq.RECONNECT_IVL, 20)
    dealer.setsockopt(zmq.RECONNECT_IVL_MAX, 1000)
    return dealer


def dial(remote: Remote, address: str) -> zmq.Socket[bytes]:
    dealer = _dealer()
    dealer.setsockopt_string(zmq.CURVE_SERVERKEY, remote.hub_key)
    dealer.setsockopt_string(zmq.CURVE_PUBLICKEY, remote.public_key)
    dealer.setsockopt_string(zmq.CURVE_SECRETKEY, remote.secret_key)
    dealer.setsockopt(zmq.TCP_MAXRT, _DEAD_LINK_MS)
    dealer.setsockopt(zmq.CONNECT_TIMEOUT, _CONNECT_MS)
    dealer.setsockopt(zmq.IPV6, ":" in address)
    dealer.connect(f"tcp://{f'[{address}]' if ':' in address else address}:{remote.port}")
    return dealer


def _listens_here(path: str) -> bool:
    """On another node, the path may be missing, another user's, or a dead copy on shared disk."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as trial:
        trial.setblocking(False)
        if os.lstat(os.path.dirname(path)).st_uid == os.geteuid():
            with contextlib.suppress(BlockingIOError):
                trial.connect(path)
            return True
    return False


class Uplink:
    """Call `tend` whenever one of the sockets in `poller` is ready, and by `due` at the latest."""

    def __init__(self, ticket: Ticket, poller: zmq.Poller, resident: bool = False) -> None:
        self._ticket, self._poller, self._resident = ticket, poller, resident
        self._name = f"{socket.gethostname()} {secrets.token_hex(8)}"
        self._socket: zmq.Socket[bytes] | None = None
        self._trials: list[zmq.Socket[bytes]] = []
        self.is_local = resident or _listens_here(ticket.path)
        if self.is_local:
            self._trials = [_dealer()]
            self._trials[0].connect(f"ipc://{ticket.path}")
        elif ticket.remote is not None:
            self._trials = [dial(ticket.remote, each) for each in ticket.remote.addresses]
        self.has_way = bool(self._trials)
        for trial in self._trials:
            poller.register(trial, zmq.POLLOUT)
        self._own_rate = 0.0 if self.is_local else calibrate().ns_per_tick
        # None until the hub has answered. On the hub's node there is nothing to align.
        self.clock: Clock | None = None
        self.alignment: Alignment | None = None
        self._burst: list[Exchange] = []
        self._pinged_ticks = self._resent_ticks = 0

        self.sent = self.taken = 0
        self._unconfirmed: deque[bytes] = deque()
        self.claims: list[wire.Claim] = []
        self.grants: list[wire.Grant] = []
        self.questions: list[wire.Question] = []
        self.kin: list[wire.Kin] = []
        self._started = self.heard = self.due = time.monotonic()

    def silent_s(self) -> float:
        return time.monotonic() - self.heard

    def hub_is_dead(self) -> bool:
        """Only on the hub's own node can that be told from a broken link."""
        return self.is_local and not _listens_here(self._ticket.path)

    def has_room(self) -> bool:
        waiting = self._unconfirmed
        return len(waiting) < wire.WINDOW and sum(map(len, waiting)) < _WINDOW_BYTES

    def claim(self, claims: list[wire.Claim]) -> None:
        """These go with every ping from now on. The answers come to `grants`."""
        new = not set(claims) <= set(self.claims)
        self.claims = claims
        if new:
            self._ping()

    def ask(self, questions: list[wire.Question]) -> None:
        """Likewise. The answers come to `kin`."""
        new = not set(questions) <= set(self.questions)
        self.questions = questions
        if new:
            self._ping()

    def send(self, batch: wire.Batch) -> None:
        self.sent += 1
        self._unconfirmed.append(wire.encode_batch(batch))
        self._send_batch(self.sent, self._unconfirmed[-1])

    def tend(self) -> list[wire.Order]:
        """Takes what the hub has sent, and gives its orders."""
        self._choose_socket()
        orders = []
        while self._socket is not None:
            try:
                payload, received_ticks = self._socket.recv(zmq.NOBLOCK), now_ticks()
            except zmq.Again:
                break
            self.heard = time.monotonic()
            match message := wire.decode_at_relay(payload):
                case wire.Taken():
                    self._confirm(message.number)
                case wire.Pong():
                    self._on_pong(message, received_ticks)
                case _:
                    orders.append(message)
        if time.monotonic() >= self.due:
            self._ping()
        return orders

    def _choose_socket(self) -> None:
        """The first address at which the hub has proved who it is."""
        self._socket = self._socket or next(
            (trial for trial in self._trials if trial.poll(0, zmq.POLLOUT)), None
        )
        if self._socket is not None and self._trials:
            for trial in self._trials:
                self._poller.unregister(trial)
                if trial is not self._socket:
                    trial.close()
            self._poller.register(self._socket, zmq.POLLIN)
            self._trials, self.due = [], 0.0

    def _put(self, *frames: bytes | memoryview) -> None:
        if self._socket is not None:
            with contextlib.suppress(zmq.Again):
                self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def _send_batch(self, number: int, data: bytes) -> None:
        # Encryption adds to a frame.
        step, view = wire.LONGEST_FRAME // 2, memoryview(data)
        pieces = [view[start : start + step] for start in range(0, len(data), step)]
        self._put(wire.encode(wire.Envelope(self._name, number)), *pieces)

    def _ping(self) -> None:
        now = time.monotonic()
        # The rate is known the better, the longer it has been watched.
        pause_s = _LONGEST_PAUSE_S if self.is_local else (now - self._started) / 4
        pause_s = 0.0 if self.claims or self.questions else pause_s
        self.due = now + min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self._pinged_ticks = now_ticks()
        ping = wire.Ping(self._name, self._pinged_ticks, self.sent, self.claims, self._resident)
        ping.questions = self.questions
        self._put(wire.encode(ping))

    def _confirm(self, number: int) -> None:
        while self.taken < number and self._unconfirmed:
            self._unconfirmed.popleft()
            self.taken += 1

    def _on_pong(self, pong: wire.Pong, received_ticks: int) -> None:
        self._confirm(pong.taken)
        self.grants += pong.grants
        self.kin += pong.kin
        if pong.taken < pong.sent and pong.ticks > self._resent_ticks:
            for number, data in enumerate(self._unconfirmed, self.taken + 1):
                self._send_batch(number, data)
            self._resent_ticks = now_ticks()
        if self.is_local:
            self.clock = self.clock or Clock(pong.line)
            return
        self._burst.append(Exchange(pong.ticks, pong.now_ns, received_ticks))
        if len(self._burst) < (_BURST if self.clock else _FIRST_BURST):
            if pong.ticks == self._pinged_ticks:
                self._ping()
            return
        best = min(self._burst, key=lambda exchange: exchange.round_trip_ticks)
        self._burst = []
        if self.alignment is None:
            self.alignment = Alignment(self._own_rate, best)
            self.clock = self.alignment.clock
        else:
            self.alignment.add(best, now_ticks())
