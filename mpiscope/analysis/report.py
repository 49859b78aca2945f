"""A run's findings and main figures, as plain values: what `mpiscope report` prints."""

import dataclasses
from typing import Any

import polars as pl

from mpiscope.analysis import comparison, diagnosis, run_summary
from mpiscope.analysis.compute import efficiency, hotspots
from mpiscope.analysis.hangs.stack_tree import with_stacks
from mpiscope.analysis.query import losses, profiles, tables, totals
from mpiscope.analysis.query.methods import ONLY_METHOD
from mpiscope.analysis.query.regions import region_durations
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.analysis.waits import wait_times
from mpiscope.recording.snapshot import Snapshot

_MOST_ROWS = 15
_MOST_REGIONS = 50


def build_report(snapshot: Snapshot, earlier: Snapshot | None = None) -> dict[str, Any]:
    found, profile = diagnosis.diagnose(snapshot), totals.profile(snapshot)
    lost, drops = wait_times.waits(snapshot), tables.drops(snapshot)
    sites = (
        profile.table.filter(pl.col("total_ns").is_not_null())
        .group_by("file", "line", "code", "function")
        .agg(
            pl.sum("calls", "total_ns", "sent_bytes", "received_bytes"),
            pl.max("max_ns"),
            ONLY_METHOD,
        )
        .sort("total_ns", descending=True)
    )
    calls = (
        profiles.by_site(snapshot, EVERYTHING)
        .table.drop_nulls("total_ns")
        .select("file", "line", "code", "call", "functions", "calls", "total_ns", "bytes")
        .sort("total_ns", descending=True)
    )
    opening = run_summary.summarize(snapshot)
    outside, regions = hotspots.hotspots(snapshot), region_durations(snapshot, EVERYTHING)
    explained = {hang.finding: with_stacks(hang) for hang in found.hangs}
    summary = {
        "path": str(snapshot.path),
        "info": snapshot.info,
        "ranks": snapshot.table("ranks")["rank"].n_unique(),
        "duration_ns": snapshot.now_ns,
        **_opening(snapshot, opening),
        "findings": [
            dataclasses.asdict(finding)
            | {
                "title": diagnosis.title(finding),
                "text": explained.get(finding, finding.message),
                "sites": [site._asdict() for site in finding.sites],
                "paths": [[frame._asdict() for frame in path] for path in finding.paths],
            }
            for finding in found.findings
        ],
        "hotspots": hotspots.by_line(outside.table).head(_MOST_ROWS).to_dicts(),
        "regions": regions.table.head(_MOST_REGIONS).reverse().to_dicts(),
        "call_sites": sites.head(_MOST_ROWS).to_dicts(),
        "waits": wait_times.by_line(lost.table).drop("family").head(_MOST_ROWS).to_dicts(),
        "by_method": {
            "call_sites": calls.head(_MOST_ROWS).to_dicts(),
            "waits": wait_times.by_method(lost.table).drop("family").head(_MOST_ROWS).to_dicts(),
        },
        "losses": losses.by_cause(drops.table).drop("start_ns", "end_ns").to_dicts(),
    }
    gaps = [*found.gaps, *profile.gaps, *lost.gaps, *drops.gaps, *opening.gaps, *regions.gaps]
    if earlier is not None:
        compared, compared_gaps = comparison.compare(earlier, snapshot)
        summary["against"] = {
            "path": str(earlier.path),
            "changes": list(compared.changes),
            "lines": compared.lines.head(_MOST_ROWS).to_dicts(),
        }
        gaps += [gap for gap in compared_gaps if gap.removeprefix("After: ") not in gaps]
    return summary | {"incomplete": list(dict.fromkeys(gaps))}


def _opening(snapshot: Snapshot, opening: run_summary.RunSummary) -> dict[str, Any]:
    found, used = opening.efficiency, opening.memory
    largest = used.ranks.sort("peak_bytes", "rank", descending=[True, False]).head(_MOST_ROWS)
    return {
        "ending": run_summary.ending_text(snapshot),
        "efficiency": {name: getattr(found, name) for name in (*efficiency.COLUMNS, "start_up_ns")}
        | {"text": run_summary.efficiency_text(found)},
        "memory": {"ranks": largest.drop("node").to_dicts(), "text": run_summary.memory_text(used)},
        "savings": [
            dataclasses.asdict(each) | {"site": each.site and each.site._asdict()}
            for each in opening.savings
        ],
    }
