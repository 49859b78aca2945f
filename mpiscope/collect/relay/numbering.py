"""One number for each site, context and communicator, whichever of a node's ranks it comes from."""

from typing import Any

import numpy as np

from mpiscope.collect.relay.segment import Array
from mpiscope.protocol.wire import Batch, Comm, Site, checked

_MOST_NUMBERS = 1 << 26


class Translation:
    """From the numbers that one process gave to the shared ones. Unknown ones give `other`."""

    def __init__(self, other: int = 0) -> None:
        self._other = other
        # The last entry is never defined, and stands for all beyond it.
        self._table = np.full(64, other, np.int32)
        self._table[0] = 0

    def define(self, local: int, shared: int) -> None:
        if not 0 <= local < _MOST_NUMBERS:
            raise ValueError(f"{local} is not the number of a site, context or communicator")
        while local >= len(self._table) - 1:
            self._table = np.concatenate([self._table, np.full_like(self._table, self._other)])
        self._table[local] = shared

    def many(self, local: Array) -> Array:
        return self._table.take(local, mode="clip")

    def one(self, local: int) -> int:
        return int(self._table[local if 0 <= local < len(self._table) else -1])


class Numbering:
    """What is new goes into the batch that is given."""

    def __init__(self) -> None:
        self._sites: dict[Site, int] = {}
        self._contexts: dict[tuple[str, ...], int] = {}
        self._comms: dict[tuple[int, int], Comm] = {}

    def site(self, batch: Batch, site: Site) -> int:
        if site not in self._sites:
            self._sites[checked(site)] = len(self._sites) + 1
            batch.sites.append(site)
        return self._sites[site]

    def context(self, batch: Batch, names: list[str]) -> int:
        key = tuple(names)
        if key not in self._contexts:
            batch.contexts.append(checked(names, list[str]))
            self._contexts[key] = len(self._contexts) + 1
        return self._contexts[key]

    def comm(self, batch: Batch, generation: int, key: int, **facts: Any) -> Comm:
        """The first word on a communicator stands, but for a new name and for doubt."""
        comm = self._comms.get((generation, key))
        if comm is None:
            comm = checked(Comm(len(self._comms) + 1, generation, key, **facts))
            self._comms[generation, key] = comm
        else:
            name = facts.get("name") or comm.name
            verified = comm.verified and facts.get("verified", True)
            if (name, verified) == (comm.name, comm.verified):
                return comm
            comm.name, comm.verified = checked((name, verified), tuple[str | None, bool])
        batch.comms.append(comm)
        return comm
