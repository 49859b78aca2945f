"""A finding, and helpers for the code that makes one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from markupsafe import Markup

from mpiscope._wording import distinct_names, duration_text, place_text, ranks_text
from mpiscope.analysis import display
from mpiscope.analysis.query.paths import Frame

Severity = Literal["error", "warning", "advice"]

_COLORS = {"error": display.RED, "warning": display.ORANGE, "advice": display.GREY}
_MOST_SHOWN = 50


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

    def _repr_html_(self) -> str:
        return display.output(_draw(self))


class Findings(list[Finding]):
    """The list that `diagnose()` returns, which differs from others only in a notebook."""

    def __init__(self, findings: Iterable[Finding] = (), gaps: Sequence[str] = ()) -> None:
        super().__init__(findings)
        self._gaps = gaps

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain list, so that no file depends on this private class."""
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        if not all(isinstance(each, Finding) for each in self):
            return None
        parts = [display.incomplete(self._gaps), *map(_draw, self[:_MOST_SHOWN])]
        if not self:
            parts.append(display.line("There are no findings."))
        elif len(self) > _MOST_SHOWN:
            parts.append(display.line(f"Showing {_MOST_SHOWN} of {len(self):,} findings."))
        return display.output(*parts)


def kind_text(kind: str) -> str:
    """A finding's kind as a heading."""
    return "MPI error" if kind == "mpi_error" else kind.replace("_", " ").capitalize()


def _draw(finding: Finding) -> Markup:
    names = distinct_names(file for file, _ in finding.sites)
    words, _, stack = finding.message.partition("\n")
    certainty = "certain" if finding.certain else "not certain"
    facts = [
        "advice" if finding.severity == "advice" else f"{finding.severity}, {certainty}",
        ranks_text(finding.ranks) if finding.ranks else "",
        ""
        if finding.culprits in ((), finding.ranks)
        else f"caused by {ranks_text(finding.culprits)}",
        f"{duration_text(finding.time_ns)} into the run",
    ]
    heading = Markup("<b>{}</b>").format(kind_text(finding.kind))
    places = "; ".join(place_text(*site, names) for site in finding.sites)
    paths = "\n\n".join(
        "\n".join(
            " at ".join(filter(None, (function, file and place_text(file, line, names))))
            for function, file, line in path
        )
        for path in finding.paths
    )
    return display.box(
        _COLORS[finding.severity],
        Markup(" · ").join(filter(None, (heading, *facts))),
        words,
        stack and display.code(stack),
        places and f"Lines: {places}",
        paths and display.folded("Call paths, outermost first", paths),
    )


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
