"""The public tables of the run's state. Of a selection, most heed only the ranks."""

import polars as pl

from mpiscope.analysis.query import QueryResult, incomplete
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.selection import (
    EVERYTHING,
    RANK,
    BoundSelection,
    Selection,
    region_runs,
)
from mpiscope.recording.snapshot import Snapshot

CVAR_TABLES = ("cvars", "cvar_lists", "cvar_readings")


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
    hidden = ("node", "site", "caller", "count")
    rest = [name for name in table.columns if name not in (*first, *hidden)]
    table = pl.DataFrame([table[name] for name in (*first, *rest)])
    damaged = incomplete.damaged(snapshot, "ranks", "functions", "sites", "drops")
    early = (*incomplete.never_closed(snapshot), *incomplete.left_running(snapshot))
    return QueryResult(table.sort(RANK), (*damaged, *early))


def regions(snapshot: Snapshot) -> QueryResult:
    table = region_runs(snapshot).sort("start_ns", *RANK)
    return QueryResult(table, incomplete.note_gaps(snapshot, "regions", "open_regions"))


def communicators(snapshot: Snapshot) -> QueryResult:
    table = latest_communicators(snapshot).drop("key").sort("generation", "comm")
    return QueryResult(table, incomplete.damaged(snapshot, "communicators"))


def catalog(snapshot: Snapshot) -> QueryResult:
    return _last(snapshot, "catalog", "kind", "name", "var_class")


def cvars(snapshot: Snapshot) -> QueryResult:
    shared = snapshot.table("cvar_readings").join(snapshot.table("cvar_lists"), on="cvar_list")
    own = snapshot.table("cvars")
    rows = pl.concat([shared.select(own.columns), own]).sort("time_ns", maintain_order=True)
    table = rows.unique([*RANK, "name"], keep="last").sort(*RANK, "name")
    gaps = incomplete.damaged(snapshot, *CVAR_TABLES)
    return QueryResult(table.select(*RANK, "name", "value", "time_ns"), gaps)


def pvars(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table, gaps = _instants(snapshot, "pvars", selection)
    return QueryResult(table, (*incomplete.note_gaps(snapshot, "pvars", of=selection), *gaps))


def events(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table, gaps = _instants(snapshot, "events", selection)
    return QueryResult(table, (*incomplete.event_gaps(snapshot, selection), *gaps))


def sessions(snapshot: Snapshot) -> QueryResult:
    return _last(snapshot, "sessions", *RANK, "session")


def psets(snapshot: Snapshot) -> QueryResult:
    table, _ = _last(snapshot, "psets", *RANK, "session", "name")
    lists = snapshot.table("member_lists").rename({"members": "shared"})
    table = table.join(lists, on="member_list", how="left", maintain_order="left")
    table = table.with_columns(pl.coalesce("members", "shared")).drop("member_list", "shared")
    return QueryResult(table, incomplete.damaged(snapshot, "psets", "member_lists"))


def stacks(snapshot: Snapshot) -> QueryResult:
    table, gaps = stack_layers(snapshot, EVERYTHING)
    return QueryResult(table.drop("serves"), gaps)


def stack_layers(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """As `stacks`, with the column `serves`, which is not public."""
    table = _rows(snapshot, "stacks", selection).sort(*RANK, "position")
    return QueryResult(table, incomplete.damaged(snapshot, "stacks"))


def drops(snapshot: Snapshot, selection: Selection = EVERYTHING) -> QueryResult:
    table = _rows(snapshot, "drops", selection).sort("start_ns", *RANK)
    return QueryResult(table, incomplete.damaged(snapshot))


def touching(snapshot: Snapshot, rows: pl.DataFrame, selection: Selection) -> QueryResult:
    """The rows whose span touches the selection. One that has no rank stands for all ranks."""
    selected = BoundSelection(snapshot, selection)
    rows = selected.overlapping(rows)
    if selected.runs is None:
        return QueryResult(rows)
    # Without a run to compare them with, `overlapping` keeps all rows.
    rows = rows.clear() if selected.runs.is_empty() else rows
    gaps = incomplete.note_gaps(snapshot, "regions", "open_regions", of=selection)
    return QueryResult(rows, gaps)


def _instants(snapshot: Snapshot, table: str, selection: Selection) -> QueryResult:
    """The rows whose `time_ns` lies in the selection."""
    spans = snapshot.table(table).with_columns(start_ns="time_ns", end_ns="time_ns")
    rows, gaps = touching(snapshot, spans, selection)
    return QueryResult(rows.drop("start_ns", "end_ns"), gaps)


def _rows(snapshot: Snapshot, table: str, selection: Selection = EVERYTHING) -> pl.DataFrame:
    rows = snapshot.table(table)
    return rows.clone() if selection.ranks is None else rows.filter(selection.has_rank())


def _last(snapshot: Snapshot, table: str, *key: str) -> QueryResult:
    """The last row of each key, in the order of the keys."""
    rows = snapshot.table(table).unique(key, keep="last").sort(key)
    return QueryResult(rows, incomplete.damaged(snapshot, table))
