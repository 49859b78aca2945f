"""Sessions and process sets, compared across ranks."""

import polars as pl

from mpiscope.analysis.query import QueryResult, activity, incomplete, tables
from mpiscope.analysis.query.presence import with_rank_end
from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.recording.snapshot import Snapshot, derived

_SETS_AT_A_TIME = 512


@derived("psets", "member_lists")
def pset_groups(snapshot: Snapshot) -> QueryResult:
    """Each pset with the `ranks` that list it, and when each first did, in `seen_ns`.

    Sets that share a name but not members stay apart. One `appeared` if some rank's first list
    lacked it. `unlisted_by` are the ranks that have a list and no set of this name in it, and a set
    `overlaps` if another of its name shares only some of its members.
    """
    listed = snapshot.reduce_chunks("psets", _with_set_numbers)
    shared = snapshot.table("member_lists").with_columns(shared=pl.col("members").hash())
    listed = listed.join(
        shared.drop("members"), on="member_list", how="left", maintain_order="left"
    )
    listed = listed.with_columns(pl.coalesce("set", "shared"))
    sets = pl.concat(
        [listed.select("set", "members"), shared.select(set="shared", members="members")]
    )
    sets = sets.drop_nulls().unique("set")
    present = listed.drop("members").unique([*RANK, "session", "name"], keep="last")
    psets = activity.latest_generation(present)
    listing = psets["rank"].unique().sort().to_list()
    late = pl.col("first_seen_ns") > pl.min("first_seen_ns").over("rank")
    by_rank = (
        psets.with_columns(appeared=late)
        .sort("first_seen_ns")
        .unique(["rank", "name", "set"], keep="first")
        .sort("rank")
    )
    groups = (
        by_rank.group_by("name", "size", "set", "info")
        .agg(pl.any("appeared"), ranks="rank", seen_ns="first_seen_ns")
        .join(sets, on="set", how="left")
        .drop("set")
    )
    everyone = pl.lit(listing, pl.List(pl.Int32))
    names = by_rank.group_by("name").agg(listed=pl.col("rank").unique())
    names = names.select("name", unlisted_by=everyone.list.set_difference("listed").list.sort())
    members = groups.select("name", "members").drop_nulls().unique().explode("members")
    overlapping = members.filter(members.is_duplicated())["name"].unique().to_list()
    table = (
        groups.join(names, on="name")
        .with_columns(overlaps=pl.col("name").is_in(overlapping))
        .sort(
            pl.col("size").max().over("name"), "name", pl.col("ranks").list.first(),
            descending=[True, False, False], nulls_last=True,
        )
    )  # fmt: skip
    return QueryResult(table, incomplete.damaged(snapshot, "psets", "member_lists"))


def _with_set_numbers(psets: pl.DataFrame) -> pl.DataFrame:
    """Add `set`, which is the same for the same `members`, and keep few copies of those: in
    format 1 every rank lists the whole world, which grows with the square of the job."""
    members = pl.col("members")
    numbered = (
        part.with_columns(set=pl.when(members.is_not_null()).then(members.hash()))
        for part in psets.iter_slices(_SETS_AT_A_TIME)
    )
    first = pl.when(pl.col("set").is_first_distinct()).then(pl.int_range(pl.len()))
    parts = [part.with_columns(members.gather(first)) for part in numbered]
    return pl.concat(parts) if parts else psets.with_columns(set=pl.lit(None, pl.UInt64))


def session_groups(snapshot: Snapshot) -> QueryResult:
    """The n-th session of all the ranks that opened it alike.

    `open` ranks still have it, and `abandoned` ones have ended without finalizing it.
    """
    sessions, gaps = tables.sessions(snapshot)
    unfinalized, running = pl.col("end_ns").is_null(), pl.col("rank_end_ns").is_null()
    table = (
        with_rank_end(snapshot, sessions.filter(generation=newest_generation(snapshot)))
        .group_by("session", "thread_level", "info")
        .agg(
            ranks=pl.col("rank").sort(),
            open=pl.col("rank").filter(unfinalized & running),
            abandoned=pl.col("rank").filter(unfinalized & ~running),
            first_start_ns=pl.min("start_ns"),
            last_start_ns=pl.max("start_ns"),
            end_ns=pl.coalesce("end_ns", "rank_end_ns").max(),
        )
        .sort("session", pl.col("ranks").list.first())
    )
    return QueryResult(table, gaps)


def descendants(snapshot: Snapshot) -> pl.DataFrame:
    """The communicators since the last restart that come from a pset's group, freed or not."""
    comms = tables.communicators(snapshot).table
    comms = comms.filter(pl.col("generation") == newest_generation(snapshot))
    found = level = comms.filter(pl.col("session").is_not_null())
    while level.height:
        level = comms.join(level, left_on="parent", right_on="comm", how="semi").join(
            found, on="comm", how="anti"
        )
        found = pl.concat([found, level])
    return found.sort("comm")


def origins(snapshot: Snapshot, comms: pl.DataFrame) -> pl.DataFrame:
    """Each `session` and `pset` that one of `comms` was made from, and the `ranks` that did so.

    `ranks` is null where the recording has only what one member, which it does not name, said.
    """
    known = snapshot.table("comm_sessions").join(comms, on=["generation", "comm"], how="semi")
    by_rank = known.group_by("comm", "session", "pset").agg(ranks=pl.col("rank").unique().sort())
    others = comms.drop_nulls("session").join(by_rank, on="comm", how="anti")
    table = pl.concat([by_rank, others.select("comm", "session", "pset")], how="diagonal")
    return table.sort("session", "comm", "pset")
