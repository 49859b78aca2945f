"""Sentences that say why a table is incomplete, which a result carries as its `gaps`."""

from collections.abc import Collection

import polars as pl

from mpiscope._wording import capitalized, count_text, listing, ranks_text
from mpiscope.analysis.query.selection import EVERYTHING, BoundSelection, Selection
from mpiscope.recording.snapshot import Snapshot, derived

# The names in `drops` that are not the names of events.
_NOT_EVENTS = (
    *("calls", "notes", "sites", "paths", "totals", "samples"),
    *("threads", "requests", "channels", "processes"),
)
_RUNNING = ("starting", "computing", "in_mpi", "idle")

_CAUSES = {
    "ring": "the ring overflowed; raise MPISCOPE_RING_RECORDS",
    "transport": "the hub was out of reach or behind",
    "rate": "the job made too many calls a second, so only some nodes were streamed",
    "disk": "the recording reached its budget or filled the disk",
    "event": "no callback was safe enough, or they came too fast; see the Dropped view",
}
_LIMITS = {
    "sites": "call sites, so some calls have no line",
    "totals": "rows of totals, so some calls are not counted under their own line, peer or region",
    "threads": "threads, so some calls were not recorded",
    "requests": "pending requests, so some messages cannot be followed",
    "channels": "channels, so some messages cannot be paired",
}


def dropped(
    snapshot: Snapshot,
    selected: BoundSelection,
    names: Collection[str],
    drops: pl.DataFrame | None = None,
) -> tuple[str, ...]:
    """A sentence for each kind of loss among `names` that touches the selection."""
    drops = snapshot.table("drops") if drops is None else drops
    if drops.height:
        drops = drops.filter(pl.col("name").is_in(list(names)), pl.col("count") > 0)
    if drops.is_empty():
        return ()
    # A limit, once passed, goes on costing detail.
    lasting = pl.when(~pl.col("name").is_in([*_LIMITS, "processes"])).then("end_ns")
    touching = selected.overlapping(drops.with_columns(end_ns=lasting))
    kinds = touching.group_by("name", maintain_order=True).agg(
        pl.sum("count"), pl.col("rank").drop_nulls().unique(), pl.col("stage").unique().sort()
    )
    return tuple(_describe(*kind) for kind in kinds.iter_rows())


def _describe(name: str, count: int, ranks: list[int], stages: list[str]) -> str:
    who = capitalized(ranks_text(ranks)) if ranks else "The run"
    if name == "processes":
        return f"Processes of a second MPI job or short of memory are not recorded: {count}."
    if name == "requests":
        return (
            f"{who} had {count_text(count, 'request')} that could not be followed (too many were "
            "pending, a receive was freed, or MPI gave no status), so bytes and pairs are missing."
        )
    if name == "paths":
        return (
            f"{who} made {count_text(count, 'call')} whose path is not known: it was too deep, "
            "one of too many, or through code that cannot be unwound. They still have their line."
        )
    if name == "samples":
        return f"{who} lost {count_text(count, 'sample')} ({_CAUSES['transport']})."
    if name in _LIMITS:
        return f"{who} passed the limit on {_LIMITS[name]}."
    noun = {"calls": "call record", "notes": "region or sample record"}.get(name, f"{name} event")
    causes = listing([_CAUSES.get(stage, stage) for stage in stages])
    return f"{who} lost {count_text(count, noun)} ({causes})."


def damaged(snapshot: Snapshot, *tables: str) -> tuple[str, ...]:
    """A sentence for each unreadable chunk of these tables. Ask after reading them."""
    return tuple(str(damage) for damage in snapshot.damage(*tables))


def never_closed(snapshot: Snapshot) -> tuple[str, ...]:
    """A sentence if the writer died, so that the ranks' states are those of its last commit."""
    if snapshot.live or snapshot.manifest.closed:
        return ()
    return (
        f"The recording was never closed: it stops {snapshot.now_ns / 1e9:.1f} s into the run.",
    )


def left_running(snapshot: Snapshot) -> tuple[str, ...]:
    """A sentence if the run's owner died, and the hub closed the recording before the job's end."""
    if not (snapshot.manifest.closed and snapshot.info.get("owner_died")):
        return ()
    ranks = snapshot.table("ranks")
    running = ranks.filter(pl.col("state").is_in(_RUNNING))["rank"]
    if ranks.height and running.is_empty():
        return ()
    return (
        f"The process that started the recording died, so it stops {snapshot.now_ns / 1e9:.1f} s "
        f"into the run, before the end of {ranks_text(running) if ranks.height else 'the job'}.",
    )


def missing_end(snapshot: Snapshot, selected: BoundSelection) -> tuple[str, ...]:
    """Why the selection's last moments may be missing, in cases that `drops` cannot count."""
    end_ns = selected.bounds[1]
    gaps = [*never_closed(snapshot), *left_running(snapshot)] if end_ns > snapshot.now_ns else []
    silent = unreachable(snapshot)
    if silent.height:
        silent = silent.filter(selected.selection.has_rank())
        if (lost := silent.filter(pl.col("seen_ns") < end_ns)).height:
            gaps.append(f"Contact with {ranks_text(lost['rank'])} was lost, with the latest calls.")
        if (unseen := silent.filter(pl.col("seen_ns").is_null())).height:
            gaps.append(f"Nothing of {ranks_text(unseen['rank'])} has reached the hub.")
    return tuple(gaps)


def note_gaps(snapshot: Snapshot, *tables: str, of: Selection = EVERYTHING) -> tuple[str, ...]:
    """Why tables that come from the ranks' notes are incomplete. Ask after reading them."""
    lost = dropped(snapshot, BoundSelection(snapshot, Selection(of.ranks)), ["notes"])
    return (*lost, *damaged(snapshot, *tables))


def event_gaps(snapshot: Snapshot, of: Selection = EVERYTHING) -> tuple[str, ...]:
    names = set(snapshot.table("drops")["name"].drop_nulls().unique()) - set(_NOT_EVENTS)
    lost = dropped(snapshot, BoundSelection(snapshot, of), names)
    return (*lost, *note_gaps(snapshot, "events", of=of))


@derived("ranks")
def unreachable(snapshot: Snapshot) -> pl.DataFrame:
    """The ranks that are out of contact, of any generation."""
    ranks = snapshot.table("ranks")
    # Each refresh asks, and planning a query would cost more than this test.
    if not (ranks["state"] == "unreachable").any():
        return ranks.clear()
    return ranks.filter(state="unreachable")


def stream_gaps(snapshot: Snapshot, selected: BoundSelection, *limits: str) -> tuple[str, ...]:
    """Why a table drawn from the stream is incomplete. Ask after reading it."""
    start_ns, end_ns = selected.bounds
    unreadable = [
        str(damage)
        for damage in snapshot.damage("records")
        if damage.chunk.end_ns >= start_ns and damage.chunk.start_ns < end_ns
    ]
    return (
        *dropped(snapshot, selected, ("calls", "threads", "processes", *limits)),
        *unreadable,
        *damaged(snapshot, "functions", "sites", "contexts", "drops", "open_polls"),
        *missing_end(snapshot, selected),
    )
