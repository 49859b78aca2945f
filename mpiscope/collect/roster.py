"""The relays of a run, and which process on which of them is each rank."""

from collections import Counter
from dataclasses import dataclass, field

from mpiscope.collect import wire
from mpiscope.collect.intake import Node
from mpiscope.collect.ports import Route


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

    def active(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.is_active]

    def grant(self, peer: Peer, claim: wire.Claim) -> wire.Grant:
        """The first process to claim a rank has it. Asking again gives the same answer."""
        key = claim.generation, claim.rank
        segment, holder = self._holders.get(key, (claim.segment, peer))
        if claim.spawned or segment != claim.segment or peer.barred:
            return wire.Grant(claim.segment, None)
        if holder is not peer:
            # A rank turns to another relay only when its own has died. Batches of that one may
            # still be on their way, and would repeat what is now read again from the mark.
            holder.barred = True
            peer.node.predecessors |= {holder.node, *holder.node.predecessors}
        self._counts[claim.generation] += key not in self._holders
        self._holders[key] = segment, peer
        return wire.Grant(segment, claim.rank, self.marks.get(segment))

    def count(self, generation: int) -> int:
        return self._counts[generation]

    def unseen(self, generation: int, size: int) -> list[int]:
        return [rank for rank in range(size) if (generation, rank) not in self._holders]
