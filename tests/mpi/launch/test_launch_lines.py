"""`mpiscope run` before a launcher, around a job script, and inside a launcher."""

import json
import os
import shlex
import signal
import sys

import pytest

import mpiscope
from mpiscope.launch.mpi.launcher import find_launcher

MPISCOPE = [sys.executable, "-m", "mpiscope"]
GREETING = """
import sys
from mpi4py import MPI
comm = MPI.COMM_WORLD
words = comm.gather(sys.argv[1])
if comm.rank == 0:
    print(*words, flush=True)
MPI.Finalize()
sys.exit(int(sys.argv[2]))
"""
WRONG_TYPE = """
import array
from mpi4py import MPI
comm = MPI.COMM_WORLD
if comm.rank == 0:
    comm.Send(array.array("q", [1]), 1)
else:
    comm.Recv(array.array("d", [0]), 0)
"""
DEADLOCK = """
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
print("waiting", flush=True)
MPI.COMM_WORLD.Recv(bytearray(1), 1 - MPI.COMM_WORLD.rank)
"""
CRASH = """
import ctypes, sys
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if sys.argv[1] == "crash":
    ctypes.string_at(0)
MPI.COMM_WORLD.Barrier()
"""


@pytest.fixture(autouse=True)
def _room_for_two_ranks(mpi, monkeypatch):
    """On a machine with one core, Open MPI would refuse these lines, watched or not."""
    for name, value in find_launcher(2).environment.items():
        if "ROOT" not in name:
            monkeypatch.setenv(name, value)


def gathers(path):
    recording = mpiscope.open(path)
    assert set(recording.ranks()["state"]) == {"finished"}
    return sorted(recording.profile().filter(function="MPI_Gather")["rank"])


def job_script(folder, text):
    path = folder / "job.sh"
    path.write_text(f"#!/bin/sh\n{text}")
    path.chmod(0o755)
    return path


def inside(output, *options):
    return [*MPISCOPE, "run", "-o", output, "--no-dashboard", *options, "--"]


def test_a_launch_line_runs_as_it_stands(mpi, cli, tmp_path):
    program = [sys.executable, mpi.script(GREETING)]
    line = [mpi.mpiexec, "-n", 1, *program, "a b", 0, ":", "-n", 1, *program, "-n", 0]
    done = cli("run", "-o", "run", "--no-dashboard", "--", *line)
    assert (done.returncode, done.stdout) == (0, "a b -n\n"), done.stderr
    assert gathers(tmp_path / "run") == [0, 1]
    first, *_, last = done.stderr.splitlines()
    assert first.startswith("mpiscope: 2 ranks, ")
    assert first.endswith("The job ended with exit status 0.")
    assert last == f"mpiscope: To see the recording: mpiscope view {tmp_path / 'run'}"


def test_a_script_gives_a_recording_for_each_launch_that_has_ranks(mpi, cli, tmp_path):
    greeting = shlex.join([sys.executable, str(mpi.script(GREETING))])
    script = job_script(
        tmp_path,
        f"""
        PATH={mpi.mpiexec.parent}:$PATH
        {mpi.mpiexec.name} -n 2 {greeting} one 0
        {mpi.mpiexec} -n 1 true
        {mpi.mpiexec} -n 1 {greeting} "$1" 5 2>/dev/null
        echo "status $?"
        exit 3
        """,
    )
    done = cli("run", "-o", "job", "--no-dashboard", "--", script, "two words")
    assert (done.returncode, done.stdout) == (3, "one one\ntwo words\nstatus 5\n"), done.stderr
    assert done.stderr.endswith(f"Recorded 2 steps. To see them: mpiscope view {tmp_path}/job\n")
    assert sorted(os.listdir(tmp_path / "job")) == ["step-1", "step-2"]
    assert [gathers(tmp_path / f"job/step-{number}") for number in (1, 2)] == [[0, 1], [0]]

    steps = json.loads(cli("report", "job", "--json").stdout)["steps"]
    assert [step["path"] for step in steps] == ["job/step-1", "job/step-2"]
    assert steps[1]["summary"].endswith("The job ended with exit status 5.")
    assert "\nmpiscope view job/step-2\n" in cli("view", "job").stdout
    with pytest.raises(mpiscope.Error, match=r"one for each step.*step-1"):
        mpiscope.open(tmp_path / "job")


