"""Writing a cvar on all ranks that are asked or on none, and at a moment when that is safe."""

import contextlib
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mpiscope._errors import Error
from mpiscope._wording import ranks_text
from mpiscope.control.agents import Commander, Outcome, ask, checked_name, refusal_in

# The scopes whose variables the standard wants written consistently across processes.
_TOGETHER = ("group", "group_eq", "all", "all_eq")
# Longer than the commands that run while engines are held, in case this process dies meanwhile.
_HOLD_S = 35.0
_RETRY_S = 0.25


class CvarWriter:
    def __init__(self, agents: Commander) -> None:
        self._agents = agents

    def set(self, name: str, value: object, chosen: list[int] | None) -> Outcome:
        args = {"name": checked_name("cvar", name), "value": _plain(name, value)}
        plans = ask(self._agents, "check_cvar", args, chosen)
        plan = next(iter(plans.values()))
        caveats = tuple(dict.fromkeys(p["caveat"] for p in plans.values() if p["caveat"]))
        notes = tuple(f"{name}: {caveat}" for caveat in caveats)
        if plan["scope"] not in _TOGETHER:
            self._write(name, plan["value"], plans, held=False)
            return Outcome("written", notes)
        if len(plans) < plan["ranks"]:
            raise Error(
                f"{name} must be equal on all ranks (its scope is {plan['scope']}), so it cannot "
                f"be written on {ranks_text(plans)} alone. Leave ranks out."
            )
        if not all(each["engine"] for each in plans.values()):
            raise Error(
                f"{name} must be equal on all ranks, and a running script has no point at which "
                f"that is safe. Set it at launch: --cvar {name}={plan['value']}."
            )
        write = {"name": name, "ticket": secrets.token_hex(8)}
        if (obstacle := self._write_together(write, plan["value"], deferred=False)) is None:
            return Outcome("written", notes)
        ask(self._agents, "defer_cvar", {**write, "value": plan["value"], "reason": obstacle})
        retry = (write, plan["value"], obstacle)
        threading.Thread(target=self._keep_trying, args=retry, daemon=True).start()
        return Outcome("pending", (f"The write to {name} is pending. {obstacle}", *notes))

    def _write(self, name: str, value: str, plans: Mapping[int, Any], held: bool) -> None:
        args = {"name": name, "value": value, "held": held}
        replies = self._agents.command("write_cvar", args, list(plans))
        if not (refusal := refusal_in(replies)):
            return
        before = defaultdict(list)
        for rank, reply in replies.items():
            if reply.error is None:
                before[reply.value].append(rank)
        stuck = []
        for previous, ranks in before.items():
            undo = {"name": name, "value": previous, "undo": True}
            undone = self._agents.command("write_cvar", undo, ranks)
            stuck += [rank for rank, reply in undone.items() if reply.error is not None]
        if stuck:
            raise Error(f"{refusal} The old value could not be put back on {ranks_text(stuck)}.")
        raise Error(refusal)

    def _write_together(self, write: dict[str, str], value: str, deferred: bool) -> str | None:
        """Writes while every engine is kept between cells, or else says what is in the way."""
        hold = {"ticket": write["ticket"]}
        try:
            stands = self._agents.command("hold", {**hold, "seconds": _HOLD_S})
            if obstacle := _obstacle(stands):
                return obstacle
            if not deferred or self._is_pending(write):
                self._write(write["name"], value, stands, held=True)
            return None
        finally:
            self._agents.command("hold", {**hold, "seconds": 0})

    def _is_pending(self, write: dict[str, str]) -> bool:
        """False once a later write, a restart or the end of the run has made it void."""
        return any(reply.value for reply in self._agents.command("is_cvar_pending", write).values())

    def _keep_trying(self, write: dict[str, str], value: str, obstacle: str) -> None:
        # The collector may be closed at any time, and then there is nobody left to tell.
        with contextlib.suppress(Exception):
            while self._is_pending(write):
                time.sleep(_RETRY_S)
                try:
                    latest = self._write_together(write, value, deferred=True)
                except Error as error:
                    self._agents.command("fail_cvar", {**write, "reason": str(error)})
                    return
                if latest not in (None, obstacle):
                    obstacle = str(latest)
                    self._agents.command("explain_cvar", {**write, "reason": obstacle})


def _obstacle(stands: Mapping[int, Any]) -> str | None:
    """Why a write now could leave two ranks in one collective with different settings."""
    if silent := [rank for rank, reply in stands.items() if reply.error is not None]:
        return f"There is no answer from {ranks_text(silent)}."
    if busy := [rank for rank, reply in stands.items() if reply.value is None]:
        return f"It waits for the end of the cell on {ranks_text(busy)}."
    if started := [rank for rank, reply in stands.items() if reply.value["open_collectives"]]:
        return f"It waits for a collective to complete on {ranks_text(started)}."
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    expected = {}
    for rank, reply in stands.items():
        for key, (collectives, members, sure) in reply.value["comms"].items():
            counts[key][rank] = collectives
            # One that was there before an attach is known only to the ranks that have used it.
            if sure or collectives:
                expected[key] = members
    for key, by_rank in counts.items():
        if len(by_rank) < expected.get(key, 0):
            return (
                f"It waits for a communicator of {ranks_text(by_rank)} that its other members have "
                "not made, have not used as far, or have freed."
            )
        if behind := [rank for rank, count in by_rank.items() if count < max(by_rank.values())]:
            return f"It waits for {ranks_text(behind)} to make a collective that others have made."
    return None


def _plain(name: str, value: object) -> object:
    """A value that can travel. Text stands in for numbers that the wire cannot hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        return str(value)
    if isinstance(value, str) and len(value) > 100_000:
        raise Error(f"The value for {name} has {len(value):,} characters, which no cvar holds.")
    if isinstance(value, bool | int | float | str):
        return value
    raise Error(f"The value for {name} must be a number, a truth value or text, not {value!r}.")
