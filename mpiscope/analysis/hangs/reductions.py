"""Mismatches that involve mpi4py's lowercase reductions, which MPI does not see as collectives.

They pass messages on a duplicate of the communicator, each reduction under a tag of its own. So a
mismatch shows as a cycle of ranks that all wait in collectives of one communicator.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from mpiscope.analysis.hangs import collectives
from mpiscope.analysis.hangs.collectives import CallGroup, Divergence, Mismatch
from mpiscope.analysis.hangs.evidence import Evidence, Rank
from mpiscope.analysis.hangs.graph import WaitForGraph
from mpiscope.analysis.hangs.threads import Operation
from mpiscope.analysis.query.methods import REDUCTIONS
from mpiscope.recording.snapshot import Snapshot

_ON_THE_DUPLICATE = ("MPI_Send", "MPI_Recv", "MPI_Sendrecv", "MPI_Bcast")


class _Entered(NamedTuple):
    """A collective as the program sees it. `name` is a reduction's method, or else a function."""

    comm: int
    name: str
    operation: Operation


def mismatches(
    snapshot: Snapshot, evidence: Evidence, graph: WaitForGraph, cycles: Iterable[frozenset[int]]
) -> Iterator[tuple[Mismatch, frozenset[int]]]:
    """Each mismatch, with the ranks of `cycles` that block each other in it."""
    if not any(site.method in REDUCTIONS for site in evidence.sites.values()):
        return
    in_cycles = frozenset().union(*cycles)
    by_comm: dict[int, dict[int, _Entered]] = defaultdict(dict)
    for number in sorted(graph.stuck) if in_cycles else ():
        if entered := _entered(evidence, evidence.ranks[number]):
            by_comm[entered.comm][number] = entered
    for comm, ranks in by_comm.items():
        cycle = graph.stuck_among(in_cycles.intersection(ranks))
        names = {ranks[number].name for number in cycle}
        if len(names) < 2 or names.isdisjoint(REDUCTIONS):
            continue
        reduction = next(ranks[n] for n in sorted(cycle) if ranks[n].name in REDUCTIONS)
        # A rank may have done its part in a reduction that has a root, and gone on.
        for number in _senders(evidence, reduction.operation).intersection(ranks) - cycle:
            ranks[number] = reduction
        earlier = _earlier_shift(snapshot, evidence, comm, reduction.operation)
        yield Mismatch(comm, None, _groups(ranks), earlier, frozenset()), cycle


def _entered(evidence: Evidence, rank: Rank) -> _Entered | None:
    """The one collective that a rank waits for, if it waits for nothing else."""
    operations = [each for wait in rank.waits for each in wait.operations]
    if len(rank.waits) != 1 or len(operations) != 1:
        return None
    (each,) = operations
    if each.comm is None or (comm := evidence.comms.get(each.comm)) is None:
        return None
    method = each.site.method if each.site else None
    if method in REDUCTIONS and each.function in _ON_THE_DUPLICATE:
        is_known = comm["made_by"] == "MPI_Comm_dup" and comm["parent"] in evidence.comms
        return _Entered(comm["parent"], method, each) if is_known else None
    return _Entered(each.comm, each.function, each) if collectives.is_counted(each) else None


def _senders(evidence: Evidence, reduction: Operation) -> set[int]:
    same_tag = pl.col("tag") == pl.lit(reduction.tag, pl.Int32)
    return set(evidence.channels.filter(same_tag, pl.col("sent") > 0, comm=reduction.comm)["rank"])


def _groups(ranks: dict[int, _Entered]) -> tuple[CallGroup, ...]:
    by_name = defaultdict(list)
    for number, entered in ranks.items():
        by_name[entered.name].append(number)
    firsts = ((numbers, ranks[numbers[0]].operation) for numbers in by_name.values())
    return collectives.largest_first(
        CallGroup(tuple(numbers), first.function, None, first.site) for numbers, first in firsts
    )


def _earlier_shift(
    snapshot: Snapshot, evidence: Evidence, comm: int, reduction: Operation
) -> Divergence | None:
    """Each `allreduce` ends in broadcasts on the duplicate, which show the paths that led to it."""
    assert reduction.comm is not None
    entries = collectives.history(snapshot, evidence, [comm, reduction.comm])
    for each in (reduction.comm, comm):
        found = collectives.divergence(snapshot, entries.filter(comm=each))
        if found is not None and found.is_shift:
            return found if each == comm else replace(found, ordinal=None)
    return None
