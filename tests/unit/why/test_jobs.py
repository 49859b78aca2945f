"""Which processes are the ranks of which job, and why a look at one is refused."""

import os

import pytest

from mpiscope import Error
from mpiscope.why.jobs import Process, job_of, own_jobs
from mpiscope.why.refusal import why_refused

BATCH = {"SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}
STEP = {"SLURM_STEP_ID": "3", "SLURM_SRUN_COMM_HOST": "n1", "SLURM_SRUN_COMM_PORT": "98"}


def open_mpi(rank, name):
    ranks = {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "4"}
    return BATCH | ranks | {"PMIX_NAMESPACE": name}


def hydra(rank):
    return BATCH | {"PMIX_RANK": "0", "PMI_RANK": str(rank), "PMI_SIZE": "2"}


def process(pid, parent, command, environment, **more):
    return Process(pid, parent, command.split(), environment, command.split()[0], **more)


# A batch script that has started one job of each MPI, and another user's step of Slurm.
NODE = {
    each.pid: each
    for each in [
        process(1, 0, "/usr/bin/init", {}),
        process(2, 1, "/usr/bin/bash", BATCH),
        process(10, 2, "/usr/bin/prterun", BATCH),
        process(11, 10, "/usr/bin/sh wrapper", open_mpi(2, "a")),
        process(12, 11, "/usr/bin/python3 app.py", open_mpi(2, "a"), has_mpi=True),
        process(13, 12, "/usr/bin/python3 forked.py", open_mpi(2, "a"), has_mpi=True),
        process(14, 10, "/usr/bin/sh wrapper", open_mpi(3, "a")),
        process(15, 14, "/usr/bin/tee", open_mpi(3, "a")),
        process(16, 14, "/usr/bin/python3 app.py", open_mpi(3, "a")),
        process(20, 2, "/usr/bin/mpiexec.hydra", BATCH),
        process(21, 20, "/usr/bin/hydra_pmi_proxy --control-port n1:99", BATCH),
        process(22, 21, "/home/app", hydra(0), has_mpi=True),
        process(23, 20, "/usr/bin/hydra_pmi_proxy --control-port n1:99", BATCH),
        process(24, 23, "/home/app", hydra(1), has_mpi=True),
        process(30, 1, "/usr/bin/slurmstepd", {}),
        process(31, 30, "/home/app", BATCH | STEP, has_mpi=True, is_own=False),
        process(32, 1, "/usr/bin/srun", {}, addresses=frozenset({("n1", "98")})),
        process(40, 1, "/home/alone", {}, has_mpi=True),
        process(50, 1, "/usr/bin/sleep", {}),
    ]
}


def described(job):
    return job.name, job.size, {rank: each.pid for rank, each in job.ranks.items()}


@pytest.mark.parametrize("pid", [10, 11, 12, 13, 14, 16])
def test_a_launcher_a_wrapper_a_rank_and_its_child_lead_to_one_job(pid):
    assert described(job_of(pid, NODE)) == ("a", 4, {2: 12, 3: 16})


@pytest.mark.parametrize("pid", [20, 21, 22, 24])
def test_the_proxies_of_one_mpiexec_have_one_job(pid):
    assert described(job_of(pid, NODE)) == ("n1:99", 2, {0: 22, 1: 24})


@pytest.mark.parametrize("pid", [31, 32])
def test_srun_and_its_rank_lead_to_their_step(pid):
    assert described(job_of(pid, NODE)) == ("7.3", None, {0: 31})


def test_a_program_without_a_launcher_is_its_own_job():
    assert job_of(40, NODE).ranks == {0: NODE[40]}


def test_the_list_has_neither_a_batch_script_nor_another_users_job():
    assert [job.pid for job in own_jobs(NODE)] == [12, 22]


@pytest.mark.parametrize(
    ("pid", "message"),
    [(2, "several jobs. Give a rank of one: 12 or 22"), (50, "no MPI rank"), (9, "no process 9")],
)
def test_a_process_without_one_job_is_refused(pid, message):
    with pytest.raises(Error, match=message):
        job_of(pid, NODE)


@pytest.mark.parametrize(
    ("scope", "tracer", "owner", "words"),
    [
        (1, 0, 1000, "kernel.yama.ptrace_scope is 1"),
        (2, 0, 1000, "kernel.yama.ptrace_scope is 2"),
        (3, 0, 1001, "kernel.yama.ptrace_scope is 3"),
        (1, 77, 1000, "Process 77 traces it"),
        (1, 0, 1001, "the user with id 1001"),
        (0, 0, 1000, "SYS_PTRACE"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, monkeypatch, scope, tracer, owner, words):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    (tmp_path / "sys/kernel/yama").mkdir(parents=True)
    (tmp_path / "sys/kernel/yama/ptrace_scope").write_text(f"{scope}\n")
    (tmp_path / "5").mkdir()
    (tmp_path / "5/status").write_text(f"Name:\tapp\nTracerPid:\t{tracer}\nUid:\t{owner}\t0\n")
    assert words in why_refused(5, tmp_path)
