"""A hang in plain words, with ranks and lines."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from mpiscope._wording import bytes_text, capitalized, listing, place_text, ranks_text
from mpiscope.analysis.finding import Site, call_text, site_of
from mpiscope.analysis.hangs.collectives import Camp, Mismatch
from mpiscope.analysis.hangs.dependencies import Grip, Need
from mpiscope.analysis.hangs.evidence import Evidence, Operation, Rank, State, Wait
from mpiscope.recording import Row
from mpiscope.recording.schema import Flag, Op

_MOST_CLAUSES = 4
# A sample older than this is not the present stack: the agent gets no GIL, or no CPU time.
_FRESH_NS = 2_500_000_000


@dataclass(frozen=True)
class Account:
    text: str
    sites: list[Site | None]


def current_samples(rank: Rank) -> list[Row]:
    """The rank's own Python threads, the busiest first, if the agent has seen them lately."""
    fresh = [row for row in rank.samples if rank.row["seen_ns"] - row["time_ns"] < _FRESH_NS]
    ours = [row for row in fresh if row["kind"] == "python" and row["stack"]]
    return sorted(ours, key=lambda row: (row["parked"], row["asleep"], row["tid"]))


class Teller:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._ranks = evidence.ranks

    def deadlock(self, cycle: Collection[int], unmet: Mapping[int, list[Need]]) -> Account:
        def clause(number: int) -> str:
            need = next(need for need in unmet[number] if not need.ranks.isdisjoint(cycle))
            wait = self._wait_with(number, need.operation)
            where = call_text(wait.function, wait.site)
            return f"rank {number} is in {where}, {self._aim(number, need)}"

        ordered = sorted(cycle)
        waited = _seconds(min(self._longest(number).waited_ns for number in ordered))
        whom = "itself" if len(cycle) == 1 else "each other"
        text = f"{capitalized(ranks_text(cycle))} {self._have(cycle)} waited {waited} for {whom}: "
        clauses = [clause(number) for number in ordered[:_MOST_CLAUSES]]
        text += "; ".join(clauses + ["and so on"] * (len(ordered) > _MOST_CLAUSES)) + "."
        needs = [need for number in ordered for need in unmet[number]]
        if all(need.operation and need.operation.op == Op.SEND for need in needs):
            text += (
                " A send may block until its receive is posted, and a large or synchronous one "
                "does: use Sendrecv, or post Irecv first."
            )
        return Account(text, self._sites(ordered))

    def missing(
        self, waiters: Collection[int], culprits: Collection[int], needs: Mapping[int, list[Need]]
    ) -> Account:
        lacking = [need for number in waiters for need in needs[number]]
        if all(need.grip is Grip.UNATTENDED for need in lacking):
            failing = "left the transfer unfinished"
        elif all(not need.operation or need.operation.op == Op.COLLECTIVE for need in lacking):
            failing = "never got there"
        else:
            failing = "never made the matching call"
        file = next((site.file for site in self._sites(waiters) if site), None)
        raised_first = sorted(
            culprits, key=lambda number: (not self._ranks[number].row["error"], number)
        )
        fates = _alike(raised_first, lambda number: self._fate(self._ranks[number], file))
        told = [
            f"{capitalized(ranks_text(ranks))} {failing}: {'each' if ranks[1:] else 'it'} {fate}."
            for fate, ranks in list(fates.items())[:_MOST_CLAUSES]
        ]
        raised = [_raised_at(self._ranks[number].row) for number in raised_first]
        return Account(" ".join([self._waited(waiters), *told]), self._sites(waiters) + raised)

    def mismatch(self, mismatch: Mismatch, held: Collection[int]) -> Account:
        one_function = len({camp.function for camp in mismatch.camps}) == 1
        camps = [
            f"{ranks_text(camp.ranks)} called {call_text(camp.function, camp.site)}"
            + (f" with rank {camp.root} as root" if one_function else "")
            for camp in mismatch.camps[:_MOST_CLAUSES]
        ]
        text = (
            f"{self._waited(held)} The ranks of {self._comm(mismatch.comm)} disagree on "
            f"{'the root of ' if one_function else ''}its collective number {mismatch.ordinal}: "
            f"{listing(camps, 'but')}."
        )
        if mismatch.odd_ones != mismatch.ranks:
            odd = "is the odd one out" if len(mismatch.odd_ones) == 1 else "are the odd ones out"
            text += f" {capitalized(ranks_text(mismatch.odd_ones))} {odd}."
        if mismatch.parted_ordinal is not None:
            parted = listing([_camp_at(camp) for camp in mismatch.parted_camps[:_MOST_CLAUSES]])
            text += (
                f" Their lines had already parted at number {mismatch.parted_ordinal}: {parted}."
            )
        odd_first = [camp.site for camp in reversed(mismatch.camps)]
        return Account(text, odd_first + self._sites(held))

    def unmatched(self, pairs: list[tuple[Operation, Row]]) -> Account:
        receive, stray = pairs[0]
        wait = self._wait_with(receive.rank, receive)
        other_comm = stray["comm"] != receive.comm
        wanted = "any tag" if receive.tag is None else f"tag {receive.tag}"
        sent = f"tag {stray['tag']}"
        if other_comm:
            wanted += f" on {self._comm(receive.comm)}"
            sent += f" on {self._comm(stray['comm'])}"
        source = "any rank" if receive.peer is None else f"rank {receive.peer}"
        posted = (
            ""
            if receive.site == wait.site
            else f", posted by {call_text(receive.function, receive.site)}"
        )
        text = (
            f"Rank {receive.rank} {self._have([receive.rank])} waited {_seconds(wait.waited_ns)} "
            f"in {call_text(wait.function, wait.site)} for a message from {source} with {wanted}"
            f"{posted}. Rank {stray['rank']} sent it one with {sent}, from "
            f"{call_text(stray['function'], site_of(stray))}, which no receive matches."
        )
        if others := {each.rank for each, _ in pairs} - {receive.rank}:
            text += f" The same goes for {ranks_text(others)}."
        return Account(text, [wait.site, receive.site, site_of(stray)])

    def straggler(self, waiters: Collection[int], culprits: Collection[int]) -> Account:
        doings = _alike(sorted(culprits), lambda number: self._doing(self._ranks[number]))
        told = [
            f"{capitalized(ranks_text(ranks))} {self._be(ranks)} {doing}."
            for doing, ranks in list(doings.items())[:_MOST_CLAUSES]
        ]
        text = " ".join([self._waited(waiters), *told])
        if not self._evidence.over:
            text += " This may just be slow, and clears when the matching call is made."
        samples = [
            (n, row) for n in sorted(culprits) for row in current_samples(self._ranks[n])[:1]
        ]
        for number, row in samples[:1]:
            text += f"\nPython stack of rank {number}:\n{row['stack']}"
        return Account(text, [*(site_of(row) for _, row in samples), *self._sites(waiters)])

    def conclude(
        self,
        account: Account,
        queued: Collection[int],
        certain: bool,
        doubts: Mapping[int, list[str]],
    ) -> str:
        text = account.text
        if queued:
            text += f" {capitalized(ranks_text(queued))} {self._be(queued)} queued behind."
        if certain:
            return text
        reasons = [
            f"{ranks_text(ranks)} {self._be(ranks)} {reason}"
            for reason, ranks in _alike(sorted(doubts), lambda number: doubts[number][0]).items()
        ]
        why = "; ".join(reasons[:_MOST_CLAUSES]) or "another rank's next call may clear it"
        return f"{text} This is a suspicion: {why}."

    def _waited(self, waiters: Collection[int]) -> str:
        """Who has waited where, and for how long at least."""

        def where(number: int) -> str:
            wait = self._longest(number)
            return (
                f"{'polling with' if wait.polling else 'in'} {call_text(wait.function, wait.site)}"
            )

        groups = list(_alike(sorted(waiters), where).items())
        told = [
            f"{capitalized(ranks_text(ranks))} {self._have(ranks)} waited "
            f"{_seconds(min(self._longest(number).waited_ns for number in ranks))} {place}."
            for place, ranks in groups[:_MOST_CLAUSES]
        ]
        if rest := [number for _, ranks in groups[_MOST_CLAUSES:] for number in ranks]:
            told.append(f"{capitalized(ranks_text(rest))} {self._be(rest)} waiting elsewhere.")
        return " ".join(told)

    def _aim(self, number: int, need: Need) -> str:
        each = need.operation
        whom = ranks_text(need.ranks - {number} or need.ranks, "and" if need.every else "or")
        if each is None or each.op == Op.COLLECTIVE:
            return f"waiting for {whom} to join in"
        if each.op == Op.SEND:
            return f"sending {bytes_text(each.bytes)} to {whom}"
        return f"receiving from {'any rank' if each.has(Flag.ANY_SOURCE) else whom}"

    def _fate(self, rank: Rank, file: str | None) -> str:
        row = rank.row
        if row["error"]:
            name, _, detail = row["error"].partition(": ")
            site = _raised_at(row)
            place = site and (f"line {site.line}" if site.file == file else place_text(*site))
            detail = f" ({detail.splitlines()[0][:200]})" if detail.strip() else ""
            return f"raised {name}{detail}" + (f" at {place}" if place else "")
        last = call_text(row["function"], site_of(row))
        if rank.died:
            return f"died {'in' if rank.inside else 'after'} {last}"
        if rank.state is State.IDLE:
            return "finished its cell, or was not given it"
        return f"called {last}" if rank.inside == "MPI_Abort" else "reached MPI_Finalize"

    def _doing(self, rank: Rank) -> str:
        last = call_text(rank.row["function"], site_of(rank.row))
        if rank.row["state"] == "starting":
            return "still starting"
        if rank.waits:
            return f"still in {last}, which is not waiting for any rank"
        samples = current_samples(rank)
        if site := next(filter(None, map(site_of, samples)), None):
            return f"still computing ({place_text(*site)})"
        why = ", with no recent stack, as when a rank holds the GIL or gets no CPU time"
        return f"still computing after {last}{why if rank.samples and not samples else ''}"

    def _comm(self, comm: int | None) -> str:
        row = None if comm is None else self._evidence.comms.get(comm)
        if row and row["name"]:
            return str(row["name"])
        made = f" (from {row['made_by'].removeprefix('MPI_')})" if row and row["made_by"] else ""
        return f"communicator {comm}{made}"

    def _longest(self, number: int) -> Wait:
        return max(self._ranks[number].waits, key=lambda wait: wait.waited_ns)

    def _wait_with(self, number: int, operation: Operation | None) -> Wait:
        waits = self._ranks[number].waits
        return next((wait for wait in waits if operation in wait.operations), waits[0])

    def _sites(self, ranks: Iterable[int]) -> list[Site | None]:
        return [wait.site for number in sorted(ranks) for wait in self._ranks[number].waits]

    def _have(self, ranks: Collection[int]) -> str:
        return "had" if self._evidence.over else "has" if len(ranks) == 1 else "have"

    def _be(self, ranks: Collection[int]) -> str:
        one, many = ("was", "were") if self._evidence.over else ("is", "are")
        return one if len(ranks) == 1 else many


def _alike(ranks: Iterable[int], describe: Callable[[int], str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[describe(rank)].append(rank)
    return groups


def _raised_at(row: Row) -> Site | None:
    return Site(row["error_file"], row["error_line"]) if row["error_file"] else None


def _camp_at(camp: Camp) -> str:
    return f"{ranks_text(camp.ranks)} in {call_text(camp.function, camp.site)}"


def _seconds(ns: int) -> str:
    return f"{ns // 10**9:,} s" if ns >= 10**9 else "briefly"
