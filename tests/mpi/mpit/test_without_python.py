"""MPI_T and process sets in compiled programs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mpiscope
from mpiscope.control.job import JobControl

QUEUE, TURNED = "pml_ob1_unexpected_msgq_length", 'turned "round"'
SOURCES = Path(__file__).parents[2] / "programs" / "compiled"
# What a thread or a session of ours could spoil, if it were still there at the end.
ENDINGS = """
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static void finalize(void) {
    printf("%d\\n", MPI_Finalize());
}

int main(int argc, char **argv) {
    char how = argv[1][0];
    if (how == 'a')
        atexit(finalize);
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &argc);
    if (how == 'a')
        exit(0);
    printf("%d\\n", PMPI_Finalize());
    pthread_exit(NULL);
}
"""


@pytest.fixture(scope="module")
def run(mpi, wait_until):
    with mpi.start(mpi.compile("compiled/variables.c")) as run:
        wait_until(lambda: TURNED in run.recording.communicators()["name"])
        wait_until(lambda: run.recording.ranks()["made"].min() > 6)
        yield run


@pytest.fixture(scope="module")
def control(run):
    return JobControl(run.collector, run.recording._snapshot)


def test_the_views_show_its_variables_and_psets(mpi, run, view_text):
    recording = run.recording
    names = recording.catalog().filter(kind="cvar", binding="none")["name"].sort().to_list()
    assert len(names) > 300
    assert recording.cvars().filter(rank=1)["name"].to_list() == names
    assert "mpiscope_mpi_time" in recording.pvars()["name"]
    assert "rank 1: " in view_text(recording, "variables")
    if mpi.vendor != "Open MPI" or mpi.version[0] >= 5:
        assert recording.psets().filter(name="mpi://SELF")["members"].to_list() == [[0], [1]]
        assert "mpi://WORLD" in view_text(recording, "sessions")


def test_a_weak_subscription_drops_events_and_says_so(run, control, wait_until, view_text):
    event = "mpiscope_collective_entered"
    (warning,) = control.subscribe(event, "none", ranks=[1]).warnings
    assert "demands MPI_RESTRICTED" in warning
    wait_until(lambda: run.recording.drops().filter(stage="event", name=event).height)
    control.unsubscribe(event)
    assert "not reported to the tool" in view_text(run.recording, "dropped")
    assert set(run.recording.drops().filter(stage="event")["rank"]) == {1}


def test_the_safety_rules_hold(mpi, control):
    shared = "MPIR_CVAR_BCAST_MIN_PROCS"
    if mpi.vendor == "Open MPI":
        shared = (
            "coll_tuned_allreduce_algorithm_tree_fanout"
            if mpi.version[0] >= 5
            else "shmem_mmap_priority"
        )
    with pytest.raises(mpiscope.Error, match="Set it at launch: --cvar"):
        control.set_cvar(shared, 3)
    with pytest.raises(mpiscope.Error, match="takes an integer from 0"):
        control.set_cvar("mpiscope_min_call_ns", -1)


def test_the_librarys_variables_are_changed_between_calls(mpi, run, control):
    if mpi.vendor != "Open MPI":
        pytest.skip(f"{mpi.vendor} has no local cvar and no bound pvar")
    assert control.set_cvar("coll_base_verbose", "warn", ranks=[1]).state == "written"
    values = run.recording.cvars().filter(name="coll_base_verbose")["value"]
    assert values.to_list() == ["error", "warn"]
    control.watch(QUEUE, comm=TURNED)
    watches = run.recording._snapshot().table("watches").filter(object=TURNED)
    assert watches["peers"].to_list() == [[1, 0]] * 2


@pytest.mark.any_mpi
def test_a_blocked_rank_takes_only_what_needs_no_mpi_call(run, control, wait_until):
    (run.path.parent / "block").touch()
    wait_until(lambda: run.recording.ranks()["function"][0] == "MPI_Recv")
    assert control.set_cvar("mpiscope_min_call_ns", 7).state == "written"
    with pytest.raises(mpiscope.Error, match="THREAD_SINGLE, where mpiscope must wait"):
        control.subscribe("mpiscope_message_sent", ranks=[0])
    (run.path.parent / "block").unlink()


def test_it_ends_as_it_would_unwatched(run):
    threads = Path(f"/proc/{run.recording.ranks()['pid'][0]}/task").glob("*/comm")
    (ours,) = [int(each.parent.name) for each in threads if each.read_text() == "mpiscope\n"]
    (run.path.parent / "stop").touch()
    assert (run.wait().status, run.stdout, run.stderr) == (0, "11", "")
    snapshot = run.recording._snapshot()
    assert "mpiscope_message_sent" not in snapshot.table("watches")["name"]
    assert not run.recording.profile()["function"].str.contains("MPI_T_|Session|Info").any()
    assert ours not in snapshot.table("stack_samples")["tid"]


def test_mpi_may_be_finalized_at_exit_or_past_the_recorder(mpi):
    program = mpi.compile(ENDINGS, flags=["-pthread"])
    for how in ("at exit", "past the recorder"):
        run = mpi.watch(program, ranks=1, args=[how])
        assert (run.status, run.stdout, run.stderr) == (0, "0\n", "")
        assert (
            not run.recording._snapshot()
            .table("watches")
            .unique("name", keep="last")["active"]
            .any()
        )


# Debian's library is not the one that mpi4py loads.
@pytest.mark.any_mpi
def test_fortran_sets_watches_and_subscribes_from_the_start(tmp_path, missing):
    compiler = shutil.which("mpifort.openmpi") or missing("needs mpifort.openmpi")
    subprocess.run([compiler, "-w", SOURCES / "ring.f90", "-o", "ring"], cwd=tmp_path, check=True)
    options = ["--cvar", "coll_tuned_bcast_algorithm=binomial", "--watch", QUEUE]
    options += ["--subscribe", "mpiscope_message_sent", "-n", "2", "--no-dashboard", "-o", "run"]
    line = [sys.executable, "-m", "mpiscope", "run", *options, "--", "./ring"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    recording = mpiscope.open(tmp_path / "run")
    cvars = recording.cvars().filter(name="coll_tuned_bcast_algorithm")
    assert cvars["value"].to_list() == ["binomial"] * 2
    assert set(recording.pvars().filter(name=QUEUE)["rank"]) == {0, 1}
    assert (
        recording.events().filter(rank=0)["fields"].to_list()
        == ['{"dest": 1, "tag": 7, "bytes": 4}'] * 3
    )
