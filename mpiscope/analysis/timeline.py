"""A span of the run, by rank: call by call if there are few, else in bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis import activity, loss, losses, matching
from mpiscope.analysis.activity import Floats
from mpiscope.analysis.finding import Site
from mpiscope.analysis.names import with_names
from mpiscope.analysis.operations import IS_CALL
from mpiscope.analysis.selection import RANK, THREAD, Extent, Selection
from mpiscope.recording.reader import Snapshot
from mpiscope.recording.schema import FAMILIES

MOST_CALLS = 2_000
MOST_ARROWS = 300
# Past this many records, a span is drawn from the running sums without reading the stream.
MOST_RECORDS = 1_500_000
MOST_LANES = 128

_CALL = [
    *THREAD, "function", "site", "start_ns", "end_ns", "repeats", "outside_ns", "peer", "tag",
    "sent_bytes", "received_bytes",
]  # fmt: skip


@dataclass(frozen=True)
class Window:
    """Exactly one of `calls`, `by_family` and `in_mpi` describes the calls that have returned."""

    start_ns: int
    end_ns: int
    # Those that have a lane, from the top.
    ranks: Sequence[int]
    # More than 1 where ranks outnumber the lanes that can be told apart.
    ranks_per_lane: int
    # Calls that have not returned, up to when their rank was last seen.
    in_flight: pl.DataFrame
    # rank, start_ns, end_ns, count: where records are missing.
    holes: pl.DataFrame
    gaps: tuple[str, ...]
    # Calls that overlap the span; None if the stream was not read.
    count: int | None = None
    calls: pl.DataFrame | None = None
    # source, dest, sent_ns, received_ns. None where there are too many.
    messages: pl.DataFrame | None = None
    # Shares of time, by (family, lane, bin) and by (lane, bin). Where lines were chosen, the calls
    # of all other lines are one more family, the last.
    by_family: Floats | None = None
    in_mpi: Floats | None = None


def latest(snapshot: Snapshot, selection: Selection, length_ns: int | None) -> tuple[int, int]:
    """The selection's last `length_ns`, or all of it. It stands still while no rank works."""
    start_ns, end_ns = activity.span(snapshot, selection)
    working = snapshot.table("ranks").filter(pl.col("state").is_in(["computing", "in_mpi"]))
    # A commit is later than what it holds, and the time between the two is not known to be empty.
    seen_ns = working.select(pl.min("seen_ns")).item()
    if seen_ns is not None and seen_ns > start_ns:
        end_ns = min(end_ns, seen_ns)
    threads = snapshot.table("threads")
    last_ns = threads.select(pl.max("last_end_ns")).item()
    at_rest = working.is_empty() and threads["start_ns"].is_null().all()
    if at_rest and selection.end_ns is None and last_ns is not None and last_ns > start_ns:
        end_ns = min(end_ns, last_ns + 1)
    return (start_ns if length_ns is None else max(start_ns, end_ns - length_ns)), end_ns


def window(
    snapshot: Snapshot,
    selection: Selection,
    start_ns: int,
    end_ns: int,
    bins: int,
    lines: Sequence[Site] = (),
) -> Window:
    """The calls that overlap a span. The selection limits them to its ranks and region."""
    ranks = sorted(set(selection.ranks or ())) or range(max(activity.rank_count(snapshot), 1))
    per_lane = ceil(len(ranks) / MOST_LANES)
    lane_of = np.zeros(ranks[-1] + 1, np.int64)
    lane_of[ranks] = np.arange(len(ranks)) // per_lane
    extent = Extent(snapshot, Selection(selection.ranks, start_ns, end_ns, selection.region))
    lost = extent.overlapping(snapshot.table("drops").filter(name="calls"))
    holes = losses.stretches(lost, (end_ns - start_ns) / bins)
    in_flight = _in_flight(snapshot, start_ns, end_ns).filter(selection.has_rank())
    frame = (start_ns, end_ns, ranks, per_lane, in_flight, holes)
    # The last lane may hold fewer ranks than the others.
    members = np.bincount(lane_of[ranks])[:, None]

    if snapshot.count_records(start_ns, end_ns) > MOST_RECORDS:
        added = activity.increments(snapshot, selection, np.linspace(start_ns, end_ns, bins + 1))
        spent = np.zeros((len(members), bins))
        np.add.at(spent, lane_of[added.ranks], added.mpi_ns)
        shares = spent / members / ((end_ns - start_ns) / bins)
        gaps = (*loss.damaged(snapshot, "activity"), *loss.cut_short(snapshot, extent))
        return Window(*frame, gaps, in_mpi=shares)

    calls = pl.concat(
        extent.candidates(batch).filter(IS_CALL).select(_CALL)
        for batch in snapshot.record_batches(start_ns, end_ns)
    )
    gaps = loss.stream_gaps(snapshot, extent)
    count = int(calls["repeats"].sum())
    if calls.height > MOST_CALLS:
        shape = (len(FAMILIES) + bool(lines), len(members), bins)
        rows = _families(snapshot, calls, lines) * len(members) + lane_of[calls["rank"].to_numpy()]
        shares = _coverage(calls, rows, start_ns, end_ns, shape) / members
        return Window(*frame, gaps, count, by_family=shares)
    named = _with_slots(snapshot, with_names(snapshot, calls))
    return Window(*frame, gaps, count, named, _messages(snapshot, extent))


