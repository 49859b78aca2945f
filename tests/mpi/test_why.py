"""`mpiscope why` on real jobs that were started without mpiscope."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.reaper import JobReaper
from mpiscope.why.jobs import job_of, read_processes
from mpiscope.why.look import look_at, read_once
from mpiscope.why.pause import paused
from mpiscope.why.report import Verdict, merge_files
from mpiscope.why.text import report_text

HUNG = Path(__file__).parents[1] / "programs" / "hung"
WRAPPER = [str(HUNG / "wrapper.sh"), sys.executable, "-S", str(HUNG / "traceable.py")]
WHY = [sys.executable, "-m", "mpiscope", "why"]


def why(*words):
    return subprocess.run([*WHY, *map(str, words)], capture_output=True, text=True)


@pytest.fixture
def start(mpi, tmp_path_factory, wait_until):
    """`start(program, ranks, *args)` gives the launcher, once each rank is at its last lines."""
    with contextlib.closing(JobReaper()) as reaper:

        def start(program, ranks, *args):
            ready, launcher = tmp_path_factory.mktemp("ready"), find_launcher(ranks)
            process = subprocess.Popen(
                launcher.command_for([*WRAPPER, *mpi.command(program, [ready, *args])]),
                env=os.environ | launcher.environment,
                stdin=subprocess.DEVNULL,
            )
            reaper.track_process(process.pid)
            wait_until(lambda: len(os.listdir(ready)) == ranks, what="the ranks")
            return process

        yield start


@pytest.fixture
def settled(wait_until):
    """`settled(pid, *ranks)` gives the job once those ranks have entered MPI."""

    def is_in_mpi(pid):
        threads = read_once(pid).threads
        return any(re.search(r"/libmpi(ch|_abi)?\.", frame.binary) for frame in threads[0].native)

    def settled(pid, *ranks):
        job = job_of(pid, read_processes())
        wait_until(lambda: all(is_in_mpi(job.ranks[rank].pid) for rank in ranks))
        return job

    return settled


def send(job, number):
    for rank in job.ranks.values():
        os.kill(rank.pid, number)


def test_two_hung_jobs_are_each_explained_and_left_running(mpi, start, settled):
    # Spinning ranks slow everything down, so the job that is not being looked at is stopped.
    compiled = settled(start(mpi.compile("hung/stuck.c"), 2).pid, 0, 1)
    send(compiled, signal.SIGSTOP)
    launcher = start("hung/stuck.py", 4)
    python = settled(launcher.pid, 0, 1, 2, 3)

    done = why(launcher.pid)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[1:3] == [
        "Ranks 0, 1 and 3 wait in `Barrier` at stuck.py:19; rank 2 in `recv` at stuck.py:18.",
        "No rank was seen to move between two looks, and all wait in MPI. "
        "The job is probably stuck.",
    ]
    assert re.search(r"Other threads:\n  Ranks 0 to 3:\n.*\n +idle \(stuck.py:11\)", done.stdout)
    for rank in python.ranks.values():
        assert psutil.Process(rank.pid).status() in ("running", "sleeping")

    send(python, signal.SIGSTOP)
    listed = {row["pid"]: row for row in map(json.loads, why("--json").stdout.splitlines())}
    assert [len(listed[job.pid]["pids"]) for job in (python, compiled)] == [4, 2]

    send(compiled, signal.SIGCONT)
    report = json.loads(why(compiled.ranks[1].pid, "--json").stdout)
    send(python, signal.SIGCONT)
    assert (report["verdict"], report["size"], report["absent"]) == ("probably_stuck", 2, [])
    threads = [rank["threads"][0] for rank in report["ranks"]]
    # Intel's MPI_Recv is one jump to a function with no name.
    receive = "MPI" if mpi.vendor == "Intel MPI" else "Recv"
    assert [(t["call"], t["place"]["line"]) for t in threads] == [(receive, 8), ("Barrier", 9)]
    assert "main (stuck.c:19)  exchange(rank);" in report["text"]


def test_a_loop_that_is_always_in_the_same_call_is_seen_to_move(start):
    report = look_at(job_of(start("hung/slow.py", 2).pid, read_processes()))
    assert report.verdict == Verdict.MOVING


def test_a_late_rank_is_named_and_the_job_then_ends_well(start, settled, tmp_path, wait_until):
    os.mkfifo(pipe := tmp_path / "pipe")
    launcher = start("hung/late.py", 2, pipe)
    job = settled(launcher.pid, 1)
    late = psutil.Process(job.pid)
    wait_until(lambda: late.status() == "sleeping")
    late.send_signal(signal.SIGSTOP)
    wait_until(lambda: late.status() == "stopped")
    text = report_text(look_at(job))
    assert (
        "Rank 1 waits in `Barrier` at late.py:12; "
        "rank 0 is outside MPI at late.py:11, stopped by a signal."
    ) in text
    assert "Look first at rank 0" in text
    wait_until(lambda: late.status() == "stopped")
    late.send_signal(signal.SIGCONT)
    pipe.write_text("go")
    assert launcher.wait(60) == 0


@pytest.mark.any_mpi
def test_a_rank_that_has_a_tracer_is_refused_with_the_cause(start, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    pid = job_of(start("hung/late.py", 1, pipe).pid, read_processes()).pid
    with paused(list(map(int, os.listdir(f"/proc/{pid}/task")))):
        done = why(pid)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"Process {os.getpid()} traces it already" in done.stderr


def test_under_a_launcher_it_needs_no_pid(mpi, tmp_path, missing):
    # In a namespace of its own, --all cannot find anybody else's job.
    alone = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode != 0:
        missing("this user may not make namespaces")
    launcher = find_launcher(1)
    job = launcher.command_for([*WRAPPER, *mpi.command("hung/late.py", [".", "pipe"])])
    script = f"""
        mkfifo pipe
        {shlex.join(job)} &
        exec 3>pipe
        {shlex.join(launcher.command_for([*WHY, "--all", "--json"]))} >node.json 3>&-
        exec 3>&-
        wait $!
    """
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # Open MPI names its folder after a process id, which is not unique in a namespace.
    environment = os.environ | launcher.environment | as_root | {"TMPDIR": str(tmp_path)}
    subprocess.run(
        [*alone, "sh", "-ec", script],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
        check=True,
    )
    (report,) = merge_files([tmp_path / "node.json"])
    assert "Rank 0 is outside MPI at late.py:11." in report_text(report)
