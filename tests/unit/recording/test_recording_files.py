"""The writer and the reader: what goes in comes out, and what cannot is counted or named."""

import errno
import json
import os
import time

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.recording import chunk_files, directory, manifest, writer
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

GIB, SECOND = 2**30, 10**9


def rows(table, count, **columns):
    """Columns that are not given are 0, as a number or as text."""
    return pl.DataFrame(
        [
            pl.Series(name, value).cast(dtype)
            if isinstance(value := columns.get(name, 0), np.ndarray | pl.Series)
            else pl.Series(name, [None if dtype == pl.List else value])
            .cast(dtype)
            .new_from_index(0, count)
            for name, dtype in TABLES[table].columns.items()
        ]
    )


def random_records(generator, count, start_ns):
    starts = start_ns + generator.integers(1000, size=count)
    ends = starts + generator.choice([0, 1, 10**4], count)
    # The rows of one call share its times.
    starts[1::3], ends[1::3] = starts[:-1:3], ends[:-1:3]

    def sparse():
        absent = pl.Series(generator.random(count) < 0.5)
        return pl.Series(generator.integers(2**50, size=count)).set(absent, None)

    return rows(
        "records", count, rank=generator.integers(3, size=count), seq=sparse(), ordinal=sparse(),
        request=sparse(), start_ns=starts, end_ns=ends, repeats=generator.integers(3, size=count),
    )  # fmt: skip


def step_totals(generator, step):
    return rows(
        "totals", 50, function=1, site=np.arange(50), after_ns=step * 1000 - 1,
        last_ns=step * 1000 + 999, calls=step + 1, total_ns=generator.integers(10**9, size=50),
    )  # fmt: skip


def test_every_snapshot_holds_exactly_what_was_committed_before_it(tmp_path):
    generator = np.random.default_rng(1)
    out, reader = Writer(tmp_path, {"size": 3}, GIB), Reader(tmp_path)
    given, snapshots = [], []
    for step in range(1, 60):
        given.append(random_records(generator, 32_000 if step % 25 == 0 else 30, step * 1000))
        out.append("records", given[-1])
        out.replace("stills", rows("stills", 1, progress=step))
        out.commit(step * SECOND)
        snapshots.append(reader.snapshot())
    out.close(60 * SECOND)
    # Their chunks have all been merged and deleted by now.
    for step in (1, 16, 17, 26, 59):
        assert_frame_equal(snapshots[step - 1].records(), pl.concat(given[:step]))
        assert snapshots[step - 1].table("stills")["progress"].to_list() == [step]
        assert not snapshots[step - 1].damage()
    last = Reader(tmp_path).snapshot()
    assert_frame_equal(last.records(), pl.concat(given))
    assert_frame_equal(pl.concat(last.records_after(snapshots[9].version)), pl.concat(given[10:]))
    span = pl.concat(given).filter(pl.col("end_ns") >= 20_000, pl.col("start_ns") < 22_000)
    assert_frame_equal(last.records(20_000, 22_000), span)
    assert last.count_records(20_000, 22_000) >= span.height
    recent = pl.concat(last.recent_records(10**6, since_ns := given[-1]["end_ns"].max()))
    assert recent["end_ns"].max() == since_ns
    assert recent.height < last.records().height
    # The two large chunks of records, those between them, and one of each other table.
    assert len(list(tmp_path.iterdir())) <= 8
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_snapshot_is_reused_until_a_commit(tmp_path):
    out, reader = Writer(tmp_path, {}, GIB), Reader(tmp_path)
    out.replace("stills", rows("stills", 1, progress=1))
    out.commit(1)
    first = reader.snapshot()
    assert reader.snapshot() is first
    out.replace("stills", rows("stills", 1, progress=1))
    out.update_info({"mpi": "some"})
    out.close(2)
    second = reader.snapshot()
    assert (first.live, second.live, second.info) == (True, False, {"mpi": "some"})
    assert second.version > first.version
    assert second.table("stills") is first.table("stills")


def test_a_recording_whose_writer_died_is_not_live_and_says_so(tmp_path):
    out, reader = Writer(tmp_path, {}, GIB), Reader(tmp_path)
    before = reader.snapshot()
    # This is all that the kernel does about a process that was killed.
    os.close(out._lock)
    after = reader.snapshot()
    assert (before.live, after.live) == (True, False)
    assert after.version > before.version
    with pytest.warns(mpiscope.IncompleteWarning, match="never closed"):
        mpiscope.open(tmp_path).profile()


def test_a_reader_tries_again_when_the_present_is_replaced_under_it(tmp_path, monkeypatch):
    out, reader, read_text = Writer(tmp_path, {}, GIB), Reader(tmp_path), manifest.read_text
    out.replace("stills", rows("stills", 1, progress=1))
    out.commit(0)

    def read_and_fall_behind(path):
        text = read_text(path)
        out.replace("stills", rows("stills", 1, progress=2))
        out.close(1)
        return text

    monkeypatch.setattr(manifest, "read_text", read_and_fall_behind)
    snapshot = reader.snapshot()
    assert (snapshot.table("stills")["progress"].to_list(), snapshot.damage()) == ([2], [])


def test_a_replaced_file_stays_for_a_second(tmp_path):
    out, kept = Writer(tmp_path, {}, GIB), []
    for step, now_ns in enumerate([0, 1, SECOND, SECOND + 1]):
        out.replace("stills", rows("stills", 1, progress=min(step, 1)))
        out.commit(now_ns)
        kept.append(len(list(tmp_path.glob("stills-*"))))
    out.close(now_ns)
    assert kept == [1, 2, 2, 1]


