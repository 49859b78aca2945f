"""Matching the stream a batch at a time, keeping only the rows whose partners have not come."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from mpiscope.analysis.matching import pairing
from mpiscope.analysis.matching.pairing import CHANNEL, MESSAGE
from mpiscope.analysis.matching.stages import Stages
from mpiscope.analysis.query import joining
from mpiscope.analysis.query.joining import where
from mpiscope.analysis.query.names import is_function, latest_communicators
from mpiscope.analysis.query.operations import flagged, is_op
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.analysis.waits import collectives, wait_states
from mpiscope.analysis.waits.collectives import INSTANCE
from mpiscope.recording.codes import PERSISTENT_TAG_STEP
from mpiscope.recording.schema import TABLES, Flag, Op
from mpiscope.recording.snapshot import Snapshot, derived

# Past this many, the oldest open rows are given up: their partners were most likely lost.
_MOST_OPEN = 500_000
_MOST_PROBES = 50_000

_COMM = ["generation", "comm"]
_NOTHING = TABLES["records"].columns.to_frame()
_NO_CHANNELS = pl.DataFrame(schema=dict.fromkeys(CHANNEL, pl.Int32))
# What the matchers need of a record.
_OPERATION = [*THREAD, "seq", "function", "site", "context", "start_ns", "end_ns"]
_OPERATION += ["op", "flags", "comm", "peer", "tag", "ordinal", "request"]
_TIMES = [*THREAD, "seq", "repeats", "start_ns", "end_ns"]


@dataclass(frozen=True)
class BatchWaits:
    spans: pl.DataFrame
    # Waits in operations that are not over on every side. The next batch finds them again.
    provisional: pl.DataFrame
    # Operations that will never be matched: `generation`, `rank`, `start_ns` and `end_ns`.
    unmatched: pl.DataFrame


class MessageMatcher:
    """Pairs sends with receives, and finds which of the two waited."""

    def __init__(self) -> None:
        self._rows = _NOTHING.select(_OPERATION)
        self._probes = _NOTHING
        self._last_calls = _NOTHING.select(_TIMES)
        self._absences = pl.DataFrame()
        # Channels whose numbers have proved to be out of step.
        self.shifted = _NO_CHANNELS

    def feed(self, snapshot: Snapshot, records: pl.DataFrame) -> BatchWaits:
        # Sizes serve only to catch the shifted channels of late ranks.
        is_late = pairing.any_late(snapshot)
        new = pairing.point_to_point(records) if is_late else records.select(_OPERATION)
        rows = pl.concat([self._rows, new], how="diagonal", rechunk=True)
        stages = Stages(rows)
        if is_late:
            shifted = pairing.shifted_channels(
                snapshot, pairing.sends(stages), pairing.receives(stages)
            )
            self.shifted = pl.concat([self.shifted, shifted]).unique()
        sent = pairing.with_trusted(snapshot, stages.sends(), self.shifted)
        received = stages.receives()
        trusted = sent.drop_in_place("trusted")
        theirs = received.rename({"post": "r_post", "done": "r_done"})
        pairs = joining.join(where(sent, trusted), theirs, MESSAGE, "inner")
        pairs = self._with_probes(pairs, rows, records)

        is_done = pairs["done"] >= 0
        over = where(pairs, is_done)
        untrusted = sent["post"].filter(~trusted & (sent["done"] >= 0)).to_numpy()
        taken = received["done"].to_numpy()
        racing = taken[stages.flagged(Flag.UNCERTAIN)[taken]]
        paired = over["post"].to_numpy(), over["r_done"].to_numpy()
        alone = np.flatnonzero(stages.lack_partner())
        self._rows, given_up = _split_off_oldest(stages.rest(*paired, untrusted, racing, alone))
        unmatched = joining.take(rows, _OPERATION, np.concatenate([untrusted, racing]))

        late, provisional = (
            wait_states.late_messages(rows, each, self._probes, _matching_probes(snapshot))
            for each in (over, where(pairs, ~is_done))
        )
        if self._probes.height:
            call = [*THREAD, "seq"]
            claimed = joining.take(self._probes, call, over["probe"].to_numpy())
            self._probes = self._probes.filter(~joining.is_in(self._probes, claimed, call))
            self._probes = self._probes.tail(_MOST_PROBES)
        return BatchWaits(
            pl.concat([late, wait_states.no_progress(rows, over, self._absences)]),
            provisional,
            _times_of(unmatched, given_up),
        )

    def unnumbered(self) -> pl.DataFrame:
        """Receives that are complete, but wait on an earlier wildcard for their ordinal."""
        complete = self._rows.filter(is_op(Op.RECEIVE), flagged(Flag.COMPLETES))
        if not complete["ordinal"].has_nulls():
            return _times_of(_NOTHING)
        waiting = Stages(self._rows).receives().filter(pl.col("ordinal").is_null())
        return _times_of(self._rows[waiting["done"]])

    def note_absences(self, records: pl.DataFrame) -> None:
        """Comes before `feed`, with each call's own start."""
        calls = pl.concat([self._last_calls, records.select(_TIMES)], rechunk=True)
        away, self._last_calls = wait_states.absences(calls)
        self._absences = pl.concat([self._absences, away], how="diagonal").tail(_MOST_OPEN)

    def _with_probes(
        self, pairs: pl.DataFrame, rows: pl.DataFrame, records: pl.DataFrame
    ) -> pl.DataFrame:
        """Add as `probe` the number of the last probe that found a message on a receive's channel,
        if the program probes."""
        if (records["op"] == int(Op.PROBE)).any():
            found = is_op(Op.PROBE) & ~flagged(Flag.POLL) & pl.col("peer").is_not_null()
            self._probes = pl.concat([self._probes, records.filter(found)], rechunk=True)
        if self._probes.is_empty():
            return pairs
        probes = self._probes.select(
            *_COMM, "tag", "end_ns", source="peer", dest="rank", probe=pl.int_range(pl.len())
        )
        return (
            pairs.hstack(joining.take(rows, ["start_ns"], pairs["r_post"].to_numpy()))
            .sort("start_ns")
            .join_asof(
                probes.sort("end_ns"),
                left_on="start_ns",
                right_on="end_ns",
                by=CHANNEL,
                check_sortedness=False,
            )
            .select(*pairs.columns, pl.col("probe").fill_null(-1))
        )


