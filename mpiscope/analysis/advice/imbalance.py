"""Ranks that compute for so much longer that the others wait, and the lines in which they do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from mpiscope._wording import capitalized, count_text, duration_text, listing, ranks_text
from mpiscope.analysis.advice.compute_time import compute_times
from mpiscope.analysis.advice.uneven_steps import LEAST_SAVING_NS, uneven_steps
from mpiscope.analysis.compute import extra_lines, samples
from mpiscope.analysis.compute.hotspots import few_samples_text, line_text
from mpiscope.analysis.finding import Finding, advice, call_text, site_of
from mpiscope.analysis.query import joining
from mpiscope.analysis.query.methods import CALL
from mpiscope.analysis.query.names import INITS, is_function, with_names
from mpiscope.analysis.query.paths import frames_of
from mpiscope.analysis.query.selection import BoundSelection, Selection, newest_generation
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

_UNEVEN_NS = 500_000_000
_UNEVEN_SHARE = 0.2
# Of the ranks that are the slowest in some steps, one that costs less than this share of what the
# worst does is not named.
_NAMED_SHARE = 0.25


@dataclass(frozen=True)
class Imbalance:
    """`saving_ns` is how much shorter the run would be if all ranks computed as long as the mean
    rank. `lines` are those with the extra time, the chief one first, if the samples tell."""

    finding: Finding
    saving_ns: int
    lines: list[dict[str, Any]]


def imbalance(snapshot: Snapshot) -> Iterator[Finding]:
    if (found := find_imbalance(snapshot)) is not None:
        yield found.finding


def find_imbalance(snapshot: Snapshot) -> Imbalance | None:
    generation = newest_generation(snapshot)
    totals = snapshot.sums("totals").filter(generation=generation)
    # Starting and ending take uneven time on any busy machine.
    totals = totals.select("rank", "function", "site", "total_ns")
    calls = totals.filter(~is_function(snapshot, *INITS, "MPI_Finalize"))
    by_rank = Groups(calls, ["rank"])
    in_mpi = by_rank.table(by_rank.sum("total_ns").fill_null(0))
    ranks = joining.join(
        compute_times(snapshot, generation), in_mpi, ["rank"], "inner"
    ).with_columns(
        generation=pl.lit(generation, pl.Int32),
        total_ns=(pl.col("total_ns") - pl.col("suspended_mpi_ns")).clip(0),
    )
    if ranks.height < 2 or ranks["total_ns"].sum() < ranks.height * LEAST_SAVING_NS:
        return None
    return _of_totals(snapshot, calls, ranks) or _of_steps(snapshot, calls, ranks)


def _of_totals(snapshot: Snapshot, calls: pl.DataFrame, ranks: pl.DataFrame) -> Imbalance | None:
    """The same ranks are slow throughout."""
    computed = pl.col("compute_ns")
    most_ns, usual_ns, mean_ns, began_ns = ranks.select(
        computed.max(),
        usual=computed.quantile(0.5, "lower"),
        mean=computed.mean(),
        began=pl.min("began_ns"),
    ).row(0)
    excess_ns = most_ns - usual_ns
    heavy = computed > usual_ns + excess_ns / 2
    slow, others = ranks.filter(heavy)["rank"].to_list(), ranks.filter(~heavy)
    # Uneven work costs nothing unless the others spend the difference in MPI.
    waited_ns = others.select(pl.median("total_ns")).item()
    if excess_ns < max(_UNEVEN_NS, most_ns * _UNEVEN_SHARE) or waited_ns < excess_ns / 2:
        return None
    saving_ns = round(min(most_ns - mean_ns, ranks.select(pl.mean("total_ns")).item()))

    rows = samples.selected_samples(snapshot, BoundSelection(snapshot, Selection(None, began_ns)))
    exact = ranks.with_columns(outside_ns=computed, busy_ns=computed + pl.col("total_ns"), spans=1)
    paths = samples.share_out(rows.table, exact)
    lines = extra_lines.of_ranks(snapshot, paths, slow, ranks.height).to_dicts()
    message = (
        f"{capitalized(ranks_text(slow))} computed for {'up to ' * (len(slow) > 1)}"
        f"{duration_text(most_ns)}, against a median of {duration_text(usual_ns)}. "
    )
    if lines:
        named = [f"{duration_text(line['extra_ns'])} in {line_text(line)}" for line in lines]
        message += (
            f"{'They' if len(slow) > 1 else 'It'} spent an extra {listing(named)}"
            f"{few_samples_text(sum(line['samples'] for line in lines))}. "
        )
    call = _longest_call(snapshot, calls, others["rank"].to_list())
    message += (
        f"Meanwhile the others typically spent {duration_text(waited_ns)} in MPI, most of all in "
        f"{call_text(call['function'], site_of(call))}. Sharing the work out evenly would save up "
        f"to {duration_text(saving_ns)}."
    )
    finding = _finding(snapshot, others["rank"].to_list(), slow, [*lines, call], began_ns, message)
    return Imbalance(finding, saving_ns, lines)


def _of_steps(snapshot: Snapshot, calls: pl.DataFrame, ranks: pl.DataFrame) -> Imbalance | None:
    """The slow rank changes from step to step, or the run is too short for totals to tell."""
    if (uneven := uneven_steps(snapshot)) is None:
        return None
    cost = pl.col("saving_ns")
    slow = uneven.slowest.filter(cost >= cost.max() * _NAMED_SHARE)["rank"].to_list()
    held = ranks["rank"].to_list() if slow[1:] else list(set(ranks["rank"]) - set(slow))
    steps = count_text(uneven.steps["step"].n_unique(), "step")
    message = (
        f"The slowest rank changes from step to step, among {ranks_text(slow)}. "
        if slow[1:]
        else f"Rank {slow[0]} computes for longer than the others, step after step. "
    )
    named = lines = extra_lines.of_steps(snapshot, uneven.steps).to_dicts()
    if lines:
        few = few_samples_text(sum(line["samples"] for line in lines))
        message += f"It spends the extra time in {listing(list(map(line_text, lines)))}{few}. "
    elif named := extra_lines.busiest(snapshot, uneven.steps).to_dicts():
        message += (
            "The samples do not tell which line has the extra time, but the ranks compute most in "
            f"{listing(list(map(line_text, named)))}. "
        )
    call = _longest_call(snapshot, calls, held)
    message += (
        f"Meanwhile the others are in MPI, most of all in "
        f"{call_text(call['function'], site_of(call))}. Sharing each step's work out evenly would "
        f"save up to {duration_text(uneven.saving_ns)} of the {duration_text(uneven.length_ns)} "
        f"that the last {steps} took."
    )
    finding = _finding(snapshot, held, slow, [*named, call], uneven.start_ns, message)
    return Imbalance(finding, uneven.saving_ns, lines)


def _longest_call(snapshot: Snapshot, calls: pl.DataFrame, ranks: list[int]) -> dict[str, Any]:
    """The function and line in which these ranks spent most time, with its heaviest `path`."""
    paths = snapshot.table("sites").unique("site", keep="last").select("site", "path")
    sites = Groups(
        calls.filter(pl.col("rank").is_in(pl.Series(ranks, dtype=pl.Int32).implode())),
        ["function", "site"],
    )
    by_site = sites.table(sites.sum("total_ns").fill_null(0)).join(paths, on="site", how="left")
    return (
        with_names(snapshot, by_site)
        .group_by(CALL.alias("function"), "file", "line")
        .agg(pl.sum("total_ns"), pl.col("path").sort_by("total_ns").last())
        .sort("total_ns")
        .row(-1, named=True)
    )


def _finding(
    snapshot: Snapshot,
    held: list[int],
    slow: list[int],
    lines: list[dict[str, Any]],
    began_ns: int,
    message: str,
) -> Finding:
    paths = [frames_of(snapshot, line["path"]) for line in lines]
    return advice("imbalance", held, map(site_of, lines), began_ns, message, slow, paths=paths)
