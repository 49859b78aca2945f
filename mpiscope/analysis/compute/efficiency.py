"""The POP metrics: how much of the ranks' time was useful, and where the rest went."""

from dataclasses import asdict, dataclass

import polars as pl

from mpiscope.analysis.compute import intervals
from mpiscope.analysis.compute.intervals import END, START, Intervals
from mpiscope.analysis.compute.path_walk import CriticalPath, calls_within, find_path
from mpiscope.analysis.compute.working_time import WorkingTime, start_up_ns
from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.selection import EARLIEST, EVERYTHING, BoundSelection, Selection
from mpiscope.analysis.waits.polling_loops import is_poll
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot

_RATIOS = ("parallel", "load_balance", "communication", "serialization", "transfer")
COLUMNS = pl.Schema(
    dict.fromkeys(("ranks", "runtime_ns", "useful_ns"), pl.Int64())
    | dict.fromkeys(_RATIOS, pl.Float64())
)
# A view follows the critical path through about this many of the selection's last records.
_VIEWED_RECORDS = 80_000


@dataclass(frozen=True)
class Efficiency:
    """The columns of `efficiency()`, of which those that are not known are None, and more."""

    ranks: int
    # From the run's start until the first rank had initialized MPI, whatever the selection.
    start_up_ns: int | None
    gaps: tuple[str, ...]
    runtime_ns: int | None = None
    useful_ns: int | None = None
    parallel: float | None = None
    load_balance: float | None = None
    communication: float | None = None
    serialization: float | None = None
    transfer: float | None = None
    # A sentence if the last two are estimated from a part of a long run. It is not among `gaps`.
    estimate: str | None = None


def efficiency(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    found = measure(snapshot, selection)
    gaps = (*found.gaps, found.estimate) if found.estimate else found.gaps
    return QueryResult(pl.from_dicts([asdict(found)], COLUMNS), gaps)


def measure(
    snapshot: Snapshot, selection: Selection = EVERYTHING, for_view: bool = False
) -> Efficiency:
    """`for_view` bounds the work, so that a live page can ask at each refresh."""
    working = WorkingTime(snapshot, BoundSelection(snapshot, selection))
    ranks, runtime_ns, started_ns = working.ranks, working.length_ns, start_up_ns(snapshot)
    if working.losses:
        return Efficiency(ranks, started_ns, working.gaps)
    if not runtime_ns:
        return Efficiency(ranks, started_ns, working.gaps, 0, 0)
    in_mpi, total_gaps = working.mpi_times()
    gaps = (*working.gaps, *total_gaps)
    # Totals are cut to a span with the help of the records at its edges.
    if (
        selection.by_time
        and total_gaps
        and incomplete.dropped(snapshot, working.selected, ["calls"])
    ):
        return Efficiency(ranks, started_ns, gaps, runtime_ns)

    last_ns = working.spans.select(END.max()).item()
    since_ns = snapshot.reach_back(last_ns, _VIEWED_RECORDS) if for_view else None
    path = find_path(snapshot, working, for_view, EARLIEST if since_ns is None else since_ns)
    gaps += path.gaps
    parts = [
        working.spans.select("rank", time_ns=END - START),
        in_mpi.select("rank", time_ns=-pl.col("total_ns")),
    ]
    if in_mpi.select(is_poll(snapshot).any()).item():
        parts += _between_polls(snapshot, working, path)
        if not path.is_whole:
            gaps += (f"Time between polls counts as useful, except {path.span_text}.",)
    useful = Groups(pl.concat(parts), ["rank"]).sum("time_ns").fill_null(0).to_numpy().clip(0)
    useful_ns, most_ns = int(useful.sum()), int(useful.max())

    ideal_ns = None if path.has_losses else _ideal_ns(snapshot, working, path, most_ns)
    estimate = (
        "The run is too long to follow its whole critical path, so serialization and transfer are "
        f"estimates from its part {path.span_text}."
    )
    return Efficiency(
        ranks,
        started_ns,
        tuple(dict.fromkeys(gaps)),
        runtime_ns,
        useful_ns,
        parallel=useful_ns / ranks / runtime_ns,
        load_balance=useful_ns / ranks / most_ns if most_ns else None,
        communication=most_ns / runtime_ns,
        serialization=most_ns / ideal_ns if ideal_ns else None,
        transfer=None if ideal_ns is None else ideal_ns / runtime_ns,
        estimate=None if path.is_whole or path.has_losses else estimate,
    )


def _ideal_ns(
    snapshot: Snapshot, working: WorkingTime, path: CriticalPath, most_useful_ns: int
) -> float | None:
    """The runtime on an ideal network, where calls on the critical path only ever wait."""
    if not (length_ns := path.segments.select((END - START).sum()).item()):
        return None
    moving_ns = calls_within(snapshot, working, path.segments.filter(~pl.col("waiting")))["mpi_ns"]
    return float(max(working.length_ns * (1 - moving_ns.sum() / length_ns), most_useful_ns))


def _between_polls(
    snapshot: Snapshot, working: WorkingTime, path: CriticalPath
) -> list[pl.DataFrame]:
    """Rows whose `time_ns` add up to minus the time for which each rank waited outside MPI."""
    waits = Intervals(working.spans).cut(intervals.merged(path.waits))
    calls = calls_within(snapshot, working, waits)
    return [waits.select("rank", time_ns=START - END), calls.select("rank", time_ns="mpi_ns")]
