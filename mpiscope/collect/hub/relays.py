"""The relays of a run, and which process on which of them is each rank."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from mpiscope.collect.hub.present import NodeTables
from mpiscope.collect.hub.sockets import HeldRoute, Route
from mpiscope.collect.hub.streams import NodeStream
from mpiscope.collect.hub.worlds import SpawnedWorlds
from mpiscope.protocol.relay_hub import RankAssignment, RankClaim, SpawnQuestion, SpawnRanks
from mpiscope.protocol.wire import MOST_RANKS


class LinkState(enum.Enum):
    ACTIVE = enum.auto()
    # The relay has nothing more to send. It becomes active again if another rank comes.
    DONE = enum.auto()
    # It is dead, or has sent bad data. Nothing more of it counts.
    DROPPED = enum.auto()


@dataclass(eq=False)
class RelayLink:
    """A relay, as the hub knows it."""

    name: str
    route: Route
    # When its last batch came.
    heard: float
    tables: NodeTables
    stream: NodeStream
    prestarted: bool
    acked: int = 0
    state: LinkState = LinkState.ACTIVE

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"route": HeldRoute()}

    def connect(self, route: Route) -> None:
        """Takes the route of the relay's latest message."""
        before, self.route = self.route, route
        for message in before.messages if isinstance(before, HeldRoute) else ():
            route.send(message)

    def move_to(self, state: LinkState) -> None:
        if self.state is not LinkState.DROPPED:
            self.state = state


class RankRegistry:
    """Answers the relays' claims, and their questions about spawns."""

    def __init__(self) -> None:
        # By segment, for a relay that takes over.
        self.positions: dict[str, bytes] = {}
        # By generation, how many of the job's own ranks have been assigned.
        self.counts: Counter[int] = Counter()
        # For each generation and rank, its segment and its relay.
        self._holders: dict[tuple[int, int], tuple[str, RelayLink]] = {}
        self._worlds: dict[int, SpawnedWorlds] = defaultdict(SpawnedWorlds)
        # By segment, where the world of a spawned process begins.
        self._first_ranks: dict[str, int | None] = {}

    def assign(
        self, link: RelayLink, claims: list[RankClaim], size: int | None, now: float
    ) -> list[RankAssignment]:
        """Spawned processes come after the job's `size`, so they wait until that is known."""
        assignments = []
        for claim in claims:
            first_rank: int | None = 0
            if claim.spawned:
                worlds = self._worlds[claim.generation]
                if size is None and not worlds.is_overdue(claim.segment, now):
                    continue
                if claim.world is not None and size is not None:
                    self._first_ranks[claim.segment] = worlds.first_rank(claim.world, size)
                first_rank = self._first_ranks.get(claim.segment)
            assignments.append(self._assign(link, claim, first_rank))
        return assignments

    def answer(self, questions: list[SpawnQuestion], now: float) -> list[SpawnRanks]:
        """The answers that can be given yet."""
        answers = []
        for generation in {each.generation for each in questions}:
            asked = [each for each in questions if each.generation == generation]
            answers += self._worlds[generation].answer(asked, now)
        return answers

    def _assign(self, link: RelayLink, claim: RankClaim, first_rank: int | None) -> RankAssignment:
        """The first process to claim a rank has it. Asking again gives the same answer."""
        if first_rank is None or (rank := first_rank + claim.rank) >= MOST_RANKS:
            return RankAssignment(claim.segment, None)
        key = claim.generation, rank
        segment, holder = self._holders.get(key, (claim.segment, link))
        if segment != claim.segment or link.state is LinkState.DROPPED:
            return RankAssignment(claim.segment, None)
        if holder is not link:
            # A rank turns to another relay only when its own has died. Batches of that one may
            # still be on their way, and would repeat what is now read again from the position.
            holder.move_to(LinkState.DROPPED)
            link.tables.number = holder.tables.number
            link.tables.predecessors |= {holder.tables, *holder.tables.predecessors}
        self.counts[claim.generation] += key not in self._holders and not claim.spawned
        link.stream.ranks += key not in self._holders or holder is not link
        self._holders[key] = segment, link
        link.stream.first_rank = min(link.stream.first_rank, rank)
        return RankAssignment(segment, rank, self.positions.get(segment), first_rank)

    def unseen(self, generation: int, size: int) -> list[int]:
        return [rank for rank in range(size) if (generation, rank) not in self._holders]
