"""How much was lost, where and when."""

from dataclasses import dataclass

import polars as pl

from mpiscope.analysis.query import QueryResult, tables
from mpiscope.analysis.query.selection import RANK, BoundSelection, Selection
from mpiscope.recording.snapshot import Snapshot


@dataclass(frozen=True)
class Count:
    calls: int
    others: int


def count(snapshot: Snapshot) -> Count:
    drops = snapshot.table("drops")
    if drops.is_empty():
        return Count(0, 0)
    calls = int(drops.filter(name="calls")["count"].sum())
    return Count(calls, int(drops["count"].sum()) - calls)


def drops(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """The public table. Unlike `in_selection`, it always has the losses of no one rank."""
    every, damaged = tables.drops(snapshot)
    table, gaps = tables.touching(snapshot, every, selection)
    return QueryResult(table, (*damaged, *gaps))


def in_selection(snapshot: Snapshot, selection: Selection) -> QueryResult:
    """The losses that may touch the selection, each in full."""
    drops, gaps = tables.drops(snapshot, selection)
    return QueryResult(BoundSelection(snapshot, selection).overlapping(drops), gaps)


def by_cause(drops: pl.DataFrame) -> pl.DataFrame:
    """The rows of `drops`, summed by what was lost and at which stage."""
    return (
        drops.group_by("stage", "name")
        .agg(
            pl.sum("count"),
            pl.min("start_ns"),
            pl.max("end_ns"),
            ranks=pl.col("rank").drop_nulls().unique().sort(),
        )
        .sort("count", "stage", "name", descending=[True, False, False])
    )


def event_causes(snapshot: Snapshot, selection: Selection) -> pl.DataFrame:
    """The lost events that may touch the selection, by name, source and reason.

    `unreported` counts those of the whole run that no dropped handler has been told of.
    """
    key = [*RANK, "name"]
    spans = in_selection(snapshot, selection).table.filter(stage="event")
    details = snapshot.table("event_drops").filter(selection.has_rank())
    cause = ["name", "origin", "reason"]
    unreported = details.group_by(cause).agg(
        unreported=pl.sum("dropped") - pl.sum("reported"), demanded=pl.last("demanded")
    )
    return (
        details.filter(pl.col("dropped") > 0)
        .join(
            spans.select(*key, "start_ns", "end_ns").unique(),
            left_on=[*key, "time_ns"],
            right_on=[*key, "end_ns"],
        )
        .group_by(cause)
        .agg(
            pl.min("start_ns"),
            count=pl.sum("dropped"),
            end_ns=pl.max("time_ns"),
            ranks=pl.col("rank").unique(),
        )
        .join(unreported, on=cause, nulls_equal=True)
        .sort("count", "name", descending=[True, False])
    )


def merge_nearby(drops: pl.DataFrame, apart_ns: float) -> pl.DataFrame:
    """Each rank's losses of each name, joined where no more than `apart_ns` lies between them."""
    key = ["rank", "name"]
    if drops.is_empty():
        return pl.DataFrame([drops[name] for name in (*key, "start_ns", "end_ns", "count")])
    apart = pl.col("start_ns") > pl.col("end_ns").cum_max().shift() + apart_ns
    return (
        drops.sort("start_ns")
        .with_columns(group=apart.fill_null(True).cum_sum().over(key))
        .group_by(*key, "group", maintain_order=True)
        .agg(pl.min("start_ns"), pl.max("end_ns"), pl.sum("count"))
        .drop("group")
    )
