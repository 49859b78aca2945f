"""Jobs on two nodes under a real Slurm: in an allocation, and through the queue."""

import contextlib
import json
import re
import shlex
import signal
import sys
import warnings
from pathlib import Path

import psutil
import pytest

import mpiscope

ENGINES = Path(__file__).with_name("engines.py")
ALLOCATION = ("salloc", "--quiet", "--nodes=2")
TWO_RANKS = "mpiscope.launch.job.two_ranks"
BATCH = {"engines": "slurm"}


@pytest.fixture
def srun(mpi):
    return f"srun --mpi={'pmix' if mpi.vendor == 'Open MPI' else 'pmi2'}"


@pytest.fixture(autouse=True)
def _nothing_is_left(site, processes_beside, wait_until):
    def leftovers():
        commands = [" ".join(each.words) for each in processes_beside(site.init_pid, "pid")]
        return [each for each in commands if re.search(r"-m (mpiscope|ipyparallel)", each)]

    yield
    with contextlib.suppress(pytest.fail.Exception):
        wait_until(lambda: not site.queue() and not leftovers())
    assert site.queue() + leftovers() == []
    assert not list(site.folder.glob("*.sbatch"))


@contextlib.contextmanager
def nodes_taken(site):
    job = site.run("sbatch", "--parsable", "--nodes=2", "--output=/dev/null", "--wrap=sleep 200")
    try:
        yield
    finally:
        site.run("scancel", job.stdout.strip())


def start_engines(site, *before, **settings):
    return site.start(*before, sys.executable, ENGINES, json.dumps(settings, default=str))


def read_until(stream, text):
    lines = []
    for line in stream:
        lines.append(line)
        if text in line:
            return "".join(lines)
    pytest.fail(f"it never said {text!r}:\n{''.join(lines)}")


def assert_whole(path, generations=1, remote=("node1", "node2")):
    run = mpiscope.open(path)
    with warnings.catch_warnings(action="error"):
        ranks, messages = run.ranks(), run.messages()
    expected = [(0, "node1", "finished"), (1, "node2", "finished")] * generations
    assert ranks.select("rank", "host", "state").rows() == expected
    # Only a relay that came over the network has a clock to align.
    assert set(run._snapshot().table("clocks")["host"]) == set(remote)
    pairs = messages.drop_nulls("received_ns").select("source", "dest")
    assert sorted(pairs.rows()) == sorted([(0, 1), (1, 0)] * generations)


def test_run_in_an_allocation(site, srun, tmp_path):
    options = ("--no-dashboard", "-o", tmp_path, "--launcher", f"{srun} -n 2")
    program = (sys.executable, "-m", TWO_RANKS)
    done = site.run(*ALLOCATION, sys.executable, "-m", "mpiscope", "run", *options, "--", *program)
    assert done.stderr.startswith("mpiscope: 2 ranks, ")
    assert_whole(tmp_path)


@pytest.mark.parametrize("form", ["before", "script", "inside"])
def test_an_unchanged_launch_line(site, srun, tmp_path, form):
    run = [sys.executable, "-m", "mpiscope", "run", "--no-dashboard", "-o", str(tmp_path), "--"]
    launcher, program = [*srun.split(), "-n", "2"], [sys.executable, "-m", TWO_RANKS]
    words, path = {
        "before": ([*run, *launcher, *program], tmp_path),
        "script": ([*run, "sh", "-c", shlex.join([*launcher, *program])], tmp_path / "step-1"),
        "inside": ([*launcher, *run, *program], tmp_path),
    }[form]
    done = site.run(*ALLOCATION, *words)
    assert done.stderr.endswith(f"mpiscope view {path}\n")
    # Inside the launcher, the hub runs beside whichever rank came first.
    remote = set(mpiscope.open(path)._snapshot().table("clocks")["host"])
    assert len(remote) == (1 if form == "inside" else 2)
    assert_whole(path, remote=remote)


def test_run_in_a_job_that_exports_nothing(site, srun, tmp_path):
    options = ("--no-dashboard", "-o", tmp_path, "--launcher", f"{srun} -n 2")
    program = (sys.executable, "-m", TWO_RANKS)
    program = ("/usr/bin/env", f"HOME={site.folder}", *site.transport, *program)
    words = (sys.executable, "-m", "mpiscope", "run", *options, "--", *program)
    # These nodes share one kernel, so both would reach a socket in their common /tmp.
    words = ("/usr/bin/env", "TMPDIR=/run/local", *words)
    site.run(
        "sbatch", "--wait", "--nodes=2", "--export=NONE", "--wrap", shlex.join(map(str, words))
    )
    # The script, and so the hub, runs on the first node.
    assert_whole(tmp_path, remote=["node2"])


@pytest.mark.parametrize("exported", [(), ("env", "SLURM_EXPORT_ENV=NONE")], ids=["all", "none"])
def test_start_in_an_allocation(site, srun, tmp_path, exported):
    with start_engines(site, *ALLOCATION, *exported, launcher=srun, output=tmp_path) as owner:
        errors = owner.communicate("close\n", timeout=180)[1]
    assert (owner.returncode, errors) == (0, "")
    assert_whole(tmp_path)


def test_start_waits_in_the_queue_and_restart_submits_again(site, srun, tmp_path):
    with contextlib.ExitStack() as stack:
        with nodes_taken(site):
            owner = start_engines(site, launcher=srun, cluster=BATCH, output=tmp_path)
            stack.enter_context(owner)
            said = read_until(owner.stderr, "is PENDING (Resources)")
            assert sorted(site.queue()) == ["PENDING", "RUNNING"]
        said += read_until(owner.stderr, "is RUNNING")
        said += owner.communicate("restart\n", timeout=180)[1]
    assert owner.returncode == 0, said
    assert len(set(re.findall(r"Submitted job (\d+)", said))) == 2
    assert_whole(tmp_path, generations=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_queued_job_goes_with_its_owner(site, tmp_path, wait_until, number):
    # The time limit is for engines that have a node, and must not end the wait in the queue.
    settings = {"cluster": BATCH | {"engine_timeout": 0}, "output": tmp_path / "run"}
    with nodes_taken(site), start_engines(site, **settings) as owner:
        read_until(owner.stderr, "is PENDING (Resources)")
        [python] = psutil.Process(owner.pid).children()
        python.send_signal(number)
        wait_until(lambda: site.queue() == ["RUNNING"])
        if number == signal.SIGINT:
            assert "KeyboardInterrupt" in owner.communicate(timeout=60)[1]
            assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"engine_cmd": ["sh", "-c", "echo no such module; exit 1"]}, "(?s)FAILED.*no such module"),
        ({"queue": "absent"}, "(?s)sbatch refused.*invalid partition"),
    ],
)
def test_a_job_that_fails_says_why(site, tmp_path, config, expected):
    cluster = BATCH | {"config": {"SlurmEngineSetLauncher": config}}
    with start_engines(site, cluster=cluster, output=tmp_path) as owner:
        errors = owner.communicate(timeout=120)[1]
    assert re.search(expected, errors.rpartition("mpiscope._errors.Error: ")[2]), errors
