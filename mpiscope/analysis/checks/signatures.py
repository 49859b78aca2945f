"""What the two sides of a message, or two members of a collective, disagree on."""

from typing import NamedTuple

from mpiscope.analysis.checks.datatypes import Difference, first_difference
from mpiscope.analysis.finding import Severity
from mpiscope.recording import Row


class Side(NamedTuple):
    """The columns of `signatures` for sending, or for receiving."""

    types: tuple[str, ...]
    sizes: tuple[int, ...]
    layout: str | None

    def block(self, position: int) -> tuple[str, int]:
        """The type and the bytes of the block for one member."""
        types, sizes = self.types, self.sizes
        return types[position % len(types)], sizes[position % len(sizes)]


class Signature(NamedTuple):
    function: int | None
    site: int | None
    root: int | None
    reduction: str | None
    send: Side | None
    receive: Side | None

    @classmethod
    def of(cls, row: Row) -> "Signature":
        def side(name: str) -> Side | None:
            types, sizes = row[f"{name}_types"], row[f"{name}_bytes"]
            if not types or not sizes or None in (*types, *sizes):
                return None
            return Side(tuple(types), tuple(sizes), row[f"{name}_layout"])

        facts = (row[name] for name in ("function", "site", "root", "reduction"))
        function, site, root, reduction = facts
        return cls(function, site, root, reduction, side("send"), side("receive"))

    @property
    def varies(self) -> bool:
        """Whether it has other blocks for other members."""
        return any(side and len(side.sizes) > 1 for side in (self.send, self.receive))


class Party(NamedTuple):
    """A rank's call. `position` is its rank in its `group`, which is None if there is one."""

    signature: Signature
    position: int = 0
    group: int | None = None


class Disagreement(NamedTuple):
    """In one of data, the first party sends. `blocks` are then the type and bytes on each side."""

    subject: str
    severity: Severity
    blocks: tuple[tuple[str, int], ...] = ()
    difference: Difference | None = None


def in_message(sender: Party, receiver: Party) -> Disagreement | None:
    send, receive = sender.signature.send, receiver.signature.receive
    if send is None or receive is None or 0 in (send.sizes[0], receive.sizes[0]):
        return None
    blocks = send.block(0), receive.block(0)
    # Each side knows the length up to twice its own sequence.
    return _in_data(send, receive, blocks, max(send.sizes[0], receive.sizes[0]))


def in_collective(one: Party, other: Party) -> Disagreement | None:
    """Only the data that goes from `one` to `other` is compared."""
    ours, theirs = one.signature, other.signature
    if None in (ours.function, theirs.function):
        return None
    for subject in ("function", "root", "reduction"):
        values = getattr(ours, subject), getattr(theirs, subject)
        # In the root's group of an inter-communicator, only the root's operation is significant.
        idle = subject == "reduction" and not all(s.send or s.receive for s in (ours, theirs))
        if None not in values and values[0] != values[1] and not idle:
            return Disagreement(subject, "error")
    send, receive = ours.send, theirs.receive
    if send is None or receive is None or (one.group is not None and one.group == other.group):
        return None
    blocks = send.block(other.position), receive.block(one.position)
    sent, expected = (size for _, size in blocks)
    found = _in_data(send, receive, blocks, min(abs(sent), abs(expected)))
    differ = sent != expected and (min(sent, expected) >= 0 or 0 in (sent, expected))
    # Packed data may be longer than its items.
    is_packed = any("MPI_PACKED" in types for types, _ in blocks)
    if differ and not is_packed and (found is None or found[:2] != ("type", "error")):
        return Disagreement("count", "error", blocks)
    return found


def _in_data(
    send: Side, receive: Side, blocks: tuple[tuple[str, int], ...], length_bytes: int
) -> Disagreement | None:
    if difference := first_difference(blocks[0][0], blocks[1][0], length_bytes):
        return Disagreement("type", difference.severity, blocks, difference)
    if not send.layout or not receive.layout or send.layout[0] == receive.layout[0]:
        return None
    shapes = [side.layout[1:].split("x") for side in (send, receive) if side.layout]
    if shapes[0] == shapes[1]:
        return Disagreement("layout", "error")
    # With the shape reversed, the program asks for the transpose.
    shorter, longer = sorted(shapes, key=len)
    ends = longer[: len(shorter)], longer[-len(shorter) :]
    return (
        None if shorter not in ends and shorter[::-1] in ends else Disagreement("layout", "warning")
    )
