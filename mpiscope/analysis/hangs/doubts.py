"""Why a rank that seems stuck might move after all, which makes a finding only a suspicion.

Each reason completes "rank 2 is ...", and says what would clear the hang.
"""

from collections.abc import Iterator

import polars as pl

from mpiscope.analysis.hangs.dependencies import Dependency, Strength
from mpiscope.analysis.hangs.evidence import Evidence, Rank, State
from mpiscope.analysis.hangs.graph import Dependencies
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot

_EVIDENCE = ("threads", "pending", "channels", "stills", "samples", "drops", "communicators")


def find_doubts(snapshot: Snapshot, evidence: Evidence, unmet: Dependencies) -> dict[int, str]:
    """The first reason for each rank that has one. `unmet` says what blocks the stuck ranks."""

    def ranks_in(table: pl.DataFrame, *conditions: pl.Expr) -> set[int]:
        return set(table.filter(*conditions, generation=evidence.generation)["rank"])

    limits = pl.col("name").is_in(["requests", "channels", "threads"])
    past_limit = ranks_in(snapshot.table("drops"), limits)
    past_limit |= ranks_in(snapshot.table("channels"), pl.col("unverified"))
    prompt = (pl.col("kind") == "builtin") & pl.col("tool").is_in(["sync_sends", "expose_mpit"])
    tooled = ranks_in(snapshot.table("stacks"), pl.col("position") > 0, pl.col("enabled"), ~prompt)
    sessions = snapshot.table("sessions").unique(["generation", "rank", "session"], keep="last")
    in_session = ranks_in(sessions, pl.col("end_ns").is_null(), pl.col("session") > 0)
    damaged = snapshot.damage(*_EVIDENCE)
    # Ranks are read at different moments. They were all blocked at once only if each one's pending
    # operations were read before the earliest of their last sightings.
    all_seen_ns = min((evidence.ranks[number].row["seen_ns"] for number in unmet), default=0)

    def reasons(number: int, rank: Rank) -> Iterator[str]:
        yield from _from_state(rank)
        if rank.row["late"]:
            yield "watched since after MPI began, so earlier traffic may still match"
        if number in past_limit or damaged:
            yield "short of part of its record, where a match may be"
        # A tool can hold back a send or a collective that the library would finish alone.
        operations = (each for wait in rank.waits for each in wait.operations)
        if number in tooled and any(each.op not in (Op.RECEIVE, Op.PROBE) for each in operations):
            yield "under a tool, which may only be delaying the call"
        if number in in_session and rank.state is State.ENDED and not rank.died:
            yield "holding a session open, and may go on with that"
        if rank.state is State.RUNNING:
            yield "still running, and its next call may clear it"
        if number in unmet and (rank.pending_read_ns or 0) >= all_seen_ns:
            yield "yet to be seen waiting twice, and may just be slow"
        yield from _from_dependencies(evidence, unmet.get(number, []))

    firsts = ((n, next(reasons(n, rank), None)) for n, rank in evidence.ranks.items())
    return {number: reason for number, reason in firsts if reason}


def _from_state(rank: Rank) -> Iterator[str]:
    if rank.presumed_crashed:
        yield "the only rank outside MPI at the crash, so is taken for its cause"
    if rank.state is State.ENDED and rank.inside == "MPI_Session_finalize":
        yield "ending one session, and may go on with another"
    if rank.state is State.IDLE:
        yield "idle, so running the matching call there would clear it"
    if any(wait.polling for wait in rank.waits):
        yield "only polling, so giving up or doing something else would clear it"
    if rank.waits and rank.row["thread_level"] not in ("single", "funneled", "serialized"):
        yield from _from_other_threads(rank)
    if rank.state is not State.RUNNING and rank.pending_read_ns is None:
        yield "missing from the count of pending messages, one of which may match"


def _from_other_threads(rank: Rank) -> Iterator[str]:
    """Why a thread that is not waiting might yet call MPI."""
    waiting = {wait.tid for wait in rank.waits}
    others = [row for row in rank.samples if row["kind"] != "service" and row["tid"] not in waiting]
    if rank.samples and rank.samples[0]["time_ns"] > max(wait.since_ns for wait in rank.waits):
        if not all(row["parked"] for row in others):
            yield "running other threads, and a call from one of them would clear it"
        return
    # The call holds the GIL, or there is no agent. An older sample still holds if the process
    # has gained no thread since.
    known = {row["tid"] for row in rank.samples} | waiting
    alone = all(row["kind"] == "pool" and row["tid"] not in rank.mpi_tids for row in others)
    if not (alone and rank.all_tids and known.issuperset(rank.all_tids)):
        yield "free to call MPI from threads that mpiscope cannot see, which would clear it"


def _from_dependencies(evidence: Evidence, unmet: list[Dependency]) -> Iterator[str]:
    comms = {each.operation.comm for each in unmet if each.operation}
    if not all(evidence.comms[comm]["verified"] for comm in comms if comm is not None):
        yield "on a communicator that could not be identified on all ranks"
    strengths = {each.strength for each in unmet}
    if strengths == {Strength.INFERRED}:
        yield "in a call whose partners are inferred, and it may be slow"
    if strengths == {Strength.PROGRESS}:
        yield "in a matched transfer, which may just be slow"
