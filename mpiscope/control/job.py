"""The one route by which a running job is changed."""

import numbers
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from mpiscope._errors import Error
from mpiscope._wording import ranks_text
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.limits import Ranks, chosen_ranks
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.collect.client.hub_client import HubClient
from mpiscope.control import cvars, trial_start
from mpiscope.control.agents import Agents, Outcome, refusals_text
from mpiscope.control.tools import ToolControl
from mpiscope.mpit._errors import unknown_name
from mpiscope.protocol.commands import Refresh, Subscribe, Unsubscribe, Unwatch, Watch
from mpiscope.protocol.demo import SceneRequest
from mpiscope.recording.snapshot import Snapshot

if TYPE_CHECKING:
    from mpiscope.launch.ipyparallel.engines import Engines

__all__ = ["JobControl", "Outcome", "Ranks"]

_REFRESH_S = 5.0


class JobControl:
    """Changes a job's cvars, watches, subscriptions and `tools`, on all chosen ranks or on none.

    The arguments are those of `Scope`'s methods. `snapshot` gives the job's recording as it is
    now, and `engines` are needed only to add a Python tool.
    """

    def __init__(
        self, hub: HubClient, snapshot: Callable[[], Snapshot], engines: "Engines | None" = None
    ) -> None:
        self._hub, self._agents, self._snapshot = hub, Agents(hub), snapshot
        self.tools = ToolControl(self._agents, self._rank_count, engines)

    def refresh(self) -> tuple[str, ...]:
        """Has the agents report now. Returns a warning if a running rank did not."""
        silent = set(self._agents.send(Refresh(), timeout_s=_REFRESH_S).errors)
        if silent:
            ranks = activity.current_ranks(self._snapshot())
            silent -= {r["rank"] for r in ranks.to_dicts() if r["state"] in ("finished", "dead")}
        return (f"The last readings of {ranks_text(silent)} may be missing.",) if silent else ()

    def set_cvar(
        self, name: str, value: object, ranks: Ranks = None, *, try_at_launch: bool = True
    ) -> Outcome:
        """`try_at_launch` takes a second or two, which a value that will not stay can spare."""
        chosen = self._chosen(ranks)
        return cvars.set_cvar(
            self._agents,
            _checked_name("cvar", name),
            value,
            chosen,
            lambda plan: (
                trial_start.try_value(self._hub, self._snapshot(), name, plan)
                if try_at_launch
                else ()
            ),
        )

    def watch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        force: bool = False,
        ranks: Ranks = None,
    ) -> Outcome:
        label, keys, members = self._find_comm(comm)
        watch = Watch(_checked_name("pvar", pvar), _class_name(var_class), label, keys, bool(force))
        safe = self._agents.ask(replace(watch, check_only=True), self._chosen(ranks) or members)
        risk = f"{pvar} is not known to be safe: it may crash the ranks or reset other counters."
        warnings = () if all(safe.values()) else (risk,)
        replies = self._agents.send(watch, safe)
        if replies.errors:
            if replies.results:
                self._agents.send(Unwatch(watch.name, watch.var_class, label), replies.results)
            raise Error(" ".join([refusals_text(replies.errors), *warnings]))
        return Outcome("done", warnings)

    def unwatch(
        self,
        pvar: str,
        var_class: str | None = None,
        comm: int | str | None = None,
        ranks: Ranks = None,
    ) -> None:
        label, _, _ = self._find_comm(comm)
        unwatch = Unwatch(_checked_name("pvar", pvar), _class_name(var_class), label)
        self._agents.ask(unwatch, self._chosen(ranks))

    def subscribe(self, event: str, safety: object = "thread_safe", ranks: Ranks = None) -> Outcome:
        subscribe = Subscribe(_checked_name("event", event), str(getattr(safety, "name", safety)))
        warnings = self._agents.ask(replace(subscribe, check_only=True), self._chosen(ranks))
        self._agents.ask(subscribe, warnings)
        return Outcome("done", tuple(dict.fromkeys(text for text in warnings.values() if text)))

    def unsubscribe(self, event: str, ranks: Ranks = None) -> None:
        self._agents.ask(Unsubscribe(_checked_name("event", event)), self._chosen(ranks))

    def request_scene(self, scene: str) -> None:
        """Asks `mpiscope demo` to change its scene."""
        self._hub.update_info(SceneRequest(scene).to_info())

    def _find_comm(self, comm: object) -> tuple[str | None, list[str], list[int] | None]:
        """The label, the keys and the members of a communicator, given by its number or name."""
        if comm is None:
            return None, [], None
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
        return label, [str(row["key"]) for row in found], ranks

    def _rank_count(self) -> int:
        return activity.rank_count(self._snapshot())

    def _chosen(self, ranks: Ranks) -> list[int] | None:
        return None if ranks is None else chosen_ranks(ranks, self._rank_count())


def _checked_name(kind: str, name: object) -> str:
    if not isinstance(name, str) or len(name) > 1000:
        raise Error(f"The {kind} must be given by its name, as in catalog(), not as {name!r:.80}.")
    return name


def _class_name(var_class: object) -> str | None:
    return None if var_class is None else str(var_class).lower()