class CollectiveMatcher:
    """Brings together the ranks' calls of each collective, and finds which of them waited."""

    def __init__(self) -> None:
        self._rows = _NOTHING.select(_OPERATION)

    def feed(self, snapshot: Snapshot, records: pl.DataFrame) -> BatchWaits:
        is_stage = records["flags"].to_numpy() & (Flag.POSTS | Flag.COMPLETES).value != 0
        ours = np.flatnonzero(is_stage & (records["op"].to_numpy() == Op.COLLECTIVE.value))
        new = self._with_instances(joining.take(records, _OPERATION, ours))
        known = new.select(pairing.on_verified(snapshot)).to_series() & new["ordinal"].is_not_null()
        rows = pl.concat([self._rows, where(new, known)], rechunk=True)
        made_by = (pl.col("tag") % PERSISTENT_TAG_STEP).cast(pl.UInt16)
        posts = where(rows, _has(rows, Flag.POSTS)).select(
            *INSTANCE,
            "rank",
            root="peer",
            post_function=pl.when(flagged(Flag.PERSISTENT)).then(made_by).otherwise("function"),
            entered_ns="start_ns",
        )
        done = where(rows, _has(rows, Flag.COMPLETES))
        done = done.select(*INSTANCE, "rank", pairing.call_as(""))
        posts = joining.join(posts, _sides(snapshot), [*_COMM, "rank"], "inner")
        posts = where(posts, posts["size"] == pl.Series(joining.group_sizes(posts, INSTANCE)))
        entries = joining.join(posts, done, [*INSTANCE, "rank"], "left")
        entries = joining.join(entries, collectives.patterns(snapshot), ["post_function"], "inner")
        entries = _with_progress(entries)
        over = where(entries, entries["over"])
        unfinished = where(rows, ~joining.is_in(rows, over, INSTANCE))
        self._rows, given_up = _split_off_oldest(unfinished)
        unknown = where(new, ~known & _has(new, Flag.POSTS))
        unplaced = collectives.without_neighbors(snapshot, over)
        return BatchWaits(
            collectives.late_ranks(snapshot, where(over, over["alike"])),
            collectives.late_ranks(snapshot, where(entries, entries["alike"] & ~entries["over"])),
            _times_of(unknown, where(over, ~over["alike"]), unplaced, given_up),
        )

    def _with_instances(self, new: pl.DataFrame) -> pl.DataFrame:
        """Give each row all of `INSTANCE`. Only the start of a persistent collective has it."""
        persistent = flagged(Flag.PERSISTENT)
        new = new.with_columns(tag=pl.when(persistent).then("tag").otherwise(-1))
        if not _has(new, Flag.PERSISTENT).any():
            return new
        starts = pl.concat([self._rows, new]).filter(persistent, flagged(Flag.POSTS))
        starts = starts.select(*RANK, "request", start_tag="tag", start_ordinal="ordinal")
        return (
            new.join(starts, on=[*RANK, "request"], how="left", maintain_order="left")
            .with_columns(
                tag=pl.coalesce("tag", "start_tag"), ordinal=pl.coalesce("ordinal", "start_ordinal")
            )
            .select(new.columns)
        )


