"""The executor in scripts, and the command line."""

import functools
import json
import re
import subprocess
import sys

import polars as pl
import pytest

import mpiscope
from mpiscope.control.job import JobControl
from mpiscope.dashboard.views import VIEWS

SHORT = """
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
print([MPI.THREAD_SINGLE, MPI.THREAD_MULTIPLE].index(MPI.Query_thread()))
"""
# At each stage rank 1 sends messages that stay unreceived, and then one that rank 0 waits for.
BLOCKED = """
import os, time
from mpi4py import MPI
world = MPI.COMM_WORLD
for stage, count in enumerate([4, 3, 0]):
    if world.rank == 0:
        world.Recv(bytearray(1), 1, 99)
        continue
    while not os.path.exists(f"stage {stage}"):
        time.sleep(0.02)
    for tag in [0] * count + [99]:
        world.Send(b"x", 0, tag)
for _ in range(7 if world.rank == 0 else 0):
    world.Recv(bytearray(1), 1, 0)
"""
# It makes the third MPI_Session_init wait for the other rank, as Open MPI's first one does.
WAITING_TOOL = """
import os, pathlib, time
import mpiscope

class Waiting(mpiscope.Tool):
    calls = 0

    def MPI_Session_init(self, call):
        self.calls += 1
        if self.calls == 3:
            pathlib.Path(f"waiting {os.getpid()}").touch()
            while len(list(pathlib.Path().glob("waiting *"))) < 2:
                time.sleep(0.005)
        return call.proceed()
"""


def command(*words, cwd=None):
    line = [sys.executable, "-m", "mpiscope", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, cwd=cwd, timeout=120)


def choice_cvar(mpi):
    if mpi.vendor == "Open MPI":
        return "coll_tuned_bcast_algorithm", "binomial"
    if mpi.vendor == "Intel MPI" or mpi.version < (4, 1):
        return "MPIR_CVAR_BCAST_MIN_PROCS", "3"
    return "MPIR_CVAR_BCAST_INTRA_ALGORITHM", "binomial"


@pytest.fixture(scope="module")
def short_run(mpi):
    """`short_run(level)` is a finished run at that thread level."""
    script = mpi.script(SHORT)
    return functools.cache(lambda level: mpi.watch(script, env={"MPI4PY_RC_THREAD_LEVEL": level}))


@pytest.mark.parametrize("level", ["multiple", "single"])
def test_a_short_script_gets_its_catalog_cvars_and_psets(mpi, short_run, level):
    run = short_run(level)
    assert (run.status, run.stderr) == (0, "")
    assert set(run.stdout.replace("\n", "")) == {"1" if level == "multiple" else "0"}
    recording = run.recording
    catalog = recording.catalog()
    names = catalog.filter(kind="cvar", binding="none")["name"].sort().to_list()
    assert len(names) > 300
    for rank in (0, 1):
        assert recording.cvars().filter(rank=rank)["name"].to_list() == names
    assert set(catalog["provider"]) == {"recorder", mpi.vendor}
    assert not recording.profile()["function"].str.contains("MPI_T_|Session").any()
    if mpi.vendor != "Open MPI" or mpi.version[0] >= 5:
        listed = set(recording.psets().select("rank", "name", "size").iter_rows())
        assert listed >= {(0, "mpi://WORLD", 2), (1, "mpi://WORLD", 2), (1, "mpi://SELF", 1)}
        assert recording.psets().filter(name="mpi://SELF")["members"].to_list() == [[0], [1]]


def test_our_own_session_leaves_open_mpis_thread_mode_alone(mpi, with_sessions):
    if mpi.vendor != "Open MPI":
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


@pytest.fixture(scope="module")
def blocked(mpi, wait_until):
    with mpi.start(mpi.script(BLOCKED)) as run:
        wait_until(lambda: run.recording.cvars()["rank"].n_unique() == 2)
        yield run


@pytest.mark.any_mpi
def test_a_script_refuses_a_write_that_all_must_share(mpi, blocked):
    control = JobControl(blocked.collector, blocked.recording._snapshot)
    with pytest.raises(mpiscope.Error, match="Set it at launch: --cvar"):
        control.set_cvar(*choice_cvar(mpi))
    assert control.set_cvar("mpiscope_min_call_ns", 5).state == "written"


