import glob
import subprocess
import sys

import pytest

import mpiscope

BARRIER = "from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\n"

PYTHON_TOOL = """
import os
import mpiscope

class Script(mpiscope.Tool):
    name = "script"

    def MPI_Barrier(self, call):
        with open(os.environ["TRACE"], "a") as file:
            file.write(f"0 script Barrier\\n")
        return call.proceed()
"""

# The session stays open, which launchers complain of, so these do not look at the exit status.
EMPTY_MAIN = "int main(void) { return 0; }\n"


def layers(recording, *columns):
    return recording.stacks().filter(rank=0).sort("position").select(columns).rows()


@pytest.fixture(scope="module")
def mixed(mpi, build, tracer, pmpi, trace_path):
    """The recording and the trace of two barriers, under tools of every kind and origin."""
    first, second = (
        build("pmpi.c", NAME=f'"{name}"', name=f"{name}.so", INIT=1) for name in ("first", "second")
    )
    tools = [first, tracer("c"), mpi.script(PYTHON_TOOL, "tool.py"), second, tracer("c")]
    source = f"""import ctypes
{BARRIER}assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
ctypes.CDLL({tracer("late")!r})
{BARRIER}"""
    preload = {"LD_PRELOAD": f"{tracer('early')} {pmpi('mine')}"}
    trace_path.write_text("")
    recording = mpi.record(
        mpi.script(source), ranks=1, args=["x"], env=preload, tools=[*tools, "sync_sends"]
    )
    return recording, [line.removeprefix("0 ") for line in trace_path.read_text().splitlines()]


def test_listed_tools_run_in_their_order_and_all_others_below(mixed):
    recording, trace = mixed
    listed = ["first Barrier", "c Barrier={}", "script Barrier", "second Barrier", "c#2 Barrier={}"]
    assert [line for line in trace if "Barrier" in line] == [
        *(line.format(1) for line in listed),
        *("early Barrier=1", "mine Barrier"),
        *(line.format(2) for line in listed),
        *("early Barrier=2", "late Barrier=1", "mine Barrier"),
    ]
    assert [line for line in trace if line.endswith(" init")] == [
        f"{name} init" for name in ("c", "c#2", "early", "late")
    ]
    assert recording.calls().filter(function="MPI_Barrier").height == 2


def test_each_layer_is_shown_with_its_kind_origin_and_calls(mixed):
    assert layers(mixed[0], "tool", "kind", "origin", "calls")[1:] == [
        ("first.so", "pmpi", "listed at launch", 3),
        ("c", "c", "listed at launch", 3),
        ("script", "python", "listed at launch", 2),
        ("second.so", "pmpi", "listed at launch", 3),
        ("c#2", "c", "listed at launch", 3),
        ("sync_sends", "builtin", "listed at launch", 0),
        ("early", "c", "registered itself", 3),
        ("late", "c", "registered itself", 2),
        ("mine.so", "pmpi", "preloaded by the user", 2),
    ]


def test_a_tool_that_wraps_only_mpi_init_sees_mpi4pys_init_thread(mixed):
    assert [line for line in mixed[1] if "Init=" in line] == ["first Init=3", "second Init=3"]


WIDE = """
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
sent, got = np.arange(3) + 10 * comm.rank, np.zeros(2 + 2 * comm.rank, int)
comm.Ialltoallv([sent, [1, 2]], [got, [comm.rank + 1] * 2]).Wait()
assert got.tolist() == [[0, 10], [1, 2, 11, 12]][comm.rank]
status = MPI.Status()
comm.Sendrecv(sent, comm.rank, 0, np.zeros(9, int), comm.rank, status=status)
assert status.Get_count(MPI.INT64_T) == 3
request = MPI.COMM_SELF.Irecv(got := np.zeros(3, int))
MPI.COMM_SELF.Send(sent, 0)
request.Wait()
if MPI.Get_version() >= (4, 0):
    nothing = MPI.BYTE.Create_contiguous(0).Commit()
    request = MPI.COMM_SELF.Irecv([got, 1, nothing])
    MPI.COMM_SELF.Send([sent, 2**32, nothing], 0)
    request.Wait()
    status.Set_elements(MPI.BYTE, 2**33)
    assert status.Get_count() == 2**33
"""


def test_tools_that_wrap_the_plain_form_see_large_count_calls(mpi, tracer, pmpi, trace):
    run = mpi.record(mpi.script(WIDE), tools=[pmpi("first"), tracer("c")])
    assert trace.take() == [
        "c init",
        "first Ialltoallv=1+2",
        "first Get_count",
        "first Send",
        "c Send=3",
    ]
    # Open MPI 5 has no large counts, so nothing is too large for the tools there.
    too_large = [(2,), (1,)] if mpi.vendor != "Open MPI" else [(0,), (0,)]
    assert layers(run, "passed_by")[1:] == too_large


