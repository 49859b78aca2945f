"""The relays of a run, and which process on which of them is each rank."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from mpiscope.collect.hub.intake import Node
from mpiscope.collect.hub.sockets import Route
from mpiscope.collect.hub.worlds import Worlds
from mpiscope.protocol import wire


@dataclass(eq=False)
class Peer:
    """A relay, as the hub knows it."""

    name: str
    route: Route
    # When its last batch came.
    heard: float
    node: Node = field(default_factory=Node)
    resident: bool = False
    taken: int = 0
    # It has said that it has nothing more to send.
    done: bool = False
    # Another has taken over from it, or it has sent nonsense. Nothing more of it counts.
    barred: bool = False

    @property
    def is_active(self) -> bool:
        return not (self.done or self.barred)


class Roster:
    def __init__(self) -> None:
        self.peers: dict[str, Peer] = {}
        self.marks: dict[str, bytes] = {}
        # For each generation and rank, its segment and its relay.
        self._holders: dict[tuple[int, int], tuple[str, Peer]] = {}
        self._counts: Counter[int] = Counter()
        self._worlds: dict[int, Worlds] = defaultdict(Worlds)
        # Where the world of each spawned process begins.
        self._first_ranks: dict[str, int | None] = {}

    def active(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.is_active]

    def grants(self, peer: Peer, claims: list[wire.Claim], size: int | None) -> list[wire.Grant]:
        """Spawned processes come after the job's `size`, so they wait until that is known."""
        grants = []
        for claim in claims:
            first_rank: int | None = 0
            if claim.spawned:
                worlds = self._worlds[claim.generation]
                if size is None and not worlds.is_overdue(claim.segment):
                    continue
                if claim.world is not None and size is not None:
                    self._first_ranks[claim.segment] = worlds.first_rank(claim.world, size)
                first_rank = self._first_ranks.get(claim.segment)
            grants.append(self._grant(peer, claim, first_rank))
        return grants

    def kin(self, questions: list[wire.Question]) -> list[wire.Kin]:
        """The answers that can be given yet."""
        return [
            answer
            for generation in {each.generation for each in questions}
            for answer in self._worlds[generation].answer(
                [each for each in questions if each.generation == generation]
            )
        ]

    def _grant(self, peer: Peer, claim: wire.Claim, first_rank: int | None) -> wire.Grant:
        """The first process to claim a rank has it. Asking again gives the same answer."""
        if first_rank is None or (rank := first_rank + claim.rank) >= wire.MOST_RANKS:
            return wire.Grant(claim.segment, None)
        key = claim.generation, rank
        segment, holder = self._holders.get(key, (claim.segment, peer))
        if segment != claim.segment or peer.barred:
            return wire.Grant(claim.segment, None)
        if holder is not peer:
            # A rank turns to another relay only when its own has died. Batches of that one may
            # still be on their way, and would repeat what is now read again from the mark.
            holder.barred = True
            peer.node.predecessors |= {holder.node, *holder.node.predecessors}
        self._counts[claim.generation] += key not in self._holders and not claim.spawned
        self._holders[key] = segment, peer
        return wire.Grant(segment, rank, self.marks.get(segment), first_rank)

    def count(self, generation: int) -> int:
        return self._counts[generation]

    def unseen(self, generation: int, size: int) -> list[int]:
        return [rank for rank in range(size) if (generation, rank) not in self._holders]
