"""How well the clocks of a run's nodes agree, and what cannot be told because of it."""

import polars as pl

from mpiscope._wording import duration_text
from mpiscope.analysis.query.selection import RANK
from mpiscope.recording.snapshot import Snapshot

# Two nodes may have one host name, and earlier recordings have only that.
_CLOCK = pl.concat_str("host", "node", separator=" ", ignore_nulls=True).alias("clock")


def worst_uncertainty_ns(snapshot: Snapshot) -> int:
    """The most by which any time may differ from the hub's clock. 0 on one node."""
    return int(snapshot.table("clocks")["uncertainty_ns"].to_numpy().max(initial=0))


def caveat(snapshot: Snapshot) -> str | None:
    stated = snapshot.table("clocks")
    if stated.is_empty():
        return None
    latest = stated.group_by(_CLOCK).agg(pl.last("uncertainty_ns"))["uncertainty_ns"]
    return (
        f"Other nodes' clocks are within {duration_text(int(latest.to_numpy().max()))} of the "
        f"hub's ({duration_text(worst_uncertainty_ns(snapshot))} at worst). Shorter waits between "
        "nodes are left out."
    )


def with_uncertainty(snapshot: Snapshot, rows: pl.DataFrame, rank: str, time: str) -> pl.DataFrame:
    """Adds the `clock` of the column `rank`, and its `uncertainty_ns` at the column `time`."""
    nodes = snapshot.table("ranks").select(*RANK, _CLOCK).unique(RANK).rename({"rank": rank})
    stated = snapshot.table("clocks").sort("time_ns", maintain_order=True)
    # A node's first row also holds for all that came before it.
    stated = stated.select(
        _CLOCK,
        "uncertainty_ns",
        _from=pl.when(_CLOCK.is_first_distinct()).then(-(2**62)).otherwise("time_ns"),
    ).sort("_from", maintain_order=True)
    return (
        rows.with_row_index("_row")
        .join(nodes, on=["generation", rank], how="left")
        .sort(time)
        .join_asof(stated, left_on=time, right_on="_from", by="clock", check_sortedness=False)
        .with_columns(pl.col("uncertainty_ns").fill_null(0))
        .sort("_row")
        .drop("_row", "_from")
    )


def drop_uncertain_waits(snapshot: Snapshot, spans: pl.DataFrame) -> pl.DataFrame:
    """The spans of waiting but for those that the error of two nodes' clocks could account for."""
    if spans.is_empty() or snapshot.table("clocks").is_empty():
        return spans
    length = spans["until_ns"] - spans["since_ns"]
    told = length > 2 * worst_uncertainty_ns(snapshot)
    short = spans.select("generation", "rank", "caused_by", "since_ns", "until_ns").filter(~told)
    waiter = with_uncertainty(snapshot, short, "rank", "since_ns")
    cause = with_uncertainty(snapshot, short, "caused_by", "until_ns")
    longer = length.filter(~told) > waiter["uncertainty_ns"] + cause["uncertainty_ns"]
    together = waiter["clock"].eq_missing(cause["clock"])
    return spans.filter(told.scatter((~told).arg_true(), longer | together))
