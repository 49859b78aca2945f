"""Counts, once the run is over, the calls that a dead hub never recorded."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
import polars as pl

from mpiscope.recording import chunks
from mpiscope.recording.directory import MANIFEST
from mpiscope.recording.manifest import write_file
from mpiscope.recording.reader import Reader
from mpiscope.recording.shelves import Files


def count_unrecorded(path: Path, streamed: Iterable[tuple[int, int, int]], end_ns: int) -> None:
    """`streamed` has a generation, a rank and how many calls it has put in its rings."""
    snapshot = Reader(path).snapshot()
    listing, version = snapshot.manifest, snapshot.manifest.version + 1
    missing = Counter({(generation, rank): calls for generation, rank, calls in streamed})
    counted = snapshot.table("drops").filter(name="calls").rename({"count": "repeats"})
    for batches in ([counted], snapshot.record_batches()):
        for batch in batches:
            sums = batch.group_by("generation", "rank").agg(pl.col("repeats").cast(pl.Int64).sum())
            missing.subtract({(generation, rank): n for generation, rank, n in sums.iter_rows()})
    seen = snapshot.table("ranks").select("generation", "rank", "seen_ns").rows()
    seen_ns = {(generation, rank): time_ns for generation, rank, time_ns in seen}
    loss = {"stage": "transport", "name": "calls", "end_ns": end_ns, chunks.COMMIT: version}
    rows = [
        {"generation": key[0], "rank": key[1], "count": count, "start_ns": seen_ns.get(key) or 0}
        | loss
        for key, count in (+missing).items()
    ]
    if listing.closed or not rows:
        return
    used = [int(each.stem.rpartition("-")[2]) for each in path.glob("*-[0-9]*.*")]
    files = Files(path, budget_bytes=2**62, first_number=max(used, default=0) + 1)
    frame = pl.from_dicts(rows, schema=chunks.stored_schema("drops"))
    drops = [*listing.tables.get("drops", []), files.store("drops", frame, version, version, 0)]
    amended = msgspec.structs.replace(
        listing, version=version, tables=listing.tables | {"drops": drops}
    )
    write_file(path / MANIFEST, msgspec.json.encode(amended))
