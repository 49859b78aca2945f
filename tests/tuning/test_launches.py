"""Tunings that take many launches, or a restart."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import mpiscope
from mpiscope.control.tuning.candidates import choose
from mpiscope.control.tuning.profile import Profile, Traffic
from mpiscope.launch.mpi.library import find_mpi
from mpiscope.launch.mpi.variables import cvar_environment, list_variables
from mpiscope.mpit._vendors import environment_names


@pytest.fixture
def harmless(mpi):
    """A cvar that bears on none of these programs, and its environment variable."""
    name = (
        "coll_tuned_init_tree_fanout" if mpi.vendor == "Open MPI" else "MPIR_CVAR_BCAST_MIN_PROCS"
    )
    return name, environment_names(mpi.vendor, name, None)[0]


def tune(*words):
    command = [sys.executable, "-m", "mpiscope", "tune", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_program_is_tuned_past_a_crash_and_a_hang(mpi, harmless):
    name, variable = harmless
    done = tune("-n", 2, "--json", "--try", f"{name}=1,2,3", mpi.compile("tuned.c"), variable)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["cvars"], result["exports"]) == ({name: "1"}, f"export {variable}=1\n")
    failures = {each["settings"]: each["failure"] for each in result["trials"] if each["failure"]}
    assert failures.keys() == {f"{name}=2", f"{name}=3"}
    assert "had not ended" in failures[f"{name}=3"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["true"], "Say how many ranks"),
        (["-n", 2, "no-such-program"], "was not found"),
        (["-n", 2, "--seconds", 0, "true"], "seconds above zero"),
        (["-n", 2, "--try", "a=", "true"], "--try takes"),
        (["-n", 2, "--try", "no_such_cvar=1", "true"], "no_such_cvar"),
        (["-n", 2, "true"], "seen to initialize MPI"),
        (["-n", 2, "sh", "-c", "echo no input; exit 3"], r"(?s)status 3.*no input"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_recording(mpi, tmp_path, words, said):
    done = tune("-o", tmp_path / "run", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(said, done.stderr), done.stderr
    assert not (tmp_path / "run").exists()


def in_notebook(source):
    exec(source, vars(sys.modules["__main__"]), defined := {})
    return defined["work"]


def test_a_launch_is_tried_on_copies_of_the_engines_variables(mpi, harmless, tmp_path):
    name, variable = harmless
    work = in_notebook(f"""def work():
        assert mine == comm.rank
        time.sleep(0.01 if os.environ.get({variable!r}) == "1" else 0.3)
    """)
    with mpiscope.start(2, output=tmp_path / "run") as scope:
        engines = scope.client[:]
        engines.execute("import os, time\nfrom mpi4py.MPI import COMM_WORLD as comm", block=True)
        engines.execute("mine = comm.rank", block=True)
        pids = engines.apply_sync(os.getpid)
        tuning = scope.tune(work, {name: [1]})
        assert tuning.cvars == {name: 1}
        assert tuning.trials["relaunched"][1:].all()
        assert engines.apply_sync(os.getpid) == pids

        engines.execute("comm = comm.Dup()", block=True)
        tuning = scope.tune(work, {name: [1]})
        assert tuning.trials.height == 1
        assert re.search(rf"Left out {name}.*cannot be copied", repr(tuning))


def test_engines_that_crash_or_hang_are_restarted_and_the_tuning_goes_on(mpi, tmp_path):
    class Knob(mpiscope.Tool):
        def initialize(self):
            self.add_cvar("knob", "slow")

    work = in_notebook("""def work():
        from mpiscope import mpit
        knob = mpit.cvar("knob").read()
        if knob == "crash" and comm.rank == 1:
            os.abort()
        if knob == "hang":
            comm.recv()
        time.sleep(0.01 if knob == "fast" else 0.12)
    """)
    with mpiscope.start(2, output=tmp_path / "run", tools=[Knob()]) as scope:
        engines = scope.client[:]
        engines.execute("import os, time\nfrom mpi4py.MPI import COMM_WORLD as comm", block=True)
        tuning = scope.tune(work, {"knob": ["crash", "hang", "fast"]})
        assert tuning.cvars == {"knob": "fast"}
        failures = dict(tuning.trials.drop_nulls("failure")["settings", "failure"].rows())
        assert failures["knob=crash"] == "The engines ended during it."
        assert failures["knob=hang"].startswith("It had not returned")
        assert repr(tuning).count("their variables are gone") == 2
        assert set(scope.cvars().filter(name="knob", generation=2)["value"]) == {"slow"}


def test_the_library_has_the_cvars_that_the_tuner_expects(mpi):
    rows = {row["name"]: row for row in list_variables(find_mpi()).rows if row["kind"] == "cvar"}
    names = ("allreduce", "bcast", "alltoall", "allgather", "reduce", "barrier", "iallreduce")
    calls = Traffic(0.1, (10_000,))
    chosen = choose(Profile(4, 1, dict.fromkeys(names, calls), calls, rows), None)
    # An algorithm for each, and the eager limit within a node.
    assert len(chosen) == len(names) + 1


def test_a_value_that_is_given_at_launch_is_in_force(mpi):
    name = {
        "Open MPI": "coll_tuned_init_tree_fanout",
        "MPICH": "MPIR_CVAR_BCAST_MIN_PROCS",
        "Intel MPI": "MPIR_CVAR_BCAST_NODE_KARY_SEGSIZE",
    }[mpi.vendor]
    found = find_mpi()
    launched = replace(
        found, environment={**found.environment, **cvar_environment(found, {name: 6})}
    )
    assert [row["value"] for row in list_variables(launched).rows if row["name"] == name] == ["6"]
