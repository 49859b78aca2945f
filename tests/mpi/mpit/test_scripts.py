"""The agent in scripts, and the command line."""

import json
import subprocess
import sys

import polars as pl
import pytest

import mpiscope
from mpiscope.control.job import JobControl
from mpiscope.dashboard.views import VIEWS

SHORT = "from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\nprint(MPI.Query_thread())\n"
BLOCKED = """
import os, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
if world.rank == 0:
    world.Recv(bytearray(1), 1, 99)
    for tag in range(7):
        world.Recv(bytearray(1), 1, tag)
else:
    for stage, tags in enumerate([range(4), range(4, 7), [99]]):
        while not os.path.exists(f"{sys.argv[1]}/{stage}"):
            time.sleep(0.02)
        for tag in tags:
            world.Send(b"x", 0, tag)
"""


def command(*words, cwd=None):
    line = [sys.executable, "-m", "mpiscope", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, cwd=cwd, timeout=120)


def choice_cvar(mpi):
    if mpi.abi == "openmpi":
        return "coll_tuned_bcast_algorithm", "binomial"
    if mpi.vendor == "Intel MPI" or mpi.version < (4, 1):
        return "MPIR_CVAR_BCAST_MIN_PROCS", "3"
    return "MPIR_CVAR_BCAST_INTRA_ALGORITHM", "binomial"


@pytest.mark.parametrize("level", ["multiple", "single"])
def test_a_short_script_gets_its_catalog_cvars_and_psets(mpi, level):
    run = mpi.watch(mpi.script(SHORT), env={"MPI4PY_RC_THREAD_LEVEL": level})
    assert (run.status, run.stderr) == (0, "")
    assert set(run.stdout.replace("\n", "")) == {"3" if level == "multiple" else "0"}
    recording = run.recording
    catalog = recording.catalog()
    names = catalog.filter(kind="cvar", binding="none")["name"].sort().to_list()
    assert len(names) > 300
    for rank in (0, 1):
        assert recording.cvars().filter(rank=rank)["name"].to_list() == names
    assert set(catalog["provider"]) == {"recorder", mpi.vendor}
    assert not recording.profile()["function"].str.contains("MPI_T_|Session").any()
    if mpi.abi == "mpich" or mpi.version[0] >= 5:
        listed = set(recording.psets().select("rank", "name", "size").iter_rows())
        assert listed >= {(0, "mpi://WORLD", 2), (1, "mpi://WORLD", 2), (1, "mpi://SELF", 1)}
        assert recording.psets().filter(name="mpi://SELF")["members"].to_list() == [[0], [1]]


def test_the_agents_session_leaves_open_mpis_thread_mode_alone(mpi, with_sessions):
    if mpi.abi != "openmpi":
        pytest.skip("only Open MPI has this flag")
    source = """
import ctypes
from mpi4py import MPI
MPI.Finalize()
print(ctypes.c_bool.in_dll(ctypes.CDLL(MPI.__file__), "opal_single_threaded").value)
"""
    job = {
        "program": mpi.script(source),
        "ranks": 1,
        "env": {"MPI4PY_RC_THREAD_LEVEL": "serialized"},
    }
    watched = mpi.watch(**job)
    assert watched.recording.psets().height > 0
    assert watched.stdout == mpi.run(**job).stdout == "False\n"


def test_unreceived_messages_raise_the_queue_of_a_blocked_rank(
    mpi, tmp_path, wait_until, view_text
):
    if mpi.abi != "openmpi":
        pytest.skip("only Open MPI has this pvar")
    run = mpi.start(mpi.script(BLOCKED), args=[tmp_path])

    def lengths():
        pvars = run.recording.pvars()
        return pvars.filter(name="pml_ob1_unexpected_msgq_length", rank=0, element=1)["value"]

    for stage, expected in enumerate((4, 7)):
        (tmp_path / str(stage)).touch()
        wait_until(lambda expected=expected: lengths().max() == expected)
    assert run.recording.ranks()["function"][0] == "MPI_Recv"
    assert "rank 0: 7 rank 1: 0 By peer 0 7" in view_text(run.recording, "variables")
    (tmp_path / "2").touch()
    assert run.wait().status == 0
    final = run.recording.pvars().filter(name="pml_ob1_unexpected_msgq_length", rank=0, element=1)
    assert (final["value"].max(), final["value"][-1]) == (7, 0)


def test_a_full_ring_shows_in_the_recorders_pvars(mpi):
    source = """
import time
from mpi4py import MPI
from mpiscope import mpit
with mpit.PvarSession() as session:
    dropped = session.bind("mpiscope_dropped_records")
    dropped.start()
    while not dropped.read():
        for _ in range(20000):
            MPI.COMM_WORLD.Send(b"", MPI.PROC_NULL)
        time.sleep(0.1)
"""
    recording = mpi.record(mpi.script(source), ranks=1, env={"MPISCOPE_RING_RECORDS": "256"})
    last = dict(recording.pvars().unique("name", keep="last")["name", "value"].rows())
    assert last["mpiscope_ring_fill_max"] == 1
    assert 0 < last["mpiscope_dropped_records"] <= recording.ranks()["dropped"].item()


