"""Writes, watches and subscriptions on running engines."""

import contextlib
import json
import subprocess

import polars as pl
import pytest

import mpiscope
from mpiscope.analysis.mpit.readings import CvarFilter, cvar_values, pvar_by_peer, pvar_series
from mpiscope.analysis.query.selection import BoundSelection, Selection
from mpiscope.analysis.query.stream_filter import missing_waits
from mpiscope.launch.ipyparallel.cluster import Cluster
from mpiscope.launch.mpi.launcher import find_launcher

QUEUE = "pml_ob1_unexpected_msgq_length"
WAIT_FOR = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.02)"

pytestmark = pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")


def cell(scope, code, block=True):
    running = scope.client[:].execute(code, block=False)
    return running.get(60) if block else running


def values(scope, name):
    cvars = scope.cvars().filter(name=name)
    return cvars.filter(generation=pl.max("generation"))["value"].to_list()


def has_pending_write(scope):
    writes = scope._snapshot().table("cvar_writes").sort("time_ns")
    return "pending" in writes.unique(["rank", "name"], keep="last")["state"]


@pytest.fixture(scope="module")
def shared(mpi):
    """A number that must be equal on all ranks, and needs nothing else to take effect."""
    if mpi.vendor == "Open MPI" and mpi.version < (5,):
        return "shmem_mmap_priority"
    return (
        "coll_adapt_bcast_max_send_requests"
        if mpi.vendor == "Open MPI"
        else "MPIR_CVAR_BCAST_MIN_PROCS"
    )


@pytest.fixture(scope="module")
def scope(mpi, build_tool, tmp_path_factory):
    cvars = {"pml_monitoring_enable": 1, "osc": "rdma"} if mpi.vendor == "Open MPI" else {}
    output, tools = tmp_path_factory.mktemp("run"), [build_tool("mpit_tool.c")]
    with mpiscope.start(2, output=output, tools=tools, cvars=cvars) as scope:
        cell(scope, "from mpi4py import MPI\nfrom mpiscope import mpit\nworld = MPI.COMM_WORLD")
        yield scope


def test_a_local_cvar_is_written_on_some_ranks(scope, view_text):
    assert scope.set_cvar("adder_mode", "loud", ranks=[1]) == "written"
    assert values(scope, "adder_mode") == ["quiet", "loud"]
    cell(scope, "mode = mpit.cvar('adder_mode').read()\nworld.Barrier()")
    assert scope.client[:]["mode"] == ["quiet", "loud"]
    assert "adder_mode quiet → loud 1 written" in view_text(scope, "variables")
    assert "cvar written" in view_text(scope, "timeline")


@pytest.mark.any_mpi
def test_the_programs_own_write_is_seen(scope):
    cell(scope, "mpit.cvar('adder_label').write(f'r{world.rank}')")
    assert values(scope, "adder_label") == ["r0", "r1"]


@pytest.mark.any_mpi
def test_cvars_are_filtered(scope):
    scope.set_cvar("adder_limit", 2, ranks=0)

    def names(**wanted):
        return set(cvar_values(scope._snapshot(), CvarFilter(**wanted)).table["name"])

    assert names(category="adder") == {"adder_mode", "adder_limit", "adder_label"}
    assert names(search="how LOUD") == {"adder_mode"}
    assert "adder_limit" in names(only="differing") & names(only="changed")
    assert len(names(only="changed")) < 8


def test_bad_writes_change_nothing(scope, shared):
    before = scope.cvars()["name", "value"]
    for name, value, ranks, reason in [
        (shared[:-1], 1, None, f"Did you mean {shared}"),
        (shared, "many", None, "takes an integer"),
        (shared, "yes", None, "takes an integer"),
        (shared, 2**70, None, "takes an integer from"),
        (shared, None, None, "must be a number"),
        (shared, 5, [0], "must be equal on all ranks"),
        ("adder_mode", "shrill", None, "one of quiet, loud"),
        ("adder_label", "much too long", None, "at most 7 bytes"),
        ("adder_mode", "loud", [2], "ranks 0 to 1"),
        ("adder_limit", 13, None, "On rank 1"),
    ]:
        with pytest.raises(mpiscope.Error, match=reason):
            scope.set_cvar(name, value, ranks=ranks)
    assert scope.cvars()["name", "value"].equals(before)


