import shutil
import time
from pathlib import Path

import pytest

import mpiscope

pytestmark = pytest.mark.filterwarnings("error::mpiscope.IncompleteWarning")

PASSING = "class Tool(mpiscope.Tool):\n def MPI_Barrier(self, call): call.proceed()"


@pytest.fixture(scope="module")
def fixed(pmpi, tmp_path_factory):
    """A copy of a PMPI library, which a test may take away."""
    return Path(shutil.copy(pmpi("fixed"), tmp_path_factory.mktemp("tool")))


@pytest.fixture(scope="module")
def launched(fixed, trace_path, tmp_path_factory):
    """Engines, and the order of their tools at the launch."""
    output, tool = tmp_path_factory.mktemp("stack") / "run", notebook_tool(PASSING)
    with mpiscope.start(2, output=output, tools=[tool, fixed, "delay"]) as scope:
        yield scope, order(scope)


@pytest.fixture
def scope(launched):
    """The engines, with no tool but the PMPI library."""
    scope, _ = launched
    for name in {*order(scope, 0), *order(scope, 1)} - {"fixed.so"}:
        scope.remove_tool(name)
    run(scope, "from mpi4py import MPI; comm = MPI.COMM_WORLD; rank = comm.rank; seen = []")
    return scope


def run(scope, code):
    scope.client[:].execute(code, block=True)


def by_rank(scope, name):
    return [
        value
        for _, value in sorted(zip(*(scope.client[:][n] for n in ("rank", name)), strict=True))
    ]


def order(scope, rank=0):
    stacks = scope.stacks()
    stacks = stacks.filter(rank=rank, generation=stacks["generation"].max())
    return stacks.sort("position")["tool"].to_list()[1:]


def notebook_tool(source, **names):
    """An instance of a class that is defined as a notebook's cell would."""
    namespace = {"__name__": "__main__", "mpiscope": mpiscope, **names}
    exec(source, namespace)
    return namespace["Tool"]()


def test_python_tools_take_their_listed_places_at_the_launch(launched):
    assert launched[1] == ["Tool", "fixed.so", "delay"]


def test_a_python_tool_reads_and_changes_arguments(scope):
    tool = """class Tool(mpiscope.Tool):
        def MPI_Send(self, call):
            seen.append((call.function, call.args["dest"], call.args["comm"] == comm.handle))
            call.args["tag"] += self.options["shift"]
            return call.proceed()
    """
    scope.add_tool(notebook_tool(tool), options={"shift": 100})
    run(scope, "comm.Recv(bytearray(3), 0, 101) if rank else comm.Send(b'abc', 1, 1)")
    assert by_rank(scope, "seen") == [[("MPI_Send", 1, True)], []]
    # The recorder is above the tool, so it has what the program asked for.
    assert scope.calls().filter(function="MPI_Send")["tag"][-1] == 1


def test_a_family_hook_sees_lowercase_receives_and_their_results(scope):
    tool = """class Tool(mpiscope.Tool):
        def on_receive(self, call):
            result = call.proceed()
            seen.append((call.function, result, call.output("status")["tag"]))
            return result
    """
    scope.add_tool(notebook_tool(tool), ranks=[1])
    run(scope, "comm.recv() if rank else comm.send('hello', 1, 8)")
    run(scope, "comm.Sendrecv_replace(bytearray(1), 1 - rank, 9)")
    assert by_rank(scope, "seen") == [
        [],
        [("MPI_Mprobe", 0, 8), ("MPI_Mrecv", 0, 8), ("MPI_Sendrecv_replace", 0, 9)],
    ]


def test_a_python_tool_may_skip_a_call_and_make_its_own(scope, tracer, trace):
    tool = """class Tool(mpiscope.Tool):
        def MPI_Barrier(self, call):
            comm.Send(b"", MPI.PROC_NULL)
            return MPI.ERR_OTHER if rank else None
    """
    scope.add_tool(tracer("above"), position=1)
    scope.add_tool(notebook_tool(tool))
    scope.add_tool(tracer("below"))
    sends = scope.profile().filter(function="MPI_Send")["calls"].sum()
    run(
        scope,
        "try: comm.Barrier()\nexcept MPI.Exception as e: seen = e.error_class == MPI.ERR_OTHER",
    )
    assert trace.take()[2:] == ["above Barrier=1", "fixed Barrier", "below Send=0"]
    assert by_rank(scope, "seen") == [[], True]
    assert scope.profile().filter(function="MPI_Send")["calls"].sum() == sends


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("call.proceed(); 1 / 0", "ZeroDivisionError"),
        ("call.proceed(); call.proceed()", "has proceeded already"),
        ("call.args['comm'] = 'world'; call.proceed()", "args['comm'] must be"),
        ("return call", "return call.proceed()"),
    ],
)
@pytest.mark.any_mpi
def test_a_tool_that_raises_is_switched_off_and_the_call_runs_once(
    scope, tracer, trace, body, error
):
    tool = f"class Tool(mpiscope.Tool):\n def MPI_Barrier(self, call):\n  {body}"
    scope.add_tool(notebook_tool(tool), name="faulty")
    scope.add_tool(tracer("below"))
    run(scope, "comm.Barrier(); comm.Barrier()")
    assert [line for line in trace.take() if "below B" in line] == [
        "below Barrier=1",
        "below Barrier=2",
    ]
    faulty = scope.stacks().filter(tool="faulty")
    assert faulty.select("enabled", "calls", "errors").rows() == [(False, 1, 1)] * 2
    assert error in faulty["traceback"][0]


