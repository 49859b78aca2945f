"""The tuner's call paths. What takes many launches or a restart is in tests/tuning."""

import json
import subprocess
import sys

import pytest

import mpiscope
from mpiscope.cli.main import app

pytestmark = pytest.mark.any_mpi


def test_a_function_is_tuned_live_and_the_engines_are_left_as_they_were(mpi, tmp_path, capsys):
    class Pause(mpiscope.Tool):
        def initialize(self):
            self.ms = self.add_cvar("pause_ms", 120)

        def MPI_Barrier(self, call):
            __import__("time").sleep(self.ms.value / 1000)
            return call.proceed()

    # As a notebook would define it. `comm` and `calls` exist only in the engines.
    notebook = vars(sys.modules["__main__"])
    source = """def work():
        calls.append(1)
        comm.Barrier()
        assert mpit.cvar("pause_ms").read() != 0, "too short"
    """
    exec(source, notebook, defined := {})
    with mpiscope.start(2, output=tmp_path / "run", tools=[Pause()]) as scope:
        engines = scope.client[:]
        engines.execute("from mpi4py.MPI import COMM_WORLD as comm; calls = []", block=True)
        engines.execute("from mpiscope import mpit", block=True)
        scope.set_cvar("pause_ms", 121, ranks=1)
        tuning = scope.tune(defined["work"], {"pause_ms": [0, 10, "long"]})

        assert tuning.cvars == {"pause_ms": 10}
        assert 1 < tuning.interval[0] <= tuning.speedup <= tuning.interval[1]
        assert repr(tuning).endswith("For a job script:\nexport MPISCOPE_CVAR_pause_ms=10")
        failures = dict(tuning.trials.drop_nulls("failure")["settings", "failure"].rows())
        assert failures.keys() == {"pause_ms=0", "pause_ms=long"}
        assert failures["pause_ms=0"] == "It raised AssertionError: too short."
        assert not tuning.trials["relaunched"].any()
        assert "Measured afresh" in tuning._repr_html_()
        assert capsys.readouterr().err.startswith("mpiscope: Tuning will run work() many times")

        values = scope.cvars().filter(name="pause_ms").sort("rank")["value"]
        assert values.to_list() == ["120", "121"]
        assert min(map(len, engines["calls"])) >= tuning.trials.height - 1
        with pytest.raises(mpiscope.Error, match=r"starting settings.*ZeroDivisionError"):
            scope.tune(lambda: 1 / 0)
        with pytest.raises(mpiscope.Error, match="Did you mean pause_ms"):
            scope.tune(defined["work"], {"pause": [1]})


def test_a_compiled_program_that_crashes_is_a_failed_trial(mpi, tmp_path, capsys):
    name = (
        "coll_tuned_init_tree_fanout" if mpi.vendor == "Open MPI" else "MPIR_CVAR_BCAST_MIN_PROCS"
    )
    variable = f"OMPI_MCA_{name}" if mpi.vendor == "Open MPI" else name
    options = ["-n", "2", "--json", "--try", f"{name}=2", "-o", tmp_path / "run"]
    command = [sys.executable, "-m", "mpiscope", "tune", *options, mpi.compile("tuned.c"), variable]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "many times" in done.stderr.splitlines()[0]
    result = json.loads(done.stdout)
    assert (result["cvars"], result["speedup"], result["exports"]) == ({}, 1, "")
    first, unchanged, crashed = result["trials"]
    assert min(first["time_ns"], unchanged["time_ns"]) >= 0.4e9
    assert (crashed["settings"], crashed["time_ns"]) == (f"{name}=2", None)
    assert crashed["failure"].startswith("It ended ")

    app(["report", str(tmp_path / "run")], standalone_mode=False)
    assert result["verdict"] in capsys.readouterr().out