@pytest.mark.usefixtures("with_sessions")
def test_tools_are_up_before_a_constructors_session(mpi, build, tracer, trace):
    early = build("early_session.c")
    program = build(EMPTY_MAIN, "-Wl,--no-as-needed", early, shared=False)
    run = mpi.watch(program, ranks=1, env={"MPISCOPE_TOOLS": f"{tracer('a')},{tracer('b')}"})
    assert trace.take() == [
        *("a init", "b init"),
        *("a Session_init", "b Session_init"),
        "constructor returned",
    ]
    assert run.recording.calls()["function"].to_list() == ["MPI_Session_init"]


@pytest.mark.usefixtures("with_sessions")
@pytest.mark.any_mpi
def test_a_tool_may_start_a_session_while_it_is_being_loaded(mpi, tracer, trace):
    tools = [tracer("a"), tracer("eager", "early_session.c"), tracer("b")]
    run = mpi.watch(mpi.script(BARRIER + mpi.UNLINK_SEGMENTS), ranks=1, tools=tools, timeout_s=40)
    assert trace.take() == [
        *(f"{name} {what}" for what in ("init", "Session_init") for name in ("a", "eager", "b")),
        "constructor returned",
        *(f"{name} Barrier=1" for name in ("a", "eager", "b")),
    ]
    # The session was the tool's doing, not the program's.
    assert "MPI_Session_init" not in run.recording.profile()["function"]


@pytest.mark.usefixtures("with_sessions")
@pytest.mark.any_mpi
def test_a_tool_that_registers_after_its_own_first_call_still_gets_its_place(mpi, tracer, trace):
    late = tracer("late", "early_session.c", REGISTER_BY="join", THEN="join")
    program = mpi.script(BARRIER + mpi.UNLINK_SEGMENTS)
    mpi.watch(program, ranks=1, tools=[late, tracer("b")], timeout_s=40)
    assert trace.take() == [
        *("b init", "b Session_init", "constructor returned"),
        *("late init", "late Barrier=1", "b Barrier=1"),
    ]


@pytest.mark.usefixtures("with_sessions")
@pytest.mark.any_mpi
def test_linked_tools_register_through_mpi_tool_init(mpi, build, tracer, trace):
    early = build("early_session.c")
    program = build(
        EMPTY_MAIN,
        *("tracer.c", "-Wl,--no-as-needed", early),
        shared=False,
        NAME='"linked"',
        REGISTER_BY="join",
        PREFIX_KEYS="MS_Barrier",
    )
    run = mpi.watch(program, ranks=1, env={"MPI_TOOL_INIT": "join"}, tools=["linked", tracer("b")])
    assert trace.take() == ["linked init", "b init", "b Session_init", "constructor returned"]
    # It has a tracer_Send too, which it did not name.
    assert layers(run.recording, "tool", "functions")[1] == ("linked", ["MPI_Barrier"])

    mpi.run(program, ranks=1, check=False)
    assert trace.take() == ["constructor returned"]


def test_mpi_t_calls_pass_through_every_tool(mpi, tracer, trace):
    program = mpi.compile("""#include <mpi.h>
        int main(void) {
            int level, count;
            MPI_Init(0, 0);
            MPI_T_init_thread(MPI_THREAD_SINGLE, &level);
            MPI_T_cvar_get_num(&count);
            return MPI_Finalize() || count < 100;
        }
        """)
    mpi.record(program, ranks=1, tools=[tracer("a"), tracer("b")])
    assert trace.take()[2:] == ["a T_cvar_get_num", "b T_cvar_get_num"]


REORDER = """
import random, threading
from mpi4py import MPI
from mpiscope.protocol.commands import MoveTool
from mpiscope.rank import probe

def call(comm):
    while not done:
        comm.Barrier()
        called.set()

done, called = False, threading.Event()
threads = [threading.Thread(target=call, args=[MPI.COMM_SELF.Dup()]) for _ in range(4)]
for thread in threads:
    thread.start()
random.seed(1)
for _ in range(600):
    move = MoveTool(random.choice(["a", "b", "c", "passing"]), random.randint(1, 4))
    probe.current_agent().stack.handle(move)
    called.wait()
    called.clear()
done = True
for thread in threads:
    thread.join()
"""

PASSING = """
import mpiscope
class passing(mpiscope.Tool):
    def MPI_Barrier(self, call):
        return call.proceed()
"""


@pytest.mark.any_mpi
def test_reordering_under_calling_threads_loses_no_call(mpi, tracer, trace):
    tools = [*(f"{tracer(name)}:quiet=1" for name in "abc"), mpi.script(PASSING, "tool.py")]
    run = mpi.record(mpi.script(REORDER), ranks=1, tools=tools)
    made = run.profile().filter(function="MPI_Barrier")["calls"].sum()
    assert made >= 600
    assert sorted(trace.take()[3:]) == [f"{name} total={made}" for name in "abc"]
    assert run.stacks().filter(tool="passing")["calls"].item() == made


