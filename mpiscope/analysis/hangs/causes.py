"""From the wait-for graph to findings, the most specific cause first."""

import contextlib
import gc
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import networkx as nx

from mpiscope.analysis.finding import Finding
from mpiscope.analysis.hangs import collectives, graph
from mpiscope.analysis.hangs.collectives import Mismatch
from mpiscope.analysis.hangs.dependencies import Grip, Need, Traffic
from mpiscope.analysis.hangs.evidence import Evidence, Operation, State, gather, may_hang
from mpiscope.analysis.hangs.explanation import Account, Teller
from mpiscope.recording import Row
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot

# The kinds of hang, the most specific first.
HANGS = ("collective_mismatch", "unmatched_message", "missing_rank", "deadlock", "straggler")
_DEFAULT_PATIENCE_S = 3.0
_MANY_RANKS = 256
_REUSED_NS = 10_000_000_000

# The banner and the Diagnosis view both ask.
_verdicts: "WeakKeyDictionary[Reader, _Verdict]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Hang:
    """A finding, with its part of the graph."""

    finding: Finding
    generation: int
    # For each rank that is held up, what it needs.
    dependencies: dict[int, list[Need]]
    evidence: Evidence


def hang_after_ns(snapshot: Snapshot) -> int:
    """How long a rank must have waited for that to be a hang."""
    return int(snapshot.info.get("hang_after_s", _DEFAULT_PATIENCE_S) * 1e9)


