"""Which hangs are reported, and which may end a job."""

from dataclasses import replace

import pytest

from mpiscope.analysis.finding import Finding, Site
from mpiscope.launch.hang_reporter import HangReporter

STRAGGLER = Finding("straggler", False, (0,), (1,), (Site("a.py", 3),), 10, "Rank 1 is slow.")
DEADLOCK = Finding("deadlock", True, (0, 1), (0, 1), (Site("a.py", 5),), 20, "Both \x1bwait.")


@pytest.fixture
def said():
    return []


@pytest.fixture
def reporter(said):
    return HangReporter(said.append, "Restart.", on_certain=lambda: said.append("certain"))


def test_a_straggler_is_reported_once_for_each_line_and_ends_nothing(reporter, said):
    for time_ns in (10, 10, 50):
        reporter.report([(0, replace(STRAGGLER, time_ns=time_ns))])
    assert said == ["Straggler. Rank 1 is slow."]
    reporter.report([(0, replace(STRAGGLER, sites=(Site("a.py", 4),)))])
    assert said == ["Straggler. Rank 1 is slow."] * 2


def test_a_certain_hang_is_reported_with_advice_before_it_is_acted_on(reporter, said):
    reporter.report([(0, DEADLOCK)])
    assert said == ["Deadlock. Both \ufffdwait.\nRestart.", "certain"]


def test_a_hang_is_reported_again_only_if_it_is_another_or_has_become_certain(reporter, said):
    suspected = replace(DEADLOCK, certain=False)
    for hang in [(0, suspected), (0, suspected), (0, DEADLOCK), (1, suspected)]:
        reporter.report([hang])
    titles = [text.partition(".")[0] for text in said]
    assert titles == ["Suspected deadlock", "Deadlock", "certain", "Suspected deadlock"]
