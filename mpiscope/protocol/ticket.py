"""What a rank needs to find or start its node's relay, and a relay to reach the hub."""

import base64
import signal
import socket
import sys
from typing import Self

import msgspec

from mpiscope.protocol import wire

VARIABLE = "MPISCOPE_RELAY"
# Ends the socket name of the relay that the run's owner starts itself, as in the probe's relay.c.
PRESTARTED_SUFFIX = "-prestarted"
# The owner ends that relay with this signal, which no terminal or batch system sends.
END_SIGNAL = signal.SIGRTMAX


class RemoteHub(msgspec.Struct, array_like=True, frozen=True):
    """The way to the hub over the network. The keys are CURVE's, as text."""

    addresses: list[str]
    port: int
    hub_key: str
    public_key: str
    secret_key: str


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    """Admits a node to the run. It holds a secret, so it never goes on a command line."""

    # Of the abstract socket on which each node's relay listens.
    name: str
    hub_host: str
    # Of the hub's socket for the relay on its own node.
    path: str
    remote: RemoteHub | None = None
    version: int = wire.VERSION

    def to_text(self) -> str:
        """NAME:SETTINGS:PYTHON, of which the probe's relay.c reads the first and the last."""
        settings = base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()
        return f"{self.name}:{settings}:{sys.executable}"

    def no_contact(self, nodes: str | None = None) -> str:
        """What to tell the user about nodes that have not reached the hub. By default this one."""
        nodes = nodes or f"Node {socket.gethostname()}"
        if self.remote is None:
            return (
                f"{nodes} cannot reach the hub on {self.hub_host}, which expected a job on one "
                "node and listens on no network. The ranks there run unrecorded. Give "
                f"hub_address (--hub-address) an address of {self.hub_host} that all nodes reach."
            )
        return (
            f"{nodes} cannot reach the hub at port {self.remote.port} of {self.hub_host} "
            f"({', '.join(self.remote.addresses)}). The ranks there run on, unrecorded until it "
            "answers. Give hub_address (--hub-address) an ADDRESS:PORT that all nodes reach and "
            "that the firewall allows, or start mpiscope on a node of the job."
        )

    @classmethod
    def from_text(cls, text: str) -> Self:
        return msgspec.json.decode(base64.urlsafe_b64decode(text.split(":")[1]), type=cls)