def find_hangs(snapshot: Snapshot) -> list[Hang]:
    """Why ranks of the newest generation have waited for longer than the run's patience."""
    if not may_hang(snapshot, hang_after_ns(snapshot)):
        return []
    verdict = _verdicts.get(snapshot.reader)
    if verdict is None or not verdict.holds_for(snapshot):
        with _without_collections():
            hangs = list(_Inquiry(snapshot, hang_after_ns(snapshot)).hangs())
        hangs.sort(key=lambda hang: (HANGS.index(hang.finding.kind), hang.finding.ranks))
        verdict = _Verdict(hangs, snapshot.version, snapshot.now_ns, _standing(snapshot))
        _verdicts[snapshot.reader] = verdict
    return verdict.hangs


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """An inquiry makes dozens of objects for each rank and keeps them all, so looking for garbage
    among them, which takes a quarter of its time, finds none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _standing(snapshot: Snapshot) -> tuple[object, ...]:
    """Whatever changes when a rank moves or ends."""
    threads = snapshot.table("threads").select("generation", "rank", "progress", "start_ns")
    return snapshot.live, snapshot.table("ranks")["state"].to_list(), threads.rows()


@dataclass(frozen=True)
class _Verdict:
    hangs: list[Hang]
    version: int
    now_ns: int
    standing: tuple[object, ...]

    def holds_for(self, snapshot: Snapshot) -> bool:
        """An inquiry into thousands of ranks takes longer than a refresh may, so a certain result
        serves for a while if nothing has moved. Only the time that it says they waited ages."""
        if snapshot.version == self.version:
            return True
        return (
            0 <= snapshot.now_ns - self.now_ns < _REUSED_NS
            and sum(len(hang.finding.ranks) for hang in self.hangs) > _MANY_RANKS
            and all(hang.finding.certain for hang in self.hangs)
            and _standing(snapshot) == self.standing
        )


class _Inquiry:
    def __init__(self, snapshot: Snapshot, hang_after_ns: int) -> None:
        self._hang_after_ns = hang_after_ns
        self._evidence = gather(snapshot, hang_after_ns)
        self._ranks = self._evidence.ranks
        self._traffic = Traffic(self._evidence)
        self._teller = Teller(self._evidence)
        self._needs = {
            number: [(wait, self._traffic.needs(wait)) for wait in rank.waits]
            for number, rank in self._ranks.items()
            if rank.state is State.WAITING
        }
        stopped = [n for n, rank in self._ranks.items() if rank.state in (State.IDLE, State.ENDED)]
        self._graph = graph.Graph(self._needs, stopped)
        self._mismatches = self._find_mismatches(snapshot)
        if self._mismatches:
            self._graph = graph.Graph(self._needs, stopped)
        self._unmet = self._graph.unmet()
        self._links = graph.link(self._unmet)
        self._doubts = self._collect_doubts()
        self._surely_stuck = self._graph.settle(self._graph.stuck - self._doubts.keys())

    def hangs(self) -> Iterator[Hang]:
        for mismatch, held in self._mismatches:
            if self._lasted(held):
                account = self._teller.mismatch(mismatch, held)
                yield self._stuck(
                    "collective_mismatch",
                    account,
                    held,
                    mismatch.odd_ones,
                    witnesses=mismatch.ranks,
                )
        yield from self._missing_ranks()
        for cycle in self._graph.cycles(self._links):
            if all(self._lasted([rank]) for rank in cycle):
                yield self._unmatched(cycle, cycle) or self._stuck(
                    "deadlock", self._teller.deadlock(cycle, self._unmet), cycle, cycle
                )
        yield from self._stragglers()

    def _lasted(self, ranks: Iterable[int]) -> bool:
        waits = (wait for rank in ranks for wait in self._ranks[rank].waits)
        return any(wait.waited_ns >= self._hang_after_ns for wait in waits)

    def _find_mismatches(self, snapshot: Snapshot) -> list[tuple[Mismatch, set[int]]]:
        """Find ranks that disagree, and give those that wait because of it a hopeless need."""
        waiting = [
            (wait, needs, each)
            for waits in self._needs.values()
            for wait, needs in waits
            for each in wait.operations
            if collectives.is_counted(each) and each.comm in self._evidence.comms
        ]
        # A collective that merely lacks a busy rank is not worth reading the stream for.
        comms = {
            each.comm for each in collectives.mismatches(collectives.under_way(self._evidence))
        }
        comms |= {
            each.comm
            for wait, needs, each in waiting
            if each.comm is not None and (wait.rank in self._graph.stuck or not needs)
        }
        if not comms:
            return []
        found = []
        for mismatch in collectives.mismatches(
            collectives.history(snapshot, self._evidence, comms)
        ):
            held = set()
            for wait, needs, each in waiting:
                if each.comm == mismatch.comm and (each.ordinal or 0) >= mismatch.ordinal:
                    others = [need for need in needs if need.operation != each]
                    if wait.any_of and len(others) < len(wait.operations) - 1:
                        continue
                    needs[:] = [*others, Need(each, frozenset(), Grip.FIRM)]
                    held.add(wait.rank)
            found.append((mismatch, held))
        return found

    def _collect_doubts(self) -> dict[int, list[str]]:
        """For each rank, why it might move after all."""
        doubts = {number: list(rank.doubts) for number, rank in self._ranks.items()}
        # Two looks agree if there was a moment after each rank's first and before each one's last.
        watched = [self._ranks[number] for number in self._unmet]
        last_look_ns = min((rank.row["seen_ns"] for rank in watched), default=0)
        for number, rank in self._ranks.items():
            if rank.state is State.RUNNING:
                doubts[number].append("still running, and its next call may clear it")
            elif number in self._unmet and (rank.still_ns or 0) >= last_look_ns:
                doubts[number].append("yet to be seen waiting twice, and may just be slow")
            needs = self._unmet.get(number, ())
            comms = {need.operation.comm for need in needs if need.operation}
            if not all(
                self._evidence.comms[comm]["verified"] for comm in comms if comm is not None
            ):
                doubts[number].append("on a communicator that could not be identified on all ranks")
            if needs and all(need.grip is Grip.GUESSED for need in needs):
                doubts[number].append("in a call whose partners are inferred, and it may be slow")
            if needs and all(need.grip is Grip.UNATTENDED for need in needs):
                doubts[number].append("in a matched transfer, which may just be slow")
        return {number: reasons for number, reasons in doubts.items() if reasons}

    def _missing_ranks(self) -> Iterator[Hang]:
        stopped = self._graph.stopped
        narrowed = {need.ranks for needs in self._unmet.values() for need in needs}
        gone = {ranks: ranks & stopped for ranks in narrowed}
        direct = {
            rank: lacking
            for rank, needs in self._unmet.items()
            if (lacking := [_narrow(need, gone[need.ranks]) for need in needs if gone[need.ranks]])
        }
        for part in nx.weakly_connected_components(graph.link(direct)):
            ranks = {node for node in part if isinstance(node, int)}
            waiters, culprits = ranks - stopped, ranks & stopped
            died = any(self._ranks[rank].died for rank in culprits)
            if not (died or self._lasted(graph.reach(self._links, waiters, backwards=True))):
                continue
            # An exception or a death says more than a message that is waiting for its turn.
            plain = not died and not any(self._ranks[rank].row["error"] for rank in culprits)
            account = self._teller.missing(waiters, culprits, direct)
            yield (plain and self._unmatched(waiters, culprits)) or self._stuck(
                "missing_rank", account, waiters, culprits
            )

    def _unmatched(self, waiters: Collection[int], senders: Collection[int]) -> Hang | None:
        """The hang, if a receive waits for a sender whose message lies under another name."""
        pairs: list[tuple[Operation, Row]] = [
            (need.operation, stray)
            for rank in sorted(waiters)
            for need in self._unmet[rank]
            if need.operation and need.operation.op in (Op.RECEIVE, Op.PROBE)
            if need.grip is Grip.FIRM
            for stray in self._traffic.strays(need.operation)[:1]
            if stray["rank"] in senders
        ]
        if not pairs:
            return None
        culprits = {rank for receive, stray in pairs for rank in (receive.rank, stray["rank"])}
        return self._stuck("unmatched_message", self._teller.unmatched(pairs), waiters, culprits)

    def _stuck(
        self,
        kind: str,
        account: Account,
        waiters: Collection[int],
        culprits: Collection[int],
        witnesses: Collection[int] = (),
    ) -> Hang:
        held = graph.reach(self._links, waiters, backwards=True) | set(waiters)
        involved = graph.reach(self._links, waiters) | {*waiters, *culprits, *witnesses}
        doubts = {rank: self._doubts[rank] for rank in involved if rank in self._doubts}
        certain = not doubts and self._surely_stuck >= set(waiters)
        message = self._teller.conclude(account, held - set(waiters), certain, doubts)
        needs = {rank: self._unmet.get(rank, []) for rank in held}
        return self._hang(kind, certain, waiters, culprits, account, message, needs)

    def _stragglers(self) -> Iterator[Hang]:
        """Ranks at work for which others have long waited."""
        waiting = {
            rank: graph.blamed(self._graph.all_needs(rank))
            for rank in self._needs.keys() - self._graph.stuck
        }
        # Of those that a wait could be ended by, only ranks that can still move count.
        narrowed = {need.ranks for needs in waiting.values() for need in needs}
        able = {ranks: ranks - self._graph.stuck for ranks in narrowed}
        waiting = {
            rank: [_narrow(need, able[need.ranks]) for need in needs]
            for rank, needs in waiting.items()
        }
        links = graph.link(waiting)
        for part in nx.weakly_connected_components(links):
            ranks = {node for node in part if isinstance(node, int)}
            late = [rank for rank in ranks if waiting.get(rank) and self._lasted([rank])]
            culprits = {
                rank
                for rank in graph.reach(links, late)
                if rank in self._ranks
                and not waiting.get(rank)
                and self._ranks[rank].row["state"] != "unreachable"
            }
            if culprits:
                held = graph.reach(links, culprits, backwards=True) - culprits
                account = self._teller.straggler(held, culprits)
                needs = {rank: waiting[rank] for rank in held}
                yield self._hang("straggler", False, held, culprits, account, account.text, needs)

    def _hang(
        self,
        kind: str,
        certain: bool,
        waiters: Collection[int],
        culprits: Collection[int],
        account: Account,
        message: str,
        needs: dict[int, list[Need]],
    ) -> Hang:
        began_ns = min(wait.since_ns for rank in waiters for wait in self._ranks[rank].waits)
        sites = tuple(dict.fromkeys(site for site in account.sites if site))
        finding = Finding(
            kind, certain, tuple(sorted(needs)), tuple(sorted(culprits)), sites, began_ns, message
        )
        return Hang(finding, self._evidence.generation, needs, self._evidence)


def _narrow(need: Need, ranks: frozenset[int]) -> Need:
    return Need(need.operation, ranks, need.grip, need.every)