def test_a_read_only_cvar_is_refused(scope, mpi):
    if mpi.vendor != "Open MPI":
        pytest.skip(f"{mpi.vendor} has none")
    with pytest.raises(mpiscope.Error, match="read-only; it can be set at launch only"):
        scope.set_cvar("btl_self_eager_limit", 2048)


def test_a_write_says_what_else_it_needs(scope, mpi):
    if mpi.vendor == "Intel MPI" or mpi.version < (4, 1):
        pytest.skip(f"this {mpi.vendor} describes no choices in a way that can be read")
    name, needs = "MPIR_CVAR_BCAST_INTRA_ALGORITHM", "MPIR_CVAR_BCAST_DEVICE_COLLECTIVE"
    if mpi.vendor == "Open MPI":
        name, needs = "coll_tuned_bcast_algorithm", "coll_tuned_use_dynamic_rules"
    with pytest.warns(UserWarning, match=needs):
        assert scope.set_cvar(name, "binomial") == "written"
    assert values(scope, name) == ["binomial"] * 2


def test_a_shared_write_waits_for_the_cell(scope, shared, tmp_path, wait_until, view_text, request):
    request.addfinalizer((tmp_path / "go").touch)
    before = values(scope, shared)
    running = cell(scope, WAIT_FOR.format(str(tmp_path / "go")), block=False)
    wait_until(lambda: (scope.ranks()["state"] == "computing").all())
    for value in (30, 31):
        with pytest.warns(UserWarning, match="end of the cell"):
            assert scope.set_cvar(shared, value) == "pending"
    assert values(scope, shared) == before
    assert "→ 31 0 and 1 pending" in view_text(scope, "variables")
    (tmp_path / "go").touch()
    running.get()
    wait_until(lambda: not has_pending_write(scope))
    assert values(scope, shared) == ["31"] * 2
    assert "→ 30" not in view_text(scope, "variables")


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (
            "if world.rank == 0: comm.Bcast(bytearray(1))",
            "if world.rank == 1: comm.Bcast(bytearray(1))",
            "rank 1 to make a collective",
        ),
        ("request = comm.Ibarrier()", "request.Wait()", "a collective to complete"),
    ],
)
def test_a_shared_write_waits_for_level_collectives(
    scope, shared, wait_until, first, second, reason
):
    before = values(scope, shared)
    after = str(int(before[0]) + 1)
    cell(scope, f"comm = world.Dup()\ncomm.Bcast(bytearray(1))\n{first}")
    with pytest.warns(UserWarning, match=reason):
        assert scope.set_cvar(shared, after) == "pending"
    assert values(scope, shared) == before
    cell(scope, f"{second}\ncomm.Free()")
    wait_until(lambda: not has_pending_write(scope))
    assert values(scope, shared) == [after] * 2


@pytest.mark.any_mpi
def test_the_recorders_cvars_filter_the_stream_and_not_the_totals(scope):
    for name, value, back in (
        ("mpiscope_recording", "off", "on"),
        ("mpiscope_min_call_ns", 10**10, 0),
    ):
        scope.set_cvar(name, value, ranks=0)
        cell(scope, f"import mpiscope\nwith mpiscope.region({name!r}): world.Barrier()")
        scope.set_cvar(name, back)
        assert scope.calls(region=name)["rank"].to_list() == [1]
        assert scope.profile(region=name).filter(function="MPI_Barrier")["calls"].sum() == 2
        with pytest.warns(mpiscope.IncompleteWarning, match=f"Rank 0 kept calls out .*{name}"):
            assert scope.efficiency(region=name)["transfer"].to_list() == [None]
    snapshot = scope._snapshot()
    since = BoundSelection(snapshot, Selection(start_ns=snapshot.now_ns))
    assert missing_waits(snapshot, since) == ()


