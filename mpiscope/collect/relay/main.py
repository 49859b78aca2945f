"""The relay's process. The run's owner prestarts one on its own node, and a rank one elsewhere."""

import json
import logging
import math
import os
import signal
import socket
import sys
import time
from pathlib import Path

import zmq

from mpiscope import _processes
from mpiscope._log import survive
from mpiscope.protocol import ticket, wire

# Where a rank leaves the listening socket, as in the probe's daemon.c.
_SERVER_DESCRIPTOR = 3


def _run(server: socket.socket, given: ticket.Ticket, counts_path: str | None) -> None:
    """Only the prestarted relay has a `counts_path`."""
    # NumPy and Polars would start a thread for each core, beside ranks that need them.
    os.environ.update(_processes.ONE_THREAD)
    from mpiscope.collect.relay.core import Relay, RelayState
    from mpiscope.collect.relay.hub_socket import HubSocket
    from mpiscope.collect.relay.listener import RankListener
    from mpiscope.collect.relay.uplink import Uplink, UplinkState

    poller, prestarted = zmq.Poller(), counts_path is not None
    uplink = Uplink(HubSocket(given, poller, prestarted), time.monotonic(), prestarted)
    relay = Relay(RankListener(server, poller), uplink)

    def save_counts_and_exit(path: str) -> None:
        """The owner ends a relay that has outlived the hub, and counts the lost calls from this."""
        counts = [
            (reader.identity["generation"], reader.identity["rank"], reader.streamed())
            for reader in relay.ranks.readers
        ]
        with survive("saving the ranks' counts of calls", OSError, level=logging.WARNING):
            Path(path).write_text(json.dumps(counts))
        os._exit(0)

    if counts_path is not None:
        signal.signal(ticket.END_SIGNAL, lambda *_: save_counts_and_exit(counts_path))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {ticket.END_SIGNAL})
    holds_stderr = not prestarted
    while relay.state is not RelayState.ENDED:
        events = poller.poll(math.ceil(relay.timeout_s(time.monotonic()) * 1000))
        if prestarted and not _processes.owner_alive():
            relay.end_with_ranks()
        now = time.monotonic()
        # Before the step, which may let the last rank exit and so end the job.
        if holds_stderr and (state := uplink.state(now)) is not UplinkState.CONNECTING:
            if state is UplinkState.UNREACHABLE:
                with survive("saying that the hub is out of reach", OSError):
                    os.write(2, f"mpiscope: {given.no_contact()}\n".encode())
            # The launcher waits for whoever holds the standard error of a rank.
            os.dup2(1, 2)
            holds_stderr = False
        relay.step([each for each, _ in events if isinstance(each, int)], now)


def main() -> None:
    _processes.prepare_to_collect()
    if sys.argv[1:] == ["--in-job"]:
        _processes.collect_garbage_seldom()
        text, server, counts_path = os.environ.pop(ticket.VARIABLE), _SERVER_DESCRIPTOR, None
    else:
        settings = _processes.read_settings()
        text, server, counts_path = settings["ticket"], settings["server"], settings["counts_path"]
    given = ticket.Ticket.from_text(text)
    if given.version != wire.VERSION:
        sys.exit(
            f"mpiscope: node {socket.gethostname()} is not recorded, because it has another "
            f"version of mpiscope than {given.hub_host}. Install the same on every node."
        )
    _run(socket.socket(fileno=server), given, counts_path)


if __name__ == "__main__":
    main()
