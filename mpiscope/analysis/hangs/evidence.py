"""What each rank of the newest generation is doing, as far as a snapshot shows."""

import functools
import operator
import signal
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import polars as pl

from mpiscope.analysis.callers import call_sites
from mpiscope.analysis.hangs.polling import cpu_shares, only_polls
from mpiscope.analysis.hangs.threads import (
    Operation,
    Pending,
    Sites,
    Thread,
    Wait,
    rows_of_each,
    wait_of,
    with_since,
)
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.paths import Frame, frames_of
from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag
from mpiscope.recording.snapshot import Snapshot

# A shorter call is not taken for waiting, unless the run's threshold for hangs is lower still.
_SHORTEST_WAIT_NS = 500_000_000
# A launcher ends a job's ranks within this long, and those that it signals at once within less.
_TEARDOWN_NS = 5_000_000_000
_TOGETHER_NS = 400_000_000
# A sample older than this is not the present: the agent gets no GIL, or no CPU time.
FRESH_NS = 2_500_000_000
_MOST_SAMPLE_ROWS = 200_000

# Launchers give a rank's fatal signal as their status, some with 128 added.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL, signal.SIGSEGV)
_CRASH_STATUSES = [number + offset for number in _CRASHES for offset in (0, 128)]

# What the rules and the views read of a rank's row.
_COLUMNS = (
    *("generation", "rank", "state", "seen_ns", "function", "site", "late", "thread_level"),
    *("agent", "error", "error_file", "error_line", "traceback"),
)


class State(Enum):
    # Computing, communicating, starting or out of contact: it may yet do anything.
    RUNNING = auto()
    WAITING = auto()
    # Between cells, or past an exception but not yet at its end.
    IDLE = auto()
    ENDED = auto()


@dataclass(slots=True)
class Rank:
    # Part of its row of `ranks`, and the agent's last `samples` of its threads.
    row: Row
    samples: Sequence[Row] = ()
    pending: Sequence[Operation] = ()
    state: State = State.RUNNING
    # Empty unless it is WAITING.
    waits: Sequence[Wait] = ()
    # The function of a call in flight, of any length.
    inside: str | None = None
    # That call is MPI_Finalize, and has run the last callback that could communicate.
    past_callbacks: bool = False
    # Its death came first, rather than with the end of the whole job. That may only be presumed.
    died: bool = False
    presumed_crashed: bool = False
    # When its pending operations and message counts were read. None if it has moved since.
    pending_read_ns: int | None = None
    # All the threads that it had at that reading, and the living ones that have called MPI.
    all_tids: list[int] | None = None
    mpi_tids: Collection[int] = ()
    # Its rows of `thread_stacks`, the busiest thread first.
    stacks: Sequence[Row] = ()

    @property
    def longest_wait(self) -> Wait:
        return max(self.waits, key=operator.attrgetter("waited_ns"))

    def wait_for(self, operation: Operation | None) -> Wait:
        """The wait that includes the operation, or else the first."""
        return next((wait for wait in self.waits if operation in wait.operations), self.waits[0])


@dataclass(frozen=True)
class Evidence:
    generation: int
    # Every rank has gone, so this is how the job was at its end.
    over: bool
    ranks: dict[int, Rank]
    comms: dict[int, Row]
    # The table `channels`, with the names of its functions and sites.
    channels: pl.DataFrame
    # By number: the sites of the ranks, their threads, pending operations and channels.
    sites: Sites
    # The frames of a path.
    frames: Callable[[int], list[Frame]]


def may_hang(snapshot: Snapshot, hang_after_ns: int) -> bool:
    """A quick look for a call or a run of polls that has lasted, or that a death cut short."""
    threads = snapshot.table("threads")
    since = [threads[name].min() for name in ("start_ns", "polling_since_ns")]
    ranks = snapshot.table("ranks")
    least = 0 if "dead" in ranks["state"].to_list() else hang_after_ns
    seen_ns: Any = ranks["seen_ns"].max()
    # Every refresh asks, and this answers nearly all of them without a query.
    if seen_ns is None or all(each is None or seen_ns - each < least for each in since):
        return False
    ranks = ranks.filter(generation=newest_generation(snapshot))
    threads = threads.join(ranks, on=["generation", "rank"])
    waited = pl.col("seen_ns") - pl.min_horizontal("start_ns", "polling_since_ns")
    least = 0 if "dead" in ranks["state"].to_list() else hang_after_ns
    return not threads.filter(waited >= least).is_empty()


