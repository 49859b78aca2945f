"""Calls that the standard calls local, and that waited for another rank all the same."""

import polars as pl

from mpiscope._wording import capitalized, duration_text, ranks_text
from mpiscope.analysis.finding import Finding, advice, call_text, site_of
from mpiscope.analysis.query.names import INITS, is_function, with_names
from mpiscope.recording.snapshot import Snapshot

_LOCAL = (
    "MPI_Session_init",
    "MPI_Session_get_num_psets",
    "MPI_Session_get_nth_pset",
    "MPI_Session_get_pset_info",
    "MPI_Group_from_session_pset",
)
# A call that is merely slow takes as long on the rank that comes late. One that waited has taken
# so much longer, and so many times as long, and ends about when the late rank's does.
_LEAST_WAIT_NS = 500_000_000
_LEAST_RATIO = 2
_END_APART_SHARE = 0.25
_MOST_RECORDS = 1_000_000


def nonlocal_calls(snapshot: Snapshot) -> list[Finding]:
    calls = _session_calls(snapshot)
    if calls is None:
        return []
    long = calls.filter(pl.col("function").is_in(_LOCAL), pl.col("length") > _LEAST_WAIT_NS)
    if snapshot.info.get("reserved"):
        # There it is mpiscope that waits for all ranks, to connect them to the reserved ones.
        long = long.filter(pl.col("step") != "init")
    wait = pl.col("start_ns_late") - pl.col("start_ns")
    waits = (
        long.with_row_index("call")
        .join(calls, on=["generation", "step"], suffix="_late")
        .filter(
            pl.col("rank") != pl.col("rank_late"),
            wait >= _LEAST_WAIT_NS,
            pl.col("start_ns_late") <= pl.col("end_ns"),
            pl.col("length") >= _LEAST_RATIO * pl.col("length_late"),
            (pl.col("end_ns") - pl.col("end_ns_late")).abs() <= wait * _END_APART_SHARE,
        )
        .with_columns(wait=wait)
        # Of several late ranks, the last is the one that let the call return.
        .sort("wait")
        .unique("call", keep="last")
    )
    groups = waits.sort("start_ns").partition_by("generation", "function", "rank_late")
    return [_finding(group) for group in groups]


def _session_calls(snapshot: Snapshot) -> pl.DataFrame | None:
    """The calls that could have waited and those that could have ended a wait, if any was long."""
    is_long = is_function(snapshot, *_LOCAL) & (pl.col("total_ns") > _LEAST_WAIT_NS)
    # The sums are fewer rows, and none is less than its parts.
    if snapshot.sums("totals").filter(is_long).is_empty():
        return None
    if (long := snapshot.summary("totals").filter(is_long)).is_empty():
        return None
    wanted = is_function(snapshot, *_LOCAL, *INITS)
    # The totals say when such calls began, which spares reading the whole stream.
    first, last = long.select(
        pl.min("after_ns"), (pl.col("last_ns") + pl.col("total_ns")).max()
    ).row(0)
    first = max(first, snapshot.reach_back(last, _MOST_RECORDS) or first)
    batches = (batch.filter(wanted) for batch in snapshot.record_batches(first, last + 1))
    return with_names(snapshot, pl.concat(batches)).select(
        "generation", "rank", "function", "file", "line", "start_ns", "end_ns",
        step=pl.col("function").replace(list(INITS), "init"),
        length=pl.col("end_ns") - pl.col("start_ns"),
    )  # fmt: skip


def _finding(waits: pl.DataFrame) -> Finding:
    worst = waits.sort("wait").row(-1, named=True)
    ranks, late = sorted(set(waits["rank"])), worst["rank_late"]
    message = (
        f"{capitalized(ranks_text(ranks))} spent {'up to ' * (waits.height > 1)}"
        f"{duration_text(worst['length'])} in {call_text(worst['function'], site_of(worst))}, and "
        f"returned only once rank {late} had called {worst['function_late']}, "
        f"{duration_text(worst['wait'])} later; there it took {duration_text(worst['length_late'])}"
        ". The standard calls it local, but this library waits for other ranks in it, so have "
        "every rank reach it without waiting for another."
    )
    sites = map(site_of, waits.to_dicts())
    return advice("nonlocal_call", ranks, sites, waits["start_ns"][0], message, [late])