def fill(out, steps):
    generator, made, time_ns = np.random.default_rng(2), 0, 0
    for step in range(steps):
        records = random_records(generator, 200, step * 1000)
        made += records["repeats"].sum()
        totals = step_totals(generator, step)
        time_ns += totals["total_ns"].sum()
        out.append("records", records)
        out.append("totals", totals)
        out.commit(step * SECOND)
    out.close(steps * SECOND)
    return made, time_ns


def assert_all_accounted_for(path, steps, made, time_ns):
    snapshot = Reader(path).snapshot()
    kept, drops, totals = snapshot.records(), snapshot.table("drops"), snapshot.table("totals")
    assert drops.select("stage", "name").unique().rows() == [("disk", "calls")]
    assert kept["repeats"].sum() + drops["count"].sum() == made
    assert totals["calls"].sum() == 50 * steps * (steps + 1) // 2
    assert totals["total_ns"].sum() == time_ns
    assert snapshot.manifest.closed
    assert not snapshot.damage()
    return snapshot


@pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")
def test_the_oldest_detail_goes_at_the_budget_and_totals_stay_exact(tmp_path):
    budget, steps = 170_000, 40
    out = Writer(tmp_path, {}, budget)
    snapshot = assert_all_accounted_for(tmp_path, steps, *fill(out, steps))
    assert sum(path.stat().st_size for path in tmp_path.glob("*.parquet")) <= budget
    assert snapshot.records()["start_ns"].min() > 20_000
    assert snapshot.records()["start_ns"].max() > 39_000
    assert snapshot.table("totals").height < steps * 50
    with pytest.warns(mpiscope.IncompleteWarning, match="budget"):
        mpiscope.open(tmp_path).calls()
    assert mpiscope.open(tmp_path).calls(start_ns=39_500).height


def test_a_full_disk_warns_once_and_is_counted(tmp_path, monkeypatch, capsys):
    write_file = writer.write_file

    def write_to_small_disk(path, data):
        if sum(file.stat().st_size for file in tmp_path.iterdir()) + len(data) > 1_300_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_file(path, data)

    for module in (writer, chunk_files, manifest):
        monkeypatch.setattr(module, "write_file", write_to_small_disk)
    assert_all_accounted_for(tmp_path, 30, *fill(Writer(tmp_path, {}, GIB), 30))
    [warning] = capsys.readouterr().err.splitlines()
    assert "No space left" in warning


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def link_outside(path):
    outside = path.rename(path.parent.parent / "outside")
    path.symlink_to(outside)


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("harm", [truncate, flip, os.unlink, link_outside, make_pipe])
def test_the_rest_opens_when_a_chunk_is_damaged(tmp_path, harm):
    path = directory.create(tmp_path / "run")
    out = Writer(path, {}, GIB)
    for step in range(3):
        out.append("cvars", rows("cvars", 1, generation=0, rank=step, name="a", value="1"))
        out.replace("stacks", rows("stacks", 1, generation=0, rank=0, position=0))
        out.commit(step * SECOND)
    victims = [sorted(path.glob("cvars-*"))[1], max(path.glob("stacks-*"))]
    for victim in victims:
        harm(victim)
    run = mpiscope.open(path)
    with pytest.warns(mpiscope.IncompleteWarning, match=victims[0].name):
        assert run.cvars()["rank"].to_list() == [0, 2]
    with pytest.warns(mpiscope.IncompleteWarning, match=victims[1].name):
        assert run.stacks().is_empty()
    out.close(3 * SECOND)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3, "tables": "unheard of"}, "format 3.*Upgrade"),
        ({"magic": "other"}, "not an mpiscope recording"),
        ({"tables": {"cvars": [{"file": "../cvars-1.arrow"}]}}, "damaged.*file"),
        ({"version": "x"}, "damaged"),
    ],
)
def test_a_manifest_that_is_not_ours_is_refused(tmp_path, change, message):
    Writer(tmp_path, {}, GIB).close(0)
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(mpiscope.Error, match=message):
        mpiscope.open(tmp_path)


def test_what_is_no_recording_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for path, reason in [("", "has no manifest"), ("gone", "not exist"), ("file", "no manifest")]:
        with pytest.raises(mpiscope.Error, match=f"not an mpiscope recording.*{reason}"):
            mpiscope.open(tmp_path / path)


def test_a_new_directory_is_private_and_never_an_old_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = directory.create(None), directory.create(None)
    assert first != second
    assert first.stat().st_mode & 0o777 == 0o700
    Writer(first, {}, GIB).close(0)
    for path, message in [
        (first, "already holds a recording"),
        (tmp_path, "not empty"),
        (first / "manifest.json", "is a file"),
        (first / "manifest.json" / "below", "Cannot record"),
    ]:
        with pytest.raises(mpiscope.Error, match=message):
            directory.create(path)


def test_opening_a_run_that_is_starting_waits_for_its_first_commit(tmp_path, monkeypatch):
    lock, writers = directory.lock(tmp_path), []
    monkeypatch.setattr(time, "sleep", lambda _: writers.append(Writer(tmp_path, {}, GIB, lock)))
    assert Reader(tmp_path).snapshot().live
    [writer] = writers
    writer.close(1)
