"""Gives each path, site, context and communicator one number, whoever reports it.

A relay does this for the ranks of its node, and the hub again for all relays.
"""

import bisect
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from mpiscope.protocol.batch import (
    Batch,
    CommDefinition,
    CvarValues,
    Frame,
    PathDefinition,
    SiteDefinition,
)
from mpiscope.protocol.wire import checked

_MOST_NUMBERS = 1 << 26
# A rank that is read early in a round reports the latest communicators only in the next.
_RELEASED_KEPT = 1024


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


class RunTranslation:
    """The same for numbers that are defined in order, without end. It grows only where two that
    follow each other do not lead to two that follow each other."""

    def __init__(self) -> None:
        # Where each run begins, and what it adds.
        self._firsts, self._offsets = array("i", [0]), array("i", [0])
        self.highest = 0

    def define(self, local: int, shared: int) -> None:
        if local == self.highest + 1:
            self.highest = local
            if shared - local != self._offsets[-1]:
                self._firsts.append(local)
                self._offsets.append(shared - local)

    def many(self, local: NDArray[Any]) -> NDArray[Any]:
        known = np.where((local > 0) & (local <= self.highest), local, 0).astype(np.int32)
        if len(self._firsts) == 1:
            return known
        runs = np.frombuffer(self._firsts, np.int32).searchsorted(known, "right") - 1
        return known + np.frombuffer(self._offsets, np.int32)[runs]

    def one(self, local: int) -> int:
        if not 0 < local <= self.highest:
            return 0
        return local + self._offsets[bisect.bisect(self._firsts, local) - 1]


class CvarLists:
    """Keeps the first values that come with each set of names, and says how later ones differ."""

    def __init__(self) -> None:
        self._lists: dict[frozenset[str], tuple[int, CvarValues]] = {}

    def split(self, values: CvarValues, new: list[CvarValues]) -> tuple[int, CvarValues]:
        """A list's number, and the values that are not that list's. A new list goes into `new`."""
        if (names := frozenset(values)) not in self._lists:
            self._lists[names] = len(self._lists) + 1, values
            new.append(values)
        number, first = self._lists[names]
        return number, {name: value for name, value in values.items() if value != first[name]}


class CommNumbering:
    """`known` has the communicators by generation and key, and `count` how many there have been."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, int], CommDefinition] = {}
        self.count = 0

    def comm(self, batch: Batch, generation: int, key: int, **facts: Any) -> int:
        """Later facts can only rename a communicator, or make it unverified or freed."""
        comm = self.known.get((generation, key))
        if comm is None:
            comm = checked(CommDefinition(self.count + 1, generation, key, **facts))
            self.known[generation, key], self.count = comm, comm.number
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
        comm = self.known[generation, key]
        for sent in reversed(batch.comms):
            if sent.number == comm.number and sent.edges:
                sent.edges += edges
                return
        if edges:
            batch.comms.append(replace(comm, edges=list(edges)))


class Numbering(CommNumbering):
    """Each method gives the shared number, and adds a definition that is new to `batch`."""

    def __init__(self) -> None:
        super().__init__()
        self._paths: dict[PathDefinition, int] = {}
        self._sites: dict[SiteDefinition, int] = {}
        self._contexts: dict[tuple[str, ...], int] = {}
        # By generation and key: how many ranks have a communicator, and those that none has now.
        self._holders: Counter[tuple[int, int]] = Counter()
        self._released: OrderedDict[tuple[int, int], None] = OrderedDict()

    def hold_comm(self, generation: int, key: int) -> None:
        """For a communicator that no rank names again once it has called `release_comm`."""
        self._holders[generation, key] += 1
        self._released.pop((generation, key), None)

    def release_comm(self, generation: int, key: int) -> bool:
        """False if it was never held."""
        if (generation, key) not in self._holders:
            return False
        self._holders[generation, key] -= 1
        if not self._holders[generation, key]:
            del self._holders[generation, key]
            self._released[generation, key] = None
        return True

    def forget_released_comms(self) -> None:
        """One that a late rank then reports gets a second number, which the hub unites again."""
        while len(self._released) > _RELEASED_KEPT:
            del self.known[self._released.popitem(last=False)[0]]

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
