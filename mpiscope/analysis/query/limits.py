"""Reading the keywords with which a user limits a question or a change."""

import numbers
from collections.abc import Iterable
from typing import TypedDict

from mpiscope._errors import Error
from mpiscope.analysis.query.selection import Selection

Ranks = int | Iterable[int] | None


class Limits(TypedDict, total=False):
    """The keywords that limit a table to some ranks, a span of time or a region."""

    ranks: Ranks
    start_ns: int | None
    end_ns: int | None
    region: str | tuple[str, int] | None


def read_limits(limits: Limits, size: int) -> Selection:
    """What the keywords select of a job of `size` ranks."""
    if unknown := limits.keys() - Limits.__optional_keys__:
        raise TypeError(
            f"Unknown keyword {min(unknown)!r}. Use ranks, start_ns, end_ns and region."
        )
    ranks = limits.get("ranks")
    return Selection(
        None if ranks is None else tuple(chosen_ranks(ranks, size)),
        _time("start_ns", limits.get("start_ns")),
        _time("end_ns", limits.get("end_ns")),
        _region(limits.get("region")),
    )


def chosen_ranks(ranks: Ranks, size: int) -> list[int]:
    """What the keyword `ranks` means in a job of `size` ranks."""
    if ranks is None:
        return list(range(size))
    if not size:
        raise Error("No rank has reported yet. Leave out ranks, or ask again later.")
    chosen: set[int] = set()
    # One at a time, so that a huge range is refused quickly.
    for rank in ranks if isinstance(ranks, Iterable) else [ranks]:
        if (
            isinstance(rank, bool)
            or not isinstance(rank, numbers.Integral)
            or not 0 <= int(rank) < size
        ):
            break
        chosen.add(int(rank))
    else:
        if chosen:
            return sorted(chosen)
    raise Error(f"ranks must be one or more of the ranks 0 to {size - 1}, not {ranks!r:.80}.")


def _time(name: str, given: object) -> int | None:
    if given is None:
        return None
    if not isinstance(given, numbers.Real) or given <= -(2**63) or not given < 2**63:
        raise Error(f"{name} must be nanoseconds since the run's start, not {given!r:.80}.")
    return int(given) if isinstance(given, numbers.Integral) else round(float(given))


def _region(given: object) -> str | tuple[str, int] | None:
    match given:
        case None | str():
            return given
        case [str(name), numbers.Integral() as index] if abs(int(index)) < 2**63:
            return name, int(index)
    raise Error(
        f"region must be a name, or a name and an index such as ('step', 0), not {given!r:.80}."
    )
