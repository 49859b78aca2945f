"""A recording of format 1 must always open. tests/fixtures/make_recording.py has its program."""

import contextlib
import json
import os
import random
import re
import shutil
import sys
import zlib
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mpiscope
from mpiscope.dashboard.views import VIEWS
from mpiscope.recording import chunks
from mpiscope.recording.reader import Reader
from mpiscope.recording.schema import SUMMARY, TABLES

ROOT = Path(__file__).parents[3]
ROUNDS = int(os.environ.get("MPISCOPE_FUZZ_ROUNDS", "80")) // 10
STEPS = 80
SUMMARIZED = ("totals", "traffic", "activity", "coverage", "drops")
# The columns that docs/python.md promises. A table may gain others.
RANK = "generation:Int32 rank:Int32"
LINE = "function:String file:String line:Int32"
PUBLIC_COLUMNS = {
    "ranks": f"{RANK} {LINE} host:String pid:Int32 cpus:List(Int32) cpu_ns:Int64 state:String "
    "since_ns:Int64 mpi_ns:Int64 error:String made:Int64 kept:Int64 filtered:Int64 dropped:Int64 "
    "in_flight:Int64",
    "calls": f"{RANK} {LINE} thread:Int32 seq:Int64 start_ns:Int64 end_ns:Int64 repeats:Int64 "
    "comm:Int32 peer:Int32 root:Int32 tag:Int32 sent_bytes:Int64 received_bytes:Int64 error:Int32 "
    "method:String error_class:String",
    "messages": "generation:Int32 source:Int32 dest:Int32 comm:Int32 tag:Int32 bytes:Int64 "
    "sent_ns:Int64 received_ns:Int64",
    "profile": f"{RANK} {LINE} code:String calls:Int64 total_ns:Int64 max_ns:Int64 "
    "sent_bytes:Int64 received_bytes:Int64 method:String",
    "comm_matrix": "generation:Int32 source:Int32 dest:Int32 messages:Int64 bytes:Int64",
    "waits": f"{RANK} {LINE} kind:String wait_ns:Int64 calls:Int64 caused_by:Int32 method:String",
    "hotspots": f"{RANK} {LINE} code:String inside:String time_ns:Int64 samples:Int64 main:Boolean",
    "call_paths": f"{RANK} path:List(Struct) mpi_function:String calls:Int64 time_ns:Int64 "
    "wait_ns:Int64 samples:Int64 method:String main:Boolean",
    "critical_path": f"{RANK} {LINE} code:String mpi_function:String time_ns:Int64",
    "efficiency": "ranks:Int64 runtime_ns:Int64 useful_ns:Int64 parallel:Float64 "
    "load_balance:Float64 communication:Float64 serialization:Float64 transfer:Float64",
    "regions": f"{RANK} name:String index:Int64 start_ns:Int64 end_ns:Int64 mpi_ns:Int64 "
    "calls:Int64",
    "memory": f"{RANK} time_ns:Int64 rss_bytes:Int64",
    "communicators": "generation:Int32 comm:Int32 name:String parent:Int32 pset:String "
    "members:List(Int32) freed:Boolean",
    "catalog": "kind:String name:String var_class:String datatype:String binding:String "
    "scope:String category:String choices:List(String) provider:String description:String",
    "cvars": f"{RANK} name:String value:String",
    "pvars": f"{RANK} name:String var_class:String object:String element:Int32 time_ns:Int64 "
    "value:Float64",
    "events": f"{RANK} name:String origin:String time_ns:Int64 fields:String",
    "sessions": f"{RANK} session:Int32 thread_level:String start_ns:Int64 end_ns:Int64",
    "psets": f"{RANK} session:Int32 name:String size:Int32 members:List(Int32) info:String "
    "first_seen_ns:Int64",
    "stacks": f"{RANK} position:Int32 tool:String kind:String enabled:Boolean calls:Int64 "
    "self_ns:Int64",
    "drops": f"{RANK} stage:String name:String count:Int64 start_ns:Int64 end_ns:Int64",
}

pytestmark = [
    # It lost calls, and was caught before its end.
    pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning"),
    pytest.mark.timeout(240 + ROUNDS),
]


@pytest.fixture(scope="module")
def run(open_format_1):
    return open_format_1()


@pytest.fixture(scope="module")
def stored(run):
    """The table and the rows of each chunk."""
    return {
        chunk: (table, chunks.load(run.path, table, chunk))
        for name, listed in Reader(run.path).snapshot().manifest.tables.items()
        for table in [name.removesuffix(SUMMARY)]
        for chunk in listed
    }


@pytest.fixture
def path(run, tmp_path):
    """A copy to change."""
    return shutil.copytree(run.path, tmp_path / "copy")


def rewrite(path, stored, change):
    """Stores `change(table, rows)` in place of each chunk for which that is not None."""
    manifest = json.loads((path / "manifest.json").read_text())
    entries = {entry["file"]: entry for listed in manifest["tables"].values() for entry in listed}
    for chunk, (table, rows) in stored.items():
        if (changed := change(table, rows)) is not None:
            data, file = chunks.encode(table, changed, "arrow"), Path(chunk.file).stem + ".arrow"
            (path / file).write_bytes(data)
            entries[chunk.file] |= {"file": file, "bytes": len(data), "crc32": zlib.crc32(data)}
    (path / "manifest.json").write_text(json.dumps(manifest))
    os.utime(path / "manifest.json", (0, 0))
    return mpiscope.open(path)


