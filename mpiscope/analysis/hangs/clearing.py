"""Telling that a hang is over, which takes more than no longer finding it."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from mpiscope._wording import capitalized, ranks_text
from mpiscope.analysis.hangs.causes import Hang
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.recording.snapshot import Snapshot

# A rank that gives up polling gets there without completing a call.
_NOT_WAITING = ("idle", "failed", "finished")


@dataclass(frozen=True)
class HeldRanks:
    """The ranks that hangs held up at some moment, with how many calls each had completed."""

    generation: int
    progress: dict[int, int]

    def were_restarted(self, snapshot: Snapshot) -> bool:
        return newest_generation(snapshot) > self.generation

    def went_on(self, snapshot: Snapshot) -> bool:
        """Whether each has left its wait. One that was killed or is out of contact has not."""
        ranks = snapshot.table("ranks").filter(generation=self.generation)
        free = set(ranks.filter(pl.col("state").is_in(_NOT_WAITING))["rank"])
        now = _progress(snapshot, self.generation)
        return all(rank in free or now.get(rank, 0) > then for rank, then in self.progress.items())

    @property
    def went_on_text(self) -> str:
        return f"{capitalized(ranks_text(self.progress))} went on."


def held_ranks(snapshot: Snapshot, hangs: Sequence[Hang]) -> HeldRanks | None:
    if not hangs:
        return None
    progress = _progress(snapshot, hangs[0].generation)
    held = {rank: progress.get(rank, 0) for hang in hangs for rank in hang.finding.ranks}
    return HeldRanks(hangs[0].generation, held)


def _progress(snapshot: Snapshot, generation: int) -> dict[int, int]:
    threads = snapshot.table("threads").filter(generation=generation)
    return dict(threads.group_by("rank").agg(pl.sum("progress")).iter_rows())