def at_lines(lines: Sequence[Site]) -> pl.Expr:
    """Whether a row's `file` and `line` are one of `lines`."""
    each = (pl.col("file").eq_missing(file) & pl.col("line").eq_missing(n) for file, n in lines)
    return pl.any_horizontal(False, *each)


def _families(snapshot: Snapshot, calls: pl.DataFrame, lines: Sequence[Site]) -> NDArray[np.int64]:
    """Each call's index in `FAMILIES`, or one past them if it is on none of the chosen `lines`."""
    functions, other = snapshot.table("functions"), FAMILIES.index("other")
    family_of = np.full(2**16, other)
    family_of[functions["function"].to_numpy()] = functions["family"].replace_strict(
        FAMILIES, range(len(FAMILIES)), default=other
    )
    families: NDArray[np.int64] = family_of[calls["function"].to_numpy()]
    if not lines:
        return families
    sites = snapshot.table("sites").filter(at_lines(lines))["site"].to_numpy()
    return np.where(np.isin(calls["site"].to_numpy(), sites), families, len(FAMILIES))


def _coverage(
    calls: pl.DataFrame,
    rows: NDArray[np.int64],
    start_ns: int,
    end_ns: int,
    shape: tuple[int, int, int],
) -> Floats:
    """How much of each bin the calls cover, exactly, in time proportional to calls plus bins."""
    families, lanes, bins = shape
    row = rows * (bins + 2)
    began, ended = calls["start_ns"].to_numpy(), calls["end_ns"].to_numpy()
    # A run of polls is in MPI for only a part of its span.
    weight = 1 - calls["outside_ns"].to_numpy() / np.maximum(ended - began, 1)
    # A call is a step up and a step down. A step inside a bin is shared with the next one.
    changes = np.zeros(families * lanes * (bins + 2))
    for times, height in ((began, weight), (ended, -weight)):
        position = ((times - start_ns) * (bins / (end_ns - start_ns))).clip(0, bins)
        whole = position.astype(np.int64)
        late = (position - whole) * height
        changes += np.bincount(row + whole, height - late, len(changes))
        changes += np.bincount(row + whole + 1, late, len(changes))
    covered: Floats = changes.reshape(families, lanes, bins + 2).cumsum(axis=2)[:, :, :bins]
    return np.where(covered > 1e-9, covered, 0)


def _in_flight(snapshot: Snapshot, start_ns: int, end_ns: int) -> pl.DataFrame:
    seen = snapshot.table("ranks").select(*RANK, end_ns="seen_ns")
    calls = (
        snapshot.table("threads")
        .join(seen, on=RANK)
        .with_columns(end_ns=pl.max_horizontal("start_ns", "end_ns"))
        .filter(pl.col("start_ns") < end_ns, pl.col("end_ns") >= start_ns)
    )
    return _with_slots(snapshot, with_names(snapshot, calls))


def _with_slots(snapshot: Snapshot, calls: pl.DataFrame) -> pl.DataFrame:
    """Add each call's `slot` among the `slots` that its rank's threads share."""
    slots = snapshot.table("threads").select(
        *THREAD, slot=pl.col("thread").rank("dense").over(RANK) - 1, slots=pl.len().over(RANK)
    )
    return calls.join(slots, on=THREAD, how="left").with_columns(
        pl.col("slot").fill_null(0), pl.col("slots").fill_null(1)
    )


def _messages(snapshot: Snapshot, extent: Extent) -> pl.DataFrame | None:
    """Messages that cross the span, of those that began and ended within its length of it."""
    start_ns, end_ns = extent.start_ns, extent.end_ns
    near = (2 * start_ns - end_ns, 2 * end_ns - start_ns)
    if snapshot.count_records(*near) > MOST_RECORDS:
        near = (start_ns, end_ns)
    records = pl.concat(map(matching.point_to_point, snapshot.record_batches(*near)))
    paired = matching.pair(snapshot, matching.sends(records), matching.receives(records))
    crossing = extent.candidates(paired).filter(
        pl.col("start_ns") < end_ns, pl.col("received_ns") >= start_ns
    )
    if crossing.height > MOST_ARROWS:
        return None
    return crossing.select("source", "dest", "received_ns", sent_ns="start_ns")
