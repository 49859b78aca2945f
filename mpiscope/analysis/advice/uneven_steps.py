"""Steps in which one rank computes for longer than the others, beyond what a busy machine does."""

from dataclasses import dataclass

import polars as pl

from mpiscope.analysis.compute import samples
from mpiscope.analysis.compute.intervals import END, START
from mpiscope.analysis.compute.steps import recent_steps
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.snapshot import Snapshot

LEAST_SAVING_NS = 100_000_000
_LEAST_SHARE = 0.1
# The longest losses are no evidence: they may be those of a suspension or a slow disk.
_OUTLIERS = 2
# A rank that shares its core loses time in proportion to its work. This is a margin on that.
_MARGIN = 2
# What a rank that wakes from sleep may have to wait for, as if it were so much work.
_WAKING_NS = 3_000_000
# However busy, a machine rarely makes equal work take twice as long and this much more.
_LONG_WAIT_FOR_CORE_NS = 20_000_000
_LEAST_CLEAR_NS = 250_000_000
_LEAST_CORE_SHARE = 0.1
_ROUND_NS = 1_000_000_000
_MOST_ROWS = 400_000


@dataclass(frozen=True)
class UnevenSteps:
    """`saving_ns` is the sum over the `steps` of the slowest rank's time less the mean rank's, and
    `slowest` has the part of that in which each `rank` was the slowest, the greatest first."""

    steps: pl.DataFrame
    start_ns: int
    length_ns: int
    saving_ns: int
    slowest: pl.DataFrame


def uneven_steps(snapshot: Snapshot) -> UnevenSteps | None:
    steps, computed = recent_steps(snapshot), pl.col("compute_ns")
    if (size := steps["rank"].n_unique()) < 2:
        return None
    saving, least = pl.col("saving_ns"), pl.col("least_ns")
    each = steps.group_by("step").agg(
        pl.col("rank").get(computed.arg_max()),
        saving_ns=computed.max() - computed.mean(),
        least_ns=computed.min(),
        is_clear=computed.max() > 2 * computed.quantile(0.5, "lower") + _LONG_WAIT_FOR_CORE_NS,
        length_ns=(END - START).mean(),
        mpi_ns=(END - START - computed).mean(),
    )
    # A rank that may run ahead of a slow one loses nothing.
    saving_ns, length_ns = each.select(
        pl.min_horizontal(saving.sum(), pl.sum("mpi_ns")), pl.sum("length_ns")
    ).row(0)
    if saving_ns < max(LEAST_SAVING_NS, length_ns * _LEAST_SHARE):
        return None
    core_share, running_share = _shares(snapshot, steps)
    work = least * running_share + least.clip(upper_bound=_WAKING_NS) * (1 - running_share)
    noise = work * _MARGIN * (size - 1) * (1 / core_share - 1)
    beyond_noise_ns, clear_ns = (
        each.sort(saving, descending=True)
        .slice(_OUTLIERS)
        .select(beyond=(saving - noise).sum(), clear=saving.filter("is_clear").sum())
        .row(0)
    )
    is_clear = clear_ns >= max(_LEAST_CLEAR_NS, saving_ns / 2)
    if beyond_noise_ns < LEAST_SAVING_NS and not is_clear:
        return None
    slowest = each.group_by("rank").agg(saving.sum()).sort(saving, "rank", descending=[True, False])
    start_ns = steps.select(START.min()).item()
    return UnevenSteps(steps, start_ns, round(length_ns), round(saving_ns), slowest)


def _shares(snapshot: Snapshot, steps: pl.DataFrame) -> tuple[float, float]:
    """Around these steps: for what share of the time that the ranks wanted a core they had one,
    and for what share of their time outside MPI they wanted one."""
    first_ns, last_ns = steps.select(START.min() - _ROUND_NS, END.max() + _ROUND_NS).row(0)
    time, cpu = pl.col("time_ns"), pl.col("cpu_ns")
    readings = (
        snapshot.summary_within("activity", (first_ns, last_ns), _MOST_ROWS)
        .filter(time.is_between(first_ns, last_ns), cpu > 0)
        .join(steps, on=RANK, how="semi")
        .with_columns(busy_ns=time - pl.col("idle_ns").fill_null(0))
        .group_by(RANK)
        .agg(
            *(pl.max(name) - pl.min(name) for name in ("cpu_ns", "busy_ns")),
            from_ns=time.min(),
            to_ns=time.max(),
        )
    )
    inside = (pl.min_horizontal(END, "to_ns") - pl.max_horizontal(START, "from_ns")).clip(0)
    sampled = (
        samples.samples_in(snapshot, [(first_ns, last_ns)])
        .filter("main", samples.IS_OUTSIDE)
        .join(readings, on=RANK)
        .with_columns(time * inside / (END - START))
    )
    outside_ns, asleep_ns = sampled.select(
        time.sum(), asleep=time.filter(pl.col("state") != "running").sum()
    ).row(0)
    cpu_ns, busy_ns = readings.select(pl.sum("cpu_ns", "busy_ns")).row(0)
    core_share = min(max(cpu_ns / max(busy_ns - asleep_ns, 1), _LEAST_CORE_SHARE), 1)
    return core_share, 1 - asleep_ns / max(outside_ns, 1)
