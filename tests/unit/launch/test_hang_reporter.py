"""Which hangs are reported, and which may end a job."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mpiscope.analysis.finding import Finding, Site
from mpiscope.launch.hang_reporter import HangReporter
from mpiscope.recording.writer import Writer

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


def test_hangs_are_reported_though_the_hub_starts_late(reporter, said, tmp_path, monkeypatch):
    hang = SimpleNamespace(
        generation=0, finding=DEADLOCK, evidence=SimpleNamespace(over=False, ranks={})
    )
    monkeypatch.setattr("mpiscope.analysis.hangs.causes.find_hangs", lambda _: [hang])
    waits_s, writers = [], []

    class Time(threading.Event):
        """Passes at once. The hub starts after 10 s, and the job ends after 20 s."""

        def wait(self, seconds):
            waits_s.append(seconds)
            if sum(waits_s) > 10 and not writers:
                writers.append(Writer(tmp_path, {}, 2**20))
            return sum(waits_s) > 20

    reporter._stopping = Time()
    reporter.start(tmp_path)
    reporter._thread.join()
    assert said == ["Deadlock. Both \ufffdwait.\nRestart.", "certain"]
