"""Naming the calls that a fault involves, and the phrases that the checks share."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from mpiscope._wording import listing
from mpiscope.analysis.callers import call_sites
from mpiscope.analysis.cell_code import is_cell
from mpiscope.analysis.finding import CallSite, Site, call_text
from mpiscope.analysis.query.names import comm_name, latest_communicators
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.recording.snapshot import Snapshot

MOST_OF_A_KIND = 20


class Call(NamedTuple):
    """`library` is the one that made the call for the program, if any."""

    function: str | None
    site: CallSite | None
    library: str | None

    @property
    def text(self) -> str:
        text = call_text(self.function, self.site)
        return f"{self.library}'s {text}" if self.library else text

    @property
    def line(self) -> tuple[object, ...]:
        """Equal for the calls on one line, whatever their paths."""
        return self.function, self.site and Site(*self.site), self.library

    @property
    def in_python(self) -> bool:
        site = self.site
        return site is not None and (
            bool(site.method) or site.file.endswith(".py") or is_cell(site.file)
        )

    @property
    def pickles(self) -> bool:
        """Whether it is one of mpi4py's lowercase methods."""
        return self.site is not None and (self.site.method or "").islower()


class Calls:
    """Looks up the numbers of functions and sites."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._functions = dict(snapshot.table("functions")["function", "name"].rows())
        self._found: dict[int | None, tuple[CallSite | None, str | None]] = {}

    def name(self, function: int | None) -> str | None:
        return self._functions.get(function)

    def at(self, function: int | None, site: int | None) -> Call:
        if site not in self._found:
            self._found[site] = self._look_up(site)
        return Call(self.name(function), *self._found[site])

    def _look_up(self, number: int | None) -> tuple[CallSite | None, str | None]:
        if (site := call_sites(self._snapshot, [number]).get(number)) is None:
            return None, None
        library = self._snapshot.table("sites").filter(site=number)["library"][-1]
        innermost = site.path[-1] if site.path else None
        if innermost and innermost.native and innermost.library:
            library = library or innermost.library
            # In a compiled program, the site is the library's own line.
            own = [each for each in site.path if each.library is None and each.file and each.line]
            if own and own[-1].native:
                line = Site(own[-1].file or "", own[-1].line)
                site = CallSite.of(line, None, site.path, number=number)
        elif site.line is None and (shared := re.match(r"([^/]+?)\.so\b", site.file)):
            library = library or shared[1]
        return site, library


def newest(snapshot: Snapshot, table: str) -> pl.DataFrame:
    """A restart begins afresh, so the checks look only at the ranks since the last one."""
    rows = snapshot.table(table)
    return rows.filter(generation=newest_generation(snapshot)) if rows.height else rows


def comm_text(snapshot: Snapshot, comm: int | None) -> str:
    rows = latest_communicators(snapshot).filter(pl.col("comm").eq_missing(comm))
    return comm_name(comm, next(rows.iter_rows(named=True), None))


def is_at_rest(snapshot: Snapshot) -> bool:
    """Whether no rank runs any of the program now."""
    states = newest(snapshot, "ranks")["state"]
    return not snapshot.live or states.is_in(["idle", "finished", "failed", "dead"]).all()


def times_text(snapshot: Snapshot, count: int, is_exact: bool = True) -> str:
    """A sentence with a space before it, or nothing for a single time."""
    if count <= 1:
        return ""
    times = f"{'' if is_exact else 'at least '}{count:,} times"
    return f" This happened {times}." if is_at_rest(snapshot) else f" So far it happened {times}."


def library_text(calls: Iterable[Call]) -> str:
    """A sentence with a space before it, if a library made one of the calls."""
    libraries = sorted({call.library for call in calls if call.library})
    if not libraries:
        return ""
    return (
        f" The call is inside the library {listing(libraries)}: "
        "check what you give it, or tell its authors."
    )
