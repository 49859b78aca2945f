"""The last calls of the ranks in a hang."""

from collections.abc import Collection

import polars as pl

from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.stream import describe_calls
from mpiscope.recording.snapshot import Snapshot

_SEARCHED_ROWS = 1_000_000


def last_calls(
    snapshot: Snapshot, generation: int, ranks: Collection[int], count: int
) -> pl.DataFrame:
    """Up to `count` calls of each rank, oldest first, in the columns of `calls`."""
    ours = IS_CALL & pl.col("rank").is_in(list(ranks)) & (pl.col("generation") == generation)
    found = snapshot.table("open_polls").filter(ours)
    for batch in snapshot.recent_records(_SEARCHED_ROWS) if ranks else ():
        found = pl.concat([batch.filter(ours), found]).sort("start_ns")
        found = found.filter(pl.int_range(pl.len()).reverse().over("rank") < count)
        if found.height == count * len(ranks):
            break
    return describe_calls(snapshot, found)