@pytest.mark.any_mpi
def test_unwatch_and_watch(scope):
    def samples():
        return scope.pvars().filter(name="adder_barriers", rank=0)

    scope.unwatch("adder_barriers")
    before = samples()
    cell(scope, "world.Barrier()")
    assert samples().equals(before)
    scope.watch("adder_barriers")
    cell(scope, "for _ in range(3): world.Barrier()")
    assert samples()["value"][-1] == 3
    series = pvar_series(scope._snapshot(), ("adder_barriers", "counter", None), 1).table
    latest = series.filter(rank=0).filter(watch=pl.max("watch"))
    assert (latest["rate"] * latest["time_ns"].diff()).sum() / 1e9 == pytest.approx(3)
    assert series["rate"].min() >= 0
    with pytest.raises(mpiscope.Error, match="Did you mean adder_barriers"):
        scope.watch("adder_barrier")
    with pytest.raises(mpiscope.Error, match="bound to no communicator"):
        scope.watch("adder_barriers", comm="MPI_COMM_WORLD")


def test_a_bound_pvar_is_watched_until_its_communicator_is_freed(scope, mpi):
    if mpi.vendor != "Open MPI":
        pytest.skip(f"{mpi.vendor} has no bound pvar")
    cell(scope, "turned = world.Split(0, -world.rank)\nturned.Set_name('turned')")
    scope.watch(QUEUE, comm="turned")
    cell(scope, "if world.rank == 0: [turned.Send(b'x', 0) for _ in range(3)]\nturned.Barrier()")
    scope.pvars()
    by_peer = pvar_by_peer(scope._snapshot(), (QUEUE, "size", "turned"), 2**62)
    assert by_peer.filter(pl.col("value") > 0)["rank", "peer", "value"].rows() == [(1, 0, 3)]
    cell(scope, "if world.rank == 1: [turned.Recv(bytearray(1)) for _ in range(3)]\nturned.Free()")
    last = scope.pvars().filter(object="turned")
    assert last.filter(rank=1)["value"][-1] == 0
    assert scope.pvars().filter(object="turned").equals(last)
    with pytest.raises(mpiscope.Error, match="freed"):
        scope.watch(QUEUE, comm="turned")


def test_a_pvar_that_is_bound_to_a_window_is_watched_until_that_is_freed(scope, mpi):
    if mpi.vendor != "Open MPI" or mpi.version < (5,):
        pytest.skip("only Open MPI 5 has such a pvar for windows on one node")
    name = "osc_rdma_put_retry_count"
    with pytest.raises(mpiscope.Error, match="bound to a window, and MPI_COMM_WORLD has 0"):
        scope.watch(name, force=True)
    cell(scope, "window = MPI.Win.Allocate(8, comm=world)")
    with pytest.warns(UserWarning, match="not known to be safe"):
        scope.watch(name, force=True)
    cell(scope, "window.Free()")
    samples = scope.pvars().filter(name=name)
    assert sorted(set(samples.select("rank", "object", "value").rows())) == [
        (rank, "window on MPI_COMM_WORLD", 0) for rank in (0, 1)
    ]
    watches = scope._snapshot().table("watches").filter(name=name, active=False)
    assert watches["note"].to_list() == ["Its window was freed."] * 2
    assert scope.pvars().filter(name=name).height == samples.height


def test_an_unsafe_pvar_is_tried_only_on_request(scope, mpi):
    if mpi.vendor != "Open MPI" or mpi.version < (5,):
        pytest.skip(f"this {mpi.vendor} has no unsafe pvar that can be tried without a crash")
    assert "pml_monitoring_flush" not in set(scope.pvars()["name"])
    with pytest.raises(mpiscope.Error, match="force=True"):
        scope.watch("pml_monitoring_flush")
    with pytest.warns(UserWarning, match="not known to be safe"):
        scope.watch("pml_monitoring_flush", force=True)
    assert (
        scope._snapshot().table("watches").filter(name="pml_monitoring_flush")["active"].to_list()
        == [True] * 2
    )
    scope.unwatch("pml_monitoring_flush")


