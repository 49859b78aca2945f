"""The buttons that start and stop the watch of a pvar, and the menu of its communicator."""

from collections.abc import Callable

import polars as pl
from markupsafe import Markup

from mpiscope._wording import ranks_text
from mpiscope.analysis.mpit.readings import PVAR, Pvar
from mpiscope.analysis.query.names import latest_communicators
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.widgets import inputs
from mpiscope.dashboard.widgets.markup import join, tag
from mpiscope.mpit import _vendors
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot

_MOST_COMMS = 200
_BOUND = ("comm", "win")
# How the recording names the object of a pvar that is bound to a communicator's window.
_WINDOW = "window on "


def communicator_options(snapshot: Snapshot, pvar: Row) -> dict[str, str]:
    """A label for each communicator that `pvar` can be watched on, and what `watch` calls it."""
    if pvar["binding"] not in _BOUND or not snapshot.live:
        return {}
    comms = latest_communicators(snapshot).filter(
        ~pl.col("freed").fill_null(False), generation=newest_generation(snapshot)
    )
    options: dict[str, str] = {}
    for comm in comms.sort("comm").iter_rows(named=True):
        name = comm["name"] or f"comm {comm['comm']}"
        details = [comm["made_by"], ranks_text(r for r in comm["members"] if r is not None)]
        options[comm["name"] or f"{name} ({', '.join(filter(None, details))})"] = name
        if len(options) == _MOST_COMMS:
            break
    return options


class WatchControls:
    """Calls `on_watch` with the pvar whose watch the user starts."""

    def __init__(self, page: PageActions, on_watch: Callable[[Pvar], None]) -> None:
        self._page, self._on_watch = page, on_watch
        self.menu = inputs.Menu("Add a watch on", {}, page.refresh, width=200)
        self.menu.layout.visible = False
        # What the last press had to say.
        self.outcome = Markup()
        self._pvar: Row | None = None

    def draw(self, pvar: Row, pvars: pl.DataFrame, comms: dict[str, str], live: bool) -> Markup:
        """The buttons for `pvar`, which is one of `pvars`."""
        before, self._pvar = self._pvar, pvar
        editable = self._page.change is not None and live and not pvar["removed"]
        watched = pvars.filter(
            pl.col("ranks").list.len() > 0, pl.col("var_class").eq_missing(pvar["var_class"]),
            name=pvar["name"],
        )  # fmt: skip
        taken = {_communicator(each) for each in watched.to_dicts()}
        comms = {label: comm for label, comm in comms.items() if comm not in taken}
        self.menu.layout.visible = editable and bool(comms)
        is_other = before is None or _key(before) != _key(pvar)
        liked = (_communicator(pvar) if is_other else self.menu.value, *comms.values())
        self.menu.show(comms, next((comm for comm in liked if comm in comms.values()), None))
        if is_other or (before and before["ranks"] != pvar["ranks"]) or not editable:
            self.outcome = Markup()
        if not editable:
            return Markup()
        stop = tag("button", "Stop watching", data_action="unwatch") if pvar["ranks"] else None
        if taken and not comms:
            return join([stop])
        provider = pvar["provider"]
        safe = provider not in _vendors.VENDORS or _vendors.is_safe(
            provider, pvar["name"], pvar["binding"]
        )
        where = f" on {self.menu.value}" if comms else ""
        label = f"Watch{where}" if safe else f"Try it{where}, though it may crash the ranks"
        return join([stop, tag("button", label, data_action="watch" if safe else "force")])

    def _target(self, pvar: Row) -> Pvar:
        """The pvar that Watch would start."""
        comm = self.menu.value
        bound = _WINDOW + comm if comm is not None and pvar["binding"] == "win" else comm
        return pvar["name"], pvar["var_class"], bound

    def on_action(self, data: dict[str, str]) -> None:
        if self._page.change is None or (pvar := self._pvar) is None:
            return
        name, var_class = pvar["name"], pvar["var_class"]
        if data["action"] == "unwatch":
            comm = _communicator(pvar)
            self._page.change(lambda job: job.unwatch(name, var_class, comm), self._set_outcome)
        else:
            comm, force = self.menu.value, data["action"] == "force"
            self._on_watch(self._target(pvar))
            self._page.change(
                lambda job: job.watch(name, var_class, comm, force), self._set_outcome
            )

    def _set_outcome(self, outcome: Markup) -> None:
        self.outcome = outcome


def _key(pvar: Row) -> Pvar:
    return tuple(pvar[name] for name in PVAR)


def _communicator(pvar: Row) -> str | None:
    bound: str | None = pvar["object"]
    return bound.removeprefix(_WINDOW) if bound and pvar["binding"] == "win" else bound
