"""Processes that are set aside for a tool, and that the program must not notice."""

import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

import mpiscope

PROGRAMS = Path(__file__).parents[2] / "programs" / "reserved"
TICKETS = str(PROGRAMS / "tickets.py")


@pytest.fixture(scope="module")
def world(mpi):
    return mpi.compile(PROGRAMS / "world.c")


@pytest.fixture(scope="module")
def summing(mpi):
    flags = [f"-I{mpiscope.get_include()}"]
    return str(mpi.compile(PROGRAMS / "summing.c", shared=True, flags=flags))


def lines_by_rank(text):
    return sorted(text.splitlines(), key=lambda line: line.partition(":")[0])


def test_a_c_program_sees_the_world_that_it_would_alone(mpi, world, summing):
    run = mpi.watch(world, reserve=1, tools=[summing])
    assert (run.status, run.stderr) == (0, "served 20\n")
    assert lines_by_rank(run.stdout) == lines_by_rank(mpi.run(world).stdout)
    assert "1: size 2, sum 2\n" in run.stdout
    recording = run.recording
    assert recording.ranks().select("rank", "state").rows() == [(0, "finished"), (1, "finished")]
    assert recording.communicators()["members"].to_list().count([0, 1]) == 3
    assert recording.communicators()["members"].explode().max() == 1
    assert (recording.info()["size"], recording.info()["reserved"]) == (2, 1)
    layers = recording._snapshot().table("stacks")
    assert layers.filter("serves")["tool"].to_list() == ["summing"] * 2


@pytest.mark.any_mpi
@pytest.mark.parametrize("compiler", ["mpifort.openmpi", "mpifort.mpich"])
def test_a_fortran_program_sees_the_world_that_it_would_alone(mpi, compiler, tmp_path, missing):
    command = [shutil.which(compiler) or missing(f"needs {compiler}"), PROGRAMS / "world.f90"]
    subprocess.run([*command, "-o", "world"], cwd=tmp_path, check=True, capture_output=True)
    run = mpi.watch(tmp_path / "world", reserve=1, tools=["logger"])
    assert (run.status, run.stdout) == (0, mpi.run(tmp_path / "world").stdout), run.stderr
    assert {"size 2", "sum 2", "the copy has 42"} < set(run.stdout.splitlines())
    assert "logger on reserved rank 0 acknowledged" in run.stderr


def test_a_python_tool_is_served_by_ranks_that_never_run_the_program(mpi):
    run = mpi.watch(PROGRAMS / "barriers.py", reserve=2, tools=[TICKETS])
    folder = run.path.parent
    assert (run.status, run.stdout, run.stderr) == (0, "size 2\n", "")
    assert len(list(folder.glob("*.ran"))) == 2
    served = [(folder / f"{rank}.served").read_text() for rank in range(2)]
    assert served == ["[0, 0, 0] of 6", "[1, 1, 1] of 6"]
    assert run.recording.messages().is_empty()


@pytest.mark.any_mpi
def test_the_program_goes_on_when_serve_raises(mpi):
    run = mpi.watch(PROGRAMS / "barriers.py", reserve=1, tools=[f"{TICKETS}:most=2"])
    assert (run.status, run.stdout) == (0, "size 2\n"), run.stderr
    assert "the tool Tickets raised on a reserved rank" in run.stderr
    assert "ValueError: out of tickets" in run.stderr
    assert run.recording.stacks().filter(tool="Tickets")["enabled"].to_list() == [False, False]


@pytest.mark.parametrize("then_init", [False, True])
def test_sessions_and_the_logger(mpi, with_sessions, then_init, tmp_path):
    if then_init and mpi.vendor == "Intel MPI":
        pytest.skip("Intel MPI refuses MPI_Init after a session, also unwatched")
    log = tmp_path / "calls.log"
    args, tools = ["init"] * then_init, [f"logger:file={log}"]
    run = mpi.watch(PROGRAMS / "sessions.py", args=args, reserve=1, tools=tools)
    assert (run.status, run.stdout.split()) == (0, ["2"] * (3 + then_init)), run.stderr
    worlds = run.recording.psets().filter(pl.col("name") != "mpi://SELF")
    assert set(worlds["size"]) == {2}
    assert worlds["members"].unique().to_list() == [[0, 1]]
    logged = Counter(log.read_text().splitlines())
    profile = run.recording.profile(ranks=[1]).group_by("function").agg(pl.sum("calls"))
    made = dict(profile.rows())
    for function in ("MPI_Allreduce", "MPI_Comm_rank", "MPI_Session_finalize"):
        assert logged[f"1 {function}"] == made[function]


def test_an_abort_ends_the_reserved_ranks_too(mpi, world):
    assert mpi.watch(world, args=["abort"], reserve=1, tools=["logger"]).status == 7


@pytest.mark.any_mpi
@pytest.mark.filterwarnings("ignore::mpiscope.IncompleteWarning")
def test_the_program_is_not_blamed_for_the_crash_of_a_reserved_rank(mpi, world, summing):
    run = mpi.watch(world, reserve=1, tools=[f"{summing}:crashes=1"])
    [crash] = [each for each in run.recording.diagnose() if each.kind == "crash"]
    assert "most likely a reserved rank" in crash.message


@pytest.mark.any_mpi
def test_only_one_tool_serves(mpi, world, summing):
    run = mpi.watch(world, reserve=1, tools=["logger", summing])
    assert run.status != 0
    assert "summing.so is refused: the reserved ranks serve logger" in run.stderr


@pytest.mark.any_mpi
def test_engines_and_their_restart(mpi, tmp_path):
    class Doubler(mpiscope.Tool):
        def MPI_Send(self, call):
            self.tool_comm.send((self.tool_comm.rank, call.args["tag"]), dest=0)
            call.args["tag"] = self.tool_comm.recv()
            return call.proceed()

        def serve(self, comm):
            while True:
                rank, tag = comm.recv()
                comm.send(2 * tag, dest=rank)

    def exchange():
        from mpi4py import MPI

        world, status = MPI.COMM_WORLD, MPI.Status()
        request = world.Irecv(bytearray(1), 1 - world.rank)
        world.Send(b"x", 1 - world.rank, tag=21)
        request.Wait(status)
        return world.size, status.tag

    with mpiscope.start(2, reserve=1, tools=[Doubler()], output=tmp_path / "run") as scope:
        assert scope.client[:].apply_sync(exchange) == [(2, 42)] * 2
        with pytest.raises(mpiscope.Error, match="give it at launch"):
            scope.add_tool("logger")
        scope.restart()
        assert scope.client[:].apply_sync(exchange) == [(2, 42)] * 2
        assert set(scope.ranks()["rank"]) == {0, 1}


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--reserve 1 -- mpiexec -n 2 true", "mpiscope must choose their number"),
        ("-n 2 --reserve -1 -- true", "a whole number from 0, not -1"),
        ("-n 2 --reserve 1 -- true : -n 1 true", "works with one program"),
        ("-n 2 --tool logger -- true", "logger needs a reserved rank"),
    ],
)
def test_what_cannot_work_is_refused(words, said, tmp_path):
    command = [sys.executable, "-m", "mpiscope", "run", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert said in done.stderr
    assert not list(tmp_path.iterdir())
