"""What a diagnosis consists of."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpiscope._wording import place_text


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
    return Finding(kind, False, affected, causes, known_sites(sites), time_ns, message)


def known_sites(sites: Iterable[Site | None]) -> tuple[Site, ...]:
    return tuple(dict.fromkeys(filter(None, sites)))


def site_of(row: Mapping[str, Any]) -> Site | None:
    return Site(row["file"], row["line"]) if row["file"] else None


def call_text(function: str | None, site: Site | None) -> str:
    name = (function or "a call").removeprefix("MPI_")
    return f"{name} ({place_text(*site)})" if site else name
