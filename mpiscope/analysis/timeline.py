"""A span of the run, by rank: call by call if there are few, else in bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mpiscope.analysis.finding import Site
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.query import activity, clipping, incomplete, losses, methods, peers
from mpiscope.analysis.query.activity import Floats
from mpiscope.analysis.query.names import with_names
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import RANK, THREAD, BoundSelection, Selection
from mpiscope.recording import call_bins
from mpiscope.recording.schema import FAMILIES
from mpiscope.recording.snapshot import Snapshot

MOST_CALLS = 2_000
MOST_ARROWS = 300
# A span of up to FEW_RECORDS is drawn from the stream, and one of over MOST_RECORDS from summaries.
# In between, it depends on whether the summaries are fine enough.
FEW_RECORDS = 150_000
MOST_RECORDS = 1_200_000
# Zooming in must end in calls, so this many records may be read if summaries are too coarse.
_LAST_RESORT_RECORDS = 8_000_000
_LEAST_STEPS = 4
_MOST_SUMMARY_ROWS = 400_000
MOST_LANES = 128

_CALL = [
    *THREAD, "function", "site", "start_ns", "end_ns", "repeats", "outside_ns", "seq",
    "sent_bytes", "received_bytes", "context",
]  # fmt: skip


@dataclass(frozen=True)
class Window:
    """Exactly one of `calls`, `by_family` and `in_mpi` describes the calls that have returned."""

    start_ns: int
    end_ns: int
    # The ranks that are shown, from the top lane down.
    ranks: Sequence[int]
    # More than 1 where ranks outnumber the lanes that can be told apart.
    ranks_per_lane: int
    # Calls that have not returned, up to when their rank was last seen.
    in_flight: pl.DataFrame
    # rank, start_ns, end_ns, count: where records are missing.
    holes: pl.DataFrame
    gaps: tuple[str, ...]
    # Set where `by_family` comes from summaries: about how far they may have moved a call.
    grain_ns: int | None = None
    # Calls that overlap the span; None if the stream was not read.
    count: int | None = None
    calls: pl.DataFrame | None = None
    # source, dest, tag, bytes, sent_ns, received_ns. None where there are too many.
    messages: pl.DataFrame | None = None
    # Shares of time, by (family, lane, bin) and by (lane, bin). Where lines were chosen, the calls
    # of all other lines are one more family, the last.
    by_family: Floats | None = None
    in_mpi: Floats | None = None


def latest(snapshot: Snapshot, selection: Selection, length_ns: int | None) -> tuple[int, int]:
    """The selection's last `length_ns`, or all of it. Its end stops while no rank works."""
    start_ns, end_ns = activity.span(snapshot, selection)
    working = snapshot.table("ranks").filter(pl.col("state").is_in(["computing", "in_mpi"]))
    # A commit is later than what it holds, and the time between the two is not known to be empty.
    seen_ns = working.select(pl.min("seen_ns")).item()
    if seen_ns is not None and seen_ns > start_ns:
        end_ns = min(end_ns, seen_ns)
    threads = snapshot.table("threads")
    last_ns = threads.select(pl.max("last_end_ns")).item()
    all_stopped = working.is_empty() and threads["start_ns"].is_null().all()
    if all_stopped and selection.end_ns is None and last_ns is not None and last_ns > start_ns:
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
    per_lane = call_bins.group_size(len(ranks), MOST_LANES)
    lane_of = np.zeros(ranks[-1] + 1, np.int64)
    lane_of[ranks] = np.arange(len(ranks)) // per_lane
    selected = BoundSelection(
        snapshot, Selection(selection.ranks, start_ns, end_ns, selection.region)
    )
    # The last lane may hold fewer ranks than the others.
    members = np.bincount(lane_of[ranks])[:, None]
    in_flight = _in_flight(snapshot, selected)
    lost = selected.overlapping(snapshot.table("drops").filter(name="calls"))

    def describe(lost: pl.DataFrame, gaps: tuple[str, ...], **calls: Any) -> Window:
        holes = losses.merge_nearby(lost, (end_ns - start_ns) / bins)
        return Window(start_ns, end_ns, ranks, per_lane, in_flight, holes, gaps, **calls)

    def shares(calls: pl.DataFrame) -> Floats:
        shape = (len(FAMILIES) + bool(lines), len(members), bins)
        lanes = lane_of.take(calls["rank"].to_numpy(), mode="clip")
        rows = _families(snapshot, calls, lines) * len(members) + lanes
        return coverage(calls, rows, start_ns, end_ns, shape) / members

    records = snapshot.count_records(start_ns, end_ns)
    lost_to_budget = "disk" in lost["stage"]
    if records > FEW_RECORDS or lost_to_budget:
        rows, steps = _summary(snapshot, selected)
        # Summaries of a large job tell only groups of ranks apart.
        apart = (rows["ranks"] <= (1 if selection.ranks else per_lane)).all()
        too_many = records > (MOST_RECORDS if steps >= _LEAST_STEPS else _LAST_RESORT_RECORDS)
        enough = steps >= (1 if lost_to_budget else bins / 3)
        if apart and (
            too_many or (enough and (lost_to_budget or rows["calls"].sum() > MOST_CALLS))
        ):
            # Summaries were made before the budget took any record.
            lost = lost.filter(pl.col("stage") != "disk")
            gaps = (
                *incomplete.dropped(snapshot, selected, ["calls"], lost),
                *incomplete.dropped(snapshot, selected, ["threads", "processes"]),
                *incomplete.damaged(snapshot, "coverage", "functions", "drops"),
                *incomplete.missing_end(snapshot, selected),
            )
            grain_ns = round((end_ns - start_ns) / max(steps, 1))
            return describe(lost, gaps, grain_ns=grain_ns, by_family=shares(rows))
        if too_many:
            edges_ns = np.linspace(start_ns, end_ns, bins + 1)
            added = activity.increments(snapshot, selection, edges_ns)
            spent = np.zeros((len(members), bins))
            np.add.at(spent, lane_of[added.ranks], added.mpi_ns)
            gaps = (
                *incomplete.damaged(snapshot, "activity"),
                *incomplete.missing_end(snapshot, selected),
            )
            return describe(lost, gaps, in_mpi=spent / members / np.diff(edges_ns))

    batches = snapshot.records_in([(start_ns, end_ns - 1)], _CALL)
    calls = pl.concat(selected.candidates(batch).filter(IS_CALL) for batch in batches)
    gaps = incomplete.stream_gaps(snapshot, selected)
    count = int(calls["repeats"].sum())
    if calls.height > MOST_CALLS:
        return describe(lost, gaps, count=count, by_family=shares(calls))
    operations = snapshot.records_in([(start_ns, end_ns - 1)], peers.RECORD_COLUMNS)
    calls = peers.of_returned(calls, pl.concat(o.filter(selection.has_rank()) for o in operations))
    named = _with_slots(snapshot, with_names(snapshot, calls.drop("context", "from_ns", "to_ns")))
    return describe(
        lost, gaps, count=count, calls=methods.joined(named), messages=_messages(snapshot, selected)
    )


