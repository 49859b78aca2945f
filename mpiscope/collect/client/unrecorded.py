"""Counts, once the run is over, the calls that a dead hub never recorded."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
import polars as pl

from mpiscope.recording import chunks, manifest
from mpiscope.recording.chunk_files import ChunkWriter
from mpiscope.recording.directory import AFTER_OWNER
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES


def count_unrecorded(path: Path, streamed: Iterable[tuple[int, int, int]], end_ns: int) -> None:
    """Adds to `drops` the calls that were made, and are neither recorded nor counted as lost.

    `streamed` has, for each generation and rank, how many calls it has put in its rings.
    """
    snapshot = Reader(path).snapshot()
    last, version = snapshot.manifest, snapshot.manifest.version + 1
    if last.closed:
        return
    missing = Counter({(generation, rank): calls for generation, rank, calls in streamed})
    counted = snapshot.table("drops").filter(name="calls").rename({"count": "repeats"})
    for batches in ([counted], snapshot.record_batches()):
        for batch in batches:
            sums = batch.group_by("generation", "rank").agg(pl.col("repeats").cast(pl.Int64).sum())
            missing.subtract({(generation, rank): n for generation, rank, n in sums.iter_rows()})
    seen = snapshot.table("ranks").select("generation", "rank", "seen_ns").rows()
    seen_ns = {(generation, rank): time_ns for generation, rank, time_ns in seen}
    loss = {"stage": "transport", "name": "calls", "end_ns": end_ns}
    rows = [
        {"generation": key[0], "rank": key[1], "count": count, "start_ns": seen_ns.get(key) or 0}
        | loss
        for key, count in (+missing).items()
    ]
    if rows:
        frame = chunks.with_commit(pl.from_dicts(rows, schema=TABLES["drops"].columns), version)
        files = ChunkWriter(path, AFTER_OWNER, budget_bytes=2**62)
        drops = [*last.tables.get("drops", []), files.store("drops", frame, version, version, 0)]
        tables = last.tables | {"drops": drops}
        manifest.write(path, msgspec.structs.replace(last, version=version, tables=tables))


if __name__ == "__main__":
    count_unrecorded(Path(sys.argv[1]), json.load(sys.stdin), int(sys.argv[2]))
