"""What the agents read through MPI_T, arranged to compare ranks: cvars, pvars and events."""

from dataclasses import dataclass

import polars as pl

from mpiscope.analysis.mpit import settings
from mpiscope.analysis.query import QueryResult, activity, incomplete, tables
from mpiscope.analysis.query.presence import with_rank_end
from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.recording.snapshot import Snapshot, derived

PVAR = ["name", "var_class", "object"]
# The classes that only grow, and so are read as rates.
SUMS = ("counter", "aggregate", "timer")

# Name, class and bound object.
Pvar = tuple[str | None, ...]


@dataclass(frozen=True)
class CvarFilter:
    """`only` is "changed", "differing" or None."""

    search: str = ""
    category: str | None = None
    only: str | None = None


def cvar_values(snapshot: Snapshot, wanted: CvarFilter) -> QueryResult:
    """The cvars that pass, each with its distinct `values` and their ranks, its `pending` value,
    and whether it was `changed`: set at launch, written, or no longer as it was first read.
    It is `removed` if its tool is."""
    described = tables.catalog(snapshot).table.filter(kind="cvar").unique("name")
    values = _values_by_name(snapshot)
    changed = {*values.filter("moved")["name"], *settings.set_by_user(snapshot)["name"]}
    pending = settings.writes(snapshot).filter(state="pending").unique("name")
    table = (
        described.join(values.drop("moved"), on="name", how="full", coalesce=True)
        .join(pending.select("name", pending="value"), on="name", how="left")
        .with_columns(settings.is_removed(snapshot), changed=pl.col("name").is_in(list(changed)))
    )
    text = pl.concat_str("name", "description", separator=" ", ignore_nulls=True).str.to_lowercase()
    tests = [text.str.contains(word, literal=True) for word in wanted.search.lower().split()]
    if wanted.category is not None:
        tests.append(pl.col("category") == wanted.category)
    if wanted.only == "changed":
        tests.append(pl.col("changed") | pl.col("pending").is_not_null())
    elif wanted.only == "differing":
        tests.append(pl.col("values").list.len() > 1)
    return QueryResult(
        table.filter(pl.lit(True), *tests).sort("name"),
        incomplete.damaged(snapshot, *tables.CVAR_TABLES),
    )


@derived(*tables.CVAR_TABLES)
def _values_by_name(snapshot: Snapshot) -> pl.DataFrame:
    groups = settings.present_values(snapshot).group_by("name")
    return groups.agg(pl.any("moved"), values=pl.struct("value", "ranks"))


def cvar_categories(snapshot: Snapshot) -> list[tuple[str, int]]:
    """Each category with the number of its cvars."""
    cvars = tables.catalog(snapshot).table.filter(kind="cvar").drop_nulls("category")
    return list(cvars.group_by("category").len().sort("category").iter_rows())


def _watchers(snapshot: Snapshot, kind: str) -> pl.DataFrame:
    """By name, class and object: the `ranks` that follow it now, and the last `note`."""
    log = snapshot.table("watches").filter(kind=kind, generation=newest_generation(snapshot))
    last = with_rank_end(snapshot, log.unique([*PVAR, "rank"], keep="last", maintain_order=True))
    follows = pl.col("active") & pl.col("rank_end_ns").is_null()
    return last.group_by(PVAR).agg(pl.last("note"), ranks=pl.col("rank").filter(follows).sort())


def pvar_choices(snapshot: Snapshot) -> pl.DataFrame:
    """Every pvar, once for each object that it was watched on, with how far it has `moved`, the
    time of its last sample in `last_ns`, and whether its tool was `removed`."""
    described = tables.catalog(snapshot).table.filter(kind="pvar")
    extremes = snapshot.reduce_chunks("pvars", _extremes)
    sampled = extremes.group_by(PVAR).agg(pl.max("last_ns"), moved=pl.max("most") - pl.min("least"))
    return (
        described.select("name", "var_class", "binding", "provider", "description")
        .join(sampled, on=PVAR[:2], how="full", coalesce=True)
        .join(_watchers(snapshot, "pvar"), on=PVAR, how="left", nulls_equal=True)
        .with_columns(settings.is_removed(snapshot))
        .sort(PVAR)
    )


