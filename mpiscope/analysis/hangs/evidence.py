"""What each rank of the newest generation is doing, as far as a snapshot shows."""

import functools
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import polars as pl

from mpiscope.analysis.callers import call_sites
from mpiscope.analysis.finding import CallSite
from mpiscope.analysis.hangs.polling import cpu_shares, only_polls
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.paths import Frame, frames_of
from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op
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

_POLLS = re.compile(r"MPI_(Test.*|Im?probe|Request_get_status.*|Win_test|Parrived)")
# These wait for their operations, and so do the collectives that do not merely post one.
_BLOCKS = re.compile(r"MPI_(Wait.*|Send|[BRS]send|Sendrecv(_replace)?|Recv|Mrecv|Probe|Mprobe)")
_ONLY_POSTS = re.compile(r"MPI_(I(?!ntercomm_).*|Comm_idup.*|.*_init)")
_ANY_OF = ("MPI_Waitany", "MPI_Waitsome")

Sites = Mapping[int | None, CallSite]


class State(Enum):
    # Computing, communicating, starting or out of contact: it may yet do anything.
    RUNNING = auto()
    WAITING = auto()
    # Between cells, or past an exception but not yet at its end.
    IDLE = auto()
    ENDED = auto()


class Operation(NamedTuple):
    """A send, receive, probe or collective that has been posted and is not complete."""

    rank: int
    function: str
    site: CallSite | None
    op: int
    flags: int
    comm: int | None
    peer: int | None
    tag: int | None
    ordinal: int | None
    request: int | None
    bytes: int

    def has(self, flag: Flag) -> bool:
        return bool(self.flags & int(flag))


class Wait(NamedTuple):
    """A thread's blocking call, or its run of polls."""

    rank: int
    tid: int
    function: str
    site: CallSite | None
    comm: int | None
    since_ns: int
    waited_ns: int
    polling: bool
    # It ends with any one of its operations, rather than with all.
    any_of: bool
    operations: tuple[Operation, ...]


@dataclass
class Rank:
    # Its row of `ranks`, and the agent's last `samples` of its threads.
    row: Row
    samples: list[Row]
    pending: list[Operation]
    state: State = State.RUNNING
    # Empty unless it is WAITING.
    waits: list[Wait] = field(default_factory=list)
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
    mpi_tids: set[int] = field(default_factory=set)
    # Its rows of `thread_stacks`, the busiest thread first.
    stacks: list[Row] = field(default_factory=list)

    @property
    def longest_wait(self) -> Wait:
        return max(self.waits, key=lambda wait: wait.waited_ns)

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
    """A rank that has no rows gets an empty list."""
    found = defaultdict(list)
    for row in table.filter(generation=generation).to_dicts():
        found[row["rank"]].append(row)
    return found


def gather(snapshot: Snapshot, hang_after_ns: int) -> Evidence:
    """Work out each rank's state and waits."""
    generation = newest_generation(snapshot)
    by_rank = functools.partial(rows_by_rank, generation=generation)

    def named(table: str, *unused: str) -> pl.DataFrame:
        return with_names(snapshot, snapshot.table(table)).drop("family", "caller", "code", *unused)

    present = (snapshot.table(name) for name in ("ranks", "threads", "pending", "channels"))
    sites = call_sites(snapshot, (number for rows in present for number in rows["site"].unique()))
    # Making Python's values of thousands of rows takes much of the time.
    described = named("ranks", "cpus", "made", "kept", "filtered", "dropped", "in_flight")
    threads, pending = by_rank(named("threads")), by_rank(named("pending").sort("request"))
    readings, samples = by_rank(snapshot.table("stills")), by_rank(snapshot.table("samples"))
    ranks = {
        number: Rank(rows[0], samples[number], [_operation(row, sites) for row in pending[number]])
        for number, rows in by_rank(described).items()
    }
    states = {rank.row["state"] for rank in ranks.values()}
    over = not snapshot.live or ("dead" in states and states <= {"dead", "finished", "failed"})
    crashed = _crashed_rank(snapshot, ranks, threads) if over else None
    _note_deaths(ranks, threads, over, hang_after_ns)
    activity = snapshot.summary("activity").filter(pl.col("idle_ns") > 0, generation=generation)
    engines = set(activity["rank"].unique())
    shortest_ns = min(_SHORTEST_WAIT_NS, hang_after_ns) if crashed is None else 0
    shares, stacks = cpu_shares(snapshot, generation), by_rank(_last_stacks(snapshot))
    for number, rank in ranks.items():
        rank.stacks = stacks[number]
        # An engine that was stopped between cells had not reached the program's end.
        if number in engines and rank.row["state"] == "finished":
            rank.row["state"] = "idle"
        if number == crashed and not rank.died:
            rank.died = rank.presumed_crashed = True
        if reading := _current_reading(threads[number], readings[number]):
            rank.pending_read_ns, rank.all_tids = reading["time_ns"], reading["tids"]
        alive = [row for row in threads[number] if row["alive"] or rank.row["state"] == "dead"]
        rank.mpi_tids = {row["tid"] for row in alive}
        if call := next((row for row in alive if row["start_ns"] is not None), None):
            rank.inside = call["function"]
            rank.past_callbacks = _operation(call, sites).has(Flag.PAST_CALLBACKS)
        found = (_wait(rank, row, pending[number], shares.get(number, 1.0), sites) for row in alive)
        waits = [wait for wait in found if wait and wait.waited_ns >= shortest_ns]
        rank.state = _state(rank, waits)
        rank.waits = waits if rank.state is State.WAITING else []
    comms = latest_communicators(snapshot).filter(generation=generation).to_dicts()
    channels = named("channels").filter(generation=generation)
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


