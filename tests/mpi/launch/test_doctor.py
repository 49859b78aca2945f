"""`mpiscope doctor`, on a sound MPI and with launchers that are not."""

import re

import pytest


def test_names_the_mpi_and_checks_two_ranks(mpi, cli, tmp_path):
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    lines = {line[9:20].strip(): line[20:] for line in done.stdout.splitlines()}
    assert mpi.vendor in lines["MPI"]
    assert str(mpi.library) in lines["MPI"]
    assert (lines["ABI"], lines["Launcher"]) == (mpi.abi, str(mpi.mpiexec))
    assert re.match(r"[1-9][\d,]+ from the library, [1-9]\d* from mpiscope", lines["cvars"])
    assert {"pvars", "events", "Sessions"} < lines.keys()
    assert "both were recorded" in lines["Two ranks"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.any_mpi
def test_a_broken_launcher_is_told_from_a_fault_of_ours(cli):
    done = cli("doctor", "--launcher", "sh -c 'echo no allocation; exit 3'")
    assert done.returncode == 1
    for words in ("fail even unwatched", "status 3", " no allocation\n", "--launcher"):
        assert words in done.stdout