def rows_by_rank(table: pl.DataFrame, generation: int) -> dict[int, list[Row]]:
    found = defaultdict(list)
    for row in table.filter(generation=generation).to_dicts():
        found[row["rank"]].append(row)
    return dict(found)


def gather(snapshot: Snapshot, hang_after_ns: int) -> Evidence:
    """Work out each rank's state and waits."""
    generation = newest_generation(snapshot)

    def named(table: str) -> pl.DataFrame:
        rows = with_names(snapshot, snapshot.table(table).filter(generation=generation))
        return rows.drop("family", "caller", "code")

    present = (snapshot.table(name) for name in ("ranks", "threads", "pending", "channels"))
    sites = call_sites(snapshot, (number for rows in present for number in rows["site"].unique()))
    described = named("ranks").select(_COLUMNS).unique("rank", keep="first", maintain_order=True)
    ranks = {row["rank"]: Rank(row) for row in described.to_dicts()}
    states = set(described["state"].unique())
    over = not snapshot.live or ("dead" in states and states <= {"dead", "finished", "failed"})
    thread_rows = with_since(named("threads"))
    crashed = _crashed_rank(snapshot, ranks, thread_rows) if over else None
    _note_deaths(ranks, thread_rows, over, hang_after_ns)
    activity = snapshot.summary("activity").filter(pl.col("idle_ns") > 0, generation=generation)
    engines = set(activity["rank"].unique())
    shortest_ns = min(_SHORTEST_WAIT_NS, hang_after_ns) if crashed is None else 0
    samples = rows_by_rank(snapshot.table("samples"), generation)
    stacks = rows_by_rank(_last_stacks(snapshot), generation)
    stills = snapshot.table("stills").filter(generation=generation)
    readings = _current_readings(stills, thread_rows)
    pending_rows = named("pending").sort("request", maintain_order=True)
    shares = cpu_shares(snapshot, generation)
    for (number, rank), threads, posted in zip(
        ranks.items(),
        rows_of_each(Thread, thread_rows, described["rank"], sites),
        rows_of_each(Pending, pending_rows, described["rank"], sites),
        strict=True,
    ):
        row = rank.row
        rank.samples, rank.stacks = samples.get(number, ()), stacks.get(number, ())
        rank.pending = [each.operation for each in posted]
        # An engine that was stopped between cells had not reached the program's end.
        if number in engines and row["state"] == "finished":
            row["state"] = "idle"
        if number == crashed and not rank.died:
            rank.died = rank.presumed_crashed = True
        rank.pending_read_ns, rank.all_tids = readings.get(number, (None, None))
        alive = [each for each in threads if each.alive or row["state"] == "dead"]
        rank.mpi_tids = tuple(each.tid for each in alive)
        if calls := [each.call for each in alive if each.start_ns is not None]:
            rank.inside = calls[0].function or None
            rank.past_callbacks = calls[0].has(Flag.PAST_CALLBACKS)
        waits = [
            wait
            for each in alive
            if (wait := wait_of(each, posted, row["seen_ns"])) and wait.waited_ns >= shortest_ns
            if not wait.polling or only_polls(row, each, rank.samples, shares.get(number, 1.0))
        ]
        rank.state = _state(rank, waits)
        if rank.state is State.WAITING:
            rank.waits = waits
    comms = latest_communicators(snapshot).filter(generation=generation).to_dicts()
    channels = named("channels")
    frames = functools.cache(functools.partial(frames_of, snapshot))
    by_number = {row["comm"]: row for row in comms}
    return Evidence(generation, over, ranks, by_number, channels, sites, frames)


def _last_stacks(snapshot: Snapshot) -> pl.DataFrame:
    """Where each thread is now, or was last sampled before its rank was killed."""
    ranks, stacks = snapshot.table("ranks"), snapshot.table("thread_stacks")
    # An engine is not sampled between cells, so it still has the stack of its last one.
    working = ranks.filter(pl.col("state").is_in(["computing", "in_mpi"]))
    stacks = stacks.join(working, on=RANK, how="semi")
    killed = ranks.filter(pl.col("error").is_null(), state="dead").select(*RANK, "seen_ns")
    if killed.height:
        first_ns, last_ns = killed.select(least=pl.min("seen_ns"), most=pl.max("seen_ns")).row(0)
        span = (first_ns or 0) - _TOGETHER_NS, last_ns or 0
        last = (
            snapshot.summary_within("stack_samples", span, _MOST_SAMPLE_ROWS)
            .join(killed, on=RANK)
            .filter(pl.col("end_ns") > pl.col("seen_ns") - _TOGETHER_NS)
            .sort("end_ns")
            .unique([*RANK, "tid"], keep="last")
        )
        stacks = pl.concat([stacks, last], how="diagonal")
    return stacks.sort(pl.col("state") == "sleeping", ~pl.col("main"), "tid")


