"""Turns the `check_` functions of a program in tests/programs into tests."""

import json
import re
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / "programs"


def pytest_generate_tests(metafunc):
    if "check" in metafunc.fixturenames:
        (program,) = metafunc.definition.get_closest_marker("checks_of").args
        names = re.findall(r"^def check_(\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)
        metafunc.parametrize("check", names)


def pytest_configure(config):
    config.addinivalue_line("markers", "checks_of(program): one test for each of its checks")


@pytest.fixture(scope="session")
def judge():
    """`judge(stdout, check)` passes, fails or skips as the ranks did."""

    def judge(stdout, check):
        outcomes = [json.loads(line) for line in re.findall(r"^outcome (.*)", stdout, re.MULTILINE)]
        mine = {outcome: text for name, outcome, text in outcomes if name == f"check_{check}"}
        assert mine, f"no rank reported on {check}:\n{stdout}"
        assert "failed" not in mine, mine["failed"]
        if "passed" not in mine:
            pytest.skip(mine["skipped"])

    return judge
