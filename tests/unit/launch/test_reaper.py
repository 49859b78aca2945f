"""The reaper, with `sleep` in place of a job."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from mpiscope.launch.reaper import JobReaper, is_running

KILLED_OWNER = """
import os, sys
from mpiscope.launch.reaper import JobReaper
reaper = JobReaper()
reaper.track_process(int(sys.argv[1]))
reaper.track_file("file")
for name in ("first", "second"):
    reaper.track_batch_job(["sh", "-c", f"echo {name} >>cancelled"])
reaper.cancel_batch_job(["sh", "-c", "echo first >>cancelled"])
print(reaper._reaper.pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start_job():
    """Gives a shell and its child, which outlives the shell unless it is ended too."""
    with contextlib.ExitStack() as stack:

        def start():
            command = ["sh", "-c", "sleep 200 & echo $!; wait"]
            shell = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(shell.kill)
            return [psutil.Process(shell.pid), psutil.Process(int(shell.stdout.readline()))]

        yield start


def test_it_ends_all_but_the_kept_process_and_that_one_at_close(start_job):
    kept, ended = start_job(), start_job()
    with contextlib.closing(JobReaper()) as reaper:
        reaper.track_process(kept[0].pid)
        reaper.track_process(ended[0].pid)
        reaper.end_processes(keep=kept[0].pid)
        assert list(map(is_running, kept + ended)) == [True, True, False, False]
    assert list(map(is_running, kept)) == [False, False]


def test_it_cleans_up_after_a_killed_owner(start_job, tmp_path, wait_until):
    job = start_job()
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", KILLED_OWNER, str(job[0].pid)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as owner:
        reaper = psutil.Process(int(owner.stdout.readline()))
        owner.kill()
    wait_until(lambda: not is_running(reaper), what="the reaper's end")
    assert list(map(is_running, job)) == [False, False]
    assert (tmp_path / "cancelled").read_text() == "first\nsecond\n"
    assert not (tmp_path / "file").exists()
