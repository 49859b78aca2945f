"""When the recorder's cvars kept calls out of the stream.

The user chose that, so a list of calls is not incomplete for it. A wait needs both its calls.
"""

import polars as pl

from mpiscope._wording import capitalized, listing, ranks_text
from mpiscope.analysis.query.selection import RANK, BoundSelection
from mpiscope.analysis.query.tables import CVAR_TABLES
from mpiscope.recording.snapshot import Snapshot, derived

# The values under which every call is streamed.
_UNFILTERED = {"mpiscope_recording": "on", "mpiscope_min_call_ns": "0"}


def missing_waits(snapshot: Snapshot, selected: BoundSelection) -> tuple[str, ...]:
    """A sentence if calls were filtered during the selection."""
    if (spans := selected.overlapping(_spans(snapshot))).is_empty():
        return ()
    return (
        f"{capitalized(ranks_text(spans['rank'].unique()))} kept calls out of the stream, as "
        f"{listing(sorted(set(spans['name'])))} asked, so waits are missing.",
    )


@derived(*CVAR_TABLES)
def _spans(snapshot: Snapshot) -> pl.DataFrame:
    """From `start_ns` to `end_ns`, which is null if it lasts, a rank's cvar `name` filtered."""
    own, lists = snapshot.reduce_chunks("cvars", _filters), _filters(snapshot.table("cvar_lists"))
    shared = snapshot.table("cvar_readings").join(lists, on="cvar_list").select(own.columns)
    return (
        pl.concat([shared, own])
        .unique([*RANK, "name", "time_ns"], keep="last", maintain_order=True)
        .sort("time_ns")
        .with_columns(start_ns="time_ns", end_ns=pl.col("time_ns").shift(-1).over("rank", "name"))
        .filter(pl.col("value") != pl.col("name").replace(_UNFILTERED))
    )


def _filters(cvars: pl.DataFrame) -> pl.DataFrame:
    return cvars.filter(pl.col("name").is_in(list(_UNFILTERED)))
