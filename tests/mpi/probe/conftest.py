"""Recordings that several files share, since starting a job takes longer than these programs."""

import pytest


@pytest.fixture(scope="session")
def calls_on_two(mpi):
    return mpi.record("calls/in_turn.py", 2, ["stream", "windows_and_files"])


@pytest.fixture(scope="session")
def calls_on_three(mpi):
    return mpi.record("calls/in_turn.py", 3, ["point_to_point", "collectives"])
