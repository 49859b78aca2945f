"""Where an audience's dashboard listens."""

import ipaddress
import socket

from mpiscope._errors import Error

LOOPBACK = "127.0.0.1"


def listening_address(wanted: str | None) -> str:
    """`wanted` as an IPv4 address of this machine. Loopback, unless another is asked for."""
    if wanted is None:
        return LOOPBACK
    try:
        # To a socket an empty name means every interface, which must never happen by accident.
        if not wanted:
            raise ValueError("it is empty")
        with socket.create_server((wanted, 0)) as trial:
            return str(trial.getsockname()[0])
    except (OSError, TypeError, ValueError) as error:
        raise Error(
            f"The audience's dashboard cannot listen on {wanted!r}: {error}. Give a name or an "
            "IPv4 address of this machine, with no port, or 0.0.0.0 for all of them."
        ) from None


def host_in_links(address: str) -> str:
    """The host by which a browser reaches a server that listens on `address`."""
    return socket.gethostname() if ipaddress.ip_address(address).is_unspecified else address
