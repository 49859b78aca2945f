"""Numbers and ranks as text for tables and tiles, beyond what `_wording` has."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from mpiscope._wording import count_text, duration_text, ranks_text


def duration(ns: float | None) -> str:
    """Empty where there is no measurement."""
    if ns is None:
        return ""
    return duration_text(ns) if ns else "0 s"


def timestamp(ns: float | None) -> str:
    """A time since the run's start."""
    return "" if ns is None else f"{ns / 1e9:,.3f} s"


def seconds(ns: int) -> str:
    """A time in seconds, exactly, and with no more decimals than that takes."""
    return f"{Decimal(ns).scaleb(-9).normalize():f}"


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def rank_list(ranks: Iterable[int]) -> str:
    """Like `ranks_text` without the word "ranks", for a column that has it as its heading."""
    return ranks_text(ranks).partition(" ")[2]


def few_ranks(ranks: Sequence[int]) -> str:
    """Like `rank_list`, for a narrow column: a long list becomes a count."""
    listed = rank_list(ranks)
    return listed if len(listed) <= len("1024 to 4095") else count_text(len(ranks), "rank")