def test_run_sets_watches_and_subscribes_from_the_start(mpi, tmp_path):
    name, value = choice_cvar(mpi)
    done = command(
        *("run", "-n", 2, "--no-dashboard", "-o", tmp_path / "run", "--cvar", f"{name}={value}"),
        *("--cvar", "mpiscope_recording=off", "--watch", "mpiscope_mpi_time:timer"),
        *("--subscribe", "mpiscope_collective_entered", "--", sys.executable, mpi.script(SHORT)),
    )
    assert done.returncode == 0, done.stderr
    recording = mpiscope.open(tmp_path / "run")
    assert recording.cvars().filter(name=name)["value"].to_list() == [value] * 2
    assert recording.events().sort("rank")["rank", "origin", "fields"].rows() == [
        (rank, "mpiscope_calls", '{"ordinal": 1, "size": 2, "root": -1}') for rank in (0, 1)
    ]
    assert recording.calls().is_empty()
    assert recording.profile().filter(function="MPI_Barrier")["calls"].to_list() == [1, 1]
    assert "export MPISCOPE_CVAR_mpiscope_recording=off\n" in recording.cvar_exports()


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--cvar", "mpiscope_recordin=on", "Did you mean mpiscope_recording"),
        ("--cvar", "mpiscope_min_call_ns=-1", "takes an integer from 0"),
        ("--watch", "mpiscope_sent", "Did you mean mpiscope_sent_bytes"),
        ("--subscribe", "message_sent", "Did you mean mpiscope_message_sent"),
    ],
)
def test_bad_names_and_values_start_no_rank(mpi, tmp_path, flag, value, expected):
    done = command("run", "-n", 2, flag, value, "--", "touch", "started", cwd=tmp_path)
    assert done.returncode == 2
    assert expected in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_vars_lists_what_a_run_has(mpi):
    listed = pl.DataFrame(json.loads(command("vars", "--json").stdout), infer_schema_length=None)
    catalog = mpi.record(mpi.script(SHORT), ranks=1).catalog()
    assert set(catalog.columns) <= set(listed.columns)
    # Open MPI 4 starts a lone process with other components than a launched one.
    catalog = catalog.filter(~pl.col("name").str.contains("^(ess|pmix)_"))
    assert set(catalog["kind", "name"].rows()) <= set(listed["kind", "name"].rows())
    name, _ = choice_cvar(mpi)
    assert command("vars", name.swapcase()[:-1] + "?").stdout.startswith(f"cvar {name} = ")
    missing = command("vars", name + "ic")
    assert (missing.returncode, name in missing.stderr) == (2, True)


def test_a_script_refuses_a_write_that_all_must_share(mpi, tmp_path, wait_until):
    run = mpi.start(mpi.script(BLOCKED), args=[tmp_path])
    wait_until(lambda: run.recording.cvars()["rank"].n_unique() == 2)
    control = JobControl(run.collector, run.recording._snapshot)
    with pytest.raises(mpiscope.Error, match="Set it at launch: --cvar"):
        control.set_cvar(*choice_cvar(mpi))
    assert control.set_cvar("mpiscope_min_call_ns", 5).state == "written"


def test_sessions_alone_work_in_every_view_and_a_wait_is_found(
    mpi, with_sessions, view_text, waited_plainly
):
    recording = mpi.record("mpit_sessions.py", args=[3])
    assert recording.sessions()["rank", "session"].rows() == [(0, 0), (1, 0)]
    assert recording.sessions()["end_ns"].null_count() == 0
    world = recording.psets().filter(name="mpi://WORLD")
    assert world["session", "members"].rows() == [(0, [0, 1])] * 2
    assert recording.comm_matrix()["bytes"].to_list() == [8, 8]
    texts = {name: view_text(recording, name) for name in VIEWS}
    assert all(texts.values())
    tree = texts["sessions"].partition("From session to communicator")[2]
    order = ["session 0", "mpi://WORLD", "group 2 members", "everyone", "MPI_Comm_dup"]
    assert sorted(order, key=tree.index) == order

    found = [finding for finding in recording.diagnose() if finding.kind == "nonlocal_call"]
    if mpi.vendor == "MPICH" and mpi.version >= (4, 2):
        assert found == []
    elif waited_plainly(recording):
        assert [(finding.ranks, finding.culprits) for finding in found] == [((0,), (1,))]
        assert "MPI_Session_init" in found[0].message


def test_ranks_that_come_together_get_no_finding(mpi, with_sessions):
    findings = mpi.record("mpit_sessions.py").diagnose()
    assert "nonlocal_call" not in {finding.kind for finding in findings}