def _extremes(samples: pl.DataFrame) -> pl.DataFrame:
    return samples.group_by(PVAR).agg(
        least=pl.min("value"), most=pl.max("value"), last_ns=pl.max("time_ns")
    )


def _is_pvar(pvar: Pvar) -> list[pl.Expr]:
    return [pl.col(name).eq_missing(wanted) for name, wanted in zip(PVAR, pvar, strict=True)]


def _samples(snapshot: Snapshot, pvar: Pvar) -> pl.DataFrame:
    """A pvar's samples, each with the time when its `watch` began. Sums restart at that time."""
    began = (
        snapshot.table("watches")
        .filter(*_is_pvar(pvar), active=True, kind="pvar")
        .select(*RANK, "peers", watch="time_ns")
        .sort("watch")
    )
    return (
        snapshot.table("pvars")
        .filter(_is_pvar(pvar))
        .sort("time_ns", maintain_order=True)
        .join_asof(began, left_on="time_ns", right_on="watch", by=RANK, check_sortedness=False)
    )


def pvar_series(snapshot: Snapshot, pvar: Pvar, step_ns: int) -> QueryResult:
    """A pvar on each rank and in each `watch`, summed over its elements.

    A sum keeps the end of each step, with the `rate` a second since the row before. Any other
    class keeps the peak of each step too.
    """
    line = [*RANK, "watch"]
    # An element keeps its value until its next sample.
    change = pl.col("value") - pl.col("value").shift(fill_value=0).over(*line, "element")
    time, value = pl.col("time_ns"), pl.col("value")
    step = [*line, time // max(step_ns, 1)]
    kept = (time == time.max()).over(step) | (time == time.min()).over(line)
    if pvar[1] not in SUMS:
        kept |= (pl.int_range(pl.len()) == value.arg_max()).over(step)
    table = (
        _samples(snapshot, pvar)
        .with_columns(change=change)
        .group_by(*line, "time_ns", maintain_order=True)
        .agg(pl.sum("change"))
        .select(*line, "time_ns", value=pl.col("change").cum_sum().over(line))
        .filter(kept)
        .with_columns(rate=(value.diff() / time.diff() * 1e9).over(line))
    )
    return QueryResult(table, incomplete.note_gaps(snapshot, "pvars"))


def pvar_by_peer(snapshot: Snapshot, pvar: Pvar, end_ns: int) -> pl.DataFrame:
    """The last `value` up to `end_ns` for each rank and `peer`. Empty unless elements are peers."""
    samples = _samples(snapshot, pvar).filter(pl.col("time_ns") <= end_ns).drop_nulls("peers")
    return (
        activity.latest_generation(samples)
        .filter(pl.col("watch") == pl.max("watch").over("rank"))
        .unique(["rank", "element"], keep="last")
        .select("rank", "value", peer=pl.col("peers").list.get("element", null_on_oob=True))
        .filter(pl.col("peer") >= 0)
    )


def event_types(snapshot: Snapshot) -> QueryResult:
    """Every type of event, with the `ranks` that subscribe, its `count` and its `last` fields."""
    counts = snapshot.reduce_chunks("events", _count_events).sort("time_ns")
    seen = counts.group_by("name").agg(pl.sum("count"), pl.last("last"))
    table = (
        tables.catalog(snapshot)
        .table.filter(kind="event")
        .join(_watchers(snapshot, "event").select("name", "ranks", "note"), on="name", how="left")
        .join(seen, on="name", how="left")
        .with_columns(settings.is_removed(snapshot))
        .sort("name")
    )
    return QueryResult(table, incomplete.event_gaps(snapshot))


def _count_events(events: pl.DataFrame) -> pl.DataFrame:
    last = pl.col("fields").get(pl.col("time_ns").arg_max())
    return events.group_by("name").agg(pl.max("time_ns"), count=pl.len().cast(pl.Int64), last=last)
