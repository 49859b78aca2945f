"""What each rank of the newest generation is doing, as far as a snapshot shows."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any

import polars as pl

from mpiscope.analysis.callers import call_sites
from mpiscope.analysis.hangs.deaths import TOGETHER_NS, crashed_rank, with_ends
from mpiscope.analysis.hangs.polling import cpu_shares, only_polls
from mpiscope.analysis.hangs.threads import (
    Operation,
    Sites,
    Wait,
    are_waiting,
    operations_of,
    split,
    waits_of,
    with_since,
)
from mpiscope.analysis.query.names import latest_communicators, with_function_name, with_site
from mpiscope.analysis.query.operations import flagged
from mpiscope.analysis.query.paths import Frame, frames_of
from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag
from mpiscope.recording.snapshot import Snapshot

# A shorter call is not taken for waiting, unless the run's threshold for hangs is lower still.
_SHORTEST_WAIT_NS = 500_000_000
# A sample older than this is not the present: the agent gets no GIL, or no CPU time.
FRESH_NS = 2_500_000_000
_MOST_SAMPLE_ROWS = 200_000

# What the rules and the views read of a rank's row.
_COLUMNS = (
    *("generation", "state", "function", "site", "late", "thread_level"),
    *("agent", "error", "error_file", "error_line", "traceback"),
)
_WAITED_NS = operator.attrgetter("waited_ns")


class State(Enum):
    # Computing, communicating, starting or out of contact: it may yet do anything.
    RUNNING = auto()
    WAITING = auto()
    # Between cells, or past an exception but not yet at its end.
    IDLE = auto()
    ENDED = auto()


@dataclass(slots=True)
class Rank:
    number: int
    seen_ns: int
    # Part of its row of `ranks`, which it shares with all ranks that are alike in that.
    row: Row
    # The agent's last `samples` of its threads.
    samples: Sequence[Row]
    # Its rows of `thread_stacks`, the busiest thread first.
    stacks: Sequence[Row]
    pending: Sequence[Operation]
    # Empty unless it is WAITING.
    waits: Sequence[Wait]
    # The function of a call in flight, of any length.
    inside: str | None
    # That call is MPI_Finalize, and has run the last callback that could communicate.
    past_callbacks: bool
    # Its death came first, rather than with the end of the whole job. That may only be presumed.
    died: bool
    presumed_crashed: bool
    # When its pending operations and message counts were read. None if it has moved since.
    pending_read_ns: int | None
    # All the threads that it had at that reading, and the living ones that have called MPI.
    all_tids: list[int] | None
    mpi_tids: Collection[int]
    state: State

    @property
    def longest_wait(self) -> Wait:
        return max(self.waits, key=_WAITED_NS)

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
    # The table `channels`, with the names of its functions.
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
    least = 0 if (ranks["state"] == "dead").any() else hang_after_ns
    seen_ns: Any = ranks["seen_ns"].max()
    # Every refresh asks, and this answers nearly all of them without a query.
    if seen_ns is None or all(each is None or seen_ns - each < least for each in since):
        return False
    ranks = ranks.filter(generation=newest_generation(snapshot))
    threads = threads.join(ranks.select(*RANK, "seen_ns"), on=RANK)
    waited = pl.col("seen_ns") - pl.min_horizontal("start_ns", "polling_since_ns")
    least = 0 if (ranks["state"] == "dead").any() else hang_after_ns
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
        return with_function_name(snapshot, snapshot.table(table).filter(generation=generation))

    present = (snapshot.table(name) for name in ("ranks", "threads", "pending", "channels"))
    sites = call_sites(snapshot, (number for rows in present for number in rows["site"].unique()))
    described = named("ranks").select("rank", "seen_ns", *_COLUMNS)
    described = described.unique("rank", keep="first", maintain_order=True)
    states = set(described["state"].unique())
    over = not snapshot.live or ("dead" in states and states <= {"dead", "finished", "failed"})
    threads = with_since(named("threads"))
    crashed = crashed_rank(snapshot, described, threads) if over else None
    described = with_ends(snapshot, described, threads, over, hang_after_ns, crashed)
    stills = snapshot.table("stills").filter(generation=generation)
    described = _with_readings(described, stills, threads).with_row_index("owner")

    owners = described.select("rank", "owner", "state", "seen_ns", "agent")
    alive = threads.join(owners, on="rank", maintain_order="left")
    alive = alive.filter(pl.col("alive") | (pl.col("state") == "dead"))
    pending = named("pending").sort("request", maintain_order=True)
    pending = pending.join(owners.select("rank", "owner"), on="rank", maintain_order="left")
    samples = rows_by_rank(snapshot.table("samples"), generation)
    stacks = rows_by_rank(_last_stacks(snapshot), generation)
    shortest_ns = min(_SHORTEST_WAIT_NS, hang_after_ns) if crashed is None else 0
    waiting = _without_work(snapshot, are_waiting(alive, shortest_ns), samples)
    posted = operations_of(pending, sites)
    described = _with_call(described, alive)

    numbers, count = described["rank"].to_list(), described.height
    given: dict[str, Iterable[Any]] = {
        "number": numbers,
        "row": _shared_rows(described.select(_COLUMNS)),
        "samples": map(samples.get, numbers, itertools.repeat(())),
        "stacks": map(stacks.get, numbers, itertools.repeat(())),
        "pending": split(posted, pending["owner"], count),
        "waits": split(waits_of(waiting, pending, posted, sites), waiting["owner"], count),
        "mpi_tids": split(alive["tid"].to_list(), alive["owner"], count),
        "state": itertools.repeat(State.RUNNING),
    }
    # Each other field has a column.
    names = (field.name for field in fields(Rank))
    columns = (given[name] if name in given else described[name].to_list() for name in names)
    ranks = dict(zip(numbers, map(Rank, *columns), strict=True))
    for rank in ranks.values():
        rank.state = _state(rank)
        if rank.state is not State.WAITING:
            rank.waits = ()
    comms = latest_communicators(snapshot).filter(generation=generation).to_dicts()
    frames = functools.cache(functools.partial(frames_of, snapshot))
    by_number = {row["comm"]: row for row in comms}
    return Evidence(generation, over, ranks, by_number, named("channels"), sites, frames)


def _shared_rows(table: pl.DataFrame) -> Iterator[Row]:
    """A dictionary for each row, which is the same one for equal rows."""
    numbered = table.with_row_index("first")
    firsts = numbered.select(pl.min("first").over(table.columns))["first"]
    distinct = firsts.unique()
    rows = dict(zip(distinct, table[distinct].to_dicts(), strict=True))
    return map(rows.__getitem__, firsts.to_list())


def _without_work(
    snapshot: Snapshot, waiting: pl.DataFrame, samples: dict[int, list[Row]]
) -> pl.DataFrame:
    """Leaves out the threads that work between their polls."""
    if not (polling := waiting["polling"]).any():
        return waiting
    shares = cpu_shares(snapshot, waiting["generation"][0])
    idle = [
        only_polls(row, samples.get(row["rank"], ()), shares.get(row["rank"], 1.0))
        for row in with_site(snapshot, waiting.filter(polling)).iter_rows(named=True)
    ]
    return waiting.filter((~polling).scatter(polling.arg_true(), idle))


def _with_call(ranks: pl.DataFrame, threads: pl.DataFrame) -> pl.DataFrame:
    """Adds `inside` and `past_callbacks`, of the first of a rank's threads that is in a call."""
    calls = threads.lazy().drop_nulls("start_ns").unique("rank", keep="first")
    calls = calls.select("rank", inside="function", past_callbacks=flagged(Flag.PAST_CALLBACKS))
    joined = ranks.lazy().join(calls, on="rank", how="left", maintain_order="left")
    joined = joined.with_columns(pl.col("past_callbacks").fill_null(False))
    return joined.collect(engine="in-memory")


