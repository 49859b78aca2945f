"""`mpiscope run`, `view` and `demo`, as a shell would use them."""

import fcntl
import json
import os
import pty
import re
import signal
import sys
import termios
import urllib.request

import pytest

import mpiscope

BEHAVIOUR = """
import json, os, sys

setting = sys.argv[1]
os.environ[setting] = "4242"
import mpi4py
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI
from mpiscope import mpit

comm = MPI.COMM_WORLD
comm.Barrier()
if comm.rank == 0:
    facts = {
        "argv": sys.argv[1:],
        "name": __name__,
        "input": sys.stdin.readline(),
        "funneled": MPI.Query_thread() == MPI.THREAD_FUNNELED,
        "settings": [mpit.cvar(name.removeprefix("OMPI_MCA_")).read() for name in sys.argv[1:3]],
    }
    print(json.dumps(facts), flush=True)
    print("a word on standard error", file=sys.stderr, flush=True)
comm.Barrier()
MPI.Finalize()
sys.exit(7)
"""
HANG = """
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    print("waiting", flush=True)
MPI.COMM_WORLD.Recv(bytearray(1))
"""
CVARS = {
    "openmpi": ("OMPI_MCA_pml_ob1_free_list_max", "OMPI_MCA_pml_ob1_free_list_inc"),
    "mpich": ("MPIR_CVAR_BCAST_SHORT_MSG_SIZE", "MPIR_CVAR_BCAST_LONG_MSG_SIZE"),
}


def test_a_script_behaves_as_it_does_unwatched(mpi, cli, tmp_path):
    own, given = CVARS["openmpi" if mpi.vendor == "Open MPI" else "mpich"]
    arguments = [own, given, "-n", "a b; $HOME"]
    done = cli(
        *("run", "-n", 2, "-o", "a run é", "--no-dashboard"),
        *("--cvar", f"{given.removeprefix('OMPI_MCA_')}=77"),
        *("--", sys.executable, mpi.script(BEHAVIOUR), *arguments),
        input="typed\n",
    )
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == {
        "argv": arguments,
        "name": "__main__",
        "input": "typed\n",
        "funneled": True,
        "settings": [4242, 77],
    }
    assert "a word on standard error\n" in done.stderr
    assert f"mpiscope view '{tmp_path}/a run é'" in done.stderr
    run = mpiscope.open(tmp_path / "a run é")
    assert run.profile().filter(function="MPI_Barrier")["calls"].sum() == 4
    assert run.info()["exit_status"] == 7

    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    again = cli("run", "-n", 2, "-o", "a run é", "true")
    assert again.returncode == 2
    assert "already holds a recording" in again.stderr
    assert {path: path.stat().st_mtime_ns for path in run.path.rglob("*")} == before


@pytest.mark.any_mpi
def test_a_launcher_may_give_the_number_of_ranks_itself(mpi, cli, tmp_path):
    python = [sys.executable, mpi.script("from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\n")]
    launcher = f"{mpi.mpiexec} -n 1"
    done = cli("run", "--launcher", launcher, "-o", "run", "--no-dashboard", *python)
    assert (done.returncode, done.stdout) == (0, "")
    assert mpiscope.open(tmp_path / "run").ranks()["state"].to_list() == ["finished"]


def test_a_failed_launch_shows_the_launchers_words_and_leaves_no_recording(mpi, cli, tmp_path):
    # MPICH's launcher dies of SIGPIPE, without a word, if its input ends just as the launch fails.
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        done = cli("run", "-n", 2, "--", "no-such-program", stdin=stdin)
    launchers, ours = done.stderr.split("mpiscope: The launcher ended")
    assert done.returncode != 0
    # Intel's does so now and then, whatever its input.
    if (mpi.vendor, done.returncode) != ("Intel MPI", -signal.SIGPIPE):
        assert "no-such-program" in done.stdout + launchers
    assert "there is no recording" in ours
    assert "MPISCOPE_LOG" in ours
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_a_hung_run(mpi, cli, ending, tmp_path, footprint, wait_until):
    # SIGTERM closes a dashboard by the same code as Ctrl-C.
    options = ["--no-dashboard"] if ending == "SIGTERM" else []
    words = ("run", "-n", 2, "-o", "run", *options, sys.executable, mpi.script(HANG))
    keyboard, terminal = pty.openpty()
    on_terminal = {"stdin": terminal, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    process = cli.start(*words, **(on_terminal if ending == "Ctrl-C" else {}))
    assert process.stdout.readline() == "waiting\n"
    if ending == "SIGKILL":
        url = next(line for line in process.stderr if "The dashboard is at" in line).split()[-1]
        assert urllib.request.urlopen(url, timeout=60).status == 200
    wait_until((tmp_path / "run" / "manifest.json").exists)
    run = mpiscope.open(tmp_path / "run")
    wait_until(lambda: run.ranks()["function"].to_list() == ["MPI_Recv"] * 2)
    running = footprint(process.pid)
    assert running.remains()

    if ending == "Ctrl-C":
        os.write(keyboard, b"\x03")
        if mpi.vendor != "Open MPI":
            # Hydra passes the first one on, which frees no rank that is blocked in MPI.
            while "Ctrl-C again" not in process.stdout.readline():
                assert process.poll() is None
            os.write(keyboard, b"\x03")
    else:
        process.send_signal(getattr(signal, ending))
    process.wait(60)
    wait_until(lambda: not running.remains(), what="the job's processes and shared memory to go")
    assert run.profile().filter(function="MPI_Barrier")["calls"].sum() == 2
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.any_mpi
def test_the_demo_solves_and_view_replays_it(cli, tmp_path, footprint):
    done = cli("demo", "--duration", 1, "-o", "demo")
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\S+\n", done.stdout)
    run = mpiscope.open(tmp_path / "demo")
    [steps] = run.profile(ranks=0).filter(function="MPI_Waitall")["calls"]
    neighbours = [(0, 1), (1, 0), (1, 2), (2, 1), (2, 3), (3, 2)]
    matrix = run.comm_matrix()
    assert matrix.select("source", "dest", "messages", "bytes").rows() == [
        (*pair, steps, steps * 1024 * 8) for pair in neighbours
    ]

    view = cli.start("view", "demo")
    assert urllib.request.urlopen(view.stdout.readline().strip(), timeout=60).status == 200
    running = footprint(view.pid)
    view.send_signal(signal.SIGINT)
    assert view.wait(30) == 0
    assert running.remains() == []