@pytest.mark.any_mpi
def test_tools_are_added_moved_switched_and_removed_and_all_are_told(scope, tracer, trace):
    tool = "class Tool(mpiscope.Tool):\n def stack_changed(self): seen.append('changed')"
    scope.add_tool(notebook_tool(tool), name="listener")
    scope.add_tool(tracer("c"), name="one", options={"changes": 1})
    scope.add_tool(tracer("c"), name="two", position=1, ranks=[0])
    assert order(scope, 0) == ["two", "fixed.so", "listener", "one"]
    assert order(scope, 1) == ["fixed.so", "listener", "one"]
    assert trace.take() == ["one init", "one position=3", "two init", "one position=4"]

    def path():
        run(scope, "comm.Barrier()")
        return trace.take()

    assert path() == ["two Barrier=1", "fixed Barrier", "one Barrier=1"]
    scope.move_tool("one", 1)
    assert path() == ["one position=1", "one Barrier=2", "two Barrier=2", "fixed Barrier"]
    scope.enable_tool("two", False)
    assert path() == ["one position=1", "one Barrier=3", "fixed Barrier"]
    scope.enable_tool("two", True)
    scope.remove_tool("one")
    assert path() == ["one position=1", "one position=-1", "two Barrier=3", "fixed Barrier"]
    assert [len(seen) for seen in by_rank(scope, "seen")] == [7, 4]


@pytest.mark.any_mpi
def test_a_call_in_flight_finishes_on_the_stack_that_it_began_on(
    scope, tracer, trace, tmp_path, wait_until
):
    scope.add_tool(tracer("gate"), options={"until": tmp_path / "open"})
    scope.add_tool(tracer("old"))
    cell = scope.client[:].execute("comm.Barrier(); comm.Barrier()", block=False)
    wait_until(lambda: trace.path.read_text().count("gate Barrier=1") == 2)
    scope.remove_tool("old")
    scope.add_tool(tracer("new"))
    (tmp_path / "open").touch()
    cell.get(30)
    assert [line for line in trace.take() if "Barrier=" in line] == [
        *("gate Barrier=1", "old Barrier=1"),
        *("gate Barrier=2", "new Barrier=1"),
    ]


def test_adding_a_tool_between_an_isend_and_its_wait_leaves_the_recording_right(scope):
    post = "comm.Irecv(data, MPI.ANY_SOURCE, 77) if rank else comm.Isend(data, 1, 77)"
    run(scope, f"data = bytearray(500_000); request = {post}")
    tool = "class Tool(mpiscope.Tool):\n def on_completion(self, call): return call.proceed()"
    scope.add_tool(notebook_tool(tool))
    run(scope, "request.Wait()")
    assert scope.stacks().filter(tool="Tool")["calls"].to_list() == [1, 1]
    wait = scope.calls(ranks=[1]).filter(function="MPI_Wait", tag=77).row(0, named=True)
    assert (wait["peer"], wait["received_bytes"]) == (0, 500_000)
    message = scope.messages(start_ns=wait["start_ns"] - 10**11).filter(tag=77)
    assert message.select("bytes", "received_ns").rows() == [(500_000, wait["end_ns"])]


@pytest.mark.any_mpi
def test_a_layers_own_time_leaves_out_the_layers_below(scope):
    tool = """class Tool(mpiscope.Tool):
        def MPI_Barrier(self, call):
            time.sleep(0.01)
            return call.proceed()
    """
    scope.add_tool(notebook_tool(tool, time=time))
    scope.add_tool("delay", options={"seconds": 0.1, "functions": ["MPI_Barrier"]})
    run(scope, "MPI.COMM_SELF.Barrier()")
    own = dict(scope.stacks().filter(rank=0).select("tool", "self_ns").rows())
    call = scope.calls(ranks=[0]).filter(function="MPI_Barrier").row(-1, named=True)
    assert own["Tool"] >= 9_000_000
    assert own["delay"] >= 99_000_000
    assert own["Tool"] + own["delay"] <= call["end_ns"] - call["start_ns"]


