"""Changing variables, watches and subscriptions: on all ranks that are asked, or on none."""

import contextlib
import numbers
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mpiscope._errors import Error
from mpiscope.analysis import activity, matching
from mpiscope.analysis.wording import ranks_text
from mpiscope.mpit._errors import unknown_name
from mpiscope.recording.reader import Snapshot

# The scopes whose variables the standard wants written consistently across processes.
_TOGETHER = ("group", "group_eq", "all", "all_eq")
# Longer than the commands that run while engines are held, in case this process dies meanwhile.
_HOLD_S = 35.0
_RETRY_S = 0.25
_REFRESH_S = 5.0

Ranks = int | Iterable[int] | None


class Commander(Protocol):
    def command(
        self, name: str, args: dict[str, Any], ranks: Any = None, timeout_s: float = 10
    ) -> Mapping[int, Any]: ...


@dataclass(frozen=True)
class Outcome:
    """`state` is "written", "pending" or "done". `notes` are for the user to read."""

    state: str
    notes: tuple[str, ...] = ()


class Steering:
    def __init__(self, agents: Commander, snapshot: Callable[[], Snapshot]) -> None:
        self._agents, self._snapshot = agents, snapshot

    def refresh(self) -> tuple[str, ...]:
        """Has the agents report now. Says which running ranks did not."""
        replies = self._agents.command("refresh", {}, None, _REFRESH_S)
        silent = {rank for rank, reply in replies.items() if reply.error is not None}
        if silent:
            ranks = activity.current_ranks(self._snapshot())
            silent -= {r["rank"] for r in ranks.to_dicts() if r["state"] in ("finished", "dead")}
        return (f"The last readings of {ranks_text(silent)} may be missing.",) if silent else ()

    def set_cvar(self, name: str, value: object, ranks: Ranks = None) -> Outcome:
        chosen = self._chosen(ranks)
        args = {"name": _name("cvar", name), "value": _plain(name, value)}
        plans = self._ask("check_cvar", args, chosen)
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
        self._ask("defer_cvar", {**write, "value": plan["value"], "reason": obstacle})
        retry = (write, plan["value"], obstacle)
        threading.Thread(target=self._keep_trying, args=retry, daemon=True).start()
        return Outcome("pending", (f"The write to {name} is pending. {obstacle}", *notes))

    def _write(self, name: str, value: str, plans: Mapping[int, Any], held: bool) -> None:
        args = {"name": name, "value": value, "held": held}
        replies = self._agents.command("write_cvar", args, list(plans))
        if not (refusal := _refusal(replies)):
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

    def watch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        force: bool = False,
        ranks: Ranks = None,
    ) -> Outcome:
        bound, members = self._communicator(comm)
        which = {"name": _name("pvar", pvar), "var_class": _class(var_class), "comm": bound}
        args = {**which, "force": bool(force)}
        safe = self._ask("watch", {**args, "check": True}, self._chosen(ranks) or members)
        risk = f"{pvar} is not known to be safe: it may crash the ranks or reset other counters."
        notes = () if all(safe.values()) else (risk,)
        replies = self._agents.command("watch", args, list(safe))
        if refusal := _refusal(replies):
            if began := [rank for rank, reply in replies.items() if reply.error is None]:
                self._agents.command("unwatch", which, began)
            raise Error(" ".join([refusal, *notes]))
        return Outcome("done", notes)

    def unwatch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        ranks: Ranks = None,
    ) -> Outcome:
        bound, _ = self._communicator(comm)
        args = {"name": _name("pvar", pvar), "var_class": _class(var_class), "comm": bound}
        self._ask("unwatch", args, self._chosen(ranks))
        return Outcome("done")

    def _communicator(self, comm: object) -> tuple[dict[str, Any] | None, list[int] | None]:
        """How the agents find a communicator that is given by its number or name, and its ranks."""
        if comm is None:
            return None, None
        if isinstance(comm, str) and re.fullmatch(r"comm \d+", comm):
            comm = int(comm.split()[1])
        if isinstance(comm, bool) or not isinstance(comm, str | numbers.Integral):
            raise Error(f"comm is a number or a name from communicators(), not {comm!r}.")
        known = activity.latest_generation(matching.communicators(self._snapshot())).to_dicts()
        found = [row for row in known if comm in (row["name"], row["comm"])]
        if not found and isinstance(comm, str):
            names = {row["name"] for row in known if row["name"]}
            raise unknown_name("communicator", comm, names, "communicators() lists them.")
        if not found:
            raise Error(f"These ranks have no communicator {comm}. communicators() lists theirs.")
        by_name = isinstance(comm, str) or found[0]["name"] in ("MPI_COMM_WORLD", "MPI_COMM_SELF")
        label = found[0]["name"] if by_name else f"comm {comm}"
        members = {rank for row in found for rank in (*row["members"], *(row["remote"] or ()))}
        ranks = sorted(rank for rank in members if rank is not None and rank >= 0)
        return {"label": label, "keys": [str(row["key"]) for row in found]}, ranks

    def subscribe(self, event: str, safety: object = "thread_safe", ranks: Ranks = None) -> Outcome:
        args = {"name": _name("event", event), "safety": str(getattr(safety, "name", safety))}
        warnings = self._ask("subscribe", {**args, "check": True}, self._chosen(ranks))
        self._ask("subscribe", args, list(warnings))
        return Outcome("done", tuple(dict.fromkeys(text for text in warnings.values() if text)))

    def unsubscribe(self, event: str, ranks: Ranks = None) -> Outcome:
        self._ask("unsubscribe", {"name": _name("event", event)}, self._chosen(ranks))
        return Outcome("done")

    def _chosen(self, ranks: Ranks) -> list[int] | None:
        if ranks is None:
            return None
        given: list[Any] = list(ranks) if isinstance(ranks, Iterable) else [ranks]
        size = activity.rank_count(self._snapshot())
        if not given or not all(
            isinstance(r, numbers.Integral) and 0 <= int(r) < size for r in given
        ):
            raise Error(f"ranks must be one or more of the ranks 0 to {size - 1}, not {ranks!r}.")
        return sorted(set(map(int, given)))

    def _ask(
        self, command: str, args: dict[str, Any], ranks: Sequence[int] | None = None
    ) -> dict[int, Any]:
        replies = self._agents.command(command, args, ranks)
        if refusal := _refusal(replies):
            raise Error(refusal)
        if not replies:
            raise Error("No rank is running, so there is nothing to change.")
        return {rank: reply.value for rank, reply in replies.items()}


def _refusal(replies: Mapping[int, Any]) -> str:
    by_reason = defaultdict(list)
    for rank, reply in sorted(replies.items()):
        if reply.error is not None:
            by_reason[reply.error.rstrip(".")].append(rank)
    return " ".join(
        f"On {ranks_text(ranks)}: {reason}{'' if reason.endswith('?') else '.'}"
        for reason, ranks in by_reason.items()
    )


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


def _name(kind: str, name: object) -> str:
    if not isinstance(name, str) or len(name) > 1000:
        raise Error(f"The {kind} must be given by its name, as in catalog(), not as {name!r:.80}.")
    return name


def _class(var_class: object) -> str | None:
    return None if var_class is None else str(var_class).lower()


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
