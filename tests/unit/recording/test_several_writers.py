"""Two nodes write chunks of their own, between those of the writer that keeps the manifest."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.collect.client.unrecorded import count_unrecorded
from mpiscope.recording import chunk_files, chunks, writer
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
    reader, snapshots = Reader(path), []
    simulated.give(owner, JOB.definitions())
    for number, tables in enumerate(rounds, 1):
        simulated.give(owner, tables | {"records": tables["records"].filter(rank=0)})
        for rank in (1, 2):
            records = tables["records"].filter(rank=rank)
            owner.adopt(chunk_files.write_records(path, 1 + rank, number, records))
        owner.commit(number * JOB.round_ns)
        snapshots.append(reader.snapshot())
    owner.close(len(rounds) * JOB.round_ns)
    return snapshots


def assert_holds(batches, rounds):
    """Each rank's records, once each and in their order."""
    found, given = pl.concat(batches), pl.concat(tables["records"] for tables in rounds)
    assert_frame_equal(*(rows.sort("rank", maintain_order=True) for rows in (found, given)))


def test_relays_chunks_are_listed_unread_and_stay_as_they_are(tmp_path, rounds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(chunks, "_from_differences")
        snapshots = record(tmp_path, rounds)
    last = Reader(tmp_path).snapshot()
    assert sum(chunk.is_of_relay for chunk in last.manifest.tables["records"]) == 2 * ROUNDS
    for count in (1, 6, ROUNDS):
        assert_holds([snapshots[count - 1].records()], rounds[:count])
        assert snapshots[count - 1].damage() == []
    assert_holds(last.records_after(snapshots[4].version), rounds[5:])
    assert mpiscope.open(tmp_path).messages()["received_ns"].count() == ROUNDS * 3 * 10 * 2


def test_a_chunk_can_follow_the_rows_of_its_own_commit(tmp_path, rounds):
    owner = Writer(tmp_path, JOB.info, GIB)
    for count, tables in enumerate(rounds[:5]):
        if count % 2:
            owner.adopt(chunk_files.write_records(tmp_path, 2, count, tables["records"]), True)
        else:
            owner.append("records", tables["records"])
    owner.close(1)
    snapshot = Reader(tmp_path).snapshot()
    assert_holds([snapshot.records()], rounds[:5])
    assert snapshot.summary("coverage")["calls"].sum() == 3 * JOB.calls_a_round


@pytest.mark.parametrize(("budget_bytes", "most_files"), [(120_000, 1024), (10**6, 9)])
def test_the_oldest_records_of_every_writer_go_and_are_counted(
    tmp_path, rounds, monkeypatch, budget_bytes, most_files
):
    monkeypatch.setattr(writer, "_FEW_FILES", most_files)
    first = record(tmp_path, rounds, budget_bytes)[0]
    assert len(list(tmp_path.glob("records-*"))) <= most_files
    last = Reader(tmp_path).snapshot()
    kept, drops = last.records(), last.table("drops")
    assert set(kept["rank"]) == set(drops["rank"]) == {0, 1, 2}
    assert kept["repeats"].sum() + drops["count"].sum() == ROUNDS * JOB.calls_a_round
    listed = {chunk.file for each in last.manifest.tables.values() for chunk in each}
    assert {file.name for file in tmp_path.iterdir()} == {"manifest.json", *listed}
    assert first.records().is_empty()
    assert {"budget" in damage.reason for damage in first.damage()} == {True}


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
