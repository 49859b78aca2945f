"""What would fail after hours in a queue is refused before anything starts."""

import sys

import pytest

import mpiscope

OWN_SCRIPT = "#!/bin/sh\nmpiexec -n {n} {program_and_args}\n"


@pytest.mark.parametrize(
    ("engines", "config", "launcher", "message"),
    [
        ("slurm", {"submit_command": ["no-such-command"]}, None, "not on PATH"),
        ("pbs", {}, None, "does not start the engines as one MPI job"),
        ("pbs", {"batch_template": OWN_SCRIPT}, sys.executable, "Leave out launcher"),
    ],
)
def test_a_batch_job_that_cannot_work_is_refused(
    mpi, tmp_path, monkeypatch, engines, config, launcher, message
):
    monkeypatch.chdir(tmp_path)
    settings = {"BatchSystemLauncher": {"submit_command": ["false"], **config}}
    cluster = {"engines": engines, "config": settings}
    with pytest.raises(mpiscope.Error, match=message):
        mpiscope.start(2, output=tmp_path / "run", launcher=launcher, cluster=cluster)
    assert list(tmp_path.iterdir()) == []