def test_bad_tools_are_refused_by_name_and_no_stack_changes(scope, mpi, build, tracer, pmpi):
    other_abi = "mpich" if mpi.abi == "openmpi" else "openmpi"
    foreign = {"mpich": "libmpi.so.12", "openmpi": "libmpi.so.40"}[other_abi]
    stand_in = build("int other;\n", f"-Wl,-soname,{foreign}", name=foreign)
    scope.add_tool(tracer("taken"))
    scope.add_tool(tracer("prefixed", PREFIX_KEYS="MS_Barrier"))
    before = scope.stacks().select("rank", "position", "tool", "enabled")
    misspelt = notebook_tool("class Tool(mpiscope.Tool):\n def MPI_Sned(self, call): pass")
    failing = notebook_tool("class Tool(mpiscope.Tool):\n def initialize(self): 1 / rank")
    for reason, tool, keywords in [
        ("/no/such.so is refused: there is no such file", "/no/such.so", {}),
        (
            "undefined symbol: absent",
            build("int absent(void); int f(void) { return absent(); }\n"),
            {},
        ),
        ("neither registers .* nor wraps", build("int nothing;\n"), {}),
        ("names MPI_Recv but has no symbol tracer_Recv", tracer("x", PREFIX_KEYS="MS_Recv"), {}),
        ("unknown key 12345", tracer("x", PREFIX_KEYS="12345"), {}),
        (
            f"built for {other_abi}",
            tracer("x", "-includempi.h", MPISCOPE_TOOL_ABI=f'"{other_abi}"'),
            {},
        ),
        (f"built for {other_abi}", build("int f;\n", "-Wl,--no-as-needed", stand_in), {}),
        ("different tool .* taken", tracer("taken", OTHER=1), {}),
        ("prefixed has the prefix tracer_ too", tracer("x", PREFIX_KEYS="MS_Send"), {}),
        ("layer named taken already", "delay", {"name": "taken"}),
        ("On rank 1: .*returned 7", tracer("x"), {"options": {"refuse_on": 1}}),
        ("second.so is refused: it is a PMPI library.*at launch", pmpi("second"), {}),
        ("MPI_Sned .* Did you mean MPI_Send", misspelt, {}),
        ("On rank 0: .*ZeroDivisionError", failing, {}),
        ("MPI_Nothing is neither", "delay", {"options": {"functions": "MPI_Nothing"}}),
        ("no option secs", "delay", {"options": {"secs": 1}}),
        ("position must be from 1 to 4", "delay", {"position": 0}),
        ("ranks must be", "delay", {"ranks": [2]}),
        ("not its class", type(failing), {}),
    ]:
        with pytest.raises(mpiscope.Error, match=reason):
            scope.add_tool(tool, **keywords)
    for reason, change in [
        ("PMPI library.*stays in place", lambda: scope.move_tool("fixed.so", 2)),
        ("PMPI library.*stays in place", lambda: scope.enable_tool("fixed.so", False)),
        ("PMPI library.*stays in place", lambda: scope.remove_tool("fixed.so")),
        ("fixed first layer", lambda: scope.remove_tool("recorder")),
        ("no tool named absent", lambda: scope.move_tool("absent", 1)),
    ]:
        with pytest.raises(mpiscope.Error, match=reason):
            change()
    run(scope, "comm.Barrier()")
    assert scope.stacks().select(before.columns).equals(before)


@pytest.mark.any_mpi
def test_a_restart_brings_the_same_stacks_back_even_after_one_that_failed(scope, fixed, tracer):
    scope.add_tool(notebook_tool(PASSING), position=1)
    scope.add_tool("sync_sends", ranks=[0])
    scope.add_tool(tracer("c"), position=2, ranks=[1])
    scope.enable_tool("Tool", False, ranks=[0])
    away = fixed.rename(fixed.with_name("away"))
    with pytest.raises(mpiscope.Error, match="no such file"):
        scope.restart()
    away.rename(fixed)
    scope.restart()
    stacks = scope.stacks().sort("rank", "position")
    old, new = (
        stacks.filter(generation=generation).select("rank", "tool", "kind", "enabled").rows()
        for generation in (0, 2)
    )
    assert len(old) == 8
    assert new == old