def test_unreceived_messages_raise_the_queue_of_a_blocked_rank(mpi, request, wait_until, view_text):
    if mpi.vendor != "Open MPI":
        pytest.skip("only Open MPI has this pvar")
    run = request.getfixturevalue("blocked")
    recording = run.recording

    def lengths():
        return recording.pvars().filter(name="pml_ob1_unexpected_msgq_length", rank=0, element=1)

    def is_sampled_after(stage):
        # Messages arrive in order, so those of a stage are queued once its last is received.
        ends = recording.calls(ranks=0).filter(function="MPI_Recv")["end_ns"]
        return len(ends) > stage and (lengths()["time_ns"] > ends[stage]).any()

    for stage, expected in enumerate((4, 7)):
        (run.path.parent / f"stage {stage}").touch()
        wait_until(functools.partial(is_sampled_after, stage))
        assert lengths()["value"][-1] == expected
    assert recording.ranks()["function"][0] == "MPI_Recv"
    assert "rank 0: 7 rank 1: 0 By peer 0 7" in view_text(recording, "variables")
    (run.path.parent / "stage 2").touch()
    assert run.wait().status == 0
    assert lengths()["value"][-1] == 0


@pytest.mark.any_mpi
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
    with pytest.warns(mpiscope.IncompleteWarning, match="Ranks 0 and 1 kept calls out"):
        recording.waits()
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
@pytest.mark.any_mpi
def test_bad_names_and_values_start_no_rank(mpi, tmp_path, flag, value, expected):
    done = command("run", "-n", 2, flag, value, "--", "touch", "started", cwd=tmp_path)
    assert done.returncode == 2
    assert expected in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_vars_lists_what_a_run_has(short_run):
    listed = pl.DataFrame(json.loads(command("vars", "--json").stdout), infer_schema_length=None)
    catalog = short_run("multiple").recording.catalog()
    assert set(catalog.columns) <= set(listed.columns)
    # Open MPI 4 starts a lone process with other components than a launched one.
    catalog = catalog.filter(~pl.col("name").str.contains("^(ess|pmix)_"))
    assert set(catalog["kind", "name"].rows()) <= set(listed["kind", "name"].rows())


@pytest.mark.any_mpi
def test_vars_finds_a_pattern_and_suggests_a_name(mpi):
    name, _ = choice_cvar(mpi)
    assert command("vars", name.swapcase()[:-1] + "?").stdout.startswith(f"cvar {name} = ")
    missing = command("vars", name + "ic")
    assert (missing.returncode, name in missing.stderr) == (2, True)


@pytest.fixture(scope="module")
def sessions(mpi, with_sessions):
    return mpi.record("mpit_sessions.py", tools=[mpi.script(WAITING_TOOL, "tool.py")])


def test_a_program_with_only_sessions_is_recorded(sessions):
    assert sessions.sessions()["rank", "session"].rows() == [
        (rank, session) for rank in (0, 1) for session in range(3)
    ]
    assert sessions.sessions()["end_ns"].null_count() == 0
    world = sessions.psets().filter(name="mpi://WORLD", session=0)
    assert world["rank", "members"].rows() == [(0, [0, 1]), (1, [0, 1])]
    assert sessions.comm_matrix()["bytes"].to_list() == [8, 8]


@pytest.mark.any_mpi
def test_a_program_with_only_sessions_is_shown_in_every_view(sessions, view_text):
    texts = {name: view_text(sessions, name) for name in VIEWS}
    assert "Sendrecv_replace" in texts["call_sites"]
    tree = texts["sessions"].partition("From session to communicator")[2]
    order = ["session 0", "mpi://WORLD", "group 2 members", "everyone", "MPI_Comm_dup"]
    assert sorted(order, key=tree.index) == order


def test_a_communicator_is_shown_as_freed_and_under_each_members_own_session(sessions, view_text):
    assert sessions.communicators()["freed"].to_list() == [True] * 3
    tree = view_text(sessions, "sessions").partition("From session to communicator")[2]
    found = re.findall(r"session (\d) of (.*?) pset .*? communicator \d+ (\w+) .*? freed", tree)
    assert found == [
        ("0", "ranks 0 and 1", "everyone"),
        ("1", "rank 0", "mixed"),
        ("2", "rank 1", "mixed"),
    ]


def test_only_the_local_call_that_waited_for_a_late_rank_is_found(sessions):
    (finding,) = [each for each in sessions.diagnose() if each.kind == "nonlocal_call"]
    assert (finding.ranks, finding.culprits) == ((0,), (1,))
    assert "MPI_Session_init" in finding.message
    inits = sessions.calls(ranks=0).filter(function="MPI_Session_init")
    assert [site.line for site in finding.sites] == [inits["line"][2]]
