import re
import warnings
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / "programs" / "checks"


class Faults:
    """A recording's findings, by the comments on their lines of a program."""

    def __init__(self, recording, program):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.all = [each for each in recording.diagnose() if each.severity != "advice"]
        self.gaps = [str(each.message) for each in caught]
        self._file = str(PROGRAMS / program)
        lines = enumerate((PROGRAMS / program).read_text().splitlines(), 1)
        comments = ((re.search(r"\S +(?:# |/\* )([\w :]*\w)", text), n) for n, text in lines)
        self.lines = {comment[1]: number for comment, number in comments if comment}

    def one(self, kind, *comments):
        """The only finding of a kind on the first of these lines, which must name them all."""
        sites = [(self._file, self.lines[comment]) for comment in comments]
        found = [each for each in self.all if each.kind == kind and set(sites[:1]) <= {*each.sites}]
        assert len(found) == 1, self.all
        for file, line in sites:
            assert (file, line) in found[0].sites
        assert found[0].certain == (found[0].severity == "error")
        return found[0]


@pytest.fixture(scope="session")
def faults_of():
    """`faults_of(recording, program)`, for a file in tests/programs/checks."""
    return Faults


@pytest.fixture(scope="session")
def endings(mpi):
    return mpi.compile("checks/endings.c", flags=["-pthread"])
