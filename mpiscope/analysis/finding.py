"""A finding, and helpers for the code that makes one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from mpiscope._wording import place_text
from mpiscope.analysis.query.paths import Frame

Severity = Literal["error", "warning", "advice"]


class Site(NamedTuple):
    """A line of the program. `file` is a path or a cell's label; `line` is None if unknown."""

    file: str
    line: int | None


class PathFrame(NamedTuple):
    """One step of a call path: a `function`, and the `file` and `line` that it was at."""

    function: str | None
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Finding:
    """One result of `diagnose()`: why a run hangs, or a piece of advice. It prints as its message.

    - `kind` is a name such as "deadlock", "missing_rank" or "imbalance".
    - `certain` is true if nothing that the program may still do would end the hang. It is false
      for a suspected hang, for a straggler and for advice.
    - `ranks` are those that are held up or affected, and `culprits` those that are the cause.
    - `sites` are the lines involved, each with a `file` and a `line`.
    - `time_ns` is when the problem began, in nanoseconds since the run's start.
    - `message` explains it in words.
    - `severity` is "error" for a certain fault, "warning" for a likely one, or "advice".
    - `paths` are the known call paths of its sites. Each is a tuple of frames, outermost first,
      with a `function`, a `file` and a `line`.
    """

    kind: str
    certain: bool
    ranks: tuple[int, ...]
    culprits: tuple[int, ...]
    sites: tuple[Site, ...]
    time_ns: int
    message: str
    severity: Severity = "warning"
    paths: tuple[tuple[PathFrame, ...], ...] = ()

    def __str__(self) -> str:
        return self.message


def advice(
    kind: str,
    ranks: Iterable[int],
    sites: Iterable[Site | None],
    time_ns: int,
    message: str,
    culprits: Iterable[int] | None = None,
    *,
    severity: Severity = "advice",
    paths: Iterable[Iterable[Frame]] = (),
) -> Finding:
    """A finding that is no hang. `culprits` defaults to the affected `ranks`."""
    affected = tuple(sorted(set(ranks)))
    causes = affected if culprits is None else tuple(sorted(culprits))
    lines = known_sites(sites)
    return Finding(
        kind, False, affected, causes, lines, time_ns, message, severity, known_paths(paths)
    )


def known_paths(paths: Iterable[Iterable[Frame]]) -> tuple[tuple[PathFrame, ...], ...]:
    public = (tuple(PathFrame(f.function, f.file, f.line) for f in path) for path in paths)
    return tuple(dict.fromkeys(filter(None, public)))


def known_sites(sites: Iterable[Site | None]) -> tuple[Site, ...]:
    return tuple(dict.fromkeys(filter(None, sites)))


def site_of(row: Mapping[str, Any]) -> Site | None:
    return Site(row["file"], row["line"]) if row["file"] else None


def call_text(function: str | None, site: Site | None) -> str:
    name = (function or "a call").removeprefix("MPI_")
    return f"{name} ({place_text(*site)})" if site else name
