"""Writes a cvar on all chosen ranks or on none, and at a moment when that is safe."""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from mpiscope._errors import Error
from mpiscope._log import survive
from mpiscope._wording import ranks_text
from mpiscope.control.agents import Agents, Outcome, Replies, refusals_text
from mpiscope.protocol.commands import (
    CheckCvar,
    CvarPlan,
    DeferWrite,
    HoldEngine,
    IsWritePending,
    Progress,
    UpdatePendingWrite,
    WriteCvar,
)

# The scopes whose variables the standard wants written consistently across processes.
_COLLECTIVE_SCOPES = ("group", "group_eq", "all", "all_eq")
# A hold expires, in case this process dies. It outlasts the commands that are sent during it.
_HOLD_S = 35.0
_RETRY_S = 0.25


def set_cvar(
    agents: Agents,
    name: str,
    value: object,
    ranks: list[int] | None,
    try_at_launch: Callable[[CvarPlan], tuple[str, ...]],
) -> Outcome:
    """`try_at_launch` gives warnings. It comes before the write, which exports see at once."""
    plans = agents.ask(CheckCvar(name, _sendable(name, value)), ranks)
    plan = next(iter(plans.values()))
    is_collective = plan.scope in _COLLECTIVE_SCOPES
    if is_collective and len(plans) < plan.job_size:
        raise Error(
            f"{name} must be equal on all ranks (its scope is {plan.scope}), so it cannot "
            f"be written on {ranks_text(plans)} alone. Leave ranks out."
        )
    if is_collective and not all(each.is_engine for each in plans.values()):
        raise Error(
            f"{name} must be equal on all ranks, and a running script has no point at which "
            f"that is safe. Set it at launch: --cvar {name}={plan.value}."
        )
    caveats = tuple(dict.fromkeys(f"{name}: {p.caveat}" for p in plans.values() if p.caveat))
    if plan.variable is not None:
        # A caveat may advise the restart that would leave the value out.
        caveats = try_at_launch(plan) or caveats
    if not is_collective:
        _write_or_undo(agents, WriteCvar(name, plan.value), plans)
        return Outcome("written", caveats)
    write = _CollectiveWrite(agents, name, plan.value)
    if (obstacle := write.attempt(deferred=False)) is None:
        return Outcome("written", caveats)
    write.defer(obstacle)
    return Outcome("pending", (f"The write to {name} is pending. {obstacle}", *caveats))


def _write_or_undo(agents: Agents, write: WriteCvar, ranks: Iterable[int]) -> None:
    """If any rank refuses, puts the old values back on the others, and raises."""
    replies = agents.send(write, ranks)
    if not replies.errors:
        return
    by_old_value = defaultdict(list)
    for rank, old_value in replies.results.items():
        by_old_value[old_value].append(rank)
    stuck: list[int] = []
    for old_value, written in by_old_value.items():
        stuck += agents.send(WriteCvar(write.name, old_value, undo=True), written).errors
    not_undone = f" The old value could not be put back on {ranks_text(stuck)}." if stuck else ""
    raise Error(refusals_text(replies.errors) + not_undone)


class _CollectiveWrite:
    """A write that all engines make together, while they are held between cells."""

    def __init__(self, agents: Agents, name: str, value: str) -> None:
        self._agents, self._name, self._value = agents, name, value
        self._id = secrets.token_hex(8)

    def attempt(self, deferred: bool) -> str | None:
        """Writes if that is safe now, and else says what is in the way."""
        try:
            held = self._agents.send(HoldEngine(self._id, _HOLD_S))
            if obstacle := _obstacle(held):
                return obstacle
            if not deferred or self._is_pending():
                write = WriteCvar(self._name, self._value, only_if_held=True)
                _write_or_undo(self._agents, write, held.results)
            return None
        finally:
            self._agents.send(HoldEngine(self._id, seconds=0))

    def defer(self, obstacle: str) -> None:
        """Records the write as pending, and keeps attempting it on another thread."""
        self._agents.ask(DeferWrite(self._name, self._id, self._value, obstacle))
        threading.Thread(target=self._retry, args=(obstacle,), daemon=True).start()

    def _is_pending(self) -> bool:
        """False once it is made, or a later write, a restart or the run's end has cancelled it."""
        return any(self._agents.send(IsWritePending(self._name, self._id)).results.values())

    def _retry(self, obstacle: str) -> None:
        # The hub may be closed at any time, and then there is nobody left to tell.
        with survive(f"retrying the write to {self._name}", Exception):
            while self._is_pending():
                time.sleep(_RETRY_S)
                try:
                    latest = self.attempt(deferred=True)
                except Error as error:
                    failure = UpdatePendingWrite(self._name, self._id, str(error), failed=True)
                    self._agents.send(failure)
                    return
                if latest is not None and latest != obstacle:
                    obstacle = latest
                    self._agents.send(UpdatePendingWrite(self._name, self._id, obstacle))


def _obstacle(held: Replies[Progress | None]) -> str | None:
    """Why a write now could leave two ranks in one collective with different settings."""
    if held.errors:
        return f"There is no answer from {ranks_text(held.errors)}."
    idle = {rank: progress for rank, progress in held.results.items() if progress is not None}
    if busy := held.results.keys() - idle.keys():
        return f"It waits for the end of the cell on {ranks_text(busy)}."
    if started := [rank for rank, progress in idle.items() if progress.open_collectives]:
        return f"It waits for a collective to complete on {ranks_text(started)}."
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    members = {}
    for rank, progress in idle.items():
        for key, comm in progress.comms.items():
            counts[key][rank] = comm.collectives
            # One that was there before an attach is known only to the ranks that have used it.
            if comm.key_is_sure or comm.collectives:
                members[key] = comm.members
    for key, by_rank in counts.items():
        if len(by_rank) < members.get(key, 0):
            return (
                f"It waits for a communicator of {ranks_text(by_rank)} that its other members have "
                "not made, have not used as far, or have freed."
            )
        if behind := [rank for rank, count in by_rank.items() if count < max(by_rank.values())]:
            return f"It waits for {ranks_text(behind)} to make a collective that others have made."
    return None


def _sendable(name: str, value: object) -> object:
    """The value as plain data. A number that a message cannot hold becomes text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_sendable(name, item) for item in value]
    if isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        return str(value)
    if isinstance(value, str) and len(value) > 100_000:
        raise Error(f"The value for {name} has {len(value):,} characters, which no cvar holds.")
    if isinstance(value, bool | int | float | str):
        return value
    raise Error(f"The value for {name} must be a number, a truth value or text, not {value!r}.")
