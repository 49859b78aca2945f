"""How long each rank has computed, and for how long it was suspended instead."""

import polars as pl

from mpiscope._wording import capitalized, duration_text, ranks_text
from mpiscope.analysis.query import joining, totals
from mpiscope.analysis.query.names import INITS, is_function
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

_START_UP_NS = 60_000_000_000
_MOST_SAMPLES = 100_000
_LEAST_SUSPENDED_NS = 500_000_000
_SUSPENDED = ("suspended_compute_ns", "suspended_mpi_ns")


def compute_times(snapshot: Snapshot, generation: int) -> pl.DataFrame:
    """By rank, from when it had started up at `began_ns`: its `compute_ns`, which is its time
    outside MPI and neither idle nor suspended, and its `suspended_mpi_ns`."""
    ready = _ready(snapshot, generation)
    # That moment serves as a sample, since the first real one may come much later.
    samples = snapshot.summary("activity", [(0, _START_UP_NS)], _MOST_SAMPLES)
    samples = joining.join_first(samples, ready.select("rank", ready_ns="time_ns"), ["rank"])
    time, idle = pl.col("time_ns"), pl.col("idle_ns")
    later = samples.lazy().filter(time >= pl.col("ready_ns").fill_null(0), generation=generation)
    outside = time - pl.col("mpi_ns") - idle - pl.col("suspended_compute_ns")
    samples = (
        pl.concat([later, ready.lazy()], how="diagonal")
        .with_columns(pl.col("idle_ns", *_SUSPENDED).fill_null(0))
        .select("rank", time, idle, "suspended_mpi_ns", outside_ns=outside)
        .collect(engine="in-memory")
    )
    if (samples["idle_ns"] != 0).any():
        # An engine has started up when it is first idle.
        samples = samples.filter((idle > 0) | (idle.max().over("rank") == 0))
    ranks = Groups(samples, ["rank"])
    is_last = samples["time_ns"] == ranks.max("time_ns")[ranks.numbers]
    lasts = samples.select("rank", last_ns="outside_ns").filter(is_last)
    table = ranks.table(ranks.max("suspended_mpi_ns"), began_ns=ranks.min("time_ns"))
    computed = joining.join_first(table, lasts, ["rank"])["last_ns"] - ranks.min("outside_ns")
    return table.with_columns(compute_ns=computed)


def _ready(snapshot: Snapshot, generation: int) -> pl.DataFrame:
    """When each rank went on from first initializing MPI, and its `mpi_ns` by then."""
    # Without an agent, which starts there, that is as soon as the call has returned.
    returned = pl.col("last_ns") + pl.col("total_ns")
    ranks = snapshot.table("ranks").select(*RANK, "ready_ns")
    is_init = is_function(snapshot, *INITS) & (pl.col("generation") == generation)
    return (
        totals.single_calls(snapshot, is_init)
        .sort("last_ns")
        .unique(RANK, keep="first")
        .join(ranks, on=RANK, how="left")
        .select(
            "rank",
            time_ns=pl.coalesce("ready_ns", returned),
            mpi_ns=pl.col("total_ns") // pl.col("calls"),
        )
    )


def suspension_caveat(snapshot: Snapshot) -> str | None:
    """A sentence if ranks were suspended, which lengthens the waits that were under way."""
    suspended = (
        snapshot.summary("activity")
        .lazy()
        .group_by(RANK)
        .agg(time_ns=pl.sum_horizontal(pl.max(*_SUSPENDED)))
        .filter(pl.col("time_ns") >= _LEAST_SUSPENDED_NS)
        .collect(engine="in-memory")
    )
    if suspended.is_empty():
        return None
    ranks, longest_ns = set(suspended["rank"]), suspended.select(pl.max("time_ns")).item()
    return (
        f"{capitalized(ranks_text(ranks))} {'was' if len(ranks) == 1 else 'were'} suspended for "
        f"about {duration_text(longest_ns)} of the run. Waits under way then include that time."
    )
