"""A finding, and helpers for the code that makes one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from mpiscope._wording import place_text
from mpiscope.analysis.query.paths import Frame

Severity = Literal["error", "warning", "advice"]


class Site(NamedTuple):
    """A line of the program. `file` is a path or a cell's label; `line` is None if unknown."""

    file: str
    line: int | None


class CallSite(Site):
    """A line, with what is known of one call on it. It equals the plain `Site`."""

    method: str | None
    path: Sequence[Frame]
    # A line further out, by which a message tells this call from others on the same line.
    caller: Site | None
    number: int | None

    @classmethod
    def of(
        cls,
        line: Site,
        method: str | None,
        path: Sequence[Frame] = (),
        caller: Site | None = None,
        number: int | None = None,
    ) -> "CallSite":
        site = cls(*line)
        site.method, site.path, site.caller, site.number = method, path, caller, number
        return site

    def called_from(self, caller: Site | None) -> "CallSite":
        caller = None if caller == self else caller
        return CallSite.of(self, self.method, self.path, caller, self.number)


class PathFrame(NamedTuple):
    """One step of a call path: a `function`, and the `file` and `line` that it was at."""

    function: str | None
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Finding:
    """One result of `diagnose()`: a hang, a fault or a piece of advice. It prints as its message.

    - `kind` is a name such as "deadlock", "type_mismatch" or "imbalance".
    - `certain` is true if what was recorded leaves no other reading: for a hang, nothing that the
      program may still do would end it. It is false for a suspicion, a straggler and advice.
    - `ranks` are those that are held up or affected, and `culprits` those that are the cause.
    - `sites` are the lines involved, each with a `file` and a `line`. They include every line that
      the message names.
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
    sites = list(sites)
    lines, paths = known_sites(sites), [*paths, *paths_of(sites)]
    return Finding(
        kind, False, affected, causes, lines, time_ns, message, severity, known_paths(paths)
    )


def fault(
    kind: str,
    severity: Severity,
    ranks: Iterable[int],
    sites: Iterable[Site | None],
    time_ns: int,
    message: str,
    culprits: Iterable[int] | None = None,
    paths: Iterable[Iterable[Frame]] = (),
) -> Finding:
    """As `advice`, for what a check has found. An error is certain."""
    causes = None if culprits is None else set(culprits)
    found = advice(kind, ranks, sites, time_ns, message, causes, severity=severity, paths=paths)
    return replace(found, certain=severity == "error")


def known_paths(paths: Iterable[Iterable[Frame]]) -> tuple[tuple[PathFrame, ...], ...]:
    public = (tuple(PathFrame(f.function, f.file, f.line) for f in path) for path in paths)
    return tuple(dict.fromkeys(filter(None, public)))


def known_sites(sites: Iterable[Site | None]) -> tuple[Site, ...]:
    """Each line once, with those that `call_text` names as callers."""
    named = (
        each
        for site in sites
        for each in (site, site.caller if isinstance(site, CallSite) else None)
    )
    return tuple(dict.fromkeys(Site(*each) for each in named if each))


def paths_of(sites: Iterable[Site | None]) -> list[Sequence[Frame]]:
    calls = {site.number: site for site in sites if isinstance(site, CallSite)}
    return [site.path for site in calls.values()]


def site_of(row: Mapping[str, Any]) -> Site | None:
    return CallSite.of(Site(row["file"], row["line"]), row.get("method")) if row["file"] else None


def call_name(function: str | None, site: Site | None) -> str:
    """The method that the program wrote, or else the MPI function."""
    method = site.method if isinstance(site, CallSite) else None
    return method or (function or "a call").removeprefix("MPI_")


def call_text(function: str | None, site: Site | None) -> str:
    if site is None:
        return call_name(function, site)
    caller = site.caller if isinstance(site, CallSite) else None
    origin = f", called from {place_text(*caller)}" if caller else ""
    return f"{call_name(function, site)} ({place_text(*site)}{origin})"
