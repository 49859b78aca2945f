"""What all messages between clients, the hub and relays share. They travel as MessagePack."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta

# Raise this when relays and hubs of two versions would misunderstand each other.
VERSION = 3
# ZeroMQ hangs up on a longer frame, so a batch travels in as many as it needs.
LONGEST_FRAME = 1 << 24
MOST_RANKS = 1 << 20

# Decoding refuses a value that is out of these bounds.
Int31 = Annotated[int, Meta(ge=0, lt=2**31)]
Int63 = Annotated[int, Meta(ge=-(2**62), le=2**62)]
Rank = Annotated[int, Meta(ge=0, lt=MOST_RANKS)]
RankCount = Annotated[int, Meta(ge=0, le=MOST_RANKS)]
Name = Annotated[str, Meta(max_length=400)]
_RankOffset = Annotated[int, Meta(ge=-MOST_RANKS, le=MOST_RANKS)]
# The first rank, a count and a step.
RankRange = tuple[_RankOffset, RankCount, _RankOffset]

encode = msgspec.msgpack.Encoder(enc_hook=str).encode
# What decoding raises for bytes that are no message.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_Part = TypeVar("_Part")


def expand(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [first + index * step for first, count, step in ranges for index in range(count)]


def ranges_of(ranks: Sequence[int | None]) -> list[RankRange]:
    """What `expand` turns into these ranks. None becomes -1."""
    numbers = [-1 if rank is None else rank for rank in ranks] if None in ranks else ranks
    if numbers and numbers == list(range(len(numbers))):
        return [(0, len(numbers), 1)]
    ranges: list[RankRange] = []
    start = 0
    while start < len(numbers):
        first, *following = cast(Sequence[int], numbers[start : start + 2])
        step, count = following[0] - first if following else 1, 1
        while start + count < len(numbers) and numbers[start + count] == first + count * step:
            count += 1
        ranges.append((first, count, step))
        start += count
    return ranges


def checked(part: _Part, kind: Any = None) -> _Part:
    """Raises if the hub could not decode this part of a batch, which would cost the whole node."""
    msgspec.msgpack.decode(encode(part), type=kind or type(part))
    return part
