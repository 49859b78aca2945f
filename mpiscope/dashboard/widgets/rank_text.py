"""Ranks as a user types them, and as a click sends them: 0 2 4-7."""

import re
from collections.abc import Iterable

from mpiscope._errors import Error
from mpiscope._wording import consecutive_ranges, ranks_text

_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def format_ranks(ranks: Iterable[int]) -> str:
    return " ".join(
        str(low) if low == high else f"{low}-{high}" for low, high in consecutive_ranges(ranks)
    )


def parse_ranks(text: str, rank_count: int) -> tuple[int, ...]:
    ranks: set[int] = set()
    for word in set(re.sub(r"\s*-\s*", "-", text).replace(",", " ").split()):
        if (run := _RUN.fullmatch(word)) is None:
            raise Error(f"Ranks are numbers such as 0 2 or 4-7, not “{text}”.")
        low, high = sorted((int(run[1]), int(run[2] or run[1])))
        if high >= rank_count:
            has = f"It has {ranks_text(range(rank_count))}." if rank_count else "It has none yet."
            raise Error(f"The run has no rank {high}. {has}")
        ranks.update(range(low, high + 1))
    return tuple(sorted(ranks))
