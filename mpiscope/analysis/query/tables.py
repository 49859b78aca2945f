"""The public tables that describe the state of the run. They heed only a selection's ranks."""

import polars as pl

from mpiscope.analysis.query import incomplete
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.result import QueryResult
from mpiscope.analysis.query.selection import EVERYTHING, RANK, Selection, region_runs
from mpiscope.recording.snapshot import Snapshot


def ranks(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """What each rank is doing, and how many of its calls were kept, filtered or dropped."""
    table = with_names(snapshot, _rows(snapshot, "ranks", selection))
    if (drops := snapshot.table("drops")).height:
        # The hub counts a call as kept when it arrives; the writer may give it up later.
        given_up = drops.filter(stage="disk", name="calls").group_by(RANK).agg(pl.sum("count"))
        gone = pl.col("count").fill_null(0)
        table = table.join(given_up, on=RANK, how="left").with_columns(
            pl.col("kept") - gone, pl.col("dropped") + gone
        )
    first = [*RANK, "host", "pid", "cpus", "cpu_ns", "state", "function", "file", "line"]
    rest = [name for name in table.columns if name not in (*first, "site", "caller", "count")]
    table = pl.DataFrame([table[name] for name in (*first, *rest)])
    damaged = incomplete.damaged(snapshot, "ranks", "functions", "sites", "drops")
    return QueryResult(table.sort(RANK), (*damaged, *incomplete.never_closed(snapshot)))


def regions(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """Each run of each region. One that is still open has no end yet."""
    table = region_runs(snapshot).filter(selection.has_rank()).sort("start_ns", *RANK)
    return QueryResult(table, incomplete.note_gaps(snapshot, selection, "regions", "open_regions"))


def communicators(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table = latest_communicators(snapshot).drop("key").sort("generation", "comm")
    return QueryResult(table, incomplete.damaged(snapshot, "communicators"))


def catalog(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """The library's and mpiscope's variables and events."""
    key = ["kind", "name", "var_class"]
    table = snapshot.table("catalog").unique(key, keep="last").sort(key)
    return QueryResult(table, incomplete.damaged(snapshot, "catalog"))


def cvars(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """The present value of each control variable, and when it was read."""
    table = _last(snapshot, "cvars", selection, "name").select(*RANK, "name", "value", "time_ns")
    return QueryResult(table, incomplete.damaged(snapshot, "cvars"))


def pvars(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    return QueryResult(
        _rows(snapshot, "pvars", selection), incomplete.note_gaps(snapshot, selection, "pvars")
    )


def events(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    return QueryResult(
        _rows(snapshot, "events", selection), incomplete.event_gaps(snapshot, selection)
    )


def sessions(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table = _last(snapshot, "sessions", selection, "session")
    return QueryResult(table, incomplete.damaged(snapshot, "sessions"))


def psets(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table = _last(snapshot, "psets", selection, "session", "name")
    return QueryResult(table, incomplete.damaged(snapshot, "psets"))


def stacks(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table = _rows(snapshot, "stacks", selection).sort(*RANK, "position")
    return QueryResult(table, incomplete.damaged(snapshot, "stacks"))


def drops(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    """What was lost, where and when."""
    table = _rows(snapshot, "drops", selection).sort("start_ns", *RANK)
    return QueryResult(table, incomplete.damaged(snapshot))


def _rows(snapshot: Snapshot, table: str, selection: Selection) -> pl.DataFrame:
    rows = snapshot.table(table)
    return rows.clone() if selection.ranks is None else rows.filter(selection.has_rank())


def _last(snapshot: Snapshot, table: str, selection: Selection, *key: str) -> pl.DataFrame:
    return _rows(snapshot, table, selection).unique([*RANK, *key], keep="last").sort(*RANK, *key)
