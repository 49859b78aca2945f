"""Which rank died first, of what and where."""

import os
import shlex
import sys
from pathlib import Path

import pytest


@pytest.fixture
def ending(mpi, endings, faults_of):
    def ending(how):
        run = mpi.watch(endings, args=[how])
        return run, faults_of(run.recording, "endings.c")

    return ending


def test_a_segmentation_fault(ending, mpi, endings):
    run, found = ending("segfault")
    crash = found.one("crash", "segfault")
    assert (crash.culprits, crash.certain) == ((1,), True)
    assert crash.message.startswith("Rank 1 died of a segmentation fault (SIGSEGV) at endings.c")
    [path] = crash.paths
    assert [(frame.function, frame.line) for frame in path] == [
        ("main", found.lines["segfault: caller"]),
        ("write_nowhere", found.lines["segfault"]),
    ]
    unwatched = mpi.run(endings, args=["segfault"], check=False)
    assert ("Signal: Segmentation" in run.stderr) == ("Signal: Segmentation" in unwatched.stderr)


@pytest.mark.any_mpi
def test_a_stack_that_overflows(ending):
    [crash] = [each for each in ending("overflow")[1].all if each.kind == "crash"]
    assert crash.paths[0][-1].function == "descend"


def test_a_crash_inside_mpi_has_the_calls_arguments(ending):
    crash = ending("inside")[1].one("crash", "inside")
    assert "inside Send (endings.c" in crash.message
    arguments = "buf=0x1000, count=3, datatype=MPI_INT, dest=0, tag=5, comm=MPI_COMM_WORLD"
    assert arguments in crash.message


def test_the_programs_own_handler_gets_the_fault_itself(ending):
    run, found = ending("handled")
    assert "handled" in run.stdout
    assert found.one("crash", "segfault").culprits == (1,)


@pytest.mark.any_mpi
def test_a_signal_that_the_program_recovers_from_is_no_crash(ending):
    run, found = ending("recovered")
    assert (run.status, found.all) == (0, [])


def test_abort(ending):
    crash = ending("abort")[1].one("crash", "abort")
    assert crash.culprits == (1,)
    assert "the error code 42" in crash.message


@pytest.mark.any_mpi
def test_exit(ending):
    assert "exited with status 3" in ending("exit")[1].one("crash", "exit").message


def test_a_rank_that_is_killed(ending):
    crash = ending("killed")[1].one("crash")
    assert crash.culprits == (1,)


def test_a_fatal_error_names_its_argument(ending):
    found = ending("fatal")[1]
    error = found.one("mpi_error", "fatal")
    assert error.culprits == (1,)
    assert "MPI_ERR_COUNT" in error.message
    assert "and MPI ended the job. It gave count=-2." in error.message
    assert "crash" not in [each.kind for each in found.all]


def test_a_fatal_truncation_names_the_sender_and_its_type(ending):
    found = ending("truncated")[1]
    assert found.one("mpi_error", "truncated", "truncated: sent").culprits == (1,)
    mismatch = found.one("type_mismatch", "truncated", "truncated: sent")
    assert "sent MPI_DOUBLE" in mismatch.message


@pytest.mark.parametrize(
    ("how", "words"), [("early", "before MPI_Init"), ("late", "after MPI_Finalize")]
)
def test_a_call_while_mpi_is_down(ending, how, words):
    found = ending(how)[1]
    assert words in found.one("mpi_error", how).message
    assert "crash" not in [each.kind for each in found.all]


def test_a_missing_finalize(ending):
    assert "without MPI_Finalize" in ending("unfinalized")[1].one("mpi_error").message


PROGRAM = """
import ctypes, faulthandler, sys
from mpi4py import MPI
faulthandler.enable()
def read():
    return ctypes.string_at(8)
def divide():
    return 1 / 0
def abort():
    try:
        divide()
    except ZeroDivisionError:
        MPI.COMM_WORLD.Abort(1)
def fill():
    MPI.COMM_WORLD.Barrier()
    return [b"x" * 2**24 for _ in range(200)]
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 1:
    globals()[sys.argv[1]]()
MPI.COMM_WORLD.Barrier()
MPI.COMM_WORLD.Barrier()
"""


def deaths(run):
    return [each for each in run.recording.diagnose() if each.kind in ("crash", "out_of_memory")]


def test_python_and_native_frames_beside_faulthandler(mpi):
    run = mpi.watch(mpi.script(PROGRAM), args=["read"])
    assert "Fatal Python error: Segmentation fault" in run.stderr
    [crash] = deaths(run)
    assert (crash.culprits, crash.sites[0].line) == ((1,), 6)
    functions = [frame.function for frame in crash.paths[0]]
    assert functions[:3] == ["<module>", "read", "string_at"]
    assert "libc" in crash.message.splitlines()[-1]


@pytest.mark.any_mpi
@pytest.mark.parametrize(("python", "function"), [(["-m", "mpi4py"], "divide"), ([], "abort")])
def test_an_exception_that_ends_the_job(mpi, python, function):
    [crash] = deaths(mpi.watch([sys.executable, *python, mpi.script(PROGRAM), function]))
    assert crash.message.startswith(
        "Rank 1 ended with ZeroDivisionError (division by zero) at program.py, line 8."
    )


@pytest.mark.any_mpi
def test_a_job_that_is_ended_from_outside_has_not_crashed(mpi, wait_until):
    source = "import time; from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); time.sleep(600)"
    run = mpi.start(mpi.script(source))
    wait_until(lambda: run.recording.ranks()["function"].to_list() == ["MPI_Barrier"] * 2)
    run.close()
    assert deaths(run) == []


@pytest.fixture
def small_cgroup():
    """The file by which a process joins a new cgroup below this one, of 300 MB."""
    own = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    parent, limit = (
        (f"memory{own['memory']}", "limit_in_bytes")
        if "memory" in own
        else (f".{own.get('')}", "max")
    )
    folder = Path("/sys/fs/cgroup", parent, f"mpiscope-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if (
            not (folder / f"memory.{limit}").exists()
            or Path("/proc/swaps").read_text().count("\n") > 1
        ):
            pytest.skip("a new cgroup cannot limit memory here")
        (folder / f"memory.{limit}").write_text("300000000")
        yield folder / "cgroup.procs"
    finally:
        folder.rmdir()


def test_the_kernels_killer(mpi, small_cgroup):
    joining = f'echo $$ >{shlex.quote(str(small_cgroup))} && exec "$@"'
    run = mpi.watch(["sh", "-c", joining, "sh", *mpi.command(mpi.script(PROGRAM), ["fill"])])
    [found] = deaths(run)
    assert (found.kind, found.culprits) == ("out_of_memory", (1,))
    assert found.certain != ("rank 0 went at the same moment" in found.message)
    assert "for lack of memory" in found.message
