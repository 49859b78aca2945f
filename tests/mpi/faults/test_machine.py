"""The dashboard, the disk, shared memory or everything fails while a program runs."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest

import mpiscope

pytestmark = pytest.mark.any_mpi

PROGRAM = [sys.executable, Path(__file__).parents[2] / "programs" / "counting.py"]
NAMESPACE = ["unshare", "--map-root-user", "--mount"]


class Job:
    """`mpiscope run` of the counting program, after the shell commands `before`."""

    def __init__(self, folder, *options, before=None):
        self.folder, self.path = folder, folder / "disk" / "run"
        self.path.parent.mkdir()
        run = [sys.executable, "-m", "mpiscope", "run", "-n", "1", "-o", self.path]
        command = [*run, *options, "--", *PROGRAM]
        if before is not None:
            # The mounts go with their namespace, so the recording is copied out of it.
            script = f'{before} && "$@"; status=$?; cp -r disk/run copy 2>&-; exit $status'
            command = [*NAMESPACE, "sh", "-c", script, "sh", *command]
            self.path = folder / "copy"
        with open(folder / "stderr", "wb") as errors:
            self.process = psutil.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stderr=errors, start_new_session=True
            )

    def sends(self):
        with contextlib.suppress(FileNotFoundError):
            return max(map(int, (self.folder / "count").read_text().split("\n")[:-1]), default=0)
        return 0

    def said(self):
        """Before the closing summary."""
        text = (self.folder / "stderr").read_text()
        return re.split(r"mpiscope: (?:\d+ ranks?, |To see the recording)", text)[0].splitlines()

    def finish(self):
        (self.folder / "stop").touch()
        assert self.process.wait(120) == 0, self.said()
        return mpiscope.open(self.path)


@pytest.fixture
def start(mpi, tmp_path, missing):
    with contextlib.ExitStack() as stack:

        def start(*options, **settings):
            if "before" in settings and subprocess.run([*NAMESPACE, "true"]).returncode:
                missing("this user may not make a mount namespace")
            job = Job(tmp_path, *options, **settings)
            stack.callback(job.process.wait, 120)
            stack.callback((tmp_path / "stop").touch)
            return job

        yield start


def recorded_sends(recording):
    return recording.profile().filter(function="MPI_Send")["calls"].sum()


def test_the_run_goes_on_when_its_dashboard_is_stopped_and_then_killed(start, wait_until):
    job = start()
    wait_until(lambda: job.sends() and "The dashboard is at" in str(job.said()), 90)
    [server] = [
        p for p in job.process.children() if "mpiscope.dashboard.server.main" in p.cmdline()
    ]
    growing = mpiscope.open(job.path)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        server.send_signal(number)
        goal = job.sends()
        wait_until(lambda goal=goal: recorded_sends(growing) > goal)
    recording = job.finish()
    with warnings.catch_warnings(action="error"):
        assert recording.calls().filter(function="MPI_Send").height == job.sends()
    assert len(job.said()) == 1


def test_a_recording_opens_after_everything_was_killed_at_once(start, wait_until):
    job = start("--no-dashboard")
    wait_until(job.sends, 90)
    growing = mpiscope.open(job.path)
    committed = wait_until(lambda: recorded_sends(growing))
    assert growing._snapshot().live
    everything = [job.process, *job.process.children(recursive=True)]
    leftovers = {
        each.path
        for process in everything
        for each in process.memory_maps()
        if each.path.startswith("/dev/shm/")
    }
    # Stopped first, so that none can see another go and tidy up.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in everything:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: not growing._snapshot().live)
    for path in filter(os.path.exists, leftovers):
        os.unlink(path)

    recording = mpiscope.open(job.path)
    with pytest.warns(mpiscope.IncompleteWarning, match="never closed"):
        kept = recording.calls().filter(function="MPI_Send").height
    assert committed <= kept <= job.sends() + 200
    with pytest.warns(mpiscope.IncompleteWarning, match="never closed"):
        assert recording.ranks()["rank"].to_list() == [0]


def assert_the_loss_is_counted(job):
    recording = job.finish()
    [warning] = job.said()
    assert "No space left" in warning
    assert recorded_sends(recording) == job.sends()
    with pytest.warns(mpiscope.IncompleteWarning, match="filled the disk"):
        kept = recording.calls()["repeats"].sum()
    lost = recording.drops().filter(name="calls")
    assert lost.filter(stage="disk")["count"].sum() > 0
    rank = recording.ranks().row(0, named=True)
    assert kept + lost["count"].sum() + rank["filtered"] == rank["made"]
    assert (rank["state"], rank["kept"]) == ("finished", kept)


def test_a_recording_fills_its_disk_with_shared_memory_full_too(start, wait_until):
    full_memory = "mount -t tmpfs -o size=4k none /dev/shm && fallocate -l 4k /dev/shm/filler"
    job = start("--no-dashboard", before=f"mount -t tmpfs -o size=2m none disk && {full_memory}")
    wait_until(lambda: "No space left" in str(job.said()), 120)
    goal = job.sends() + 10_000
    wait_until(lambda: job.sends() > goal)
    assert_the_loss_is_counted(job)


def test_another_writer_takes_every_byte_that_comes_free(start, wait_until):
    job = start("--no-dashboard", before="mount -t tmpfs -o size=16m none disk")
    wait_until(lambda: job.sends() > 10_000, 90)
    # The way into the mount namespace of the job.
    with open(f"/proc/{job.process.pid}/cwd/disk/filler", "wb", buffering=0) as filler:

        def fill():
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(2**16))

        wait_until(lambda: fill() or job.said())
        goal = job.sends() + 10_000
        wait_until(lambda: fill() or job.sends() > goal)
        filler.truncate(0)
    assert_the_loss_is_counted(job)


def test_a_disk_that_is_full_beforehand_starts_nothing(start):
    full = "mount -t tmpfs -o size=4k none disk && fallocate -l 4k disk/filler"
    job = start("--no-dashboard", before=full)
    assert (job.process.wait(120), job.sends()) == (2, 0)
    [refusal] = job.said()
    assert "No space left on device. Give an output directory" in refusal
