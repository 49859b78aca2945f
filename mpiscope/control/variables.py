"""Changing variables, watches and subscriptions: on all ranks that are asked, or on none."""

import numbers
import re
from collections.abc import Callable
from typing import Any

from mpiscope._errors import Error
from mpiscope._wording import ranks_text
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.limits import Ranks, chosen_ranks
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.control.agents import Commander, Outcome, ask, checked_name, refusal_in
from mpiscope.control.cvars import CvarWriter
from mpiscope.mpit._errors import unknown_name
from mpiscope.recording.snapshot import Snapshot

__all__ = ["Outcome", "Ranks", "Steering"]

_REFRESH_S = 5.0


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
        return CvarWriter(self._agents).set(name, value, self._chosen(ranks))

    def watch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        force: bool = False,
        ranks: Ranks = None,
    ) -> Outcome:
        bound, members = self._communicator(comm)
        which = {"name": checked_name("pvar", pvar), "var_class": _class(var_class), "comm": bound}
        args = {**which, "force": bool(force)}
        safe = ask(self._agents, "watch", {**args, "check": True}, self._chosen(ranks) or members)
        risk = f"{pvar} is not known to be safe: it may crash the ranks or reset other counters."
        notes = () if all(safe.values()) else (risk,)
        replies = self._agents.command("watch", args, list(safe))
        if refusal := refusal_in(replies):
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
        args = {"name": checked_name("pvar", pvar), "var_class": _class(var_class), "comm": bound}
        ask(self._agents, "unwatch", args, self._chosen(ranks))
        return Outcome("done")

    def _communicator(self, comm: object) -> tuple[dict[str, Any] | None, list[int] | None]:
        """How the agents find a communicator that is given by its number or name, and its ranks."""
        if comm is None:
            return None, None
        if isinstance(comm, str) and re.fullmatch(r"comm \d+", comm):
            comm = int(comm.split()[1])
        if isinstance(comm, bool) or not isinstance(comm, str | numbers.Integral):
            raise Error(f"comm is a number or a name from communicators(), not {comm!r}.")
        known = activity.latest_generation(latest_communicators(self._snapshot())).to_dicts()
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
        args = {
            "name": checked_name("event", event),
            "safety": str(getattr(safety, "name", safety)),
        }
        warnings = ask(self._agents, "subscribe", {**args, "check": True}, self._chosen(ranks))
        ask(self._agents, "subscribe", args, list(warnings))
        return Outcome("done", tuple(dict.fromkeys(text for text in warnings.values() if text)))

    def unsubscribe(self, event: str, ranks: Ranks = None) -> Outcome:
        ask(
            self._agents, "unsubscribe", {"name": checked_name("event", event)}, self._chosen(ranks)
        )
        return Outcome("done")

    def _chosen(self, ranks: Ranks) -> list[int] | None:
        return None if ranks is None else chosen_ranks(ranks, activity.rank_count(self._snapshot()))


def _class(var_class: object) -> str | None:
    return None if var_class is None else str(var_class).lower()
