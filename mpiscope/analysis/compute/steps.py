"""The steps of a program whose ranks all run one loop, and how long each rank computed in each.

A step ends with a blocking call at a line which every rank calls equally often. The nth such call
of each rank ends the same step, so no messages need be matched.
"""

from typing import Any

import polars as pl

from mpiscope.analysis.compute.intervals import END, START
from mpiscope.analysis.compute.working_time import IS_CELL, MAIN_THREAD
from mpiscope.analysis.query import joining, ordering
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import EARLIEST, RANK, THREAD, newest_generation
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot, derived

_MOST_RECORDS = 200_000
_BLOCKING = (
    r"(?i)^MPI_(Barrier|Bcast|(Neighbor_)?(All)?(gather|toall)[vw]?|Scatterv?|(Ex)?scan"
    r"|(All)?reduce(_scatter(_block)?)?|M?recv|M?probe|Sendrecv(_replace)?|Wait[a-z]*)(_c)?$"
)
_COLUMNS = [*RANK, "function", "site", "context", "start_ns", "end_ns", "outside_ns"]
_LINE = ["function", "place"]


@derived("records", "totals", "drops", "sites", "contexts", "ranks")
def recent_steps(snapshot: Snapshot) -> pl.DataFrame:
    """For each rank and `step` of the latest unbroken records: its span, which ends with that
    call, and the `compute_ns` in it."""
    generation = newest_generation(snapshot)
    ours = MAIN_THREAD & (pl.col("generation") == generation)
    size = snapshot.table("ranks").filter(generation=generation).height
    # A line has a site for each path to it.
    places = snapshot.table("sites").unique("site", keep="last")
    places = places.select("site", place=pl.min("site").over("file", "line", "caller"))
    counts = _shared_lines(snapshot, ours, places, size)

    lost = snapshot.table("drops").filter(name="calls", generation=generation)["end_ns"]
    lost_ns: Any = lost.max()
    recent = snapshot.recent_records(_MOST_RECORDS, lost_ns or EARLIEST)
    chunks = [snapshot.table("open_polls").clear(), *recent][::-1]
    unbroken = pl.lit(True) if lost.is_empty() else lost_ns <= START
    calls = pl.concat(each.filter(IS_CALL, ours, unbroken).select(_COLUMNS) for each in chunks)
    cells = snapshot.table("contexts").filter(IS_CELL).unique("context").rename({"name": "cell"})
    mpi_ns = END - START - pl.col("outside_ns").fill_null(0)
    later = pl.int_range(pl.len()).reverse().over("rank", *_LINE)
    follows = (pl.col(name).eq_missing(pl.col(name).shift()) for name in ("rank", "cell"))
    return (
        calls[ordering.order(calls, "rank", "start_ns")]
        .lazy()
        .with_columns(mpi_ns=mpi_ns.cum_sum())
        .join(places.lazy(), on="site", how="left", maintain_order="left")
        .join(counts.lazy(), on=["rank", *_LINE], maintain_order="left")
        .filter(pl.col("last_ns") >= START)
        .join(cells.lazy(), on="context", how="left", maintain_order="left")
        .with_columns(
            nth=pl.col("calls") - later,
            start_ns=END.shift(),
            compute_ns=END.diff() - pl.col("mpi_ns").diff(),
        )
        .filter(*follows, START < END)
        .with_columns(step=pl.int_range(pl.len()))
        .with_columns(pl.min("step").over(*_LINE, "nth"))
        # Unless the ranks were in it at one time, it may not be the same step for all.
        .filter(((pl.len() == size) & (START.max() < END.min())).over("step"))
        .select(*RANK, "step", "start_ns", "end_ns", "compute_ns")
        .collect(engine="in-memory")
    )


def _shared_lines(
    snapshot: Snapshot, ours: pl.Expr, places: pl.DataFrame, size: int
) -> pl.DataFrame:
    """Each rank's `calls`, and when the last began, at the lines that end a step."""
    blocking = snapshot.table("functions").filter(pl.col("name").str.contains(_BLOCKING))
    calls = pl.col("calls")
    # In a running job, some ranks have got further or have reported later than others.
    is_shared = (pl.len() == size) & (calls.min() + 1 >= calls.max() * 0.9)
    rows = snapshot.sums("totals").select(*THREAD, "function", "site", "calls", "last_ns")
    rows = rows.filter(ours, pl.col("function").is_in(blocking["function"].implode()))
    lines = Groups(joining.join(rows, places, ["site"], "inner"), ["rank", *_LINE])
    return lines.table(lines.sum("calls"), lines.max("last_ns")).filter(is_shared.over(_LINE))
