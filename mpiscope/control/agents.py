"""Sends commands to the ranks' agents through the hub, and words their refusals."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import msgspec

from mpiscope._errors import Error
from mpiscope._wording import ranks_text
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.protocol import commands
from mpiscope.protocol.client_hub import RunCommand

R = TypeVar("R")


@dataclass(frozen=True)
class Outcome:
    """How a change ended. `warnings` are for the user to read."""

    state: Literal["written", "pending", "done"]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Replies(Generic[R]):
    """By rank: the results of those that carried a command out, and why the others did not."""

    results: dict[int, R]
    errors: dict[int, str]


class Agents:
    """The agents of a job. Where `ranks` is None, a command goes to all that are running."""

    def __init__(self, hub: HubClient) -> None:
        self._hub = hub

    def send(
        self,
        command: commands.Command[R],
        ranks: Iterable[int] | None = None,
        timeout_s: float = 10.0,
    ) -> Replies[R]:
        """Each rank's result or refusal. What the command changed is committed on return."""
        chosen = None if ranks is None else list(ranks)
        request = RunCommand(*commands.encode(command), chosen, timeout_s)
        replies, kind = Replies[R]({}, {}), commands.result_type(command)
        for rank, reply in self._hub.ask(request, timeout_s).replies.items():
            if reply.error is None:
                replies.results[rank] = msgspec.convert(reply.value, kind)
            else:
                replies.errors[rank] = reply.error
        return replies

    def ask(self, command: commands.Command[R], ranks: Iterable[int] | None = None) -> dict[int, R]:
        """Each rank's result. Raises if any refuses, or if none is running."""
        replies = self.send(command, ranks)
        raise_refusals(replies.errors)
        if not replies.results:
            raise Error("No rank is running, so there is nothing to change.")
        return replies.results


def refusals_text(errors: Mapping[int, str | None]) -> str:
    """A sentence for each distinct error, with the ranks that have it. Empty if there is none."""
    by_reason = defaultdict(list)
    for rank, error in sorted(errors.items()):
        if error is not None:
            by_reason[error.rstrip(".")].append(rank)
    return " ".join(
        f"On {ranks_text(ranks)}: {reason}{'' if reason.endswith('?') else '.'}"
        for reason, ranks in by_reason.items()
    )


def raise_refusals(errors: Mapping[int, str | None]) -> None:
    if text := refusals_text(errors):
        raise Error(text)
