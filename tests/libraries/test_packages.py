"""Packages that call MPI themselves, in the environment that PACKAGES_PYTHON belongs to.

mpiscope is not installed there, and its MPI is not the one that this environment's mpi4py loads.
"""

import os
from pathlib import Path

import polars as pl
import pytest

PROGRAMS = Path(__file__).parents[1] / "programs"


@pytest.fixture
def record(mpi, missing):
    """Gives the output, which is as it is unwatched, and a recording with the user's lines only."""
    python = os.environ.get("PACKAGES_PYTHON") or missing("run `make test-packages`")

    def record(program):
        plain, run = (
            mpi.run([python, PROGRAMS / program]),
            mpi.watch([python, PROGRAMS / program], check=True),
        )
        assert (run.status, run.stdout, run.stderr) == (0, plain.stdout, plain.stderr)
        # What is called while the interpreter exits has no line.
        assert set(run.recording.profile()["file"]) - {None} == {str(PROGRAMS / program)}
        assert run.recording.ranks()["state"].to_list() == ["finished"] * 2
        assert [each for each in run.recording.diagnose() if each.severity != "advice"] == []
        return run.stdout, run.recording

    return record


def on_line(recording, code):
    return recording.profile().filter(pl.col("code").str.starts_with(code))


def test_petsc(record):
    output, recording = record("solver_petsc.py")
    iterations = int(output.split()[0])
    assert iterations > 10
    solve = on_line(recording, "solver.solve(")
    assert solve.filter(function="MPI_Allreduce", rank=0)["calls"].item() >= 2 * iterations
    assert on_line(recording, "length =").filter(function="MPI_Allreduce").height == 2
    # Each product with the matrix sends one number to the neighbour.
    assert solve.filter(rank=0, family="completion")["received_bytes"].sum() >= 8 * iterations
    assert recording.messages()["received_ns"].null_count() == 0


def test_h5py(record):
    output, recording = record("writer_h5py.py")
    assert output == "3000.0\n"
    writes = on_line(recording, "rows[world.rank] =").filter(function="MPI_File_write_at_all")
    assert writes["sent_bytes"].to_list() == [8000, 8000]
    assert on_line(recording, "total =").filter(family="io")["received_bytes"].sum() >= 32000
    assert on_line(recording, "with h5py.File(").filter(function="MPI_File_open").height == 4
