"""Runs that went on only because a send was buffered, or a collective did not synchronize."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from mpiscope._wording import capitalized, listing, ranks_text
from mpiscope.analysis.checks import replay
from mpiscope.analysis.checks.calls import (
    MOST_OF_A_KIND,
    Calls,
    library_text,
    newest,
    times_text,
)
from mpiscope.analysis.checks.replay import Dependency
from mpiscope.analysis.finding import Finding, fault
from mpiscope.analysis.hangs.explanation import MOST_CLAUSES
from mpiscope.recording.schema import Op
from mpiscope.recording.snapshot import Snapshot, derived

# A short stream is replayed whole. Of a longer one only stretches are: around the first call of
# each line, where programs do new things. The limits are by whether the run is live.
_MOST_WHOLE = {True: 20_000, False: 300_000}
_MOST_NEW_STRETCHES = {True: 16, False: 64}
_STRETCH_RECORDS = 10_000
_SETTLED_NS = 2_000_000_000

Cycle = list[Dependency]


class _Stretch(NamedTuple):
    # A line that was first called before this needs no stretch of its own.
    end_ns: int
    cycles: list[Cycle]


class _Replayed:
    """The stretches that can no longer change, by the time of the call that each is around."""

    def __init__(self) -> None:
        self.stretches: dict[int, _Stretch] = {}


def potential_deadlocks(snapshot: Snapshot) -> Iterator[Finding]:
    ranks = newest(snapshot, "ranks")
    if ranks.is_empty():
        return
    is_whole = snapshot.count_records() <= _MOST_WHOLE[snapshot.live]
    calls = Calls(snapshot)
    groups: dict[frozenset[object], list[Cycle]] = defaultdict(list)
    generation, found = _in_whole_stream(snapshot) if is_whole else _in_stretches(snapshot)
    for cycle in found if generation == ranks["generation"][0] else ():
        lines = (calls.at(each.function, each.site).line for each in cycle if each.thread >= 0)
        groups[frozenset(lines)].append(cycle)
    for group in list(groups.values())[:MOST_OF_A_KIND]:
        yield _finding(snapshot, calls, group, is_whole)


def _replay(snapshot: Snapshot, records: pl.DataFrame, generation: int) -> list[Cycle]:
    return list(replay.cycles(replay.dependencies(snapshot, records.filter(generation=generation))))


@derived("records", "communicators")
def _in_whole_stream(snapshot: Snapshot) -> tuple[int, list[Cycle]]:
    records = snapshot.records()
    generation = records.select(pl.max("generation")).item() or 0
    return generation, _replay(snapshot, records, generation)


def _in_stretches(snapshot: Snapshot) -> tuple[int, list[Cycle]]:
    done = snapshot.reader_state(_Replayed).stretches
    generation = newest(snapshot, "ranks")["generation"][0]
    firsts = newest(snapshot, "signatures").group_by("function", "site").agg(pl.min("time_ns"))
    stretches: list[_Stretch] = []
    budget = _MOST_NEW_STRETCHES[snapshot.live]
    for time_ns in firsts["time_ns"].sort():
        if stretches and time_ns <= stretches[-1].end_ns:
            continue
        if (stretch := done.get(time_ns)) is None and (budget := budget - 1) >= 0:
            stretch = _stretch_around(snapshot, time_ns, generation)
            if stretch.end_ns < snapshot.now_ns - _SETTLED_NS:
                done[time_ns] = stretch
        stretches += [stretch] if stretch else []
    # Stretches may overlap.
    found = {min(cycle)[:2] + max(cycle)[:2]: cycle for each in stretches for cycle in each.cycles}
    return generation, list(found.values())


def _stretch_around(snapshot: Snapshot, time_ns: int, generation: int) -> _Stretch:
    margin = _STRETCH_RECORDS // 10
    start_ns = snapshot.reach_back(time_ns, margin)
    records = snapshot.records(start_ns, snapshot.reach_forward(time_ns, _STRETCH_RECORDS))
    # Calls are seldom spread as evenly as those estimates take them to be.
    records = records.sort("start_ns")
    first = max(records["start_ns"].search_sorted(time_ns) - margin, 0)
    records = records.slice(first, _STRETCH_RECORDS + margin)
    is_full = records.height > _STRETCH_RECORDS // 2
    is_last = snapshot.reach_forward(time_ns, _STRETCH_RECORDS) is None
    end_ns = records["start_ns"][-margin] if is_full else snapshot.now_ns if is_last else time_ns
    return _Stretch(end_ns, _replay(snapshot, records, generation))


def _finding(snapshot: Snapshot, calls: Calls, group: list[Cycle], is_whole: bool) -> Finding:
    cycle = min(group, key=lambda cycle: min(each.start_ns for each in cycle))
    # A collective's own step says which member it waits for.
    steps = [
        (each, following.on_rank if each.on < 0 else each.on_rank)
        for each, following in zip(cycle, cycle[1:] + cycle[:1], strict=True)
        if each.thread >= 0
    ]
    first = steps.index(min(steps))
    steps = steps[first:] + steps[:first]
    made = [calls.at(each.function, each.site) for each, _ in steps]
    verbs = {Op.SEND: "to receive", Op.RECEIVE: "to send", Op.COLLECTIVE: "to join it"}
    clauses = [
        f"rank {each.rank} would wait in {call.text} for "
        f"{'itself' if other == each.rank else f'rank {other}'} {verbs[Op(each.op)]}"
        for (each, other), call in zip(steps, made, strict=True)
    ]
    if len(clauses) > MOST_CLAUSES:
        clauses[MOST_CLAUSES - 1 :] = [f"so on around {ranks_text(each.rank for each, _ in steps)}"]
    if any(each.op == Op.SEND for each in cycle):
        luck = "MPI buffered a send, which it does only for small messages"
        fix = "Post the receive first with Irecv, or exchange with Sendrecv."
    else:
        luck = "a collective returned before all its members had called it, which it need not do"
        fix = "Make the calls in the same order on all ranks."
    message = (
        f"This ran only because {luck}. Otherwise {listing(clauses)}."
        f"{times_text(snapshot, len(group), is_whole and not _has_lost_calls(snapshot))}"
        f" {capitalized(fix)}{library_text(made)}"
    )
    ranks = {each.rank for cycle in group for each in cycle if each.thread >= 0}
    sites, time_ns = [call.site for call in made], min(each.start_ns for each in cycle)
    return fault("potential_deadlock", "warning", ranks, sites, time_ns, message)


def _has_lost_calls(snapshot: Snapshot) -> bool:
    return bool((snapshot.table("drops")["name"] == "calls").any())
