"""Asking the agents of some ranks, and wording what they refuse."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mpiscope._errors import Error
from mpiscope._wording import ranks_text


class Commander(Protocol):
    def command(
        self, name: str, args: dict[str, Any], ranks: Any = None, timeout_s: float = 10
    ) -> Mapping[int, Any]: ...


@dataclass(frozen=True)
class Outcome:
    """`state` is "written", "pending" or "done". `notes` are for the user to read."""

    state: str
    notes: tuple[str, ...] = ()


def checked_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or len(name) > 1000:
        raise Error(f"The {kind} must be given by its name, as in catalog(), not as {name!r:.80}.")
    return name


def ask(
    agents: Commander, command: str, args: dict[str, Any], ranks: Sequence[int] | None = None
) -> dict[int, Any]:
    """Each rank's answer. Raises if any refuses."""
    replies = agents.command(command, args, ranks)
    if refusal := refusal_in(replies):
        raise Error(refusal)
    if not replies:
        raise Error("No rank is running, so there is nothing to change.")
    return {rank: reply.value for rank, reply in replies.items()}


def refusal_in(replies: Mapping[int, Any]) -> str:
    return problems_text({rank: reply.error for rank, reply in replies.items()})


def problems_text(problems: Mapping[int, str | None]) -> str:
    """A sentence for each problem, with the ranks that have it. Empty if none has one."""
    by_reason = defaultdict(list)
    for rank, problem in sorted(problems.items()):
        if problem is not None:
            by_reason[problem.rstrip(".")].append(rank)
    return " ".join(
        f"On {ranks_text(ranks)}: {reason}{'' if reason.endswith('?') else '.'}"
        for reason, ranks in by_reason.items()
    )