def _summary(snapshot: Snapshot, selected: BoundSelection) -> tuple[pl.DataFrame, float]:
    """The selected rows of `coverage`, each like a run of polls, and how many steps of time they
    tell apart in the span."""
    span = (selected.start_ns, selected.end_ns - 1)
    rows = snapshot.summary_within("coverage", span, _MOST_SUMMARY_ROWS)
    if (polls := snapshot.table("open_polls")).height:
        rows = pl.concat([rows, call_bins.of_records(polls, 1)])
    start, end = pl.col("start_ns"), pl.col("end_ns")
    rows = selected.in_region(rows).filter(start <= span[1], end >= span[0])
    # Most calls are in rows of this length. A row of one call has its true times.
    lengths = (rows["end_ns"] - rows["start_ns"]).to_numpy()
    joined = (rows["calls"] - 1).to_numpy()
    grain_ns = float(lengths.astype(np.float64) @ joined) / max(int(joined.sum()), 1)
    steps = (span[1] - span[0]) / grain_ns if grain_ns else float(rows.height)
    if selected.selection.ranks is not None:
        rows = rows.filter(selected.selection.has_rank() | (pl.col("ranks") > 1))
    return rows.with_columns(outside_ns=end - start - pl.col("mpi_ns")), steps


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


def coverage(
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


def _in_flight(snapshot: Snapshot, selected: BoundSelection) -> pl.DataFrame:
    calls = peers.of_in_flight(snapshot, clipping.in_flight(snapshot, selected))
    return _with_slots(snapshot, with_names(snapshot, calls).with_columns(methods.FAMILY))


def _with_slots(snapshot: Snapshot, calls: pl.DataFrame) -> pl.DataFrame:
    """Add each call's `slot` among the `slots` that its rank's threads share."""
    slots = snapshot.table("threads").select(
        *THREAD, slot=pl.col("thread").rank("dense").over(RANK) - 1, slots=pl.len().over(RANK)
    )
    return calls.join(slots, on=THREAD, how="left").with_columns(
        pl.col("slot").fill_null(0), pl.col("slots").fill_null(1)
    )


def _messages(snapshot: Snapshot, selected: BoundSelection) -> pl.DataFrame | None:
    """Messages that cross the span, of those that began and ended within its length of it."""
    start_ns, end_ns = selected.start_ns, selected.end_ns
    near = (2 * start_ns - end_ns, 2 * end_ns - start_ns)
    if snapshot.count_records(*near) > MOST_RECORDS:
        near = (start_ns, end_ns)
    records = snapshot.records(*near)
    if selected.selection.ranks is not None:
        chosen = selected.selection.has_rank()
        records = records.filter(
            chosen | pl.col("rank").is_in(pl.col("peer").filter(chosen).implode())
        )
    if records.height > FEW_RECORDS:
        return None
    paired = pairing.pair(snapshot, pairing.point_to_point(records))
    crossing = selected.candidates(paired).filter(
        pl.col("start_ns") < end_ns, pl.col("received_ns") >= start_ns
    )
    if crossing.height > MOST_ARROWS:
        return None
    return crossing.select("source", "dest", "tag", "bytes", "received_ns", sent_ns="start_ns")
