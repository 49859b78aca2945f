"""Where the hub listens for the relays of other nodes, and the keys that admit them."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from typing import Any

import psutil
import zmq

from mpiscope._errors import Error
from mpiscope.protocol.ticket import RemoteHub

_VARIABLE = "MPISCOPE_HUB_ADDRESS"
_EVERYWHERE = ("", "*", "0.0.0.0", "::")
_ADDRESS = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<host>[^:\s]*))(?::(?P<port>\d{1,5}))?")


@dataclass(frozen=True)
class ListeningPort:
    server: socket.socket
    # An address, or "*" for all.
    host: str
    # Where other nodes should try it.
    addresses: list[str]


def make_keys(listener: ListeningPort) -> tuple[RemoteHub, dict[str, Any]]:
    """New keys for one run: what relays need, and the arguments of `HubSockets.open_to_network`."""
    hub_public, hub_secret = (key.decode() for key in zmq.curve_keypair())
    relay_public, relay_secret = (key.decode() for key in zmq.curve_keypair())
    port = listener.server.getsockname()[1]
    for_hub = {
        "server": listener.server.fileno(),
        "port": port,
        "secret_key": hub_secret,
        "relay_key": relay_public,
    }
    return RemoteHub(listener.addresses, port, hub_public, relay_public, relay_secret), for_hub


def listen(address: str | None, spans_nodes: bool) -> ListeningPort | None:
    """None for a run that needs no network."""
    if address is None and spans_nodes:
        address = os.environ.get(_VARIABLE, "")
    if address is None:
        return None
    host, port = _parse(address)
    interfaces = _interfaces()
    if not zmq.has("curve"):
        raise Error(
            "This pyzmq was built without CURVE, which protects a run on several nodes. Install "
            "pyzmq's wheel, or build libzmq with libsodium."
        )
    try:
        if host in _EVERYWHERE:
            own = [each for addresses in interfaces.values() for each in addresses]
            outside = [each for each in own if not ipaddress.ip_address(each).is_loopback]
            dual_stack = socket.has_dualstack_ipv6() and any(":" in each for each in outside)
            server = _server("::" if dual_stack else "0.0.0.0", port, dual_stack)
            return ListeningPort(server, "*", outside or ["127.0.0.1"])
        found = (interfaces.get(host) or [_resolve(host)])[0]
        return ListeningPort(_server(found, port, False), found, [found])
    except (OSError, UnicodeError) as error:
        choices = ", ".join(f"{name} ({each[0]})" for name, each in interfaces.items() if each)
        raise Error(
            f"The hub cannot listen on {address!r}: {getattr(error, 'strerror', error)}. "
            f"hub_address (--hub-address) takes an address or interface of this node, and a free "
            f"port if any. It has {choices}."
        ) from None


def _parse(address: object) -> tuple[str, int]:
    if isinstance(address, str):
        if address.count(":") > 1 and "[" not in address and "/" not in address:
            return address, 0
        if (match := _ADDRESS.fullmatch(address)) and int(match["port"] or 0) < 65536:
            return match["bracketed"] or match["host"], int(match["port"] or 0)
    raise Error(
        "hub_address (--hub-address) must be a host, address or interface, with or without a "
        f"port, such as 10.0.0.1, ib0 or login1:7000; not {address!r}."
    )


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, IPv4 first."""
    up = {name for name, state in psutil.net_if_stats().items() if "up" in state.flags.split(",")}
    return {
        name: [
            each.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in addresses
            if each.family == family and not each.address.startswith("fe80:")
        ]
        for name, addresses in psutil.net_if_addrs().items()
        if name.partition(":")[0] in up
    }


def _resolve(host: str) -> str:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _server(address: str, port: int, dual_stack: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server(
        (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual_stack
    )
    server.setblocking(False)
    return server
