"""A relay's ZeroMQ connection to the hub. Any message on it may be lost."""

import contextlib
import os
import socket
from collections.abc import Iterator

import zmq

from mpiscope._log import survive
from mpiscope.protocol.ticket import RemoteHub, Ticket

# TCP itself would try a cut link ever more rarely, and notice late that it is back.
_DEAD_LINK_MS = 5000
_CONNECT_MS = 2000


def _dealer(longest_pause_ms: int) -> zmq.Socket[bytes]:
    dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    dealer.setsockopt(zmq.LINGER, 0)
    # It takes messages only while it has a connection whose handshake has succeeded.
    dealer.setsockopt(zmq.IMMEDIATE, 1)
    dealer.setsockopt(zmq.RECONNECT_IVL, 20)
    dealer.setsockopt(zmq.RECONNECT_IVL_MAX, longest_pause_ms)
    return dealer


def dial(remote: RemoteHub, address: str) -> zmq.Socket[bytes]:
    dealer = _dealer(longest_pause_ms=1000)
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
    with survive("looking for the hub here", OSError), socket.socket(socket.AF_UNIX) as trial:
        trial.setblocking(False)
        if os.lstat(os.path.dirname(path)).st_uid == os.geteuid():
            with contextlib.suppress(BlockingIOError):  # Its queue is full, so it does listen.
                trial.connect(path)
            return True
    return False


class HubSocket:
    """Tries all the hub's addresses, and keeps the first at which the hub proves who it is."""

    def __init__(self, ticket: Ticket, poller: zmq.Poller, prestarted: bool = False) -> None:
        self._path, self._poller = ticket.path, poller
        self._socket: zmq.Socket[bytes] | None = None
        self._trials: list[zmq.Socket[bytes]] = []
        self.is_local = prestarted or _listens_here(ticket.path)
        if self.is_local:
            # The hub takes longer to start than the relay, and a short job waits for both.
            self._trials = [_dealer(longest_pause_ms=40)]
            self._trials[0].connect(f"ipc://{ticket.path}")
        elif ticket.remote is not None:
            self._trials = [dial(ticket.remote, each) for each in ticket.remote.addresses]
        self.has_address = bool(self._trials)
        for trial in self._trials:
            poller.register(trial, zmq.POLLOUT)

    def hub_is_dead(self) -> bool:
        """Only on the hub's own node can that be told from a broken link."""
        return self.is_local and not _listens_here(self._path)

    def finish_connecting(self) -> bool:
        """True once, when the first address has answered."""
        ready = next((trial for trial in self._trials if trial.poll(0, zmq.POLLOUT)), None)
        if ready is None:
            return False
        for trial in self._trials:
            self._poller.unregister(trial)
            if trial is not ready:
                trial.close()
        self._poller.register(ready, zmq.POLLIN)
        self._socket, self._trials = ready, []
        return True

    def send(self, *frames: bytes | memoryview) -> None:
        if self._socket is not None:
            with survive("sending to the hub", zmq.Again):
                self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def receive(self) -> Iterator[bytes]:
        """The messages that have come."""
        with contextlib.suppress(zmq.Again):
            while self._socket is not None:
                yield self._socket.recv(zmq.NOBLOCK)
