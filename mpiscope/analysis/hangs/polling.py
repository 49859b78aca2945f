"""Tells a thread that only polls from one that works between its polls."""

import re
from collections.abc import Sequence

import polars as pl

from mpiscope.analysis.query.selection import RANK
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

# The most CPU time between two polls that is no work: in a tight loop, after a nap, and in a loop
# that spends most of its time inside the polls, where an MPI may yield the core.
_SPINNING_NS, _WAKING_NS, _YIELDING_NS = 5_000, 100_000, 500_000
# A rank that sleeps between polls wakes at least this often, and uses less of a core than this.
_NAP_NS = 600_000_000
_NAP_CPU_SHARE = 0.15
# Less than this may all be the agent's.
_AGENT_CPU_SHARE = 0.02
_SLEEP = re.compile(r"\s*(time\.)?sleep\([^()]*\)\s*(#.*)?")
_RECENT_NS = 2_500_000_000
_MOST_SAMPLES = 1_000_000


def only_polls(thread: Row, samples: Sequence[Row], cpu_share: float) -> bool:
    """Whether a thread is still polling, and does no work in between. Its row also has its rank's
    `seen_ns` and `agent`."""
    seen_ns, polls, since_ns = thread["seen_ns"], thread["polls"] or 0, thread["since_ns"]
    if thread["start_ns"] is None and seen_ns - (thread["last_end_ns"] or 0) > 2 * _NAP_NS:
        return False
    if polls < 3 or since_ns is None:
        return False
    elapsed_ns = seen_ns - since_ns
    # Both bound the work from above, however long the rank has waited for a core.
    work_ns = min(elapsed_ns - thread["polled_ns"], elapsed_ns * cpu_share) / polls
    if work_ns < (_YIELDING_NS if thread["polled_ns"] > elapsed_ns / 2 else _SPINNING_NS):
        return True
    # A rank that is short of a core uses little of one too, so a nap has to be seen.
    seen = [row for row in samples if row["tid"] == thread["tid"] and row["time_ns"] > since_ns]
    # A rank that works is often seen in the poll too, since that is where it lets go of the GIL.
    is_light = work_ns <= _YIELDING_NS or cpu_share < _AGENT_CPU_SHARE
    asleep = all(_is_napping(row) or (is_light and _is_in_poll(row, thread)) for row in seen)
    napping = (asleep if seen else not thread["agent"]) or work_ns < _WAKING_NS
    return bool(napping and cpu_share < _NAP_CPU_SHARE and elapsed_ns / polls < _NAP_NS)


def _is_napping(sample: Row) -> bool:
    """A thread that is awake may only be waiting for a core at the end of a nap."""
    code = (sample["stack"] or "").rpartition("\n")[2]
    return bool(sample["asleep"] or _SLEEP.fullmatch(code))


def _is_in_poll(sample: Row, thread: Row) -> bool:
    return (sample["file"], sample["line"]) == (thread["file"], thread["line"])


def cpu_shares(snapshot: Snapshot, generation: int) -> dict[int, float]:
    """The part of a core that each polling rank has used in its last seconds of polling."""
    polling = snapshot.table("threads").filter(pl.col("polls") > 0, generation=generation)
    seen = (
        polling.group_by(RANK)
        .agg(pl.min("polling_since_ns"))
        .join(snapshot.table("ranks").select(*RANK, "seen_ns"), on=RANK)
        .drop_nulls()
        .with_columns(from_ns=pl.max_horizontal("polling_since_ns", pl.col("seen_ns") - _RECENT_NS))
    )
    if seen.is_empty():
        return {}
    span = seen.select(pl.min("from_ns"), pl.max("seen_ns")).row(0)
    recent = (
        snapshot.summary_within("activity", span, _MOST_SAMPLES)
        .join(seen, on=RANK)
        .filter(pl.col("time_ns").is_between("from_ns", "seen_ns"))
        .group_by("rank")
        .agg(pl.col("cpu_ns", "time_ns").max() - pl.col("cpu_ns", "time_ns").min())
        .filter(pl.col("time_ns") > 0, pl.col("cpu_ns").is_not_null())
    )
    return dict(recent.select("rank", pl.col("cpu_ns") / pl.col("time_ns")).iter_rows())
