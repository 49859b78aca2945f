"""Tables of sums at several scales of time.

A summarized table is scale 0. A chunk of `NAME_summary` with `tier` n holds the same commits as
some neighbouring chunks of scale n - 1, in about an eighth of the rows, with the same sums.
"""

import bisect
from collections.abc import Callable, Sequence

import polars as pl

from mpiscope.recording import coverage
from mpiscope.recording.chunks import COMMIT
from mpiscope.recording.manifest import Chunk

STEP = 8

_THREAD = ("generation", "rank", "thread")


def coarsen(table: str, frame: pl.DataFrame) -> pl.DataFrame:
    """Combine each key's neighbouring rows of a stored table: less resolution, the same sums."""
    if table == "coverage":
        last = pl.lit(frame[COMMIT][-1], pl.Int64).alias(COMMIT)
        return coverage.coarsen(frame, STEP).with_columns(last)
    if table == "activity":
        turn = pl.int_range(pl.len()).over("generation", "rank")
        from_last = pl.int_range(pl.len()).reverse().over("generation", "rank")
        # A rank's first sample says when watching began.
        opening = (turn == 0) & (pl.col("calls") == 0) & (pl.col("mpi_ns") == 0)
        return frame.filter(opening | (from_last % STEP == 0))
    keys: tuple[str, ...]
    cover = [pl.min("after_ns"), pl.max("last_ns")]
    if table == "totals":
        keys = (*_THREAD, "function", "site", "context")
        timed = pl.col("total_ns").count() > 0
        values = [
            *cover,
            pl.sum("calls", "sent_bytes", "received_bytes"),
            pl.when(timed).then(pl.sum("total_ns")),
            pl.max("max_ns"),
        ]
    elif table == "traffic":
        keys = (*_THREAD, "peer", "size_class", "context")
        values = [*cover, pl.sum("messages", "bytes")]
    else:
        keys = (*_THREAD, "stage", "name")
        values = [pl.sum("count"), pl.min("start_ns"), pl.max("end_ns")]
    run = (pl.col(COMMIT).cum_count().over(keys) - 1) // STEP
    combined = frame.group_by(*keys, run=run, maintain_order=True).agg(*values, pl.max(COMMIT))
    return combined.select(frame.columns)


def scales(detail: Sequence[Chunk], summary: Sequence[Chunk]) -> list[list[Chunk]]:
    """A table's chunks by scale, the finest first, each in the order of its commits."""
    tiers: dict[int, list[Chunk]] = {}
    for chunk in summary:
        tiers.setdefault(chunk.tier, []).append(chunk)
    return [list(detail), *(tiers[tier] for tier in sorted(tiers))]


def choose(
    by_scale: list[list[Chunk]],
    wanted: Callable[[Chunk], bool],
    fits: Callable[[list[Chunk]], bool] = lambda chunks: True,
) -> list[Chunk]:
    """Chunks that hold each commit once: the coarsest, with the `wanted` ones replaced by finer
    ones for as long as those exist and the result `fits`."""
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
    """Add the finer chunks whose commits the coarse ones lack."""
    lasts = [chunk.last for chunk in coarse]

    def is_held(chunk: Chunk) -> bool:
        index = bisect.bisect_left(lasts, chunk.last)
        return index < len(coarse) and coarse[index].first <= chunk.first

    return sorted([*coarse, *(c for c in finer if not is_held(c))], key=lambda chunk: chunk.first)
