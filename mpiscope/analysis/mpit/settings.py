"""The cvars that the user has set, at launch or since, and how to set them again."""

import shlex
from collections.abc import Iterable

import polars as pl

from mpiscope._wording import ranks_text
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.analysis.query.tables import CVAR_TABLES
from mpiscope.mpit._vendors import VENDORS, environment_names
from mpiscope.recording.snapshot import Snapshot, derived


def _by_value(cvars: pl.DataFrame) -> pl.DataFrame:
    # Thousands of ranks have a thousand cvars each, and nearly all have one value everywhere.
    groups = cvars.with_row_index("nth").group_by("generation", "name", "value")
    return groups.agg("rank", "nth", "time_ns").with_row_index("group")


@derived(*CVAR_TABLES)
def present_values(snapshot: Snapshot) -> pl.DataFrame:
    """Each `name` and `value` since the last restart, with the `ranks` that have it now and
    whether it has `moved` on any of them since it was first read.

    `ranks` may be null for a cvar that has only ever had one value.
    """
    own = _own_values(snapshot)
    lists = snapshot.table("cvar_lists").join(_readings(snapshot), on="cvar_list", how="semi")
    differs = pl.col("name").is_in(own["name"].implode()) | (
        pl.col("value").n_unique().over("name") > 1
    )
    shared = (
        _readings(snapshot)
        .join(lists.filter(differs), on="cvar_list")
        .join(
            own.head(own.height if lists.height else 0).explode("rank", "time_ns"),
            on=["rank", "name", "time_ns"],
            how="anti",
        )
    )
    read = pl.concat([_by_value(shared).with_columns(chunk=pl.lit(0, pl.UInt32)), own])
    same = lists.filter(~differs).unique("name").select("name", "value", moved=False)
    return pl.concat([_with_holders(read), same], how="diagonal")


def _own_values(snapshot: Snapshot) -> pl.DataFrame:
    """The table `cvars` since the last restart, by `chunk`, name and value."""
    chunk = (pl.col("group") == 0).cum_sum()
    own = snapshot.reduce_chunks("cvars", _by_value).with_columns(chunk=chunk)
    return _since_last_reading(snapshot, own)


def _readings(snapshot: Snapshot) -> pl.DataFrame:
    return _since_last_reading(snapshot, snapshot.table("cvar_readings"))


