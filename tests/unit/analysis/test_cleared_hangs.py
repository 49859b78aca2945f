"""A hang is said to have cleared only once its ranks are known to have gone on."""

import pytest

from mpiscope.dashboard.page.banner import hang_banner
from mpiscope.dashboard.page.cleared_notice import ClearedNotice
from mpiscope.launch.hang_reporter import HangReporter

from . import jobs


def deadlocked(**info):
    job = jobs.Job(2, **info)
    for rank in (0, 1):
        job[rank].blocks_in(jobs.recv(1 - rank))
    return job


def went_on():
    job = jobs.Job(2)
    for rank in (0, 1):
        job[rank].did(jobs.recv(1 - rank))
    return job


def lost_contact():
    job = jobs.Job(2)
    job[0].did(jobs.recv(1))
    job[1].has(state="unreachable")
    return job


@pytest.mark.parametrize(("then", "cleared"), [(went_on, True), (lost_contact, False)])
def test_the_page_and_the_terminal_say_that_a_hang_has_cleared(then, cleared):
    said, shown = [], []
    reporter, notice = HangReporter(said.append), ClearedNotice()
    for job, now_s in ((deadlocked(), 5), (then(), 6), (then(), 7), (then(), 60)):
        with job.snapshot(now_s) as snapshot:
            reporter.look_at(snapshot)
            shown.append(notice.update(snapshot).striptags())
    text = "The hang has cleared. Ranks 0 and 1 went on."
    assert said[1:] == [text] * cleared
    assert shown == ["", text * cleared, text * cleared, ""]


def test_the_banner_is_an_alert_only_while_the_ranks_hang():
    with deadlocked().snapshot() as snapshot:
        assert 'role="alert"' in hang_banner(snapshot, True)
    with deadlocked(restarting=True).snapshot() as snapshot:
        assert "eadlock" not in hang_banner(snapshot, True)
    with deadlocked().snapshot(live=False) as snapshot:
        banner = hang_banner(snapshot, True)
    assert banner.striptags().startswith("When the run ended: deadlock.")
    assert not any(text in banner for text in ('role="alert"', "Restart"))