@pytest.mark.parametrize("event", ["mpiscope_message_sent", "unexp_message_enqueued"])
def test_a_subscription_that_is_too_weak_drops_and_then_reports(scope, view_text, event):
    if event not in set(scope.catalog()["name"]):
        pytest.skip("this library raises no events; `make test-all` builds one that does")
    cause = """
for _ in range({}):
    if world.rank == 0:
        world.Send(b"x", 1), world.Probe(1), world.Recv(bytearray(1), 1)
    else:
        world.Recv(bytearray(1), 0), world.Send(b"x", 0)
""".format
    with pytest.raises(mpiscope.Error, match="ASYNC_SIGNAL_SAFE"):
        scope.subscribe(event, safety="async_signal_safe")
    with pytest.warns(UserWarning, match="demands MPI_RESTRICTED"):
        scope.subscribe(event, safety="none", ranks=0)
    cell(scope, cause(5))
    assert scope.drops().filter(stage="event", name=event)["count"].sum() == 5
    assert "5 not reported to the tool" in view_text(scope, "dropped")
    scope.subscribe(event, ranks=0)
    cell(scope, cause(2))
    scope.unsubscribe(event)
    cell(scope, cause(1))
    with pytest.warns(mpiscope.IncompleteWarning):
        assert scope.events().filter(name=event)["rank"].to_list() == [0, 0]
    assert "not reported" not in view_text(scope, "dropped")


def test_a_python_tool_adds_and_takes_away(scope, view_text):
    class Counter(mpiscope.Tool):
        name = "counter"

        def initialize(self):
            self.step = self.add_cvar("counter_step", 1, "What a barrier counts")
            self.total = self.add_pvar("counter_total")
            fields = {"total": int, "half": float, "odd": float}
            self.passed = self.add_event("counter_passed", fields)

        def MPI_Barrier(self, call):
            self.total.value += self.step.value
            self.passed.emit(total=self.total.value, half=self.total.value / 2, odd=float("nan"))
            return call.proceed()

    indices = "indices = {v.name: v.index for v in mpit.cvars() + mpit.pvars()}"
    cell(scope, indices)
    before = scope.client[1]["indices"]
    scope.subscribe("mpiscope_stack_changed")
    scope.add_tool(Counter(), ranks=[1])
    added = scope.catalog().filter(provider="counter")
    assert added["kind", "name"].rows() == [
        ("cvar", "counter_step"),
        ("event", "counter_passed"),
        ("pvar", "counter_total"),
    ]
    scope.set_cvar("counter_step", 5, ranks=[1])
    scope.subscribe("counter_passed", ranks=[1])
    cell(scope, f"world.Barrier()\n{indices}")
    assert scope.client[1]["indices"].items() > before.items()
    assert scope.pvars().filter(name="counter_total")["rank", "value"].row(-1) == (1, 5)
    event = scope.events().filter(name="counter_passed").row(0, named=True)
    assert event["origin"] == "counter"
    assert json.loads(event["fields"]) == {"total": 5, "half": 2.5, "odd": "nan"}
    with pytest.raises(mpiscope.Error, match="counter_step: the name is taken"):
        scope.add_tool(Counter(), name="again", ranks=[1])
    assert "counter_step=5" in scope.cvar_exports()
    scope.remove_tool("counter", ranks=[1])
    assert "counter_step" not in scope.cvar_exports()
    cell(scope, indices)
    assert scope.client[1]["indices"] == before
    changes = scope.events().filter(name="mpiscope_stack_changed")
    assert changes["rank", "origin", "fields"].rows() == [
        (1, "mpiscope_changes", f'{{"tools": {count}}}') for count in (2, 1)
    ]


@pytest.mark.any_mpi
def test_expose_mpit_is_for_the_launch_only(scope):
    with pytest.raises(mpiscope.Error, match="at launch"):
        scope.add_tool("expose_mpit")


