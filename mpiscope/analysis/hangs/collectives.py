"""Comparing what the ranks of a communicator entered as the same collective."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import polars as pl

from mpiscope.analysis.callers import call_sites, own_way
from mpiscope.analysis.finding import CallSite
from mpiscope.analysis.hangs.evidence import Evidence
from mpiscope.analysis.hangs.threads import Operation, Sites
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.recording.schema import Flag, Op
from mpiscope.recording.snapshot import Snapshot

_HISTORY_ROWS = 2_000_000
_ENTRY = pl.Schema(
    {"comm": pl.Int32(), "ordinal": pl.Int64(), "rank": pl.Int32(), "function": pl.String()}
    | {"root": pl.Int32(), "site": pl.Int32()}
)


@dataclass(frozen=True)
class CallGroup:
    """Ranks that entered a collective with the same function, root or path."""

    ranks: tuple[int, ...]
    function: str
    root: int | None
    site: CallSite | None


@dataclass(frozen=True)
class Divergence:
    """A collective that the ranks entered by different lines or paths."""

    # None if the program does not know of the communicator.
    ordinal: int | None
    groups: tuple[CallGroup, ...]
    # One rank's call is one that the others make at another turn, so the ranks are out of step.
    # Otherwise the branches of an `if` may simply have a call each.
    is_shift: bool


@dataclass(frozen=True)
class Mismatch:
    """Ranks disagree on the `ordinal`-th collective of a communicator."""

    comm: int
    # None where a reduction of mpi4py's is involved, which is not counted among the collectives.
    ordinal: int | None
    # The largest first.
    groups: tuple[CallGroup, ...]
    # An earlier collective at which their paths had already parted.
    divergence: Divergence | None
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
    return each.ordinal is not None and each.op == Op.COLLECTIVE and not each.has(Flag.PERSISTENT)


def under_way(evidence: Evidence) -> pl.DataFrame:
    """The collectives that ranks are in or have pending."""
    ranks = evidence.ranks.values()
    pending = (each for rank in ranks for each in rank.pending)
    awaited = (each for rank in ranks for wait in rank.waits for each in wait.operations)
    operations = filter(is_counted, itertools.chain(pending, awaited))
    rows = [
        (
            each.comm,
            each.ordinal,
            each.rank,
            each.function,
            each.peer,
            each.site and each.site.number,
        )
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


def disputed(entries: pl.DataFrame) -> pl.DataFrame:
    """The `comm` and `ordinal` of the collectives on whose function or root the ranks disagree."""
    spread = entries.group_by("comm", "ordinal").agg(
        pl.col("function", "root").drop_nulls().n_unique()
    )
    return spread.filter((pl.col("function") > 1) | (pl.col("root") > 1))


def mismatches(snapshot: Snapshot, entries: pl.DataFrame) -> list[Mismatch]:
    """For each communicator, the earliest collective on which its ranks disagree."""
    differing, found = disputed(entries), []
    for comm, ordinal in differing.group_by("comm").agg(pl.min("ordinal")).sort("comm").rows():
        here = entries.filter(comm=comm, ordinal=ordinal)
        by = "root" if here["function"].n_unique() == 1 else "function"
        groups = _groups(here.drop_nulls(by), call_sites(snapshot, here["site"].unique()), by)
        earlier = divergence(snapshot, entries.filter(comm=comm), before=ordinal)
        ordinals = frozenset(differing.filter(comm=comm)["ordinal"])
        found.append(Mismatch(comm, ordinal, groups, earlier, ordinals))
    return found


def divergence(snapshot: Snapshot, entries: pl.DataFrame, before: int = 2**62) -> Divergence | None:
    """Of one communicator's collectives, the earliest shift, or else the earliest divergence."""
    sites = call_sites(snapshot, entries["site"].unique())

    def key(values: Mapping[int | None, object]) -> pl.Expr:
        index = {value: at for at, value in enumerate(values.values())}
        known = {number: index[value] for number, value in values.items() if value}
        return pl.col("site").replace_strict(known, default=None, return_dtype=pl.Int32)

    # Within a package, the ranks of one call may well go different ways.
    ways = {number: own_way(site, site.path) for number, site in sites.items()}
    entries = entries.with_columns(line=key(sites), way=key(ways))
    differs = (pl.n_unique("line") > 1) | (pl.col("way").drop_nulls().n_unique() > 1)
    callers = pl.n_unique("rank")
    is_shift = callers.over("line", "way") > callers.over("ordinal", "line", "way")
    parted = entries.with_columns(is_shift=is_shift).filter(
        differs.over("ordinal"), pl.col("ordinal") < before
    )
    if parted.is_empty():
        return None
    first = parted.sort("is_shift", "ordinal", descending=[True, False]).row(0, named=True)
    groups = _groups(parted.filter(ordinal=first["ordinal"]), sites, "line", "way")
    return Divergence(first["ordinal"], groups, first["is_shift"])


def _groups(entries: pl.DataFrame, sites: Sites, *by: str) -> tuple[CallGroup, ...]:
    groups = []
    for _, group in entries.sort("rank").group_by(by, maintain_order=True):
        function, root, site = group["function", "root", "site"].row(0)
        groups.append(CallGroup(tuple(group["rank"]), function, root, sites.get(site)))
    return largest_first(groups)


def largest_first(groups: Iterable[CallGroup]) -> tuple[CallGroup, ...]:
    return tuple(sorted(groups, key=lambda group: -len(group.ranks)))