def _last_stacks(snapshot: Snapshot) -> pl.DataFrame:
    """Where each thread is now, or was last sampled before its rank was killed."""
    ranks, stacks = snapshot.table("ranks"), snapshot.table("thread_stacks")
    # An engine is not sampled between cells, so it still has the stack of its last one.
    working = ranks.filter(pl.col("state").is_in(["computing", "in_mpi"]))
    stacks = stacks.join(working, on=RANK, how="semi")
    killed = ranks.filter(pl.col("error").is_null(), state="dead").select(*RANK, "seen_ns")
    if killed.height:
        first_ns, last_ns = killed.select(least=pl.min("seen_ns"), most=pl.max("seen_ns")).row(0)
        span = (first_ns or 0) - TOGETHER_NS, last_ns or 0
        last = (
            snapshot.summary_within("stack_samples", span, _MOST_SAMPLE_ROWS)
            .join(killed, on=RANK)
            .filter(pl.col("end_ns") > pl.col("seen_ns") - TOGETHER_NS)
            .sort("end_ns")
            .unique([*RANK, "tid"], keep="last")
        )
        stacks = pl.concat([stacks, last], how="diagonal")
    return stacks.sort(pl.col("state") == "sleeping", ~pl.col("main"), "tid")


def _with_readings(
    ranks: pl.DataFrame, stills: pl.DataFrame, threads: pl.DataFrame
) -> pl.DataFrame:
    """Adds `pending_read_ns` and `all_tids`, where the last reading still holds."""
    now = (
        threads.lazy()
        .group_by("rank")
        .agg(made=pl.sum("progress"), began_ns=pl.col("since_ns").fill_null(0).max())
    )
    current = (
        stills.lazy()
        .join(now, on="rank", how="left", maintain_order="left")
        .filter(pl.col("progress") == pl.col("made").fill_null(0))
        # A call posts as it begins, so what was read before that lacks its operations.
        .filter(pl.col("time_ns") >= pl.col("began_ns").fill_null(0))
        .unique("rank", keep="first")
        .select("rank", pending_read_ns="time_ns", all_tids="tids")
    )
    joined = ranks.lazy().join(current, on="rank", how="left", maintain_order="left")
    return joined.collect(engine="in-memory")


def _state(rank: Rank) -> State:
    state = rank.row["state"]
    if rank.inside in ("MPI_Finalize", "MPI_Session_finalize", "MPI_Abort"):
        return State.ENDED
    if state in ("unreachable", "starting"):
        return State.RUNNING
    if rank.died or state == "finished" or (state == "dead" and rank.row["error"]):
        return State.ENDED
    if state in ("idle", "failed"):
        return State.IDLE
    if rank.waits and rank.pending_read_ns is not None and not _has_working_thread(rank):
        return State.WAITING
    return State.RUNNING


def _has_working_thread(rank: Rank) -> bool:
    """Whether a thread of the program is plainly at work while others wait."""
    waiting = {wait.tid for wait in rank.waits}
    # With no sample, or until the next one comes, only the threads that have called MPI are known.
    if not rank.samples:
        return not waiting.issuperset(rank.mpi_tids)
    since_ns = max(wait.since_ns for wait in rank.waits)
    if rank.seen_ns - FRESH_NS < rank.samples[0]["time_ns"] <= since_ns:
        return not waiting.issuperset(rank.mpi_tids)
    return any(
        row["tid"] in rank.mpi_tids or (row["kind"] == "python" and not row["asleep"])
        for row in rank.samples
        if row["tid"] not in waiting and not row["parked"] and row["time_ns"] > since_ns
    )
