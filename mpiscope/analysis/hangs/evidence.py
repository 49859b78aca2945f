"""What each rank of the newest generation is doing, as far as a snapshot shows."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import polars as pl

from mpiscope.analysis.finding import Site, site_of
from mpiscope.analysis.hangs.polling import cpu_shares, only_polls
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

# A shorter call is no stall, whatever the patience.
_SETTLED_NS = 500_000_000
# A launcher ends a job's ranks within this long, and those that it signals at once within less.
_TEARDOWN_NS = 5_000_000_000
_TOGETHER_NS = 400_000_000

# Launchers give a rank's fatal signal as their status, some with 128 added.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL, signal.SIGSEGV)
_CRASH_STATUSES = [number + offset for number in _CRASHES for offset in (0, 128)]

_POLLS = re.compile(r"MPI_(Test.*|Im?probe|Request_get_status.*|Win_test|Parrived)")
_ANY_OF = ("MPI_Waitany", "MPI_Waitsome")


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
    site: Site | None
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
    function: str
    site: Site | None
    comm: int | None
    since_ns: int
    waited_ns: int
    polling: bool
    any_of: bool
    operations: tuple[Operation, ...]


@dataclass
class Rank:
    row: Row
    state: State = State.RUNNING
    waits: list[Wait] = field(default_factory=list)
    pending: list[Operation] = field(default_factory=list)
    # The function of a call in flight, of any length.
    inside: str | None = None
    # Its death came first, rather than with the end of the whole job.
    died: bool = False
    samples: list[Row] = field(default_factory=list)
    # When its pending operations and counts were read, if they still hold.
    still_ns: int | None = None
    # Why it might move although it seems unable to, each with what would clear the suspicion.
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Evidence:
    generation: int
    # Every rank has gone, so this is how the job was at its end.
    over: bool
    ranks: dict[int, Rank]
    comms: dict[int, Row]
    # The table of that name, with names. It has several rows for each rank.
    channels: pl.DataFrame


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


def gather(snapshot: Snapshot, hang_after_ns: int) -> Evidence:
    generation = newest_generation(snapshot)

    def by_rank(frame: pl.DataFrame) -> dict[int, list[Row]]:
        found = defaultdict(list)
        for row in frame.filter(generation=generation).to_dicts():
            found[row["rank"]].append(row)
        return found

    def named(table: str, *unused: str) -> pl.DataFrame:
        return with_names(snapshot, snapshot.table(table)).drop("family", "caller", "code", *unused)

    # Making Python's values of thousands of rows takes much of an inquiry's time.
    described = named("ranks", "cpus", "made", "kept", "filtered", "dropped", "in_flight")
    ranks = {number: Rank(rows[0]) for number, rows in by_rank(described).items()}
    threads, pending = by_rank(named("threads")), by_rank(named("pending").sort("request"))
    stills, samples = by_rank(snapshot.table("stills")), by_rank(snapshot.table("samples"))
    states = {rank.row["state"] for rank in ranks.values()}
    over = not snapshot.live or ("dead" in states and states <= {"dead", "finished", "failed"})
    activity = snapshot.summary("activity").filter(pl.col("idle_ns") > 0, generation=generation)
    engines = set(activity["rank"].unique())
    last_seen_ns = max((rank.row["seen_ns"] or 0 for rank in ranks.values()), default=0)
    beginnings = (_since_ns(thread) for rows in threads.values() for thread in rows)
    stall_ns = min(filter(None, beginnings), default=last_seen_ns)
    crashed = _crashed_rank(snapshot, ranks, threads) if over else None
    settled_ns = min(_SETTLED_NS, hang_after_ns) if crashed is None else 0
    shares = cpu_shares(snapshot, generation)
    for number, rank in ranks.items():
        rank.samples = samples[number]
        # An engine that was stopped between cells had not reached the program's end.
        if number in engines and rank.row["state"] == "finished":
            rank.row["state"] = "idle"
        rank.pending = [_operation(row) for row in pending[number]]
        outlived_ns = last_seen_ns - (rank.row["seen_ns"] or 0)
        # It was still being killed when the recording closed.
        if over and rank.row["state"] == "unreachable" and outlived_ns < _TOGETHER_NS:
            rank.row["state"] = "dead"
        progress = sum(thread["progress"] for thread in threads[number])
        # A call posts as it begins, so what was read before that lacks its operations.
        began_ns = max((_since_ns(thread) or 0 for thread in threads[number]), default=0)
        current = (row for row in stills[number] if row["progress"] == progress)
        still = next((row for row in current if row["time_ns"] >= began_ns), None)
        rank.still_ns = None if still is None else still["time_ns"]
        alive = [row for row in threads[number] if row["alive"] or rank.row["state"] == "dead"]
        rank.inside = next((row["function"] for row in alive if row["start_ns"] is not None), None)
        waits = {
            thread["tid"]: wait
            for thread in alive
            if (wait := _wait(rank, thread, pending[number], shares.get(number, 1.0)))
            and wait.waited_ns >= settled_ns
        }
        # A job that hung and was then killed is told of as it hung.
        stalled = (rank.row["seen_ns"] or 0) - stall_ns >= hang_after_ns
        rank.died = rank.row["state"] == "dead" and outlived_ns > (
            _TEARDOWN_NS if stalled else _TOGETHER_NS
        )
        if number == crashed and not rank.died:
            rank.died = True
            rank.doubts.append("the only rank outside MPI at the crash, so is taken for its cause")
        _judge(rank, {thread["tid"] for thread in alive}, waits, still)
    _add_doubts_of_record(snapshot, generation, ranks)
    comms = latest_communicators(snapshot).filter(generation=generation).to_dicts()
    channels = named("channels").filter(generation=generation)
    return Evidence(generation, over, ranks, {row["comm"]: row for row in comms}, channels)


def _crashed_rank(
    snapshot: Snapshot, ranks: dict[int, Rank], threads: dict[int, list[Row]]
) -> int | None:
    """The rank that a crash most likely began in, when its launcher ended all at once."""
    if snapshot.info.get("exit_status") not in _CRASH_STATUSES:
        return None
    outside = [
        number
        for number, rank in ranks.items()
        if rank.row["state"] == "dead" and all(_since_ns(row) is None for row in threads[number])
    ]
    return outside[0] if len(outside) == 1 else None


def _operation(row: Row) -> Operation:
    return Operation(
        row["rank"],
        row["function"] or "",
        site_of(row),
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


def _wait(rank: Rank, thread: Row, pending: list[Row], cpu_share: float) -> Wait | None:
    function = thread["function"] or ""
    seen_ns = rank.row["seen_ns"]
    polling = bool(_POLLS.fullmatch(function))
    since_ns = _since_ns(thread)
    if since_ns is None or (polling and not only_polls(rank.row, thread, rank.samples, cpu_share)):
        return None
    if polling:
        rows = [row for row in pending if (row["polled_ns"] or -1) >= since_ns]
    else:
        rows = [row for row in pending if row["waiter"] == thread["thread"]]
    operations = [_operation(row) for row in rows]
    completes = function.startswith(("MPI_Wait", "MPI_Test"))
    if thread["op"] and not completes and all(each.op != thread["op"] for each in operations):
        operations.append(_operation(thread))
    if not polling and re.fullmatch(r"MPI_(I(?!ntercomm_).*|Start.*|.*_init)", function):
        # It only posts, so whatever keeps it is not another rank.
        operations = []
    any_of = function in _ANY_OF or (polling and function != "MPI_Testall")
    return Wait(
        thread["rank"],
        function,
        site_of(thread),
        thread["comm"],
        since_ns,
        seen_ns - since_ns,
        polling,
        any_of,
        tuple(operations),
    )


def _judge(rank: Rank, callers: set[int], waits: dict[int, Wait], still: Row | None) -> None:
    """Set a rank's state, and the doubts that its own condition raises."""
    state = rank.row["state"]
    finalizing = rank.inside in ("MPI_Finalize", "MPI_Session_finalize", "MPI_Abort")
    if state in ("unreachable", "starting") and not finalizing:
        return
    if rank.died or state == "finished" or finalizing or (state == "dead" and rank.row["error"]):
        rank.state = State.ENDED
        if rank.inside == "MPI_Session_finalize":
            rank.doubts.append("ending one session, and may go on with another")
    elif state in ("idle", "failed"):
        rank.state = State.IDLE
        rank.doubts.append("idle, so running the matching call there would clear it")
    elif waits and still is not None and not _works_on(rank, callers, waits):
        rank.state = State.WAITING
        rank.waits = list(waits.values())
        if any(wait.polling for wait in rank.waits):
            rank.doubts.append("only polling, so giving up or doing something else would clear it")
        if doubt := _other_threads(rank, callers, waits, still):
            rank.doubts.append(doubt)
    if rank.state is not State.RUNNING and still is None:
        rank.doubts.append("missing from the count of pending messages, one of which may match")


