"""Tool stacks, with the ranks that have equal ones taken together."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from mpiscope.analysis.query import QueryResult, activity, tables
from mpiscope.analysis.query.selection import RANK, Selection
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_SHAPE = ["position", "tool", "kind", "enabled", "options"]
# One command reaches the ranks at slightly different times.
_SAME_CHANGE_NS = 10**9
_SYNCHRONOUS = {
    "MPI_Send": "MPI_Ssend",
    "MPI_Isend": "MPI_Issend",
    "MPI_Send_init": "MPI_Ssend_init",
}


class Step(NamedTuple):
    """Whether a layer wraps the function that reaches it, and the function that goes on."""

    wraps: bool
    passes_on: str


def grouped(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """A row for each layer of each distinct stack. `group` 0 is that of the most ranks."""
    result = tables.stack_layers(snapshot, selection)
    dropped = tables.ranks(snapshot).table.select(*RANK, "dropped")
    layers = activity.latest_generation(result.table).join(dropped, on=RANK, how="left")
    groups = (
        layers.group_by("rank")
        .agg(shape=pl.struct(_SHAPE).sort_by("position").struct.json_encode().str.join())
        .group_by("shape")
        .agg(ranks=pl.col("rank").sort())
        .sort(pl.col("ranks").list.len(), pl.col("ranks").list.first(), descending=[True, False])
        .with_row_index("group")
        .select("group", rank="ranks")
        .explode("rank")
    )
    timed = pl.col("self_ns").is_not_null().any()
    table = (
        layers.join(groups, on="rank")
        .group_by("group", *_SHAPE)
        .agg(
            pl.sum("calls", "passed_by", "errors", "dropped"),
            pl.first("origin", "functions"),
            pl.any("serves"),
            pl.min("added_ns"),
            pl.col("traceback").drop_nulls().first(),
            pl.when(timed).then(pl.sum("self_ns")),
            ranks=pl.col("rank").sort(),
        )
        .sort("group", "position")
    )
    return QueryResult(table, result.gaps)


def path(stack: Sequence[Row], function: str) -> list[Step]:
    """A step for each layer. Of the user's own tools, each is taken to pass a call on as it is."""
    steps = []
    for layer in stack:
        wraps = layer["kind"] == "recorder" or function in (layer["functions"] or ())
        if wraps and layer["enabled"] and _is_sync_sends(layer):
            function = _SYNCHRONOUS[function]
        steps.append(Step(wraps, function))
    return steps


def _is_sync_sends(layer: Row) -> bool:
    """It may have been given any name. A `delay` wraps these functions only through an option."""
    wrapped = set(layer["functions"] or ())
    return layer["kind"] == "builtin" and not layer["options"] and wrapped <= _SYNCHRONOUS.keys()


def history(snapshot: Snapshot) -> pl.DataFrame:
    """Changes of the stacks, newest first, with the ranks that made each."""
    key = ["generation", "tool", "change"]
    apart = pl.col("time_ns").diff() > _SAME_CHANGE_NS
    return (
        snapshot.table("stack_changes")
        .sort("time_ns")
        .with_columns(burst=apart.fill_null(True).cum_sum().over(key))
        .with_columns(again=pl.int_range(pl.len()).over(*key, "burst", "rank"))
        .group_by(*key, "burst", "again")
        .agg(pl.min("time_ns"), ranks=pl.col("rank").sort())
        .sort("time_ns", "tool", descending=True)
        .select("time_ns", "tool", "change", "ranks")
    )


def function_names(snapshot: Snapshot) -> list[str]:
    """The functions that the program has called."""
    called = snapshot.sums("totals").select(pl.col("function").unique())
    return snapshot.table("functions").join(called, on="function")["name"].unique().sort().to_list()
