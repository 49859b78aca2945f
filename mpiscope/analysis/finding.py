"""What a diagnosis consists of."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Site(NamedTuple):
    file: str
    line: int | None


@dataclass(frozen=True)
class Finding:
    """Why a run hangs, or a piece of advice.

    `ranks` are held up or affected, and `culprits` are the cause. `time_ns` is when it began.
    Only a hang can be `certain`, and then nothing that the program may still do would end it.
    """

    kind: str
    certain: bool
    ranks: tuple[int, ...]
    culprits: tuple[int, ...]
    sites: tuple[Site, ...]
    time_ns: int
    message: str

    def __str__(self) -> str:
        return self.message


def advice(
    kind: str,
    ranks: Iterable[int],
    sites: Iterable[Site | None],
    time_ns: int,
    message: str,
    culprits: Iterable[int] | None = None,
) -> Finding:
    """Without `culprits`, the ranks are their own."""
    affected = tuple(sorted(set(ranks)))
    causes = affected if culprits is None else tuple(sorted(culprits))
    known = tuple(dict.fromkeys(site for site in sites if site))
    return Finding(kind, False, affected, causes, known, time_ns, message)


def title(finding: Finding) -> str:
    """A heading for a finding, which says if it is only a suspicion."""
    words = finding.kind.replace("_", " ")
    suspected = finding.kind in HANGS and finding.kind != "straggler" and not finding.certain
    return f"Suspected {words}" if suspected else words.capitalize()


# The kinds of hang, the most specific first.
HANGS = ("collective_mismatch", "unmatched_message", "missing_rank", "deadlock", "straggler")