@pytest.mark.any_mpi
def test_a_checked_script_runs_to_its_end_before_it_fails(mpi, cli, tmp_path):
    line = shlex.join(map(str, [mpi.mpiexec, "-n", 2, sys.executable, mpi.script(WRONG_TYPE)]))
    script = job_script(tmp_path, f"set -e\n{line}\necho done")
    done = cli("run", "-o", "job", "--no-dashboard", "--check", script)
    assert (done.returncode, done.stdout) == (87, "done\n"), done.stderr
    findings = json.loads(cli("report", "job", "--json").stdout)["findings"]
    assert findings[0]["kind"] == "type_mismatch"
    assert done.stderr.count("mpiscope view") == 1
    assert cli("export", "job", "--format", "speedscope", "-o", "profile").returncode == 0


@pytest.mark.any_mpi
def test_a_script_with_no_launch_leaves_nothing(cli, tmp_path):
    done = cli("run", "-o", "job", "sh", "-c", "cat; exit 4", input="passed on")
    assert (done.returncode, done.stdout) == (4, "passed on")
    assert "sh started no MPI ranks" in done.stderr
    assert not (tmp_path / "job").exists()


@pytest.mark.any_mpi
def test_a_script_that_is_not_on_the_path_needs_its_folder(cli, tmp_path):
    done = cli("run", job_script(tmp_path, "true").name)
    assert done.returncode == 2
    assert done.stderr.endswith("give its path, as in ./job.sh.\n")


def test_ranks_of_several_programs_meet_in_the_directory(mpi, tmp_path):
    program = [*inside(tmp_path / "run"), sys.executable, mpi.script(GREETING)]
    done = mpi.run([*program, "first", 0, ":", "-n", 1, *program, "second", 0], ranks=1)
    assert done.stdout == "first second\n"
    assert done.stderr.endswith(f"To see the recording: mpiscope view {tmp_path / 'run'}\n")
    assert gathers(tmp_path / "run") == [0, 1]
    assert not list((tmp_path / "run").glob("*rendezvous*"))

    again = mpi.run([*program, "third", 0], check=False)
    assert (again.returncode != 0, again.stdout) == (True, "")
    assert "already holds a recording" in again.stderr
    assert gathers(tmp_path / "run") == [0, 1]


def test_inside_a_launcher_an_error_under_check_fails_the_job(mpi, tmp_path):
    command = [*inside(tmp_path / "run", "--check"), sys.executable, mpi.script(WRONG_TYPE)]
    done = mpi.run(command, check=False)
    assert done.returncode == 87, done.stderr
    assert done.stderr.count("mpiscope: Type mismatch") == 1


def test_inside_a_launcher_a_certain_hang_can_end_the_job(mpi, tmp_path):
    options = ("--on-hang", "abort", "--hang-after", 1)
    command = [*inside(tmp_path / "run", *options), sys.executable, mpi.script(DEADLOCK)]
    done = mpi.run(command, check=False)
    assert done.returncode != 0
    assert "mpiscope: Deadlock" in done.stderr


@pytest.mark.parametrize("crashing", ["owner's rank", "other rank"])
def test_inside_a_launcher_a_crash_is_recorded(mpi, tmp_path, wait_until, crashing):
    path = tmp_path / "run"
    first, second = ("crash", "wait") if crashing == "owner's rank" else ("wait", "crash")
    program = [*inside(path), sys.executable, mpi.script(CRASH)]
    later = ["sh", "-c", f'until [ -e {path}/writer.lock ]; do sleep 0.1; done; exec "$@"', "sh"]
    done = mpi.run([*program, first, ":", "-n", 1, *later, *program, second], 1, check=False)
    assert done.returncode != 0
    wait_until(lambda: not (path / "writer.lock").exists())
    (crash,) = [each for each in mpiscope.open(path).diagnose() if each.kind == "crash"]
    assert crash.culprits == (0 if first == "crash" else 1,)
    assert signal.SIGSEGV.name in crash.message


@pytest.mark.any_mpi
def test_inside_a_launcher_bad_input_is_named(mpi, tmp_path):
    unnamed = mpi.run([*MPISCOPE, "run", "true"], ranks=1, check=False)
    assert "Give -o DIR" in unnamed.stderr
    wrong = mpi.run([*inside(tmp_path / "run", "--budget", "lots"), "true"], check=False)
    assert wrong.returncode == 2
    assert "The budget must be a size" in wrong.stderr
