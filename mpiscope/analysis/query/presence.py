"""Which ranks still run. What a rank last said it had open holds only for as long as it does."""

import polars as pl

from mpiscope.analysis.query.selection import RANK, newest_generation
from mpiscope.recording.snapshot import Snapshot

ENDED_STATES = ("finished", "dead")


def with_rank_end(snapshot: Snapshot, frame: pl.DataFrame) -> pl.DataFrame:
    """Adds `rank_end_ns`: when each row's rank was last seen if it has ended, and else null."""
    ranks = snapshot.table("ranks")
    # Each refresh asks, and mostly about nothing.
    if frame.is_empty():
        return frame.hstack([pl.Series("rank_end_ns", [], pl.Int64)])
    ended = pl.lit(True)
    if snapshot.live:
        replaced = pl.col("generation") < newest_generation(snapshot)
        ended = replaced | pl.col("state").is_in(ENDED_STATES)
    last_seen = pl.when(ended).then(pl.col("seen_ns").fill_null(snapshot.now_ns))
    known = ranks.select(*RANK, "state", "seen_ns").unique(RANK, keep="last")
    joined = frame.select(RANK).join(known, on=RANK, how="left", maintain_order="left")
    return frame.hstack(joined.select(rank_end_ns=last_seen))
