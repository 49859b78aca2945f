"""The same program, watched and unwatched, prints the same and ends the same."""

import contextlib
import json
import os
import re
import resource
import signal
import sys
from pathlib import Path

import psutil
import pytest

import mpiscope

FAILING = """
import os, signal, sys
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    print(__name__, sys.argv[1:], flush=True)
    {unlink_segments}
    exec(sys.argv[1])
MPI.COMM_WORLD.Barrier()
"""
SESSION = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
session = MPI.Session.Init()
comm = MPI.Intracomm.Create_from_group(session.Create_group("mpi://WORLD"))
print(comm.allreduce(7), flush=True)
comm.Free()
session.Finalize()
"""
FUTURES = """
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor(1) as pool:
        print(list(pool.map(pow, range(4), [2] * 4)))
"""
# Stands in for a launcher. A signal that comes twice may be seen once, but never the other way.
COUNTING_LAUNCHER = """
import signal
awaited = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGUSR2:
    print(number.name, flush=True)
"""
CHECKPOINTING = """
import signal, time
from mpi4py import MPI
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
MPI.COMM_WORLD.Barrier()
print("ready", flush=True)
while not signals:
    time.sleep(0.01)
time.sleep(1)
MPI.COMM_WORLD.Barrier()
print(len(signals), flush=True)
"""
ECHO = """
import os, sys, time
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
print([os.fsencode(word) for word in sys.argv[2:]], flush=True)
time.sleep(float(sys.argv[1]))
MPI.Finalize()
sys.exit(7)
"""


def test_forks_signals_streams_and_children(mpi, tmp_path):
    typed = tmp_path / "typed"
    typed.write_text("a line\n")
    with typed.open() as once, typed.open() as again:
        plain = mpi.run("habits.py", args=["a b"], stdin=once)
        run = mpi.watch("habits.py", args=["a b"], stdin=again)
    assert run.status == 0, run.stderr
    seen = json.loads(run.stdout)
    assert seen == json.loads(plain.stdout)
    assert (seen[0]["input"], seen[0]["signals"]) == ("a line\n", ["MainThread", "alarm"])
    assert (seen[1]["fork"], seen[1]["pools"]) == (5, [[0, 1, 4, 9]] * 3)
    assert "mpiscope" not in run.stderr
    assert run.recording.ranks()["state"].to_list() == ["finished"] * 2
    assert run.recording.drops().is_empty()
    assert run.recording.profile().filter(function="MPI_Barrier")["calls"].sum() == 4


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_exit_status_under_python_m_mpi4py(mpi, ending):
    program = mpi.script(FAILING.format(unlink_segments=mpi.UNLINK_SEGMENTS))
    command = [sys.executable, "-m", "mpi4py", program, ending]
    # With two, the status would depend on which of them the launcher finds dead first.
    plain, run = mpi.run(command, ranks=1, check=False), mpi.watch(command, ranks=1)
    assert run.status == plain.returncode != 0
    assert run.stdout.splitlines()[0] == plain.stdout.splitlines()[0] == f"__main__ {[ending]}"
    assert run.recording.profile().filter(function="MPI_Barrier")["line"].to_list() == [4]


@pytest.mark.any_mpi
def test_futures_on_the_ranks_of_the_job(mpi):
    command = [sys.executable, "-m", "mpi4py.futures", mpi.script(FUTURES)]
    plain, run = mpi.run(command), mpi.watch(command)
    assert (run.status, run.stdout) == (0, plain.stdout) == (0, "[0, 1, 4, 9]\n"), run.stderr
    assert run.recording.comm_matrix().select("source", "dest").rows() == [(0, 1), (1, 0)]


def test_objects_are_reduced_with_sessions_alone(mpi):
    """mpi4py then sets an attribute on MPI_COMM_SELF, which MPI_Init has never set up."""
    if mpi.vendor != "Open MPI" or mpi.version[0] < 5:
        pytest.skip("only Open MPI 5 lets that pass")
    run = mpi.watch(mpi.script(SESSION), ranks=1)
    assert (run.status, run.stdout) == (0, "7\n"), run.stderr


@pytest.mark.any_mpi
def test_descriptors_that_the_program_has_closed_and_reused_are_left_alone(mpi, tmp_path):
    run = mpi.watch("reusing_descriptors.py", ranks=1, args=[tmp_path])
    written = [path.read_text() for path in tmp_path.iterdir()]
    assert (run.status, run.stderr) == (0, "")
    assert run.stdout == f"{len(written)} files; the child lacks 0\n"
    assert set(written) == {"result\n"}
    assert run.recording.ranks()["state"].to_list() == ["finished"]


def signal_every_process(pid, number):
    """As a batch system does, though with `mpiscope run` last, which makes a repeat show."""
    owner = psutil.Process(pid)
    for process in [*owner.children(recursive=True), owner]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.any_mpi
def test_a_signal_reaches_the_launcher_once_whoever_else_gets_it(mpi, cli, wait_until):
    launcher = f"{sys.executable} {mpi.script(COUNTING_LAUNCHER)}"
    process = cli.start("run", "--launcher", launcher, "--no-dashboard", "unused")
    assert process.stdout.readline() == "ready\n"
    signal_every_process(process.pid, signal.SIGTERM)
    assert process.stdout.readline() == "SIGTERM\n"
    # The kernel would make one signal of two that are pending at once.
    status = Path(f"/proc/{process.pid}/status")
    wait_until(lambda: re.search(r"^ShdPnd:\s*0+$", status.read_text(), re.MULTILINE))
    for number in (signal.SIGUSR1, signal.SIGTERM):
        process.send_signal(number)
        assert process.stdout.readline() == f"{number.name}\n"
    process.send_signal(signal.SIGUSR2)
    assert (process.stdout.read(), process.wait(60)) == ("", 0)


def test_a_program_that_saves_its_work_at_a_time_limit_ends_well(mpi, cli, tmp_path):
    if mpi.vendor != "MPICH":
        pytest.skip("other launchers kill their ranks soon after a SIGTERM")
    python = (sys.executable, mpi.script(CHECKPOINTING))
    process = cli.start("run", "-n", 1, "-o", "run", "--no-dashboard", *python)
    assert process.stdout.readline() == "ready\n"
    signal_every_process(process.pid, signal.SIGTERM)
    # The rank gets its own, and the launcher's as it does unwatched.
    assert process.stdout.read() in ("1\n", "2\n")
    assert process.wait(60) == 0
    run = mpiscope.open(tmp_path / "run")
    assert run.profile().filter(function="MPI_Barrier")["calls"].sum() == 2


@pytest.mark.any_mpi
def test_words_that_are_not_utf_8(mpi, cli, tmp_path):
    word = os.fsdecode(b"caf\xe9")
    (tmp_path / word).mkdir()
    python = (sys.executable, mpi.script(ECHO, f"{word}.py"), 0, f"{word}.dat")
    options = ("-n", 1, "-o", f"{word}/run", "--no-dashboard")
    done = cli("run", *options, *python, env={"TMPDIR": str(tmp_path / word)})
    assert (done.returncode, done.stdout) == (7, "[b'caf\\xe9.dat']\n"), done.stderr
    run = mpiscope.open(tmp_path / word / "run")
    assert run.info()["command"][-1] == "caf\\xe9.dat"
    assert run.profile().filter(function="MPI_Barrier")["line"].to_list() == [4]


@pytest.mark.any_mpi
@pytest.mark.parametrize(("megabytes", "recorded"), [(500, True), (200, False)])
def test_under_a_limit_on_addresses(mpi, cli, tmp_path, megabytes, recorded):
    """The lower one leaves no room for Polars. The job lasts until hangs are looked for."""
    launcher = tmp_path / "launch"
    # Open MPI's own needs vary with the machine, so the job lifts the limit for itself.
    launcher.write_text(f'#!/bin/sh\nulimit -Sv unlimited\nexec {mpi.mpiexec} "$@"\n')
    launcher.chmod(0o700)
    limit = (megabytes * 1_024_000, resource.RLIM_INFINITY)
    done = cli(
        *("run", "-n", 1, "-o", "run", "--no-dashboard", "--launcher", launcher),
        *(sys.executable, mpi.script(ECHO), 1.5),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit),
    )
    assert (done.returncode, done.stdout) == (7, "[]\n"), done.stderr
    assert ("To see the recording" in done.stderr) == recorded, done.stderr
    assert ("ulimit -v" in done.stderr) != recorded
    if recorded:
        assert done.stderr.startswith("mpiscope: 1 rank, ")
        assert mpiscope.open(tmp_path / "run").ranks()["state"].to_list() == ["finished"]