def _works_on(rank: Rank, callers: set[int], waits: dict[int, Wait]) -> bool:
    """Whether a thread of the program is plainly at work while others wait."""
    since_ns = max(wait.since_ns for wait in waits.values())
    others = [
        row
        for row in rank.samples
        if row["tid"] not in waits and not row["parked"] and row["time_ns"] > since_ns
    ]
    if not rank.samples:
        return bool(callers - waits.keys())
    return any(
        row["tid"] in callers or (row["kind"] == "python" and not row["asleep"]) for row in others
    )


def _other_threads(rank: Rank, callers: set[int], waits: dict[int, Wait], still: Row) -> str | None:
    """Why a thread that is not waiting might yet call MPI."""
    if rank.row["thread_level"] in ("single", "funneled", "serialized"):
        return None
    others = [row for row in rank.samples if row["kind"] != "service" and row["tid"] not in waits]
    since_ns = max(wait.since_ns for wait in waits.values())
    if rank.samples and rank.samples[0]["time_ns"] > since_ns:
        if all(row["parked"] for row in others):
            return None
        return "running other threads, and a call from one of them would clear it"
    # The call holds the GIL, or there is no agent. An older sample still holds if the process
    # has gained no thread since.
    known = {row["tid"] for row in rank.samples} | waits.keys()
    alone = all(row["kind"] == "pool" and row["tid"] not in callers for row in others)
    if alone and still["tids"] and known >= set(still["tids"]):
        return None
    return "free to call MPI from threads that mpiscope cannot see, which would clear it"


