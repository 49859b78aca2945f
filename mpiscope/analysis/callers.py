"""Telling a call in a helper by its callers."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl

from mpiscope.analysis.finding import CallSite, Finding, Site, known_paths
from mpiscope.analysis.query.paths import Frame, frames_of
from mpiscope.recording.snapshot import Snapshot

# How many of a line's paths are compared, and how many a finding lists.
_MOST_COMPARED, _MOST_LISTED = 32, 16


def call_sites(snapshot: Snapshot, numbers: Iterable[int | None]) -> dict[int | None, CallSite]:
    """Those of the sites that have a line. One that the program reaches in several ways has a
    `caller`: the innermost line of its path that another way does not share."""
    table = snapshot.table("sites").drop_nulls("file")
    frames = functools.cache(lambda path: tuple(frames_of(snapshot, path)))

    @functools.cache
    def shared_depth(line: Site) -> int | None:
        paths = _at(table, [line]).unique(maintain_order=True).head(_MOST_COMPARED)
        ways = {own_way(line, frames(path))[::-1] for path in paths} - {()}
        return _first_difference(ways) if len(ways) > 1 else None

    found: dict[int | None, CallSite] = {}
    for row in table.filter(pl.col("site").is_in(list({*numbers} - {None}))).to_dicts():
        line, path = Site(row["file"], row["line"]), frames(row["path"])
        way, depth = own_way(line, path)[::-1], shared_depth(line)
        caller = way[depth] if depth is not None and depth < len(way) else None
        found[row["site"]] = CallSite.of(line, row["method"], path, caller, row["site"])
    return found


def own_way(line: Site, path: Sequence[Frame]) -> tuple[Site, ...]:
    """The lines of the user's own code in a path, outermost first, and then its site's `line`."""
    depths = [at for at, frame in enumerate(path) if (frame.file, frame.line) == line]
    if not depths:
        return ()
    outer = (frame for frame in path[: depths[-1]] if frame.library is None and frame.line)
    return (*(Site(frame.file, frame.line) for frame in outer if frame.file), line)


def parting_lines(sites: Sequence[CallSite | None]) -> Sequence[Site | None]:
    """For each call, the outermost line at which its path differs from another's. That is the
    call's own line if a path is not known."""
    ways = [own_way(site, site.path) if site else () for site in sites]
    if not all(ways):
        return sites
    depth = _first_difference(ways)
    return [way[min(depth, len(way) - 1)] for way in ways]


def with_paths(snapshot: Snapshot, finding: Finding) -> Finding:
    """A finding that names no path of its own gets those of the calls on its lines."""
    if finding.paths or not finding.sites:
        return finding
    paths = _at(snapshot.table("sites"), finding.sites).unique(maintain_order=True)
    frames = (frames_of(snapshot, path) for path in paths.head(_MOST_LISTED))
    return replace(finding, paths=known_paths(frames))


def _at(sites: pl.DataFrame, lines: Iterable[Site]) -> pl.Series:
    """The known paths of the calls on these lines."""
    each = (pl.col("file").eq(file) & pl.col("line").eq_missing(line) for file, line in lines)
    return sites.filter(pl.any_horizontal(each), pl.col("path") > 0)["path"]


def _first_difference(ways: Iterable[Sequence[Site]]) -> int:
    alike = [len(set(lines)) == 1 for lines in zip(*ways, strict=False)]
    return [*alike, False].index(False)
