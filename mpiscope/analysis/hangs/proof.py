"""Which ranks provably make no further MPI call. Only a finding about such ranks is certain.

Those are the ranks that have ended, and the largest set of ranks that wait for nobody but each
other and the ended ones. A rank is admitted only if all the conditions here hold. Each is a fact on
record, with the doubt that remains without it.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping

import polars as pl

from mpiscope.analysis.hangs import graph
from mpiscope.analysis.hangs.collectives import Mismatch
from mpiscope.analysis.hangs.dependencies import Dependency, DependencyFinder, Strength
from mpiscope.analysis.hangs.doubts import Doubt
from mpiscope.analysis.hangs.evidence import Evidence, Rank, State, rows_by_rank
from mpiscope.analysis.hangs.threads import Operation, Wait
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

Conditions = Iterator[tuple[bool, Doubt]]
# The waits of one rank, each with what it depends on.
Waits = list[tuple[Wait, list[Dependency]]]

_EVIDENCE = (
    *("threads", "pending", "channels", "stills", "samples", "drops", "communicators"),
    *("stacks", "stack_changes", "sessions"),
)
# At these levels no other thread may call MPI while one is inside it.
_ONE_AT_A_TIME = frozenset({"single", "funneled", "serialized"})
# Built-in tools that add no time of their own to a call.
_PROMPT_TOOLS = ("sync_sends", "expose_mpit")
# Collectives that make an object, and move none of the program's data.
_MOVES_NO_DATA = re.compile(r"MPI_(Comm|Intercomm|Cart|Graph|Dist_graph|Win|File)_.*")
_MOST_SAMPLES = 1_000_000


class Proof:
    """`stuck` are the ranks that seem so, of which `halted` are proven. `waits` are as the `finder`
    gave them."""

    def __init__(
        self,
        snapshot: Snapshot,
        evidence: Evidence,
        finder: DependencyFinder,
        waits: Mapping[int, Waits],
        stuck: frozenset[int],
        mismatches: Collection[Mismatch],
    ) -> None:
        self._snapshot, self._evidence, self._finder = snapshot, evidence, finder
        self._counts, ranks = finder.counts, evidence.ranks
        self._disputed = {each.comm: each.disputed for each in mismatches}
        self._ended = {number for number, rank in ranks.items() if rank.state is State.ENDED}
        self._tools = self._by_rank(snapshot.table("stacks").filter(pl.col("position") > 0))
        self._changes = self._by_rank(snapshot.table("stack_changes"))
        sessions = snapshot.table("sessions").unique(["generation", "rank", "session"], keep="last")
        self._sessions = self._by_rank(sessions.filter(pl.col("end_ns").is_null()))
        limits = pl.col("name").is_in(["requests", "channels", "threads"])
        self._incomplete = {
            *self._by_rank(snapshot.table("drops").filter(limits)),
            *self._by_rank(evidence.channels.filter("unverified")),
            *(ranks if snapshot.damage(*_EVIDENCE) else ()),
        }
        seen = (ranks[number].seen_ns for number in stuck if ranks[number].waits)
        self._all_seen_ns = min(seen, default=0)
        self._unverified = {comm for comm, row in evidence.comms.items() if not row["verified"]}

        self._doubts: dict[int, Doubt] = {}
        self._waits: dict[int, Waits] = {}
        for number, rank in ranks.items():
            required = _required(waits.get(number, []))
            if doubt := _first_doubt(self._of_rank(number, rank, required)):
                self._doubts[number] = doubt
            elif required is waits.get(number):
                self._waits[number] = required
            elif required:
                self._waits[number] = [(wait, own or self._needs(wait)) for wait, own in required]
        suspects = {number: self._waits[number] for number in stuck & self._waits.keys()}
        self.halted = graph.WaitForGraph(suspects, self._ended - self._doubts.keys()).stuck

    def doubts_about(self, ranks: set[int]) -> dict[int, Doubt]:
        """Why these ranks are not all halted: their own doubts, else those that they depend on."""
        if ranks.isdisjoint(self._doubts):
            needs = {
                number: [each for _, own in self._waits[number] for each in own]
                for number in self._waits.keys() - self.halted
            }
            ranks = graph.reach(graph.edges_of(needs), ranks)
        return {number: self._doubts[number] for number in ranks & self._doubts.keys()}

    def _of_rank(self, number: int, rank: Rank, required: Waits) -> Conditions:
        yield not rank.presumed_crashed, Doubt.CRASH
        yield rank.state is not State.IDLE, Doubt.IDLE
        yield rank.state is not State.RUNNING, Doubt.RUNNING
        yield not any(wait.polling for wait in rank.waits), Doubt.POLLING
        # All that it has sent, received and entered is counted.
        yield not rank.row["late"], Doubt.LATE
        yield number not in self._incomplete, Doubt.INCOMPLETE
        if rank.state is State.ENDED:
            yield from self._has_ended(number, rank)
            yield rank.pending_read_ns is not None, Doubt.UNCOUNTED
            return
        yield from self._has_no_other_thread(number, rank)
        # Ranks are read at different moments. They were all blocked at once only if each one's
        # pending operations were read before the earliest of their last sightings.
        yield (rank.pending_read_ns or 0) < self._all_seen_ns, Doubt.SEEN_ONCE
        for wait, own in required:
            yield from self._is_as_recorded(wait)
            if not own:
                yield from self._is_blocked_anyway(wait)

    def _has_ended(self, number: int, rank: Rank) -> Conditions:
        if rank.died or rank.inside is None:
            return
        yield rank.inside != "MPI_Session_finalize", Doubt.NEXT_SESSION
        if rank.inside == "MPI_Finalize":
            yield number not in self._sessions, Doubt.OPEN_SESSION
            yield rank.past_callbacks, Doubt.CALLBACK
        else:
            yield not self._tools_around(number, {rank.inside}), Doubt.TOOL

    def _has_no_other_thread(self, number: int, rank: Rank) -> Conditions:
        """No thread but the waiting ones can call MPI."""
        rows = (rank.row, *self._sessions.get(number, ()))
        if _ONE_AT_A_TIME.issuperset([row["thread_level"] for row in rows]):
            return
        waiting = {wait.tid for wait in rank.waits}
        others = [
            row
            for row in rank.samples
            if row["tid"] not in waiting
            if row["kind"] != "service" or row["tid"] in rank.mpi_tids
        ]
        if rank.samples and rank.samples[0]["time_ns"] > max(wait.since_ns for wait in rank.waits):
            yield all(row["parked"] for row in others), Doubt.THREADS
            return
        # The call holds the GIL, or there is no agent. An older sample still holds if the process
        # has gained no thread since.
        known = {row["tid"] for row in rank.samples} | waiting
        alone = all(row["kind"] == "pool" and row["tid"] not in rank.mpi_tids for row in others)
        unchanged = rank.all_tids is not None and known.issuperset(rank.all_tids)
        yield alone and unchanged, Doubt.UNSEEN_THREADS

    def _is_as_recorded(self, wait: Wait) -> Conditions:
        """The call waits for its recorded operations, with the meaning that MPI gives them."""
        yield bool(wait.operations), Doubt.INFERRED
        if self._unverified:
            on = {each.comm for each in wait.operations}
            yield self._unverified.isdisjoint(on), Doubt.UNVERIFIED
        if changes := self._changes.get(wait.rank):
            # A call stays with the tools that it began with.
            left = (row for row in changes if row["change"] in ("removed", "switched off"))
            yield all(row["time_ns"] < wait.since_ns for row in left), Doubt.TOOL
        if wait.rank in self._tools:
            # These two kinds may skip a call or change its arguments. The others keep its meaning.
            tools = self._tools_around(wait.rank, _functions_of(wait))
            yield all(row["kind"] in ("builtin", "pmpi") for row in tools), Doubt.TOOL

    def _is_blocked_anyway(self, wait: Wait) -> Conditions:
        """MPI would let the call return. That it has not shows that the library waits for one of
        the ranks in its `_needs`, provided that nothing else can be keeping it."""
        found = [self._finder.dependency(each) for each in wait.operations]
        for operation, dependency in zip(wait.operations, found, strict=True):
            yield from self._cannot_be_slow(operation, dependency)
        yield any(found) or any(map(self._is_disputed, wait.operations)), Doubt.MATCHED
        tools = self._tools_around(wait.rank, {wait.function})
        prompt = (row["kind"] == "builtin" and row["tool"] in _PROMPT_TOOLS for row in tools)
        yield all(prompt), Doubt.TOOL
        yield wait.rank in self._ran_while_waiting, Doubt.STOPPED

    def _cannot_be_slow(self, each: Operation, dependency: Dependency | None) -> Conditions:
        """The operation has no data on the move."""
        if self._is_disputed(each):
            return
        if dependency is None:
            yield each.op == Op.SEND and self._counts.is_delivered(each), Doubt.MATCHED
            return
        yield dependency.strength is not Strength.PROGRESS, Doubt.MATCHED
        yield dependency.operation is not None, Doubt.INFERRED
        yield dependency.strength is not Strength.INFERRED, Doubt.INFERRED
        assert each.comm is not None
        if dependency.strength is Strength.UNDECIDED:
            lost = not self._counts.lost_on(each.comm).isdisjoint(dependency.ranks)
            yield False, Doubt.FREED if lost else Doubt.UNDECIDED
        if each.op == Op.COLLECTIVE and dependency.strength is Strength.POSSIBLE:
            alone = len(dependency.ranks) == len(self._counts.members(each.comm)) - 1
            # The members can never complete it, so their transfers are not waited out.
            broken = each.comm in self._disputed or not self._ended.isdisjoint(dependency.ranks)
            moves_no_data = _MOVES_NO_DATA.fullmatch(each.function) is not None
            yield alone or broken or moves_no_data, Doubt.PARTIAL_COLLECTIVE

    def _needs(self, wait: Wait) -> list[Dependency]:
        """The ranks that could end a call for which nothing is required."""
        # Whoever takes what the rank has sent frees a buffer, which the call may be waiting for.
        sets = self._counts.behind(wait.rank)
        for each in wait.operations:
            assert each.comm is not None
            collective = each.op == Op.COLLECTIVE
            sets.append(
                self._counts.members(each.comm) if collective else self._counts.partners(each)
            )
        return [Dependency(None, ranks, Strength.POSSIBLE) for ranks in sets]

    def _is_disputed(self, each: Operation) -> bool:
        disputed = () if each.comm is None else self._disputed.get(each.comm, ())
        return each.op == Op.COLLECTIVE and each.ordinal in disputed

    def _tools_around(self, number: int, functions: set[str]) -> list[Row]:
        """The tools that wrap any of these functions on a rank."""
        return [
            row
            for row in self._tools.get(number, ())
            if row["enabled"] and (row["functions"] is None or functions & set(row["functions"]))
        ]

    @functools.cached_property
    def _ran_while_waiting(self) -> set[int]:
        """The ranks that have twice been seen to gain CPU time since their last call began.

        Once is not enough: a process that has just been continued may be about to return.
        """
        ranks = self._evidence.ranks
        began = {n: max(w.since_ns for w in rank.waits) for n, rank in ranks.items() if rank.waits}
        span = min(began.values()), max(ranks[number].seen_ns for number in began)
        since_ns = pl.col("rank").replace_strict(began, default=None, return_dtype=pl.Int64)
        return set(
            self._snapshot.summary_within("activity", span, _MOST_SAMPLES)
            .filter(pl.col("time_ns") >= since_ns, generation=self._evidence.generation)
            .group_by("rank")
            .agg(pl.col("cpu_ns").drop_nulls().n_unique())
            .filter(pl.col("cpu_ns") >= 3)["rank"]
        )

    def _by_rank(self, table: pl.DataFrame) -> dict[int, list[Row]]:
        return rows_by_rank(table, self._evidence.generation)


def _required(waits: Waits) -> Waits:
    """Each with only what the standard does not let its call return without, if there is any. It is
    the same list if that is all that they depend on."""
    found = waits
    for at, (wait, own) in enumerate(waits):
        required = [each for each in own if each.strength is Strength.REQUIRED]
        if wait.any_of and len(required) < len(wait.operations):
            required = []
        if not required or required != own:
            found = [*found[:at], (wait, required), *found[at + 1 :]]
    return found


def _first_doubt(conditions: Conditions) -> Doubt | None:
    for holds, doubt in conditions:
        if not holds:
            return doubt
    return None


def _functions_of(wait: Wait) -> set[str]:
    """The call, and those that posted its operations or set them up."""
    functions = {wait.function, *(each.function for each in wait.operations)}
    if any(each.has(Flag.PERSISTENT) for each in wait.operations):
        functions |= {f"MPI_{name}_init" for name in ("Recv", "Send", "Ssend", "Rsend")}
    return functions
