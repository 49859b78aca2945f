"""Someone else's recording, whose maker also made the checksums, is read within stated limits.

MPISCOPE_FUZZ_ROUNDS makes the fuzzing longer, and MPISCOPE_FUZZ_SEED varies it.
"""

import io
import json
import multiprocessing
import os
import random
import zlib
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.recording import chunks
from mpiscope.recording.manifest import Chunk
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

ROUNDS = int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "80"))
SEED = int(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))

pytestmark = pytest.mark.timeout(240 + ROUNDS // 10)


def sample(table, count):
    def column(dtype):
        if dtype == pl.List:
            return [column(dtype.inner)[: row % 4] for row in range(count)]
        if dtype == pl.String:
            return [f"some text, the {row % 5}th" for row in range(count)]
        return pl.Series([None if row % 7 == 6 else row % 5 for row in range(count)]).cast(dtype)

    schema = TABLES[table].stored_columns
    return pl.DataFrame({name: column(dtype) for name, dtype in schema.items()}, schema)


def described(table, data, rows, suffix):
    return Chunk(f"{table}-1.{suffix}", rows, len(data), zlib.crc32(data), 1, 1)


def forge(path, table, data, rows, suffix="parquet"):
    """A recording that lists `data` as the one chunk of `table`."""
    Writer(path, {}, 2**20).close(0)
    chunk = described(table, data, rows, suffix)
    (path / chunk.file).write_bytes(data)
    listed = {name: getattr(chunk, name) for name in chunk.__struct_fields__}
    edit_manifest(path, {"tables": {table: [listed]}})
    return listed


def edit_manifest(path, change):
    manifest = path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))


def written(frame, suffix="parquet", **options):
    buffer = io.BytesIO()
    (frame.write_parquet if suffix == "parquet" else frame.write_ipc_stream)(buffer, **options)
    return buffer.getvalue()


def alike(count, text="x"):
    first = sample("catalog", 1).with_columns(description=pl.lit(text))
    return first.select(pl.all().gather(pl.zeros(count, pl.UInt32)))


