"""Someone else's recording, whose maker also made the checksums, does no harm when it is opened.

MPISCOPE_FUZZ_ROUNDS makes the fuzzing longer, and MPISCOPE_FUZZ_SEED varies it.
"""

import io
import json
import os
import random
import zlib

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.recording import chunks
from mpiscope.recording.manifest import Chunk
from mpiscope.recording.schema import TABLES
from mpiscope.recording.writer import Writer

ROUNDS = int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "150"))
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
    "one long text": lambda: alike(1, "x" * 30_000_000),
    "a text that rows share": lambda: alike(1000, "x" * 20_000),
    "a long list": lambda: alike(1).with_columns(choices=pl.repeat("", 2_000_000).implode()),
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


@pytest.mark.parametrize(
    ("table", "rows", "suffix", "options", "reason"),
    [
        ("catalog", 8, "arrow", {}, "not 8 rows"),
        ("catalog", 8, "parquet", {}, "not 8 rows"),
    ],
)
def test_a_chunk_must_be_what_the_manifest_says(tmp_path, table, rows, suffix, options, reason):
    forge(tmp_path, "catalog", written(sample(table, 9), suffix, **options), rows, suffix)
    with pytest.warns(mpiscope.IncompleteWarning, match=f"catalog-1.{suffix} .*{reason}"):
        assert mpiscope.open(tmp_path).catalog().is_empty()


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


def mutate(generator, data, footer):
    """A few changes, half of them in the footer, if there is one."""
    changed = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        at = generator.randrange(generator.choice([0, footer]), len(data))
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


@pytest.mark.parametrize("suffix", ["parquet"])
@pytest.mark.parametrize("table", ["records", "catalog", "communicators"])
def test_fuzzed_chunks_are_read_or_called_damaged(table, suffix):
    generator = random.Random(f"{SEED} {table} {suffix}")
    data = chunks.encode(table, sample(table, 40), suffix)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little") if suffix == "parquet" else 0
    refused = 0
    for _ in range(ROUNDS):
        changed = mutate(generator, data, footer)
        try:
            frame = chunks.decode(table, described(table, changed, 40, suffix), changed)
        except chunks.DamagedError:
            refused += 1
        else:
            assert (frame.schema, len(frame.rows())) == (TABLES[table].stored_columns, 40)
    assert 0 < refused < ROUNDS
