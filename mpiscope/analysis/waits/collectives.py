"""Waits in collectives: which ranks each member needs, and which of those came last."""

import numpy as np
import polars as pl

from mpiscope.analysis.query import joining
from mpiscope.analysis.query.selection import RANK
from mpiscope.analysis.waits.wait_states import CALL, KINDS, NO_SPANS
from mpiscope.recording.snapshot import Snapshot, derived

# One collective, which all the members of a communicator enter. The tag is -1 unless it is a start
# of a persistent one.
INSTANCE = ["generation", "comm", "tag", "ordinal"]
_ENTRY = [*INSTANCE, "rank"]
# A call is said to wait for a rank that it does not need only if it did so for at least this long.
_HELD_NS = 200_000

_PATTERNS = {
    "all": r"i?(barrier|allreduce|allgatherv?|alltoall[vw]?|reduce_scatter(_block)?)"
    r"|comm_(split.*|i?dup.*|create)|intercomm_merge|(cart|graph)_create|cart_sub"
    r"|dist_graph_create.*|win_(create.*|allocate.*)|file_open",
    "from_root": r"i?(bcast|scatterv?)",
    "to_root": r"i?(reduce|gatherv?)",
    "scan": r"i?(ex)?scan",
    "neighbors": r"i?neighbor_all.*",
}
_PATTERN = pl.col("pattern")


@derived("functions")
def patterns(snapshot: Snapshot) -> pl.DataFrame:
    """The `pattern` in which the members of a collective need each other, by `post_function`."""
    name = pl.col("name").str.strip_prefix("MPI_").str.strip_suffix("_init").str.to_lowercase()
    found = [
        pl.when(name.str.contains(f"^({names})$")).then(pl.lit(pattern))
        for pattern, names in _PATTERNS.items()
    ]
    pattern = pl.coalesce(found).cast(pl.Enum(list(_PATTERNS)))
    return snapshot.table("functions").select(post_function="function", pattern=pattern).unique()


@derived("communicators")
def _edges(snapshot: Snapshot) -> pl.DataFrame:
    """Each `rank` of a topology with each `cause`, which is a neighbor or itself."""
    rows = snapshot.table("communicators")
    rows = rows.filter(pl.col("edge_ranks").list.len() == pl.col("edge_neighbors").list.len())
    edges = rows.select("generation", "comm", rank="edge_ranks", cause="edge_neighbors")
    return edges.explode("rank", "cause", empty_as_null=False).unique()


def without_neighbors(snapshot: Snapshot, entries: pl.DataFrame) -> pl.DataFrame:
    """The entries into neighborhood collectives of ranks whose neighbors are not known."""
    entries = entries.filter(_PATTERN == "neighbors")
    if entries.is_empty():
        return entries
    return entries.join(_edges(snapshot), on=[*RANK, "comm"], how="anti")


