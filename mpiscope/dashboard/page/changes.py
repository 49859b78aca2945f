"""The changes that a page makes to the ranks, each on a thread of its own."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from mpiscope._wording import ranks_text
from mpiscope.control.variables import Outcome, Steering
from mpiscope.dashboard.page.feed import Feed
from mpiscope.dashboard.widgets.markup import join, notice

if TYPE_CHECKING:
    from mpiscope.collect.client.hub_client import HubClient


async def command(
    control: "HubClient", name: str, args: Mapping[str, Any], ranks: Sequence[int] | None
) -> Markup:
    """Send a command to the agents. Gives their refusals, if any."""
    try:
        replies = await asyncio.to_thread(control.command, name, dict(args), ranks)
    except Exception as error:
        return notice(f"The change was not sent: {error}", kind="bad")
    failed: dict[str, list[int]] = {}
    for rank, reply in replies.items():
        if reply.error is not None:
            failed.setdefault(reply.error, []).append(rank)
    return join(
        notice(f"Not done on {ranks_text(where)}: {why}", kind="bad")
        for why, where in failed.items()
    )


async def steer(control: "HubClient", feed: Feed, change: Callable[[Steering], Outcome]) -> Markup:
    """Make a change through MPI_T. Gives what to tell the reader."""
    try:
        snapshot = await feed.run(lambda now: now)
        outcome = await asyncio.to_thread(change, Steering(control, lambda: snapshot))
    except Exception as error:
        return notice(str(error), kind="bad")
    done = notice("Written, and read back.", kind="good") if outcome.state == "written" else None
    return join([done, *map(notice, outcome.notes)])
