"""What pytest loads wherever mpiscope is installed. Without the flag it imports nothing more."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from mpiscope.protocol.test_runs import Traffic

_NAME = "mpiscope-rank"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpiscope")
    group.addoption(
        "--mpiscope",
        action="store_true",
        help="Record each test as a region, fail it for MPI errors, and end a run that hangs.",
    )
    group.addoption(
        "--mpiscope-check", action="store_true", help="As --mpiscope, and also check buffers."
    )


# Before any conftest.py, so that none of the suite's messages is missed.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    config, options = early_config, early_config.known_args_namespace
    check = options.mpiscope_check
    if (check or options.mpiscope) and not options.help:
        from mpiscope._errors import Error
        from mpiscope.pytest_plugin.rank import WatchedRank

        try:
            config.pluginmanager.register(WatchedRank(config, check), _NAME)
        except Error as error:
            raise pytest.UsageError(f"mpiscope: {error}") from None


@pytest.fixture
def mpi_traffic(request: pytest.FixtureRequest) -> "Callable[[], Traffic]":
    """Call it for what this rank has done in MPI since the test's own code began."""
    if (rank := request.config.pluginmanager.get_plugin(_NAME)) is None:
        pytest.skip("mpi_traffic needs pytest --mpiscope")
    traffic: Callable[[], Traffic] = rank.traffic
    return traffic
