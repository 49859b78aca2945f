"""Faults that are found where buffers may be read."""

import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def wrong(mpi, faults_of):
    return faults_of(mpi.watch("checks/buffers.py", check=True).recording, "buffers.py")


def test_a_buffer_that_changed(wrong):
    assert wrong.one("buffer_modified", "modified: sent", "modified: completed").ranks == (0, 1)
    assert "This happened 4 times." in wrong.one("buffer_modified", "persistent").message


def test_buffers_that_share_bytes(wrong):
    found = wrong.one("buffer_overlap", "overlap: second", "overlap: first")
    assert "shares 8 bytes" in found.message
    assert "share 16 bytes" in wrong.one("buffer_overlap", "aliased").message


def test_buffers_that_were_freed(wrong):
    assert "on that same line" in wrong.one("buffer_freed", "dropped array").message
    assert "of isend" in wrong.one("buffer_freed", "dropped pickle").message
    assert wrong.one("buffer_freed", "released: sent", "released: freed").certain


def test_arrays_in_different_orders(wrong):
    found = wrong.one("layout_mismatch", "order")
    assert "Rank 0 sent a 2 \u00d7 3 array in C order" in found.message
    assert "rank 1 received it into a 2 \u00d7 3 array in Fortran order" in found.message


def test_misuse(wrong):
    assert "take 32 bytes, but a buffer of at most 24" in wrong.one("mpi_error", "short").message
    found = wrong.one("mpi_error", "uncommitted: used", "uncommitted: made")
    assert "never committed" in found.message
    assert "outside any epoch" in wrong.one("mpi_error", "no epoch").message


def test_an_access_beyond_the_targets_window(wrong):
    found = wrong.one("mpi_error", "bounds: made", "bounds: reached")
    assert found.culprits == (1,)
    assert "up to byte 40 of rank 0's part" in found.message
    assert "has 32 bytes" in found.message


def test_memory_that_cannot_be_read_is_counted(wrong):
    [gap] = wrong.gaps
    assert f"2 calls, such as Ibcast (buffers.py, line {wrong.lines['unreadable']})," in gap


def test_a_correct_program_has_no_finding(mpi, faults_of):
    found = faults_of(mpi.record("checks/right.py", 3, check=True), "right.py")
    assert (found.all, found.gaps) == ([], [])


def test_in_a_compiled_program(mpi, faults_of, endings):
    found = faults_of(mpi.record(endings, args=["misuse"], check=True), "endings.c")
    assert "take 16 bytes, but a buffer of at most 12" in found.one("mpi_error", "short").message
    assert found.one("buffer_freed", "freed: sent", "freed: released").ranks == (1,)
    assert "a local variable" in found.one("buffer_freed", "out of scope").message
    assert "MPI_THREAD_SINGLE" in found.one("mpi_error", "thread").message
    assert found.one("mpi_error", "beyond its frame").severity == "warning"
    assert len(found.all) == 5


PROGRAM = """
import sys
import numpy as np
from mpi4py import MPI
MPI.COMM_WORLD.Bcast(np.zeros(1, sys.argv[1][MPI.COMM_WORLD.rank]))
MPI.Finalize()
sys.exit(int(sys.argv[2]))
"""


@pytest.mark.any_mpi
@pytest.mark.parametrize(
    ("options", "types", "own_status", "status"),
    [
        ([], "if", 0, 0),
        (["--check"], "if", 0, 87),
        (["--check"], "if", 5, 5),
        (["--check"], "iI", 0, 0),
    ],
)
def test_the_terminal_and_the_exit_status(mpi, tmp_path, options, types, own_status, status):
    command = [sys.executable, "-m", "mpiscope", "run", "-n", "2", "--no-dashboard", *options, "--"]
    command += mpi.command(mpi.script(PROGRAM), [types, own_status])
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == status, done.stderr
    assert done.stderr.count("mpiscope: Type mismatch. Rank 0 sent int32 with Bcast") == 1