def _current_reading(threads: list[Row], readings: list[Row]) -> Row | None:
    """The row that says when a rank's `pending` and `channels` were read, if they still hold."""
    progress = sum(thread["progress"] for thread in threads)
    # A call posts as it begins, so what was read before that lacks its operations.
    began_ns = max((_since_ns(thread) or 0 for thread in threads), default=0)
    current = (row for row in readings if row["progress"] == progress)
    return next((row for row in current if row["time_ns"] >= began_ns), None)


def _note_deaths(
    ranks: dict[int, Rank], threads: dict[int, list[Row]], over: bool, hang_after_ns: int
) -> None:
    """Set `died` on the dead ranks that the others outlived."""
    last_seen_ns = max((rank.row["seen_ns"] or 0 for rank in ranks.values()), default=0)
    beginnings = (_since_ns(thread) for rows in threads.values() for thread in rows)
    stall_ns = min(filter(None, beginnings), default=last_seen_ns)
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


def _crashed_rank(
    snapshot: Snapshot, ranks: dict[int, Rank], threads: dict[int, list[Row]]
) -> int | None:
    """The rank that a crash most likely began in, when its launcher ended all at once."""
    if not ended_by_crash(snapshot):
        return None
    outside = [
        number
        for number, rank in ranks.items()
        if rank.row["state"] == "dead" and all(_since_ns(row) is None for row in threads[number])
    ]
    return outside[0] if len(outside) == 1 else None


def _operation(row: Row, sites: Sites) -> Operation:
    return Operation(
        row["rank"],
        row["function"] or "",
        sites.get(row["site"]),
        row["op"] or 0,
        row["flags"] or 0,
        row["comm"],
        row["peer"],
        row["tag"],
        row["ordinal"],
        row["request"],
        row["bytes"] or 0,
    )


def _since_ns(thread: Row) -> int | None:
    """When a thread's call in flight, or its run of polls, began."""
    polling = _POLLS.fullmatch(thread["function"] or "")
    since_ns: int | None = thread["polling_since_ns" if polling else "start_ns"]
    return since_ns


def _wait(
    rank: Rank, thread: Row, pending: list[Row], cpu_share: float, sites: Sites
) -> Wait | None:
    function = thread["function"] or ""
    seen_ns = rank.row["seen_ns"]
    polling = bool(_POLLS.fullmatch(function))
    since_ns = _since_ns(thread)
    if since_ns is None or (polling and not only_polls(rank.row, thread, rank.samples, cpu_share)):
        return None
    if not polling and (thread["last_end_ns"] or 0) > since_ns:
        # MPI has returned, and the process was stopped before the probe was done with the call.
        return None
    if polling:
        rows = [row for row in pending if (row["polled_ns"] or -1) >= since_ns]
    else:
        rows = [row for row in pending if row["waiter"] == thread["thread"]]
    operations = [_operation(row, sites) for row in rows]
    # A call that completes requests has an operation of its own only for those that are unknown.
    own = thread["op"] == Op.OTHER or not function.startswith(("MPI_Wait", "MPI_Test"))
    if thread["op"] and own and all(each.op != thread["op"] for each in operations):
        operations.append(_operation(thread, sites))
    collective = thread["op"] == Op.COLLECTIVE and not _ONLY_POSTS.fullmatch(function)
    if not (polling or collective or _BLOCKS.fullmatch(function)):
        # Whatever keeps it is not the other side of an operation.
        operations = []
    any_of = function in _ANY_OF or (polling and function != "MPI_Testall")
    return Wait(
        thread["rank"],
        thread["tid"],
        function,
        sites.get(thread["site"]),
        thread["comm"],
        since_ns,
        seen_ns - since_ns,
        polling,
        any_of,
        tuple(operations),
    )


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
    waiting, since_ns = {wait.tid for wait in waits}, max(wait.since_ns for wait in waits)
    sampled_ns = rank.samples[0]["time_ns"] if rank.samples else None
    # With no sample, or until the next one comes, only the threads that have called MPI are known.
    if sampled_ns is None or rank.row["seen_ns"] - FRESH_NS < sampled_ns <= since_ns:
        return bool(rank.mpi_tids - waiting)
    return any(
        row["tid"] in rank.mpi_tids or (row["kind"] == "python" and not row["asleep"])
        for row in rank.samples
        if row["tid"] not in waiting and not row["parked"] and row["time_ns"] > since_ns
    )