def test_written_values_survive_a_restart_and_export(scope, mpi, shared, capsys):
    text = "a b'$c"
    scope.set_cvar(shared, 41)
    scope.set_cvar("adder_label", text)
    scope.set_cvar("adder_limit", 7)
    scope.set_cvar("adder_limit", 8, ranks=[1])
    refused = {}
    # Whether MPICH 4 starts with these depends on how it was built.
    if mpi.vendor == "MPICH" and mpi.version[0] >= 5:
        refused = {"MPIR_CVAR_BCAST_DEVICE_COLLECTIVE": 2, "MPIR_CVAR_CH4_NETMOD": "ofii"}
    for name, value in refused.items():
        with pytest.warns(UserWarning, match=f"MPI does not start with {name}={value}"):
            scope.set_cvar(name, value)
    exports = scope.cvar_exports()
    scope.restart()
    said = capsys.readouterr().err
    assert scope.cvar_exports() == exports
    for name, value in refused.items():
        assert f"{name}={value}" in said
        assert name not in exports
    assert scope.info()["restarting"] is False
    assert [values(scope, name) for name in (shared, "adder_label", "adder_limit")] == [
        ["41", "41"],
        [text, text],
        ["7", "8"],
    ]
    variable = f"OMPI_MCA_{shared}" if mpi.vendor == "Open MPI" else shared
    echo = f'echo "${variable}|$MPISCOPE_CVAR_adder_label|$MPISCOPE_CVAR_adder_limit"'
    script = scope.cvar_exports() + echo
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"41|{text}|\n"


def test_sessions_only_engines_and_a_pset_that_appears(
    mpi, with_sessions, build_tool, tmp_path, view_text, shared
):
    tools = [build_tool("mpit_pset_tool.c")]
    with mpiscope.start(2, output=tmp_path, init=False, tools=tools) as scope:
        with pytest.raises(mpiscope.Error, match="not initialized"):
            scope.set_cvar("extra_pset", 1)
        # A session is at THREAD_SINGLE unless it asks, so the executor has to work in turns.
        cell(scope, "from mpi4py import MPI\nsession = MPI.Session.Init()")
        scope.subscribe("mpiscope_pset_appeared")

        def extra():
            return scope.psets().filter(name="app://EXTRA")

        scope.set_cvar("extra_pset", 1, ranks=[1])
        assert extra()["rank"].to_list() == [1]
        assert "ranks disagree not listed by rank 0" in view_text(scope, "sessions")
        scope.set_cvar("extra_pset", 1)
        late, early = extra().to_dicts()
        assert late["first_seen_ns"] > early["first_seen_ns"]
        # Elsewhere a question about a pset that the library does not know could end the job.
        asked = mpi.vendor != "Intel MPI" and mpi.version[0] >= 5
        size = 2 if asked else None
        assert (late["session"], late["size"], late["members"]) == (0, size, None)
        text = view_text(scope, "sessions")
        assert "ranks disagree" not in text
        assert "appeared rank 1 at" in text
        assert ("purpose=<b>testing</b>" in text) == asked
        appeared = scope.events().filter(name="mpiscope_pset_appeared")
        last = scope.psets().filter(rank=0).height - 1
        assert appeared["fields"][-1] == f'{{"session": 0, "index": {last}, "size": {size or -1}}}'
        assert scope.set_cvar(shared, 3) == "written"


def test_attaching_twice_leaves_the_programs_handles_alone(mpi, shared, tmp_path):
    launcher = find_launcher(2)
    with contextlib.closing(Cluster(launcher, True, None, None)) as cluster:
        cluster.launch_controller(None)
        cluster.start_engines({}, print)
        engines = cluster.client[:]
        for turn in range(3):
            with mpiscope.attach(cluster.client, output=tmp_path / str(turn)) as scope:
                scope.subscribe("mpiscope_collective_entered")
                cell(scope, "from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()")
                assert scope.events()["rank"].sort().to_list() == [0, 1]
                assert scope.set_cvar(shared, 20 + turn) == "written"
                if turn == 1:
                    cell(scope, f"from mpiscope import mpit\nheld = mpit.cvar({shared!r}).bind()")
            if turn >= 1:
                engines.execute("value = held.read()", block=True)
                assert engines["value"] == [20 + turn] * 2
