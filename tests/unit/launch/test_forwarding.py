"""What srun is told to pass on. tests/mpi/nodes has Open MPI 4, and tests/slurm a real srun."""

from pathlib import Path

import pytest

from mpiscope.launch.mpi.forwarding import forwarding
from mpiscope.launch.mpi.launcher import Launcher
from mpiscope.launch.mpi.library import Mpi

MPICH = Mpi(Path("/lib/libmpi.so.12"), "mpich", "MPICH", (5, 0), {})
EXPORTS = [("NONE", "A,B"), ("MINE=1", "A,B,MINE=1"), ("ALL", "ALL"), ("ALL,MINE=1", "ALL,MINE=1")]


def srun(*options):
    return forwarding(Launcher(MPICH, ("/bin/srun", *options), {}, 2), ["A", "B"])


@pytest.mark.parametrize(("given", "extended"), EXPORTS)
def test_our_variables_are_added_to_what_sbatch_exports(given, extended, monkeypatch):
    monkeypatch.setenv("SLURM_EXPORT_ENV", given)
    assert srun().environment == {"SLURM_EXPORT_ENV": extended}


@pytest.mark.parametrize(("given", "extended"), EXPORTS)
def test_and_to_what_srun_does(given, extended, monkeypatch):
    monkeypatch.delenv("SLURM_EXPORT_ENV", raising=False)
    assert srun(f"--export={given}", "-l").command[1:] == (f"--export={extended}", "-l")
    assert srun("--export", given).command[1:] == ("--export", extended)
    assert srun().environment == {}
