"""Gives each path, site, context and communicator one number, whoever reports it.

A relay does this for the ranks of its node, and the hub again for all relays.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mpiscope.protocol.batch import Batch, CommDefinition, Frame, PathDefinition, SiteDefinition
from mpiscope.protocol.wire import checked

_MOST_NUMBERS = 1 << 26


class Translation:
    """From one sender's own numbers to the shared ones. One that is not defined gives `unknown`."""

    def __init__(self, unknown: int = 0) -> None:
        self._unknown = unknown
        # The last entry is never defined, and stands for all beyond it.
        self._table = np.full(64, unknown, np.int32)
        self._table[0] = 0
        self.highest = 0

    def define(self, local: int, shared: int) -> None:
        if not 0 <= local < _MOST_NUMBERS:
            raise ValueError(f"{local} is not the number of any definition")
        while local >= len(self._table) - 1:
            self._table = np.concatenate([self._table, np.full_like(self._table, self._unknown)])
        self._table[local], self.highest = shared, max(self.highest, local)

    def many(self, local: NDArray[Any]) -> NDArray[Any]:
        return self._table.take(local, mode="clip")

    def one(self, local: int) -> int:
        return int(self._table[local if 0 <= local < len(self._table) else -1])


class Numbering:
    """Each method gives the shared number, and adds a definition that is new to `batch`."""

    def __init__(self) -> None:
        self._paths: dict[PathDefinition, int] = {}
        self._sites: dict[SiteDefinition, int] = {}
        self._contexts: dict[tuple[str, ...], int] = {}
        self._comms: dict[tuple[int, int], CommDefinition] = {}

    @property
    def path_count(self) -> int:
        return len(self._paths)

    def path(self, batch: Batch, frames: Iterable[Frame], parent: int = 0) -> int:
        """The path that leads from `parent` through these frames, outermost first."""
        for frame in frames:
            path = PathDefinition(parent, frame)
            if path not in self._paths:
                self._paths[checked(path)] = len(self._paths) + 1
                batch.paths.append(path)
            parent = self._paths[path]
        return parent

    def site(self, batch: Batch, site: SiteDefinition) -> int:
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

    def comm(self, batch: Batch, generation: int, key: int, **facts: Any) -> int:
        """Later facts can only rename a communicator, or make it unverified or freed."""
        comm = self._comms.get((generation, key))
        if comm is None:
            comm = checked(CommDefinition(len(self._comms) + 1, generation, key, **facts))
            self._comms[generation, key] = comm
        else:
            name = facts.get("name") or comm.name
            verified = comm.verified and facts.get("verified", True)
            freed = comm.freed or facts.get("freed", False)
            if (name, verified, freed) == (comm.name, comm.verified, comm.freed):
                return comm.number
            comm.name, comm.verified, comm.freed = name, verified, freed
        batch.comms.append(comm)
        return comm.number

    def edges(self, batch: Batch, generation: int, key: int, edges: list[tuple[int, int]]) -> None:
        """Adds to a communicator's topology. All its ranks share one definition in a batch."""
        comm = self._comms[generation, key]
        for sent in reversed(batch.comms):
            if sent.number == comm.number and sent.edges:
                sent.edges += edges
                return
        if edges:
            batch.comms.append(replace(comm, edges=list(edges)))
