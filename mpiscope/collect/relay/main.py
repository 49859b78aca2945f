"""The relay's process. The run's owner starts one on its own node, and a rank on any other."""

import contextlib
import json
import os
import signal
import socket
import sys
from pathlib import Path

from mpiscope import _processes

# As in probe/daemon.c.
_HANDED = 3


def main() -> None:
    # NumPy would start a thread for each core, beside ranks that need them.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from mpiscope.collect.relay.loop import Relay
    from mpiscope.protocol import ticket, wire

    _processes.keep_freed_memory()
    # Each rank costs some descriptors.
    _processes.allow_all_descriptors()
    resident = sys.argv[1:] != ["--in-job"]
    if resident:
        settings = _processes.read_settings()
        text, listener = settings["ticket"], settings["listener"]
    else:
        text, listener = os.environ.pop(ticket.VARIABLE), _HANDED
    given = ticket.Ticket.from_text(text)
    if given.version != wire.VERSION:
        sys.exit(
            f"mpiscope: node {socket.gethostname()} is not recorded, because it has another "
            f"version of mpiscope than {given.hub_host}. Install the same on every node."
        )
    relay = Relay(socket.socket(fileno=listener), given, resident)

    def leave_tally(*_: object) -> None:
        """The owner ends a relay that has outlived the hub, and counts the gap from this."""
        with contextlib.suppress(OSError):
            Path(settings["tally_path"]).write_text(json.dumps(relay.tally()))
        os._exit(0)

    if resident:
        signal.signal(signal.SIGTERM, leave_tally)
    relay.run()


if __name__ == "__main__":
    main()
