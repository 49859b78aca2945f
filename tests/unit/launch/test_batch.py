"""Batch jobs: what is refused before hours in a queue, and what is said during them."""

import os
from pathlib import Path

import pytest
from ipyparallel.cluster.launcher import SlurmEngineSetLauncher

import mpiscope
from mpiscope.launch.ipyparallel.batch import QueuedJob
from mpiscope.launch.ipyparallel.cluster import Cluster
from mpiscope.launch.mpi.launcher import Launcher
from mpiscope.launch.mpi.library import Mpi

OWN_SCRIPT = "#!/bin/sh\nmpiexec -n {n} {program_and_args}\n"
LAUNCHER = Launcher(Mpi(Path("libmpi.so"), "mpich", "MPICH", (4,), {}), ("mpiexec",), {}, 2)


@pytest.mark.parametrize(
    ("engines", "config", "user_launcher", "message"),
    [
        ("slurm", {"submit_command": ["no-such-command"]}, False, "not on PATH"),
        ("pbs", {}, False, "does not start the engines as one MPI job"),
        ("pbs", {"batch_template": OWN_SCRIPT}, True, "Leave out launcher"),
    ],
)
def test_a_batch_job_that_cannot_work_is_refused(
    tmp_path, monkeypatch, engines, config, user_launcher, message
):
    monkeypatch.chdir(tmp_path)
    settings = {"BatchSystemLauncher": {"submit_command": ["false"], **config}}
    with pytest.raises(mpiscope.Error, match=message):
        Cluster(LAUNCHER, True, None, {"engines": engines, "config": settings}, user_launcher)
    assert list(tmp_path.iterdir()) == []


def test_the_queue_is_asked_ever_more_rarely_and_each_change_is_said_once(tmp_path, monkeypatch):
    squeue, answer, said = tmp_path / "squeue", tmp_path / "answer", []
    squeue.write_text(f'#!/bin/sh\ntest -z "$SQUEUE_STATES" && cat {answer}\n')
    squeue.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_STATES", "running")
    job = QueuedJob(SlurmEngineSetLauncher(job_id="7"), said.append, now=0)

    def state_at(now, text):
        answer.write_text(text)
        job.refresh(now)
        return job.state

    assert state_at(0, "PENDING|Resources|N/A") == "PENDING"
    assert state_at(100, "PENDING|Resources|N/A") == "PENDING"
    assert state_at(109, "RUNNING|None|N/A") == "PENDING"
    assert state_at(110, "RUNNING|None|N/A") == "RUNNING"
    assert state_at(200, "") == "RUNNING"
    assert not job.ended
    assert state_at(300, "FAILED|None|N/A") == "FAILED"
    assert job.ended
    assert said == ["Job 7 is PENDING (Resources).", "Job 7 is RUNNING."]