def _add_doubts_of_record(snapshot: Snapshot, generation: int, ranks: dict[int, Rank]) -> None:
    """Doubts that come from how the ranks were watched."""

    def of(table: str, *conditions: pl.Expr) -> set[int]:
        return set(snapshot.table(table).filter(*conditions, generation=generation)["rank"])

    limited = of("drops", pl.col("name").is_in(["requests", "channels", "threads"]))
    limited |= of("channels", pl.col("unverified"))
    prompt = (pl.col("kind") == "builtin") & pl.col("tool").is_in(["sync_sends", "expose_mpit"])
    tooled = of("stacks", pl.col("position") > 0, pl.col("enabled"), ~prompt)
    in_session = set(
        snapshot.table("sessions")
        .filter(generation=generation)
        .unique(["rank", "session"], keep="last")
        .filter(pl.col("end_ns").is_null(), pl.col("session") > 0)["rank"]
    )
    damaged = snapshot.damage(
        "threads", "pending", "channels", "stills", "samples", "drops", "communicators"
    )
    for number, rank in ranks.items():
        if rank.row["late"]:
            rank.doubts.append("watched since after MPI began, so earlier traffic may still match")
        if number in limited or damaged:
            rank.doubts.append("short of part of its record, where a match may be")
        if number in tooled and any(_may_be_delayed(wait) for wait in rank.waits):
            rank.doubts.append("under a tool, which may only be delaying the call")
        if number in in_session and rank.state is State.ENDED and not rank.died:
            rank.doubts.append("holding a session open, and may go on with that")


def _may_be_delayed(wait: Wait) -> bool:
    """Whether the library might finish the call alone, once it is given it."""
    return any(each.op not in (Op.RECEIVE, Op.PROBE) for each in wait.operations)
