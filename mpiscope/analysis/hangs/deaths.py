"""Which ranks died before the others, rather than with the end of the whole job."""

import signal

import polars as pl

from mpiscope.analysis.query.selection import newest_generation
from mpiscope.recording.snapshot import Snapshot

# A launcher ends a job's ranks within this long, and those that it signals at once within less.
_TEARDOWN_NS = 5_000_000_000
TOGETHER_NS = 400_000_000

# Launchers give a rank's fatal signal as their status, some with 128 added.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL, signal.SIGSEGV)
_CRASH_STATUSES = [number + offset for number in _CRASHES for offset in (0, 128)]


def with_ends(
    snapshot: Snapshot,
    ranks: pl.DataFrame,
    threads: pl.DataFrame,
    over: bool,
    hang_after_ns: int,
    crashed: int | None,
) -> pl.DataFrame:
    """Adds `died`, for the dead ranks that the others outlived, and `presumed_crashed`, and
    settles the `state` of those that the job's end cut short."""
    state, seen_ns = pl.col("state"), pl.col("seen_ns").fill_null(0)
    outlived_ns = seen_ns.max() - seen_ns
    began = threads["since_ns"]
    stall_ns = pl.lit(began.filter(began != 0).min(), pl.Int64).fill_null(seen_ns.max())
    # It was still being killed when the recording closed.
    being_killed = (state == "unreachable") & (outlived_ns < TOGETHER_NS) & over
    # An engine that was stopped between cells had not reached the program's end.
    activity = snapshot.summary("activity")
    engines = activity.filter(pl.col("idle_ns") > 0, generation=newest_generation(snapshot))["rank"]
    stopped = (state == "finished") & pl.col("rank").is_in(engines.implode())
    # A job that hung and was then killed is explained as it hung.
    hung = seen_ns - stall_ns >= hang_after_ns
    margin_ns = pl.when(hung).then(_TEARDOWN_NS).otherwise(TOGETHER_NS)
    died = state.eq_missing("dead") & (outlived_ns > margin_ns)
    is_crashed = pl.col("rank").eq_missing(crashed)
    settled = pl.when(being_killed).then(pl.lit("dead")).when(stopped).then(pl.lit("idle"))
    ranks = ranks.with_columns(state=settled.otherwise(state))
    return ranks.with_columns(died=died | is_crashed, presumed_crashed=is_crashed & ~died)


def ended_by_crash(snapshot: Snapshot) -> bool:
    """Whether the launcher's status says that a signal killed a rank."""
    info = snapshot.info
    if info.get("exit_status") == 255 and "Intel" in info.get("mpi", ""):
        # Intel's launcher has only this one, also for a job that the user ended.
        return not info.get("stopped")
    return info.get("exit_status") in _CRASH_STATUSES


def crashed_rank(snapshot: Snapshot, ranks: pl.DataFrame, threads: pl.DataFrame) -> int | None:
    """The rank that a crash most likely began in, when its launcher ended all at once."""
    if not ended_by_crash(snapshot):
        return None
    inside = threads.drop_nulls("since_ns")["rank"]
    outside = ranks.filter(~pl.col("rank").is_in(inside.implode()), state="dead")["rank"]
    return int(outside[0]) if len(outside) == 1 else None
