"""The changes that a page makes to the ranks, each on a thread of its own."""

import asyncio
from typing import TYPE_CHECKING

from markupsafe import Markup

from mpiscope.control.job import JobControl
from mpiscope.dashboard.page.feed import Feed
from mpiscope.dashboard.view import Change
from mpiscope.dashboard.widgets.markup import join, notice

if TYPE_CHECKING:
    from mpiscope.collect.client.hub_client import HubClient


async def make(hub: "HubClient", feed: Feed, change: Change) -> Markup:
    """Changes the job, and returns what to tell the reader."""
    try:
        snapshot = await feed.run(lambda now: now)
        outcome = await asyncio.to_thread(change, JobControl(hub, lambda: snapshot))
    except Exception as error:
        return notice(str(error), kind="bad")
    if outcome is None:
        return Markup()
    done = notice("Written, and read back.", kind="good") if outcome.state == "written" else None
    return join([done, *map(notice, outcome.warnings)])