def late_ranks(snapshot: Snapshot, entries: pl.DataFrame) -> pl.DataFrame:
    """Waits in collectives that all their ranks have entered.

    An entry has `pattern`, `root`, `entered_ns`, the call that completes it, its `position` in the
    communicator, and the `side` of an inter-communicator that it is on and the one it `awaits`.
    """
    if entries.is_empty():
        return NO_SPANS
    present, rows = set(entries["pattern"].unique()), entries.lazy()
    is_root = pl.col("rank").eq_missing(pl.col("root"))
    # Each of these has the `cause` that its entry needs and that came last, at `needed_ns`.
    needs = {}
    if present & {"all", "to_root"}:
        with_last = _with_last_awaited(entries).lazy()
        needs["all"] = "wait_at_collective", with_last.filter(_PATTERN == "all")
        needs["to_root"] = "early_root", with_last.filter(_PATTERN == "to_root", is_root)
    entered = rows.select(*INSTANCE, cause="rank", needed_ns="entered_ns")
    if "from_root" in present:
        others = rows.filter(_PATTERN == "from_root", ~is_root).with_columns(cause="root")
        needs["from_root"] = "late_root", others.join(entered, on=[*INSTANCE, "cause"])
    if "scan" in present:
        needs["scan"] = "wait_at_collective", _with_last_lower(rows.filter(_PATTERN == "scan"))
    if "neighbors" in present:
        around = rows.filter(_PATTERN == "neighbors")
        last = (
            around.select(*_ENTRY, "end_ns")
            .join(_edges(snapshot).lazy(), on=[*RANK, "comm"])
            .join(entered, on=[*INSTANCE, "cause"])
            # A rank need not wait for a neighbor that it only sends to.
            .filter(pl.col("needed_ns") <= pl.col("end_ns"))
            .group_by(_ENTRY)
            .agg(_last("cause", "needed_ns"))
        )
        needs["neighbors"] = "wait_at_collective", around.join(last, on=_ENTRY)
    spans = [_spans(each, kind, "needed_ns") for kind, each in needs.values()]
    partial = _PATTERN.is_in(["from_root", "to_root", "scan"])
    long = partial & (pl.col("end_ns") - pl.col("start_ns") > _HELD_NS)
    if entries.select(long.any()).item():
        needed = [each.select(*_ENTRY, "needed_ns") for _, each in needs.values()]
        spans.append(_held(rows.filter(long), entered, pl.concat(needed)))
    # The rows have many columns, and a query copies only those that it uses.
    return pl.concat([NO_SPANS, *(each.collect(engine="in-memory") for each in spans)])


def _spans(entries: pl.LazyFrame, kind: str, until: str) -> pl.LazyFrame:
    """A span for each entry whose call was still blocked at `until`, when its `cause` came."""
    blocked = pl.col(until).is_between("start_ns", "end_ns", closed="right")
    return entries.filter(blocked).select(
        *RANK, *CALL, "comm", "tag", kind=pl.lit(kind, KINDS), caused_by="cause",
        since_ns="start_ns", until_ns=until,
    )  # fmt: skip


def _last(rank: str, time: str) -> list[pl.Expr]:
    cause = pl.col(rank).get(pl.col(time).arg_max())
    return [cause.alias("cause"), pl.max(time).alias("needed_ns")]


def _with_last_awaited(entries: pl.DataFrame) -> pl.DataFrame:
    """Add as `cause` the rank that entered last on the side that an entry awaits."""
    groups = joining.group_numbers(entries, [*INSTANCE, "side"])
    entered_ns = entries["entered_ns"].to_numpy()
    latest_ns = np.full(groups.max() + 1, entered_ns.min())
    np.maximum.at(latest_ns, groups, entered_ns)
    last = entries.select(*INSTANCE, awaits="side", cause="rank", needed_ns="entered_ns")
    last = last.filter(pl.Series(entered_ns == latest_ns[groups]))
    return joining.join_first(entries, last, [*INSTANCE, "awaits"]).drop_nulls("cause")


def _with_last_lower(scans: pl.LazyFrame) -> pl.LazyFrame:
    latest = pl.when(pl.col("entered_ns") == pl.col("needed_ns")).then("rank")
    return (
        scans.sort("position")
        .with_columns(needed_ns=pl.col("entered_ns").cum_max().over(INSTANCE))
        .with_columns(cause=latest.forward_fill().over(INSTANCE))
    )


def _held(calls: pl.LazyFrame, entered: pl.LazyFrame, needed: pl.LazyFrame) -> pl.LazyFrame:
    """Spans of calls that had all they need, and yet spent most of their time until another rank
    entered. A library may hold a sender, pass data along a tree, or exchange in pairs."""
    held_ns = pl.col("came_ns") - pl.max_horizontal("start_ns", "needed_ns")
    length_ns = pl.col("end_ns") - pl.col("start_ns")
    rows = (
        calls.join(needed, on=_ENTRY, how="left")
        .sort("end_ns")
        .join_asof(
            entered.rename({"needed_ns": "came_ns"}).sort("came_ns"),
            left_on="end_ns",
            right_on="came_ns",
            by=INSTANCE,
            check_sortedness=False,
        )
        .filter(held_ns > _HELD_NS, held_ns * 2 > length_ns)
    )
    return _spans(rows, "wait_at_collective", "came_ns")
