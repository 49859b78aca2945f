"""Ports for ipyparallel's controller that nothing takes while it comes up.

Left to itself it picks free ephemeral ports, and binds some of them a second later. If any
connection on the node has been given one by then, the engines never come up. The heartbeat's ports
are bound last, by a process whose failure the controller does not notice.
"""

import contextlib
import random
import socket
from pathlib import Path

from mpiscope._log import survive

_LOWEST = 20000
_BLOCK = 32
_ATTEMPTS = 20


def reserve(held: contextlib.ExitStack) -> list[str]:
    """The controller's option for a free range below the ephemeral ports, if there is one.

    The port before the range stays bound until `held` is closed, to keep other clusters off it.
    """
    ephemeral = 0
    with survive("reading the range of ephemeral ports", OSError):
        ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    blocks = range(_LOWEST, ephemeral - _BLOCK, _BLOCK)
    # Not from the shared generator, which the user may have seeded.
    for first in random.SystemRandom().sample(blocks, min(_ATTEMPTS, len(blocks))):
        with survive("reserving ports", OSError), contextlib.ExitStack() as claim:
            claim.enter_context(socket.socket()).bind(("127.0.0.1", first))
            for port in range(first + 1, first + _BLOCK):
                with socket.socket() as trial:
                    trial.bind(("", port))
            held.push(claim.pop_all())
            return [f"--ports={first + 1}-{first + _BLOCK - 1}"]
    return []
