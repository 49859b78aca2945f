"""Comparing what the ranks of a communicator entered as the same collective."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from mpiscope.analysis.finding import Site, site_of
from mpiscope.analysis.hangs.evidence import Evidence, Operation
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

_HISTORY_ROWS = 2_000_000
_ENTRY = pl.Schema(
    {"comm": pl.Int32(), "ordinal": pl.Int64(), "rank": pl.Int32(), "function": pl.String()}
    | {"root": pl.Int32(), "file": pl.String(), "line": pl.Int32()}
)


@dataclass(frozen=True)
class CallGroup:
    """Ranks that entered a collective with the same function, root or line."""

    ranks: tuple[int, ...]
    function: str
    root: int | None
    site: Site | None


@dataclass(frozen=True)
class Mismatch:
    """Ranks disagree on the `ordinal`-th collective of a communicator."""

    comm: int
    ordinal: int
    # The largest first.
    groups: tuple[CallGroup, ...]
    # The earliest collective on record whose call sites differ, if that was before this one.
    diverged_ordinal: int | None
    diverged_groups: tuple[CallGroup, ...]
    # The ordinals of this and the later collectives on which they disagree.
    disputed: frozenset[int]

    @property
    def ranks(self) -> set[int]:
        return {rank for group in self.groups for rank in group.ranks}

    @property
    def odd_ones(self) -> set[int]:
        """The ranks outside the largest group, or all of them if none is the largest."""
        largest, second = self.groups[:2]
        return self.ranks - set(largest.ranks if len(largest.ranks) > len(second.ranks) else ())


def is_counted(each: Operation) -> bool:
    """Whether it is a collective whose place among its communicator's is known."""
    return each.op == Op.COLLECTIVE and each.ordinal is not None and not each.has(Flag.PERSISTENT)


def under_way(evidence: Evidence) -> pl.DataFrame:
    """The collectives that ranks are in or have pending."""
    operations = (
        each
        for rank in evidence.ranks.values()
        for each in (*rank.pending, *(each for wait in rank.waits for each in wait.operations))
        if is_counted(each)
    )
    rows = [
        (each.comm, each.ordinal, each.rank, each.function, each.peer, *(each.site or (None, None)))
        for each in operations
    ]
    return pl.DataFrame(rows, _ENTRY, orient="row")


def history(snapshot: Snapshot, evidence: Evidence, comms: Iterable[int]) -> pl.DataFrame:
    """The collectives entered on some communicators, as far back as is quick to read."""
    wanted = pl.col("comm").is_in(list(comms))
    entered = is_op(Op.COLLECTIVE) & flagged(Flag.POSTS) & ~flagged(Flag.PERSISTENT) & wanted
    entered &= pl.col("generation") == evidence.generation
    batches = [batch.filter(entered) for batch in snapshot.recent_records(_HISTORY_ROWS)]
    frames = [under_way(evidence).filter(wanted)]
    if batches:
        frames.append(with_names(snapshot, pl.concat(batches)).rename({"peer": "root"}))
    # The counters name each rank's last collective even if its record was lost.
    counters = evidence.channels.filter(wanted, pl.col("peer").is_null(), pl.col("sent") > 0)
    last = counters.drop_nulls("function")
    frames.append(last.rename({"sent": "ordinal", "peer": "root"}))
    entries = pl.concat(frame.select(_ENTRY.names()) for frame in frames)
    return entries.drop_nulls("ordinal").unique(["comm", "ordinal", "rank"], keep="first")


def mismatches(entries: pl.DataFrame) -> list[Mismatch]:
    """For each communicator, the earliest collective on which its ranks disagree."""
    spread = entries.group_by("comm", "ordinal").agg(
        functions=pl.col("function").drop_nulls().n_unique(),
        roots=pl.col("root").drop_nulls().n_unique(),
        sites=pl.struct("file", "line").n_unique(),
    )
    differing = spread.filter((pl.col("functions") > 1) | (pl.col("roots") > 1))
    found = []
    for comm, ordinal in differing.group_by("comm").agg(pl.min("ordinal")).sort("comm").rows():
        earlier = spread.filter(pl.col("sites") > 1, pl.col("ordinal") < ordinal, comm=comm)
        diverged = earlier.select(pl.min("ordinal")).item()
        here = entries.filter(comm=comm, ordinal=ordinal)
        one_function = here["function"].n_unique() == 1
        groups = (
            _groups(here.drop_nulls("root"), "root") if one_function else _groups(here, "function")
        )
        before = entries.filter(pl.col("ordinal").eq_missing(diverged), comm=comm)
        parted = _groups(before, "file", "line")
        disputed = frozenset(differing.filter(comm=comm)["ordinal"])
        found.append(Mismatch(comm, ordinal, groups, diverged, parted, disputed))
    return found


def _groups(entries: pl.DataFrame, *by: str) -> tuple[CallGroup, ...]:
    groups = []
    for _, group in entries.sort("rank").group_by(by, maintain_order=True):
        first = group.row(0, named=True)
        groups.append(
            CallGroup(tuple(group["rank"]), first["function"], first["root"], site_of(first))
        )
    return tuple(sorted(groups, key=lambda group: -len(group.ranks)))
