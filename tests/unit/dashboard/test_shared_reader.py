"""Pages share rounds of refreshes, and what is computed in them."""

import asyncio
import os

import pytest

from mpiscope.dashboard.page import shared_reader
from mpiscope.dashboard.page.shared_reader import SharedReader
from mpiscope.recording import directory
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer


def test_thirty_pages_wait_for_a_commit_and_share_one_result(tmp_path, monkeypatch):
    writer, computed, polls = Writer(tmp_path, {}, 2**30), [], []

    def commit_at_the_third_poll(waited_s):
        polls.append(waited_s)
        if len(polls) == 3:
            writer.close(7)
        return 0

    def compute(snapshot):
        computed.append(snapshot.now_ns)
        return object()

    async def refresh(shared):
        await shared.next_round()
        return await shared.run(lambda _: shared.cached(compute))

    async def follow(shared):
        await refresh(shared)
        return await asyncio.gather(*(refresh(shared) for _ in range(30)))

    monkeypatch.setattr(shared_reader, "poll_delay_s", commit_at_the_third_poll)
    assert len(set(asyncio.run(follow(SharedReader(Reader(tmp_path)))))) == 1
    assert (computed, len(polls)) == ([0, 7], 3)


def test_a_page_that_waits_for_a_commit_shows_to_the_writer(tmp_path):
    writer = Writer(tmp_path, {}, 2**30)
    os.utime(tmp_path / directory.LOCK, ns=(0, 0))
    shared = SharedReader(Reader(tmp_path))
    assert directory.viewer_stamp(tmp_path) == 0
    asyncio.run(shared.next_round())
    assert directory.viewer_stamp(tmp_path) > 0
    writer.close(1)


def test_the_last_refresh_waits_for_the_recordings_end(tmp_path):
    writer = Writer(tmp_path, {}, 2**30)
    shared = SharedReader(Reader(tmp_path))

    async def last_refresh():
        waiting = asyncio.create_task(shared.await_end(60))
        assert await shared.run(lambda now: now.live)
        assert not waiting.done()
        writer.close(7)
        await waiting
        return await shared.run(lambda now: (now.live, now.now_ns))

    assert asyncio.run(last_refresh()) == (False, 7)


def test_only_equal_requests_share_a_result(empty):
    shared, computed = SharedReader(Reader(empty)), []

    def compute(snapshot, argument):
        computed.append(argument)
        return object()

    def request(argument):
        return asyncio.run(shared.run(lambda _: shared.cached(compute, argument)))

    first, second, other = map(request, "aab")
    assert first is second is not other
    assert computed == ["a", "b"]


@pytest.mark.parametrize(("cost_s", "round_s"), [(0.01, 0.1), (0.2, 1), (0.5, 2), (30, 4)])
def test_costly_rounds_come_less_often(cost_s, round_s):
    assert shared_reader.round_s(cost_s) == pytest.approx(round_s)


def test_polling_slows_down_and_then_a_round_begins_without_a_commit():
    soon, later, never = map(shared_reader.poll_delay_s, (0.1, 1, 3))
    assert 0 < soon < later
    assert never is None
