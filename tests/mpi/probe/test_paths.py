"""Every call has its exact call path and its method, or else none, and always its line."""

import json
from collections import Counter

import polars as pl
import pytest

from mpiscope.analysis import timeline
from mpiscope.analysis.query import incomplete, profiles, totals
from mpiscope.analysis.query.paths import frames_of
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.recording.reader import Reader

pytestmark = [pytest.mark.any_mpi, pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")]

HELPER = """#include <mpi.h>
__attribute__((noinline)) static int once(void) { return MPI_Barrier(MPI_COMM_WORLD) + 1; }
int twice(void) {
    int first = once();
    return first + once();
}
"""


@pytest.fixture(scope="module")
def run(mpi):
    run = mpi.watch("calls/paths.py", ranks=1, args=[mpi.compile(HELPER, shared=True)])
    assert run.status == 0, run.stderr
    return run


def by_site(run, region=None):
    snapshot = Reader(run.path).snapshot()
    rows = totals.call_totals(snapshot, BoundSelection(snapshot, Selection(region=region))).table
    rows = rows.join(snapshot.table("functions"), on="function").group_by("site", "name")
    return snapshot, rows.agg(pl.sum("calls")).join(snapshot.table("sites"), on="site")


def barriers(run, region=None, step=lambda frame: (frame.function, frame.line)):
    snapshot, sites = by_site(run, region)
    counts = Counter()
    for path, calls in sites.filter(name="MPI_Barrier").select("path", "calls").rows():
        counts[tuple(map(step, frames_of(snapshot, path)))] += calls
    return counts


def test_the_paths_are_those_that_python_itself_sees(run):
    seen = {tuple(map(tuple, path)): count for path, count in json.loads(run.stdout)}
    assert len(seen) > 40
    assert barriers(run, "paths") == seen


def test_a_line_with_many_paths_is_one_row_of_the_profile(run):
    profile = run.recording.profile(region="paths")
    assert sorted(profile["code"]) == ["note_path(), comm.Barrier()", 'package["solve"](comm)']


def test_the_method_is_mpi4pys_whatever_the_line_calls_it(run):
    sites = by_site(run, "methods")[1]
    methods = {code: set(each) for code, each in sites.group_by("code").agg("method").rows()}
    assert methods == {
        "getattr(comm, name)(0)": {"allreduce", "scan", "bcast", "allgather"},
        "send(data, MPI.PROC_NULL)": {"Send"},
        "comm.send(data, MPI.PROC_NULL), comm.Send(data, MPI.PROC_NULL)": {"send", "Send"},
        "comm.recv(source=MPI.PROC_NULL)": {"recv"},
        "big.bcast(0)": {"bcast"},
        "assert comm.size == 1": {"size"},
    }
    broadcasts = sites.filter(name="MPI_Bcast", code="getattr(comm, name)(0)")
    assert sorted(broadcasts.select("method", "calls").rows()) == [
        ("allreduce", 100),
        ("bcast", 100),
    ]


def test_the_tables_have_a_method_only_where_all_of_a_rows_calls_agree(run):
    calls = run.recording.calls(region="methods").filter(function="MPI_Send")
    assert calls["method"].to_list() == ["Send", "send", "Send"] * 50
    profile = run.recording.profile(region="methods").filter(function="MPI_Send").sort("line")
    assert profile.select("method", "calls").rows() == [("Send", 50), (None, 100)]


def test_views_show_a_method_as_one_thing(run):
    snapshot, selection = Reader(run.path).snapshot(), Selection(region="methods")
    sites = profiles.by_site(snapshot, selection).table.filter(call="recv")
    assert sites.select("functions", "calls").rows() == [(["MPI_Mprobe", "MPI_Mrecv"], 100)]
    boxes = timeline.window(snapshot, selection, 0, snapshot.now_ns, 10).calls
    counts = Counter(boxes["method"])
    assert [counts[name] for name in ("allreduce", "allgather", "recv", "send")] == [50] * 4
    assert boxes["parts"].sum() == run.recording.calls(region="methods").height


def test_a_path_goes_on_into_compiled_code_and_the_line_stays_pythons(run):
    paths = barriers(run, "compiled")
    assert {path[1:]: calls for path, calls in paths.items()} == {
        (("twice", 4), ("once", 2)): 3,
        (("twice", 5), ("once", 2)): 3,
    }
    sites = by_site(run, "compiled")[1]
    assert set(sites.select("code", "method").rows()) == {("helper.twice()", None)}


def test_paths_that_are_too_deep_or_too_many_are_counted_and_keep_their_line(run):
    assert barriers(run, "deep") == {(): 5}
    many = dict(by_site(run, "many")[1].select("path", "calls").rows())
    pathless = many.pop(0)
    assert set(many.values()) == {1}
    assert len(many) + pathless == 2**13
    for region, calls in (("deep", 5), ("many", 2**13)):
        (row,) = run.recording.profile(region=region).to_dicts()
        assert (row["calls"], row["code"].endswith("comm.Barrier()")) == (calls, True)
    assert [len(path) for path in barriers(run, "later")] == [3]
    assert set(run.recording.drops()["name"]) == {"paths"}
    snapshot = Reader(run.path).snapshot()
    (gap,) = incomplete.dropped(snapshot, BoundSelection(snapshot, Selection()), ["paths"])
    assert gap.startswith(f"Rank 0 made {pathless + 5:,} calls whose path is not known")


def test_frames_of_varying_size_do_not_confuse_compiled_paths(mpi):
    run = mpi.watch(mpi.compile("compiled/paths.c", flags=["-O2"]), ranks=1)
    assert run.status == 0, run.stderr
    assert barriers(run, step=lambda frame: frame.function) == {
        ("main", "longer", "varying", "meet"): 64,
        ("main", "varying", "meet"): 32,
        ("main", "aligned", "varying", "meet"): 100,
        (): 1,
    }
    profile = run.recording.profile().filter(function="MPI_Barrier")
    assert profile.select("caller", "calls").rows() == [("meet", 197)]
    assert run.recording.drops().select("name", "count").rows() == [("paths", 1)]
