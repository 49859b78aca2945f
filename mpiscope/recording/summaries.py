"""Tables of sums at several scales of time.

A summarized table is scale 0. A chunk of `NAME_summary` with `tier` n holds the same commits as
some neighbouring chunks of scale n - 1, in about an eighth of the rows, with the same sums.
"""

import bisect
from collections.abc import Callable, Sequence

import polars as pl

from mpiscope.recording import call_bins
from mpiscope.recording.chunks import with_commit
from mpiscope.recording.manifest import Chunk
from mpiscope.recording.table import COMMIT, Samples, Sums, Table

STEP = 8


def coarsen(table: Table, frame: pl.DataFrame) -> pl.DataFrame:
    """Fewer rows that stand for these stored rows of a summarized table."""
    match table.summary:
        case Sums() as sums:
            # So few commits fill a large job's chunk. Numbering each key's rows would cost most.
            is_one_step = frame[COMMIT].n_unique() <= STEP
            return _add(table, sums, frame, None if is_one_step else STEP)
        case Samples(counters):
            turn = pl.int_range(pl.len()).over("generation", "rank")
            from_last = pl.int_range(pl.len()).reverse().over("generation", "rank")
            # A rank's first sample says when watching began.
            opening = pl.all_horizontal(turn == 0, pl.col(counters) == 0)
            return frame.filter(opening | (from_last % STEP == 0))
        case _:
            return with_commit(call_bins.coarsen(frame, STEP), frame[COMMIT][-1])


def add_all(table: Table, frame: pl.DataFrame) -> pl.DataFrame:
    """One row for all the stored rows of a table of `Sums` that differ only in sums and span."""
    assert isinstance(table.summary, Sums)
    return _add(table, table.summary, frame, None)


def _add(table: Table, sums: Sums, frame: pl.DataFrame, neighbours: int | None) -> pl.DataFrame:
    assert table.span
    start, end = table.span
    values = {
        # The sum of nothing but nulls is unknown, not 0.
        **{name: pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in sums.added},
        **{name: pl.max(name) for name in (*sums.maximized, end, COMMIT)},
        start: pl.min(start),
    }
    keys = [name for name in frame.columns if name not in values]
    turn = pl.col(COMMIT).cum_count().over(keys) - 1
    runs = [(turn // neighbours).alias("run of neighbours")] if neighbours else []
    return frame.group_by(*keys, *runs, maintain_order=True).agg(**values).select(frame.columns)


def scales(detail: Sequence[Chunk], summary: Sequence[Chunk]) -> list[list[Chunk]]:
    """A table's chunks by scale, the finest first, each in the order of its commits."""
    tiers: dict[int, list[Chunk]] = {}
    for chunk in summary:
        tiers.setdefault(chunk.tier, []).append(chunk)
    return [list(detail), *(tiers[tier] for tier in sorted(tiers))]


def choose(
    by_scale: list[list[Chunk]],
    wanted: Callable[[Chunk], bool],
    fits: Callable[[list[Chunk]], bool],
) -> list[Chunk]:
    """Picks chunks that together hold each commit once.

    It starts from the coarsest, and replaces the `wanted` ones by finer ones for as long as those
    exist and the result `fits`.
    """
    chosen: list[Chunk] = []
    refining = True
    for finer in filter(None, reversed(by_scale)):
        if refining:
            # The budget takes a scale's oldest chunks first.
            coarse = [c for c in chosen if c.last < finer[0].first or not wanted(c)]
            refined = _fill(coarse, finer)
            refining = fits([chunk for chunk in refined if wanted(chunk)])
        chosen = refined if refining else _fill(chosen, finer)
    return chosen


def _fill(coarse: list[Chunk], finer: list[Chunk]) -> list[Chunk]:
    """Adds the finer chunks whose commits the coarse ones lack."""
    lasts = [chunk.last for chunk in coarse]

    def is_held(chunk: Chunk) -> bool:
        index = bisect.bisect_left(lasts, chunk.last)
        return index < len(coarse) and coarse[index].first <= chunk.first

    return sorted([*coarse, *(c for c in finer if not is_held(c))], key=lambda chunk: chunk.first)
