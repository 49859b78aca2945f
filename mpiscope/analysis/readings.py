"""What the agents read from the library, arranged to compare ranks: cvars, pvars and psets."""

import polars as pl

from mpiscope.analysis import activity, tables
from mpiscope.analysis.answer import Answer
from mpiscope.analysis.selection import RANK
from mpiscope.recording.reader import Snapshot

PVAR = ["name", "var_class", "object"]


def cvar_values(snapshot: Snapshot, search: str) -> Answer:
    """The cvars whose name or description has every word of `search`.

    `values` holds each distinct value, with its ranks.
    """
    answer = tables.cvars(snapshot)
    described = tables.catalog(snapshot).table.filter(kind="cvar").unique("name")
    values = (
        activity.latest_generation(answer.table)
        .group_by("name", "value")
        .agg(ranks=pl.col("rank").sort())
        .sort(pl.col("ranks").list.first())
        .group_by("name")
        .agg(values=pl.struct("value", "ranks"))
    )
    text = pl.concat_str("name", "description", separator=" ", ignore_nulls=True).str.to_lowercase()
    found = [text.str.contains(word, literal=True) for word in search.lower().split()]
    table = described.join(values, on="name", how="full", coalesce=True)
    return Answer(table.filter(pl.lit(True), *found).sort("name"), answer.gaps)


def pvar_choices(snapshot: Snapshot) -> pl.DataFrame:
    """The pvars that have samples, with their description and whether they `moved`."""
    described = tables.catalog(snapshot).table.filter(kind="pvar")
    return (
        snapshot.table("pvars")
        .group_by(PVAR)
        .agg(moved=pl.min("value") != pl.max("value"))
        .join(described.select("name", "var_class", "description"), on=PVAR[:2], how="left")
        .sort(PVAR)
    )


def pvar_series(snapshot: Snapshot, pvar: tuple[str | None, ...], step_ns: int) -> Answer:
    """A pvar on each rank, summed over its elements. Each step keeps its peak and its end."""
    answer = tables.pvars(snapshot)
    samples = answer.table.filter(
        pl.col(name).eq_missing(wanted) for name, wanted in zip(PVAR, pvar, strict=True)
    ).sort("time_ns", maintain_order=True)
    # An element keeps its value until its next sample.
    change = pl.col("value") - pl.col("value").shift(fill_value=0).over(*RANK, "element")
    step = [*RANK, pl.col("time_ns") // max(step_ns, 1)]
    table = (
        samples.with_columns(change=change)
        .group_by(*RANK, "time_ns", maintain_order=True)
        .agg(pl.sum("change"))
        .select(*RANK, "time_ns", value=pl.col("change").cum_sum().over(RANK))
        .filter(
            (pl.int_range(pl.len()) == pl.col("value").arg_max()).over(step)
            | (pl.col("time_ns") == pl.max("time_ns")).over(step)
        )
    )
    return Answer(table, answer.gaps)


def pset_groups(snapshot: Snapshot) -> Answer:
    """Each pset with the ranks that list it. Sets that share a name but not members stay apart."""
    answer = tables.psets(snapshot)
    table = (
        activity.latest_generation(answer.table)
        .group_by("name", "size", "members", "info")
        .agg(pl.min("first_seen_ns"), ranks=pl.col("rank").unique().sort())
        .sort(
            pl.col("size").max().over("name"), "name", pl.col("ranks").list.first(),
            descending=[True, False, False],
        )
    )  # fmt: skip
    return Answer(table, answer.gaps)
