"""Two nodes write chunks of their own, between those of the writer that keeps the manifest."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import msgspec
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.collect.client.unrecorded import count_unrecorded
from mpiscope.recording import chunk_files, chunk_lists, chunks
from mpiscope.recording.chunk_files import ChunkWriter
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer

simulated = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/simulated.py"))
JOB, ROUNDS, GIB = simulated.Job(3, 10, 10**9), 12, 2**30


@pytest.fixture(scope="module")
def rounds():
    ranks = simulated.Ranks(JOB, range(JOB.size))
    return [ranks.work() for _ in range(ROUNDS)]


def record(path, rounds, budget_bytes=GIB):
    """Rank 0's records go through the owner. Gives the snapshot after each round."""
    owner = Writer(path, JOB.info, budget_bytes)
    nodes = {rank: ChunkWriter(path, owner.add_writer(), budget_bytes) for rank in (1, 2)}
    reader, snapshots = Reader(path), []
    simulated.give(owner, JOB.definitions())
    for number, tables in enumerate(rounds, 1):
        simulated.give(owner, tables | {"records": tables["records"].filter(rank=0)})
        for rank, node in nodes.items():
            for chunk in node.write("records", tables["records"].filter(rank=rank), JOB.size):
                owner.adopt(chunk)
        owner.commit(number * JOB.round_ns)
        snapshots.append(reader.snapshot())
    owner.close(len(rounds) * JOB.round_ns)
    return snapshots


def assert_holds(batches, rounds):
    """Each rank's records, once each and in their order."""
    found, given = pl.concat(batches), pl.concat(tables["records"] for tables in rounds)
    assert_frame_equal(*(rows.sort("rank", maintain_order=True) for rows in (found, given)))


def test_snapshots_find_their_rows_after_all_writers_chunks_were_merged(tmp_path, rounds):
    snapshots = record(tmp_path, rounds)
    assert max(len(snapshot.manifest.tables["records"]) for snapshot in snapshots) < 18
    assert len(list(tmp_path.glob("records-*"))) == 1
    for count in (1, 6, 7, ROUNDS):
        assert_holds([snapshots[count - 1].records()], rounds[:count])
        assert snapshots[count - 1].damage() == []
    last = Reader(tmp_path).snapshot()
    assert_holds(last.records_after(snapshots[4].version), rounds[5:])
    assert last.summary("coverage")["calls"].sum() == ROUNDS * JOB.calls_a_round
    assert mpiscope.open(tmp_path).messages()["received_ns"].count() == ROUNDS * 3 * 10 * 2


def test_large_chunks_are_listed_unread_and_stay_as_they_are(tmp_path, rounds, monkeypatch):
    for module in (chunk_files, chunk_lists):
        monkeypatch.setattr(module, "LARGE_ROWS", 50)
    loaded, load = set(), chunks.load
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "load", lambda *given: loaded.add(given[1]) or load(*given))
        snapshots = record(tmp_path, rounds[:6])
    assert loaded & {"records", "coverage"} == {"coverage"}
    last = Reader(tmp_path).snapshot()
    assert len(last.manifest.tables["records"]) == 6 * 3
    assert_holds([last.records()], rounds[:6])
    assert_holds(last.records_after(snapshots[1].version), rounds[2:6])


def test_the_budget_takes_and_counts_every_writers_oldest_records(tmp_path, rounds):
    first = record(tmp_path, rounds, budget_bytes=120_000)[0]
    last = Reader(tmp_path).snapshot()
    kept, drops = last.records(), last.table("drops")
    assert set(kept["rank"]) == set(drops["rank"]) == {0, 1, 2}
    assert kept["repeats"].sum() + drops["count"].sum() == ROUNDS * JOB.calls_a_round
    listed = {chunk.file for each in last.manifest.tables.values() for chunk in each}
    assert {file.name for file in tmp_path.iterdir()} == {"manifest.json", *listed}
    assert first.records().is_empty()
    assert {"budget" in damage.reason for damage in first.damage()} == {True}


def test_a_chunk_is_adopted_once_and_only_if_it_is_sound(tmp_path, rounds):
    owner = Writer(tmp_path, JOB.info, GIB)
    node = ChunkWriter(tmp_path, owner.add_writer(), GIB)
    [chunk] = node.write("totals", rounds[0]["totals"], JOB.size)
    with pytest.raises(chunks.DamagedError, match="checksum"):
        owner.adopt(msgspec.structs.replace(chunk, crc32=0))
    for writer, table in [(ChunkWriter(tmp_path, 9, GIB), "totals"), (node, "ranks")]:
        with pytest.raises(ValueError, match="unknown writer, or of no table that grows"):
            owner.adopt(*writer.write(table, rounds[0][table], JOB.size))
    owner.adopt(chunk)
    owner.adopt(chunk)
    owner.commit(1)
    assert_frame_equal(Reader(tmp_path).snapshot().table("totals"), rounds[0]["totals"])
    owner.close(1)


def test_calls_that_a_dead_owner_never_recorded_are_counted_afterwards(tmp_path, rounds):
    owner = Writer(tmp_path, JOB.info, GIB)
    simulated.give(owner, rounds[0])
    owner.commit(JOB.round_ns)
    count_unrecorded(tmp_path, [(0, 0, 60), (0, 1, 67)], end_ns=2 * JOB.round_ns)
    drops = Reader(tmp_path).snapshot().table("drops")
    assert drops.select("rank", "stage", "count", "start_ns").rows() == [
        (1, "transport", 7, JOB.round_ns)
    ]
    owner.close(JOB.round_ns)
