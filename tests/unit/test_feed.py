"""Pages share rounds of refreshes, and what is computed in them."""

import asyncio

import pytest

from mpiscope.dashboard.page import shared_reader as feed
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer


def test_thirty_pages_wait_for_a_commit_and_share_one_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "_COMMIT_TIMEOUT_S", 3600)
    writer, computed = Writer(tmp_path, {}, 2**30), []

    def compute(snapshot):
        computed.append(snapshot.now_ns)
        return object()

    async def page(shared):
        await shared.next_round()
        return await shared.run(lambda snapshot: shared.cached(compute, snapshot))

    async def follow(shared):
        await page(shared)
        pages = asyncio.gather(*(page(shared) for _ in range(30)))
        await asyncio.sleep(0.1)
        assert not pages.done()
        writer.close(7)
        return await asyncio.wait_for(pages, 60)

    assert len(set(asyncio.run(follow(feed.SharedReader(Reader(tmp_path)))))) == 1
    assert computed == [0, 7]


@pytest.mark.parametrize(("cost_s", "round_s"), [(0.01, 0.1), (0.2, 1), (0.5, 2), (30, 4)])
def test_costly_rounds_come_less_often(cost_s, round_s):
    assert feed.round_s(cost_s) == pytest.approx(round_s)