@derived("functions")
def _matching_probes(snapshot: Snapshot) -> list[int]:
    probes = is_function(snapshot, "MPI_Mprobe", "MPI_Improbe")
    return snapshot.table("functions").filter(probes)["function"].to_list()


@derived("communicators")
def _sides(snapshot: Snapshot) -> pl.DataFrame:
    """Each member's `side` of its communicator, the side that it `awaits`, its `position` among
    them all, and their `size`."""
    comms = latest_communicators(snapshot).filter("verified")
    inter = pl.col("remote").list.len().fill_null(0) > 0
    groups = pl.concat(
        comms.select(*_COMM, rank=group, side=pl.lit(side), awaits=inter ^ side)
        for side, group in ((False, "members"), (True, "remote"))
    )
    members = groups.explode("rank", empty_as_null=False, keep_nulls=False)
    return members.with_columns(
        size=pl.len().over(_COMM), position=pl.int_range(pl.len()).over(_COMM)
    )


def _with_progress(entries: pl.DataFrame) -> pl.DataFrame:
    """Add whether all entries of a row's collective are `alike` in function, and are `over`."""
    groups = joining.group_numbers(entries, INSTANCE)
    functions = entries["post_function"].to_numpy()
    any_function = np.zeros(groups.max(initial=0) + 1, functions.dtype)
    any_function[groups] = functions
    faults = {
        "alike": functions != any_function[groups],
        "over": entries["end_ns"].is_null().to_numpy(),
    }
    return entries.hstack(
        [pl.Series(name, ~np.isin(groups, groups[wrong])) for name, wrong in faults.items()]
    )


def _has(rows: pl.DataFrame, flag: Flag) -> pl.Series:
    return pl.Series(rows["flags"].to_numpy() & flag.value != 0)


def _split_off_oldest(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows to keep, and those to give up."""
    return rows.tail(_MOST_OPEN), rows.head(max(rows.height - _MOST_OPEN, 0))


def _times_of(*operations: pl.DataFrame) -> pl.DataFrame:
    return pl.concat(
        pl.DataFrame([rows[name] for name in (*RANK, "start_ns", "end_ns")]) for rows in operations
    )