def ask_everything(run):
    return {name: getattr(run, name)() for name in (*PUBLIC_COLUMNS, "diagnose", "cvar_exports")}


def test_every_chunk_of_every_table_is_read(run, stored):
    listed = json.loads((run.path / "manifest.json").read_text())["tables"]
    assert {chunk.table for chunk, (_, rows) in stored.items() if rows.height} == listed.keys()
    assert {file.suffix for file in run.path.iterdir()} == {".json", ".arrow", ".parquet"}


@pytest.mark.parametrize("table", PUBLIC_COLUMNS)
def test_the_documented_columns_keep_their_names_and_types(run, table):
    pinned = dict(column.split(":") for column in PUBLIC_COLUMNS[table].split())
    schema = getattr(run, table)().schema
    types = {name: re.sub(r"\(\{.*\}\)", "", str(schema.get(name))) for name in pinned}
    assert types == pinned
    page = (ROOT / "docs/python.md").read_text()
    [documented] = re.findall(rf"^\| `{table}\(\)`[ *]*\|[^|]*\|([^|]*)\|$", page, re.MULTILINE)
    assert set(re.findall(r"\w+", documented)) & set(schema) <= pinned.keys()


def test_without_optional_columns_answers_only_gain_nulls(run, stored, path):
    def without_optional(table, rows):
        return rows.drop(name for name, column in TABLES[table].fields.items() if column.optional)

    bare = rewrite(path, stored, without_optional)
    before, after = ask_everything(run), ask_everything(bare)
    assert after["ranks"]["pid"].to_list() == [None, None]
    for answers in (before, after):
        lines = pl.col("path").list.eval(pl.element().struct.field("line")).list.last()
        answers["call_paths"] = answers["call_paths"].with_columns(lines)
    for name in PUBLIC_COLUMNS:
        left = [column.name for column in after[name] if column.null_count() < len(column)]
        assert_frame_equal(after[name][left], before[name][left], check_row_order=False)
    assert [(each.kind, each.culprits) for each in after["diagnose"]] == [("deadlock", (0, 1))]
    for view in VIEWS:
        bare.view(view)


def test_fuzzed_columns_of_nulls_give_answers(stored, path):
    generator = random.Random(os.environ.get("MPISCOPE_FUZZ_SEED", "1"))
    columns = sorted({(table, name) for table, rows in stored.values() for name in rows.columns})
    for table, name in generator.sample(columns, min(ROUNDS // 4, len(columns))):

        def nulled(of, rows, table=table, name=name):
            if of == table:
                return rows.with_columns(pl.lit(None, rows.schema[name]).alias(name))
            return None

        copy = shutil.copytree(path, path.with_name("nulled"))
        ask_everything(rewrite(copy, stored, nulled))
        shutil.rmtree(copy)


def test_its_answers_are_those_of_its_program(run):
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


def test_the_documentation_is_enough_to_read_it(run, stored):
    page = (ROOT / "docs/recording-format.md").read_text()
    assert [name for name in (*TABLES, *(c.table for c in stored)) if f"`{name}`" not in page] == []
    assert [key for key in Reader(run.path).snapshot().info if f"`{key}`" not in page] == []
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    merged = [chunk for chunk in stored if re.fullmatch("records-.*parquet", chunk.file)]
    assert merged
    for chunk in merged:
        theirs = example["read_records"](run.path / chunk.file)
        assert_frame_equal(stored[chunk][1], theirs, check_dtypes=False, check_column_order=False)


def test_the_budget_may_leave_only_the_summaries_of_old_commits(run, path):
    before = run.profile().drop("max_ns")
    manifest = json.loads((path / "manifest.json").read_text())
    tables = manifest["tables"]
    for name in SUMMARIZED:
        last = max(chunk["last"] for chunk in tables[name + SUMMARY])
        tables[name] = [chunk for chunk in tables[name] if chunk["first"] > last]
    (path / "manifest.json").write_text(json.dumps(manifest))
    assert_frame_equal(mpiscope.open(path).profile().drop("max_ns"), before, check_row_order=False)


def test_no_file_that_it_names_is_opened(stored, path, tmp_path):
    outside = tmp_path / "private.py"
    outside.write_text("a secret\n" * 10)

    def naming_it(_, rows):
        names = {"file", "error_file", "origin"} & set(rows.columns)
        return rows.with_columns(**dict.fromkeys(names, pl.lit(str(outside)))) if names else None

    forged = rewrite(path, stored, naming_it)
    touched, watched = [], str(outside)

    def note(event, arguments):
        if event in ("open", "subprocess.Popen") and watched in str(arguments[:2]):
            touched.append(event)

    sys.addaudithook(note)
    assert watched in ask_everything(forged)["ranks"]["file"]
    for view in ("overview", "call_sites", "diagnosis"):
        forged.view(view)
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
            ask_everything(mpiscope.open(path))
