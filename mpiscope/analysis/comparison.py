"""Two runs, line by line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import (
    count_text,
    distinct_names,
    duration_text,
    listing,
    place_text,
    shortened,
)
from mpiscope.analysis import display
from mpiscope.analysis.compute import line_pairs
from mpiscope.analysis.compute.hotspots import hotspots
from mpiscope.analysis.compute.samples import has_samples
from mpiscope.analysis.mpit import settings
from mpiscope.analysis.query import QueryResult, totals
from mpiscope.analysis.query.names import INITS, is_function, with_site
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import RANK, THREAD, newest_generation, region_runs
from mpiscope.analysis.waits.wait_times import waits
from mpiscope.recording.snapshot import Snapshot

_PARTS = ("compute_ns", "wait_ns", "other_mpi_ns")
_PLACE = ["file", "line", "code"]
_MOST_CVARS = 20
_MOST_LINES_SHOWN, _LONGEST_CODE = 15, 48
_COLUMNS_SHOWN = {
    **dict.fromkeys(("Line", "Code"), "left"),
    **dict.fromkeys(("Before", "After", "Change"), "right"),
    "": "left",
    **dict.fromkeys(("Compute", "Waiting", "Other MPI"), "right"),
}
_ONE_SAMPLED = (
    "Only one of the recordings has samples, so in both, computing counts under the next line "
    "that calls MPI."
)
# Open MPI puts the working directory into the first, and version 4 the job's identity in the rest.
_PER_RUN_CVARS = {
    "mca_base_param_file_path",
    "ess_base_jobid",
    "orte_ess_jobid",
    "orte_hnp_uri",
    "orte_jobfam_session_dir",
    "orte_local_daemon_uri",
}


@dataclass(frozen=True)
class Comparison:
    """The result of `compare()`: what differs between two runs.

    - `lines` is a table with a row for each line that took time, the largest difference first.
      Times are those of the mean rank. `before_ns` and `after_ns` are the line's whole time, and
      `change_ns` is after minus before. That is the sum of the changes in `compute_ns` (outside
      MPI), `wait_ns` (waiting in the line's calls) and `other_mpi_ns` (their rest). Unless both
      recordings have samples, computing counts under the next line that calls MPI.
    - `changes` describes each difference in the MPI library, cvars, tools and placement of ranks.
    """

    lines: pl.DataFrame
    changes: tuple[str, ...]
    _gaps: tuple[str, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return "\n".join([*self.changes, repr(self.lines)])

    def _repr_html_(self) -> str:
        before, after, change = (self.lines[f"{n}_ns"].sum() for n in ("before", "after", "change"))
        total = Markup("<b>{} → {} ({})</b> in all lines, on the mean rank.").format(
            duration_text(float(before)), duration_text(float(after)), _signed(float(change))
        )
        shown = self.lines.head(_MOST_LINES_SHOWN)
        note = "The last three columns add up to the change."
        if shown.height < self.lines.height:
            note += f" Showing {shown.height} of {self.lines.height:,} lines; .lines has them all."
        changes = self.changes or ("MPI, cvars, tools and placement are the same.",)
        parts = [display.incomplete(self._gaps), display.line(total), _draw_lines(shown)]
        return display.output(*parts, *map(display.line, (note, *changes)))


def _draw_lines(lines: pl.DataFrame) -> Markup:
    names = distinct_names([*lines["file"], *lines["before_file"]])
    largest_ns = max(map(abs, lines["change_ns"]), default=0) or 1

    def cells(row: Mapping[str, Any]) -> list[str]:
        (side, remark), change_ns = side_shown(row), row["change_ns"]
        place = place_text(row[f"{side}file"], row[f"{side}line"], names)
        return [
            f"{place} (before)" if side else place,
            display.code(shortened(row["code"] or "", _LONGEST_CODE)),
            remark if remark == "new" else duration_text(row["before_ns"]),
            remark if remark == "gone" else duration_text(row["after_ns"]),
            _signed(change_ns),
            display.bar(
                abs(change_ns) / largest_ns, display.RED if change_ns > 0 else display.BLUE
            ),
            *(_signed(row[part]) for part in _PARTS),
        ]

    return display.table(_COLUMNS_SHOWN, map(cells, lines.iter_rows(named=True)))


def _signed(ns: float) -> str:
    return ("+" if ns > 0 else "") + duration_text(ns)


def compare(before: Snapshot, after: Snapshot) -> tuple[Comparison, tuple[str, ...]]:
    """The comparison, and why it is incomplete."""
    sampled = has_samples(before), has_samples(after)
    (old, old_gaps), (new, new_gaps) = _lines(before, all(sampled)), _lines(after, all(sampled))
    lines = (
        line_pairs.pair(old, new)
        .with_columns(pl.col(r"^.*(_ns|calls)$").fill_null(0))
        .select(
            "file",
            "line",
            "before_file",
            "before_line",
            code=pl.coalesce("code", "before_code"),
            before_ns=pl.sum_horizontal(f"before_{part}" for part in _PARTS),
            after_ns=pl.sum_horizontal(_PARTS),
            change_ns=pl.sum_horizontal(pl.col(part) - pl.col(f"before_{part}") for part in _PARTS),
            **{part: pl.col(part) - pl.col(f"before_{part}") for part in _PARTS},
            before_calls="before_calls",
            after_calls="calls",
        )
        .sort(pl.col("change_ns").abs(), "after_ns", "code", descending=[True, True, False])
    )
    gaps = (*(f"Before: {gap}" for gap in old_gaps), *(f"After: {gap}" for gap in new_gaps))
    if any(sampled) and not all(sampled):
        gaps += (_ONE_SAMPLED,)
    return Comparison(lines, _changes(before, after), gaps), gaps


def side_shown(row: Mapping[str, Any]) -> tuple[str, str]:
    """For a row of `lines`: what the columns begin with that say where it is, and a remark. A line
    that calls no MPI may be missing from a run only because no sample fell on it."""
    if row["file"] is None and row["before_file"] is not None:
        return "before_", "gone" if row["before_calls"] else "earlier"
    return "", "new" if row["after_calls"] and not row["before_ns"] else ""


def _lines(snapshot: Snapshot, by_samples: bool) -> QueryResult:
    """Each line's calls in all, and its times on the mean rank."""
    profile, lost = totals.profile(snapshot), waits(snapshot)
    timed = profile.table.filter(pl.col("total_ns").is_not_null())
    computed, gaps = (_compute_by_line if by_samples else _compute_by_site)(snapshot)
    parts = [
        timed.select(*_PLACE, "calls", "total_ns"),
        lost.table.select(*_PLACE, "wait_ns"),
        computed.select(*_PLACE, "compute_ns"),
    ]
    ranks = max(snapshot.table("ranks")["rank"].n_unique(), 1)
    callers = pl.concat(
        each.select(*_PLACE, "caller") for each in (snapshot.table("sites"), computed)
    )
    lines = (
        pl.concat(parts, how="diagonal")
        .group_by(_PLACE)
        .agg(pl.sum("calls"), pl.sum("total_ns", "wait_ns", "compute_ns") // ranks)
        .join(callers.unique(_PLACE, keep="first"), on=_PLACE, how="left")
        # A loop of polls waits between its calls too.
        .with_columns(between_ns=(pl.col("wait_ns") - pl.col("total_ns")).clip(0, "compute_ns"))
        .with_columns(pl.col("wait_ns").clip(upper_bound=pl.col("total_ns") + pl.col("between_ns")))
        .with_columns(
            compute_ns=pl.col("compute_ns") - pl.col("between_ns"),
            other_mpi_ns=pl.col("total_ns") + pl.col("between_ns") - pl.col("wait_ns"),
        )
        .pipe(line_pairs.with_text)
    )
    return QueryResult(lines, tuple(dict.fromkeys((*profile.gaps, *lost.gaps, *gaps))))


def _compute_by_line(snapshot: Snapshot) -> QueryResult:
    """The main threads' time outside MPI, on the lines where it was spent."""
    table, gaps = hotspots(snapshot)
    # As in a site, the function stands in for the code where there is no line.
    in_function = pl.when(pl.col("line").is_null()).then(pl.format("in {}", "function"))
    lines = table.filter("main").with_columns(
        code=pl.coalesce("code", in_function), caller="function", compute_ns="time_ns"
    )
    return QueryResult(lines, gaps)


def _compute_by_site(snapshot: Snapshot) -> QueryResult:
    """The time from each call's predecessor, or from the start of its cell, up to the call."""
    cells = region_runs(snapshot).filter(pl.col("name").str.contains(r"^cell \d"))
    cells = cells.select(*RANK, cell_ns="start_ns").sort("cell_ns")
    columns = [*THREAD, "seq", "repeats", "function", "site", "start_ns", "end_ns", "outside_ns"]
    last = snapshot.table("open_polls").clear().select(columns).with_columns(new=False)
    initializing = is_function(snapshot, *INITS)
    # After MPI has come up, mpiscope's agent starts. A recording need not say how long that took.
    ready = snapshot.table("ranks").select(*RANK, "ready_ns").unique(RANK)
    same_line = pl.col("site") == pl.col("site").shift()
    our_startup = initializing.shift() & same_line & pl.col("ready_ns").is_null()
    ready_ns = pl.when(initializing.shift() & (pl.col("ready_ns") <= pl.col("start_ns")))
    previous_ns = pl.max_horizontal(pl.col("end_ns").shift(), ready_ns.then("ready_ns"))
    sums = []
    for batch in snapshot.record_batches():
        new = batch.filter(IS_CALL).select(columns).with_columns(new=True)
        calls = pl.concat([last, new]).sort(*THREAD, "seq")
        last = calls.unique(THREAD, keep="last").with_columns(new=False)
        unbroken = pl.col("seq") == (pl.col("seq") + pl.col("repeats")).shift().over(THREAD)
        gap = pl.col("start_ns") - pl.max_horizontal("previous_ns", "cell_ns")
        sums.append(
            calls.join(ready, on=RANK, how="left", maintain_order="left")
            .with_columns(previous_ns=previous_ns, unbroken=unbroken & ~our_startup)
            .filter("new", "unbroken")
            .sort("start_ns")
            .join_asof(
                cells, left_on="start_ns", right_on="cell_ns", by=RANK, check_sortedness=False
            )
            .group_by("site")
            .agg(compute_ns=(gap.clip(lower_bound=0) + pl.col("outside_ns")).sum())
        )
    return QueryResult(with_site(snapshot, pl.concat(sums)))


def _changes(before: Snapshot, after: Snapshot) -> tuple[str, ...]:
    # A rank that ended before it was first looked at has no cores on record.
    with_cores = not any(each.table("ranks")["cpus"].has_nulls() for each in (before, after))
    old, new = _environment(before, with_cores), _environment(after, with_cores)
    changes = [f"{name}: {old[name]} → {new[name]}" for name in old if old[name] != new[name]]
    old, new = _cvars(before), _cvars(after)
    names = old.keys() & new.keys() | _launch_cvars(before).keys() | _launch_cvars(after).keys()
    names -= _PER_RUN_CVARS
    differing = sorted(name for name in names if old.get(name) != new.get(name))
    changes += [
        f"cvar {name}: {old.get(name, 'not set')} → {new.get(name, 'not set')}"
        for name in differing[:_MOST_CVARS]
    ]
    if len(differing) > _MOST_CVARS:
        changes.append(f"{len(differing) - _MOST_CVARS} more cvars differ; cvars() lists them.")
    return tuple(changes)


def _environment(snapshot: Snapshot, with_cores: bool) -> dict[str, str]:
    ranks = snapshot.table("ranks").filter(generation=newest_generation(snapshot))
    hosts = (
        ranks.group_by("host")
        .agg(
            pl.len(),
            cores=pl.col("cpus").explode(empty_as_null=False).n_unique(),
            each=pl.col("cpus").list.len().max(),
        )
        .sort("host")
    )
    placed = [
        f"{count_text(count, 'rank')} on {host}"
        + (f" ({count_text(cores, 'core')}, each rank free to use {each})" if with_cores else "")
        for host, count, cores, each in hosts.head(4).iter_rows()
    ]
    if hosts.height > 4:
        placed.append(f"{hosts['len'][4:].sum()} on {count_text(hosts.height - 4, 'more host')}")
    tools = snapshot.table("stacks").filter("enabled", pl.col("position") > 0)["tool"]
    return {
        "MPI": " ".join(str(snapshot.info.get("mpi") or "unknown").splitlines()[0].split()),
        "placement": listing(placed) or "no ranks",
        "tools": listing(sorted(set(tools))) or "none",
    }


def _launch_cvars(snapshot: Snapshot) -> dict[str, str]:
    return snapshot.info.get("cvars") or {}


def _cvars(snapshot: Snapshot) -> dict[str, str]:
    """Each cvar's values on the ranks, or the one given at launch where none was read."""
    read = settings.present_values(snapshot)
    values = read.group_by("name").agg(pl.col("value").unique().sort().str.join(" or "))
    return _launch_cvars(snapshot) | dict(values.iter_rows())
