"""Test tools, and tests made of the `check_` functions of a program in tests/programs."""

import functools
import html
import json
import re
from pathlib import Path

import pytest

import mpiscope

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


@pytest.fixture(scope="session")
def build_tool(mpi):
    flags = ["-I", mpiscope.get_include(), "-Wall", "-Werror"]
    return functools.cache(lambda source: str(mpi.compile(source, shared=True, flags=flags)))


@pytest.fixture(scope="session")
def view_text():
    """`view_text(recording, name)`: the words that a view shows."""

    def view_text(recording, name):
        page = html.unescape(recording.view(name)._repr_html_())
        cards = re.findall(r"<section.*?</section>", page, re.DOTALL)
        words = html.unescape(re.sub(r"<[^>]*>", " ", "".join(cards))).split()
        # Less the buttons that save a figure.
        return " ".join(words).replace(" SVG PNG", "")

    return view_text