def _since_last_reading(snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
    """The rows of the last generation that has read any cvar."""
    read = snapshot.reduce_chunks("cvars", _by_value), snapshot.table("cvar_readings")
    return rows.filter(generation=pl.concat(each["generation"] for each in read).max() or 0)


def _with_holders(read: pl.DataFrame) -> pl.DataFrame:
    varies = pl.col("value").n_unique().over("name") > 1
    varied = (
        read.filter(varies)
        .explode("rank", "nth", "time_ns")
        .sort("time_ns", "chunk", "nth")
        .group_by("rank", "name")
        .agg(pl.last("value"), moved=pl.first("value") != pl.last("value"))
        .group_by("name", "value")
        .agg(pl.any("moved"), ranks=pl.col("rank").sort())
    )
    uniform = (
        read.filter(~varies)
        .group_by("name", "value")
        .agg(moved=pl.lit(False), ranks=pl.col("rank").explode())
        .with_columns(pl.col("ranks").list.sort().list.unique(maintain_order=True))
    )
    return pl.concat([varied, uniform]).sort(pl.col("ranks").list.first())


def is_removed(snapshot: Snapshot) -> pl.Expr:
    """Whether a row's `provider` is a tool that no rank has any more. The catalog keeps those."""
    stacks = snapshot.table("stacks").filter(generation=newest_generation(snapshot))
    present = [*VENDORS, "recorder", *stacks["tool"].unique()]
    return (~pl.col("provider").is_in(present)).fill_null(False).alias("removed")


def set_by_user(snapshot: Snapshot, at_launch: bool = True) -> pl.DataFrame:
    """The present values of the cvars that the user set: name, value, ranks, everywhere, the
    environment `variable`, and whether MPI has `refused` to start with the value.

    Without `at_launch`, only the cvars that were written while running.
    """
    written = set(snapshot.table("cvar_writes").filter(state="written")["name", "value"].rows())
    launched = set(snapshot.info.get("cvars") or ()) if at_launch else set()
    names = launched | {name for name, _ in written}
    refused = snapshot.info.get("refused_cvars") or {}
    # A restart may have left a written value out, and the default is not the user's setting.
    is_set = pl.col("moved") | pl.col("name").is_in(list(launched)) | _is_one_of(written)
    existing = snapshot.table("catalog").filter(~is_removed(snapshot), kind="cvar")
    named = existing.filter(pl.col("name").is_in(list(names)))["provider", "name", "description"]
    variables = {row[1]: environment_names(*row)[0] for row in named.rows()}
    is_named = pl.col("name").is_in(list(variables))
    readers = _readings(snapshot).join(
        snapshot.table("cvar_lists").filter(is_named), on="cvar_list"
    )
    return (
        present_values(snapshot)
        .filter(is_named)
        .join(
            readers.group_by("name").agg(readers=pl.col("rank").unique().sort()),
            on="name",
            how="left",
        )
        .with_columns(pl.coalesce("ranks", "readers"))
        .filter(is_set.any().over("name"))
        .drop("moved", "readers")
        .with_columns(
            refused=_is_one_of((name, value) for name in refused for value in refused[name]),
            everywhere=pl.col("ranks").list.len() == activity.rank_count(snapshot),
            variable=pl.col("name").replace_strict(variables, return_dtype=pl.String),
        )
        .sort("name", pl.col("ranks").list.first())
    )


def _is_one_of(names_and_values: Iterable[tuple[str, str]]) -> pl.Expr:
    listed = [f"{name}={value}" for name, value in names_and_values]
    return pl.concat_str("name", "value", separator="=").is_in(listed)


def export_lines(snapshot: Snapshot) -> str:
    """Lines for a job script. A value that only some ranks have is a comment."""
    lines = []
    for row in set_by_user(snapshot).filter(refused=False).to_dicts():
        line = f"export {row['variable']}={shlex.quote(row['value'])}"
        if not row["everywhere"]:
            line = "\n".join(
                f"# {part}" for part in f"On {ranks_text(row['ranks'])}: {line}".splitlines()
            )
        lines.append(f"{line}\n")
    return "".join(lines)


def writes(snapshot: Snapshot) -> pl.DataFrame:
    """The log of writes, with one row for all the ranks that one write reached, the latest first.

    A pending write is there only for as long as it is pending.
    """
    # Every refresh asks, and an empty log gives the same whatever the ranks do.
    empty = snapshot.table("cvar_writes").is_empty()
    return (derived("cvar_writes")(_writes) if empty else _writes)(snapshot)


def _writes(snapshot: Snapshot) -> pl.DataFrame:
    log = snapshot.table("cvar_writes")
    running = activity.current_ranks(snapshot).filter(~pl.col("state").is_in(["finished", "dead"]))
    waiting = log.unique([*RANK, "name"], keep="last").filter(state="pending")
    if not snapshot.live:
        running = running.clear()
    never = pl.lit("The ranks ended first.")
    abandoned = waiting.join(running, on=RANK, how="anti").with_columns(
        state=pl.lit("cancelled"), note=never
    )
    rows = pl.concat(
        [
            log.filter(pl.col("state") != "pending"),
            waiting.join(running, on=RANK, how="semi"),
            abandoned,
        ]
    )
    alike = ["generation", "name", "value", "state", "note"]
    return (
        rows.with_columns(nth=pl.int_range(pl.len()).over(*alike, "rank"))
        .sort("time_ns")
        .group_by(*alike, "nth")
        .agg(
            pl.min("time_ns"),
            pl.col("previous").unique(maintain_order=True),
            ranks=pl.col("rank").sort(),
        )
        .drop("nth")
        .sort("time_ns", descending=True)
    )