BOMBS = {
    "many rows": lambda: alike(50_000),
    "one long text": lambda: alike(1, "x" * 8_000_000),
    "a text that rows share": lambda: alike(400, "x" * 20_000),
    "a long list": lambda: alike(1).with_columns(choices=pl.repeat("", 700_000).implode()),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_but_the_same_rows_from_our_writer_are_not(tmp_path, bomb):
    frame = BOMBS[bomb]()
    forge(tmp_path, "catalog", written(frame, statistics=False), frame.height)
    with pytest.warns(mpiscope.IncompleteWarning, match=r"catalog-1.parquet .*1,024 times"):
        assert mpiscope.open(tmp_path).catalog().is_empty()
    ours = chunks.encode("catalog", frame, "parquet")
    chunk = described("catalog", ours, frame.height, "parquet")
    assert_frame_equal(chunks.decode("catalog", chunk, ours), frame)


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
@pytest.mark.parametrize(
    ("change", "rows", "reason"),
    [
        (lambda frame: frame, 8, "not 8 rows"),
        (lambda frame: frame.with_columns(scope=1), 9, "scope is not of the type String"),
        (lambda frame: frame.drop("name"), 9, "lacks the column name"),
        (lambda frame: frame.drop("commit"), 9, "lacks the column commit"),
        (lambda frame: frame.with_columns(kind=pl.lit(None, pl.String)), 9, "kind has no values"),
    ],
)
def test_a_chunk_must_fit_the_manifest_and_its_table(tmp_path, change, rows, reason, suffix):
    forge(tmp_path, "catalog", written(change(sample("catalog", 9)), suffix), rows, suffix)
    with pytest.warns(mpiscope.IncompleteWarning, match=f"catalog-1.{suffix} .*{reason}"):
        assert mpiscope.open(tmp_path).catalog().is_empty()


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_columns_are_found_by_name_and_unknown_tables_are_ignored(tmp_path, suffix):
    rows = sample("cvars", 5)
    stored = rows.select(*rows.columns[::-1], later=pl.struct(a=1.5)).drop("time_ns")
    listed = forge(tmp_path, "cvars", written(stored, suffix), 5, suffix)
    edit_manifest(tmp_path, {"tables": {"cvars": [listed], "later2": [{"file": "x.y"}]}})
    snapshot = Reader(tmp_path).snapshot()
    expected = rows.drop("commit").with_columns(time_ns=pl.lit(None, pl.Int64))
    assert_frame_equal(snapshot.table("cvars"), expected)
    assert snapshot.damage() == []


def test_records_without_starts_are_not_taken_to_start_at_0():
    rows = sample("records", 5).with_columns(start_ns=pl.lit(None, pl.Int64))
    data = written(rows)
    with pytest.raises(chunks.DamagedError, match="start_ns has no values"):
        chunks.decode("records", described("records", data, 5, "parquet"), data)


@pytest.mark.parametrize("value", ['"text"', "-1", "1e400", str(2**70), "[", "1.5"])
def test_a_constant_that_does_not_fit_its_column_is_damage(value):
    data = written(sample("records", 5).drop("op"), metadata={"constants": f'{{"op": {value}}}'})
    with pytest.raises(chunks.DamagedError, match="does not parse"):
        chunks.decode("records", described("records", data, 5, "parquet"), data)


def test_a_sparse_file_is_not_read(tmp_path):
    listed = forge(tmp_path, "catalog", written(sample("catalog", 9)), 9)
    os.truncate(tmp_path / listed["file"], 2**40)
    with pytest.warns(mpiscope.IncompleteWarning, match="Larger than"):
        mpiscope.open(tmp_path).catalog()
    os.truncate(tmp_path / "manifest.json", 2**40)
    with pytest.raises(mpiscope.Error, match="Larger than"):
        mpiscope.open(tmp_path)


def test_a_manifest_leads_nowhere_else_and_asks_for_nothing_huge(tmp_path):
    good = forge(tmp_path, "catalog", written(sample("catalog", 9)), 9)
    name = good["file"]
    assert mpiscope.open(tmp_path).catalog().height
    names = [f"../{name}", str(tmp_path / name), f"file://{tmp_path / name}", "catalog-*.parquet"]
    for change in [
        *({"tables": {"catalog": [good | {"file": each}]}} for each in [*names, f"{name}\n"]),
        {"tables": {"catalog": [good, good]}},
        {"tables": {"catalog": [good], "cvars": [good]}},
        {"tables": {"catalog": [good | {"bytes": 2**40}]}},
        {"info": {"size": 10**12}},
        {"info": {"size": "4"}},
        {"info": {"cvars": ["a"]}},
    ]:
        edit_manifest(tmp_path, {"tables": {}, "info": {}} | change)
        with pytest.raises(mpiscope.Error, match="damaged"):
            mpiscope.open(tmp_path)


@pytest.mark.parametrize("stand_in", [os.mkfifo, os.mkdir, lambda at: at.symlink_to("../outside")])
def test_the_manifest_must_be_a_regular_file(tmp_path, stand_in):
    path = tmp_path / "run"
    path.mkdir()
    Writer(path, {}, 2**20).close(0)
    (path / "manifest.json").rename(tmp_path / "outside")
    stand_in(path / "manifest.json")
    with pytest.raises(mpiscope.Error, match="regular file"):
        mpiscope.open(path)


def mutate(generator, data, starts):
    """A few changes, each somewhere after one of `starts`."""
    changed = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        at = generator.randrange(generator.choice(starts), len(data))
        piece = generator.choice(
            [
                bytes([changed[at] ^ 1 << generator.randrange(8)]),
                generator.randbytes(generator.choice([1, 4])),
                b"\xff" * generator.randrange(1, 9) + b"\x7f",
                bytes(generator.randrange(1, 9)),
                data[generator.randrange(len(data)) :][:16],
            ]
        )
        changed[at : at + len(piece)] = piece
    return bytes(changed)


def after_arrow_headers(data):
    """Polars aborts on a length in these that is larger than memory, as docs/security.md says."""
    end = 0
    for _message in ("schema", "batch"):
        end += 8 + int.from_bytes(data[end + 4 : end + 8], "little")
    return end


@pytest.fixture
def decode_apart(capfd):
    """Decodes in another process, since the header of a Parquet page can claim as much."""
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    pools = [start()]

    def decode(*arguments):
        try:
            return pools[-1].submit(chunks.decode, *arguments).result()
        except BrokenProcessPool:
            assert "memory allocation of" in capfd.readouterr().err
            pools.append(start())
            raise MemoryError from None

    yield decode
    for pool in pools:
        pool.shutdown()


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
@pytest.mark.parametrize("table", ["records", "catalog", "communicators"])
def test_fuzzed_chunks_are_read_or_called_damaged(table, suffix, decode_apart):
    generator = random.Random(f"{SEED} {table} {suffix}")
    data = chunks.encode(table, sample(table, 40), suffix)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    starts = [0, footer] if suffix == "parquet" else [after_arrow_headers(data)]
    refused = 0
    for _ in range(ROUNDS):
        changed = mutate(generator, data, starts)
        try:
            frame = decode_apart(table, described(table, changed, 40, suffix), changed)
        except (chunks.DamagedError, MemoryError):
            refused += 1
        else:
            assert (frame.schema, len(frame.rows())) == (TABLES[table].stored_columns, 40)
    assert 0 < refused < ROUNDS
