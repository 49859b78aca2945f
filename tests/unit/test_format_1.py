"""A recording of format 1 must always open. tests/fixtures/make_recording.py has its program."""

import contextlib
import json
import os
import random
import re
import sys
import tarfile
import zlib
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.recording import chunks
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import SUMMARIZED, SUMMARY, TABLES

ROOT = Path(__file__).parents[2]
ROUNDS = int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "150")) // 10
STEPS = 80
QUESTIONS = (
    "ranks calls messages profile comm_matrix waits regions communicators catalog cvars pvars "
    "events sessions psets stacks drops diagnose cvar_exports"
)

pytestmark = [
    # It lost calls, and was caught before its end.
    pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning"),
    pytest.mark.timeout(240 + ROUNDS),
]


@pytest.fixture
def path(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    # Another host's manifest that has only just changed would be taken for live.
    os.utime(tmp_path / "manifest.json", (0, 0))
    return tmp_path


def ask_everything(path):
    run = mpiscope.open(path)
    return [getattr(run, question)() for question in QUESTIONS.split()]


def test_every_chunk_of_every_table_is_read(path):
    listing = Reader(path).snapshot().manifest
    assert listing.tables.keys() == {*TABLES, *(name + SUMMARY for name in SUMMARIZED)}
    for table, listed in listing.tables.items():
        assert (
            sum(chunks.load(path, table.removesuffix(SUMMARY), chunk).height for chunk in listed)
            > 0
        ), table
    assert {file.suffix for file in path.iterdir()} == {".json", ".arrow", ".parquet"}


def test_its_answers_are_those_of_its_program(path):
    run = mpiscope.open(path)
    assert run.ranks().select("host", "function", "file", "line").rows() == [
        ("node1", "MPI_Recv", "cell 3", 2),
        ("node2", "MPI_Test", "cell 3", 4),
    ]
    matrix = run.comm_matrix().select("source", "dest", "messages", "bytes")
    assert matrix.rows() == [(0, 1, STEPS, 8 * STEPS), (1, 0, STEPS, 9 * STEPS)]
    timed = run.profile(ranks=0, region="step").drop_nulls("total_ns")
    counts = {"MPI_Send": 100 * STEPS, "MPI_Sendrecv": STEPS, "MPI_Barrier": STEPS}
    assert dict(timed.select("function", "calls").rows()) == counts
    # Beside the steps: Init, Session_init, Comm_dup, and five calls that name or set them up.
    lost = run.drops().filter(rank=0, name="calls")["count"].sum()
    assert run.calls(ranks=0)["repeats"].sum() + lost == sum(counts.values()) + 8
    assert set(run.messages().select("source", "tag", "bytes").rows()) == {(0, 5, 8), (1, 5, 9)}
    assert run.regions().filter(name="step").height == 2 * STEPS
    assert run.communicators().filter(name="halo")["members"].to_list() == [[0, 1]]
    assert run.cvars().filter(name="barrier_step")["value"].to_list() == ["10", "10"]
    assert run.pvars().filter(name="barrier_total")["value"].max() == 10 * STEPS
    assert run.events()["name"].to_list() == ["barrier_heard"] * 2 * STEPS
    assert run.drops().filter(name="barrier_missed")["count"].sum() == 2 * STEPS
    assert (
        run.stacks().filter(position=1).select("tool", "calls").rows() == [("barriers", STEPS)] * 2
    )
    assert run.sessions()["rank"].to_list() == [0, 1]
    assert set(run.psets()["name"]) == {"mpi://SELF", "mpi://WORLD"}
    assert [(each.kind, each.culprits) for each in run.diagnose()] == [("deadlock", (0, 1))]


def test_the_documentation_is_enough_to_read_it(path):
    page = (ROOT / "docs/recording-format.md").read_text()
    assert [table for table in TABLES if f"`{table}`" not in page] == []
    listing = Reader(path).snapshot().manifest
    assert [key for key in listing.info if f"`{key}`" not in page] == []
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    merged = [chunk for chunk in listing.tables["records"] if chunk.file.endswith(".parquet")]
    assert merged
    for chunk in merged:
        ours, theirs = (
            chunks.load(path, "records", chunk),
            example["read_records"](path / chunk.file),
        )
        assert_frame_equal(ours, theirs, check_dtypes=False, check_column_order=False)


def test_the_budget_may_leave_only_the_summaries_of_old_commits(path):
    before = mpiscope.open(path).profile().drop("max_ns")
    manifest = json.loads((path / "manifest.json").read_text())
    tables = manifest["tables"]
    for name in SUMMARIZED:
        last = max(chunk["last"] for chunk in tables[name + SUMMARY])
        tables[name] = [chunk for chunk in tables[name] if chunk["first"] > last]
    (path / "manifest.json").write_text(json.dumps(manifest))
    assert_frame_equal(mpiscope.open(path).profile().drop("max_ns"), before, check_row_order=False)


def test_no_file_that_it_names_is_opened(path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "private.py"
    outside.write_text("a secret\n" * 10)
    manifest = json.loads((path / "manifest.json").read_text())
    for table, listed in Reader(path).snapshot().manifest.tables.items():
        for chunk, entry in zip(listed, manifest["tables"][table], strict=True):
            if names := {"file", "error_file", "origin"} & set(
                TABLES[table.removesuffix(SUMMARY)].columns
            ):
                named = dict.fromkeys(names, pl.lit(str(outside)))
                frame = chunks.load(path, table, chunk).with_columns(**named)
                data = chunks.encode(table, frame, chunk.file.partition(".")[2])
                (path / chunk.file).write_bytes(data)
                entry |= {"bytes": len(data), "crc32": zlib.crc32(data)}
    (path / "manifest.json").write_text(json.dumps(manifest))
    touched, watched = [], str(outside)

    def note(event, arguments):
        if event in ("open", "subprocess.Popen") and watched in str(arguments[:2]):
            touched.append(event)

    sys.addaudithook(note)
    assert watched in ask_everything(path)[0]["file"]
    for view in ("overview", "call_sites", "diagnosis"):
        mpiscope.open(path).view(view)
    assert touched == []


def test_a_fuzzed_manifest_gives_answers_or_a_clear_error(path):
    generator = random.Random(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))
    original = (path / "manifest.json").read_text()
    values = [None, True, -1, 0, 1, 7, 2**40, 2**63 - 1, -(2**63), 1.5, "", "\n", "x", [], {}, [{}]]
    for _ in range(ROUNDS):
        manifest = json.loads(original)
        tables = manifest["tables"]
        chunk = generator.choice(generator.choice(list(tables.values())))
        for place in generator.choices([manifest, manifest["info"], tables, chunk, chunk], k=2):
            key = generator.choice(list(place))
            place[key] = generator.choice(values)
            if generator.random() < 0.2:
                del place[key]
        (path / "manifest.json").write_text(json.dumps(manifest))
        with contextlib.suppress(mpiscope.Error):
            ask_everything(path)