def _current_readings(
    stills: pl.DataFrame, threads: pl.DataFrame
) -> dict[int, tuple[int, list[int] | None]]:
    """When each rank's `pending` and `channels` were read, if they still hold, and its threads."""
    now = threads.group_by("rank").agg(
        made=pl.sum("progress"), began_ns=pl.col("since_ns").fill_null(0).max()
    )
    current = (
        stills.join(now, on="rank", how="left", maintain_order="left")
        .filter(pl.col("progress") == pl.col("made").fill_null(0))
        # A call posts as it begins, so what was read before that lacks its operations.
        .filter(pl.col("time_ns") >= pl.col("began_ns").fill_null(0))
        .unique("rank", keep="first")
    )
    ranks, times, tids = (current[name].to_list() for name in ("rank", "time_ns", "tids"))
    return dict(zip(ranks, zip(times, tids, strict=True), strict=True))


def _note_deaths(
    ranks: dict[int, Rank], threads: pl.DataFrame, over: bool, hang_after_ns: int
) -> None:
    """Set `died` on the dead ranks that the others outlived."""
    last_seen_ns = max((rank.row["seen_ns"] or 0 for rank in ranks.values()), default=0)
    stall_ns = min(filter(None, threads["since_ns"].to_list()), default=last_seen_ns)
    for rank in ranks.values():
        seen_ns = rank.row["seen_ns"] or 0
        # It was still being killed when the recording closed.
        if over and rank.row["state"] == "unreachable" and last_seen_ns - seen_ns < _TOGETHER_NS:
            rank.row["state"] = "dead"
        # A job that hung and was then killed is explained as it hung.
        margin_ns = _TEARDOWN_NS if seen_ns - stall_ns >= hang_after_ns else _TOGETHER_NS
        rank.died = rank.row["state"] == "dead" and last_seen_ns - seen_ns > margin_ns


def ended_by_crash(snapshot: Snapshot) -> bool:
    """Whether the launcher's status says that a signal killed a rank."""
    info = snapshot.info
    if info.get("exit_status") == 255 and "Intel" in info.get("mpi", ""):
        # Intel's launcher has only this one, also for a job that the user ended.
        return not info.get("stopped")
    return info.get("exit_status") in _CRASH_STATUSES


def _crashed_rank(snapshot: Snapshot, ranks: dict[int, Rank], threads: pl.DataFrame) -> int | None:
    """The rank that a crash most likely began in, when its launcher ended all at once."""
    if not ended_by_crash(snapshot):
        return None
    inside = set(threads.drop_nulls("since_ns")["rank"])
    outside = [n for n, rank in ranks.items() if rank.row["state"] == "dead" and n not in inside]
    return outside[0] if len(outside) == 1 else None


def _state(rank: Rank, waits: list[Wait]) -> State:
    state = rank.row["state"]
    if rank.inside in ("MPI_Finalize", "MPI_Session_finalize", "MPI_Abort"):
        return State.ENDED
    if state in ("unreachable", "starting"):
        return State.RUNNING
    if rank.died or state == "finished" or (state == "dead" and rank.row["error"]):
        return State.ENDED
    if state in ("idle", "failed"):
        return State.IDLE
    if waits and rank.pending_read_ns is not None and not _has_working_thread(rank, waits):
        return State.WAITING
    return State.RUNNING


def _has_working_thread(rank: Rank, waits: list[Wait]) -> bool:
    """Whether a thread of the program is plainly at work while others wait."""
    waiting = {wait.tid for wait in waits}
    # With no sample, or until the next one comes, only the threads that have called MPI are known.
    if not rank.samples:
        return not waiting.issuperset(rank.mpi_tids)
    since_ns = max(wait.since_ns for wait in waits)
    if rank.row["seen_ns"] - FRESH_NS < rank.samples[0]["time_ns"] <= since_ns:
        return not waiting.issuperset(rank.mpi_tids)
    return any(
        row["tid"] in rank.mpi_tids or (row["kind"] == "python" and not row["asleep"])
        for row in rank.samples
        if row["tid"] not in waiting and not row["parked"] and row["time_ns"] > since_ns
    )