@pytest.mark.any_mpi
def test_delay_holds_up_the_chosen_ranks_only(mpi, wait_until):
    source = "from mpi4py import MPI\nfor _ in range(3): MPI.COMM_SELF.Barrier()\n"
    run = mpi.start(mpi.script(source), tools=["delay:ranks=1:seconds=3600"])
    recording = run.recording

    def current_calls():
        return recording.ranks().sort("rank")["function"].to_list()

    # Rank 0 cannot leave MPI_Finalize without rank 1.
    wait_until(lambda: len(set(current_calls()) & {"MPI_Barrier", "MPI_Finalize"}) == 2)
    run.collector.sync()
    assert current_calls() == ["MPI_Finalize", "MPI_Barrier"]
    assert recording.stacks().filter(tool="delay").sort("rank")["calls"].to_list() == [3, 1]


def test_sync_sends_makes_a_program_that_relies_on_buffering_hang(mpi, tmp_path):
    program = mpi.script(
        "from mpi4py import MPI\ncomm = MPI.COMM_WORLD\ncomm.send(1, 1 - comm.rank)\ncomm.recv()\n"
    )
    mpi.run(program)
    options = ["-n", "2", "--no-dashboard", "-o", tmp_path / "run", "--tool", "sync_sends"]
    options += ["--hang-after", "0.5", "--on-hang", "abort"]
    command = [sys.executable, "-m", "mpiscope", "run", *options, "--", sys.executable, program]
    assert subprocess.run(command, timeout=120).returncode == 86
    (finding,) = [each for each in mpiscope.open(tmp_path / "run").diagnose() if each.certain]
    assert (finding.kind, list(finding.culprits)) == ("deadlock", [0, 1])


@pytest.mark.any_mpi
def test_a_missing_library_is_refused_before_anything_starts(mpi):
    with pytest.raises(mpiscope.Error, match=r"/no/such\.so is refused: there is no such file"):
        mpi.start(mpi.script(BARRIER), tools=["/no/such.so"])


@pytest.mark.parametrize(
    ("tools", "env", "reason"),
    [
        (["dealy"], {}, "The tool dealy is refused: no tool has that name. Give delay, "),
        (["delay:seconds=soon"], {}, "seconds must be a number from 0 to 3600, not 'soon'"),
        ([], {"MPI_TOOL_INIT": "absent"}, "MPI_TOOL_INIT names absent, but the program has no"),
    ],
)
@pytest.mark.any_mpi
def test_a_launch_with_a_bad_tool_ends_before_the_program_uses_mpi(mpi, tools, env, reason):
    run = mpi.watch(mpi.script(BARRIER + "print('ran')"), ranks=1, tools=tools, env=env)
    assert run.status != 0
    assert reason in run.stderr
    assert "ran" not in run.stdout


REAL = """
from mpi4py import MPI
comm = MPI.COMM_WORLD
comm.Send(bytes(40), 1, 5) if comm.rank == 0 else comm.Recv(bytearray(40), 0, 5)
comm.Barrier()
"""

# Debian's ompi_monitoring_prof.so gives MPI_T a communicator where its address belongs, and aborts
# when it is preloaded by itself. A tool below it can mend that.
MENDING_TOOL = (
    PYTHON_TOOL
    + """
    def MPI_T_pvar_handle_alloc(self, call):
        import ctypes
        handle = ctypes.c_void_p(call.args["obj_handle"])
        call.args["obj_handle"] = ctypes.addressof(handle)
        return call.proceed()
"""
)


def test_two_real_pmpi_tools_share_a_stack_with_a_python_tool(mpi, missing, trace):
    if mpi.vendor != "Open MPI":
        pytest.skip("these tools are built for Open MPI")
    if mpi.version[0] < 5:
        pytest.skip("on Debian's Open MPI 4.1 the monitoring tool aborts, even unwatched")
    tools = [
        next(iter(glob.glob(f"/usr/lib/*/{pattern}")), None)
        for pattern in ("libompitrace.so", "openmpi/lib/ompi_monitoring_prof.so")
    ]
    if None in tools:
        missing("Debian's libopenmpi-dev is not installed")
    tools.append(mpi.script(MENDING_TOOL, "tool.py"))
    run = mpi.watch(mpi.script(REAL), tools=tools, cvars={"pml_monitoring_enable": 2})
    assert run.status == 0, run.stderr
    assert "MPI_INIT: argc" in run.stderr
    assert "MPI_SEND[0]: : buf" in run.stderr
    assert "MPI_RECV[1]: buf" in run.stderr
    assert "MPI_FINALIZE[1]" in run.stderr
    assert trace.take() == ["script Barrier"] * 2
    sizes = (run.path.parent / "monitoring_pml_size.mat").read_text().split()
    # It reports the mean of the two directions.
    assert sizes == ["0", "20", "20", "0"]
    # The second tool gathers its counters, which is none of the program's traffic.
    assert "MPI_Gather" not in run.recording.profile()["function"]
