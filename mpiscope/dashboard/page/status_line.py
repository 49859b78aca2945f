"""The line at the top of every view: the state of the run, and how much was dropped."""

import shlex
from dataclasses import dataclass

from markupsafe import Markup

from mpiscope._wording import count_text, listing, printable, ranks_text
from mpiscope.analysis.query import activity, incomplete, losses, profiles
from mpiscope.analysis.query.presence import ENDED_STATES
from mpiscope.analysis.query.regions import region_names
from mpiscope.analysis.query.selection import EVERYTHING, newest_generation
from mpiscope.dashboard.views.run_info import library_name
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.markup import alert, chip, join, tag
from mpiscope.protocol.demo import TEMPORARY_KEY
from mpiscope.recording.snapshot import Snapshot

_MOST_REGIONS = 100
_MOST_HOSTS = 4


@dataclass(frozen=True)
class StatusLine:
    live: bool
    # The text and the tone of the first chip.
    state: tuple[str, str]
    now_ns: int
    ranks: int
    regions: tuple[str, ...]
    # The number of ranks, the time so far, a finished run's figures, and the library.
    summary: str
    lost: losses.Count
    # The alert that says which nodes are out of contact, if any.
    no_contact: Markup
    # How to see the recording without this page.
    advice: Markup

    def draw(self, chosen: Markup, static: bool = False) -> Markup:
        """`chosen` has the chips of the focus. A static line has no button, and is never live."""
        return tag(
            "div",
            tag("span", "mpi", tag("b", "scope"), cls="brand"),
            self._state_chips(static),
            tag("span", self.summary, cls="muted", title=self.summary),
            tag("span", chosen, cls="choices"),
            _loss_badge(self.lost, static),
            cls="status",
        )

    def _state_chips(self, static: bool) -> Markup:
        text, tone = self.state
        if not self.live:
            return chip(text, f"state {tone}")
        if static:
            return chip("Snapshot", "state")
        # The browser swaps these two when it loses its server.
        return chip(text, f"state present {tone}") + chip("Disconnected", "state disconnected bad")


def read_status_line(snapshot: Snapshot) -> StatusLine:
    ranks = activity.rank_count(snapshot)
    summary = [count_text(ranks, "rank"), units.duration(snapshot.now_ns)]
    summary += [*_final_figures(snapshot), library_name(snapshot)]
    return StatusLine(
        snapshot.live,
        _state(snapshot),
        snapshot.now_ns,
        ranks,
        tuple(region_names(snapshot)[-_MOST_REGIONS:]),
        "  ·  ".join(filter(None, summary)),
        losses.count(snapshot),
        _no_contact_alert(snapshot),
        _advice(snapshot),
    )


def _state(snapshot: Snapshot) -> tuple[str, str]:
    if not snapshot.live:
        early = incomplete.never_closed(snapshot) or incomplete.left_running(snapshot)
        return ("Cut off", "warn") if early else ("Finished", "")
    if snapshot.info.get("restarting"):
        return "Restarting", "warn"
    states = set(activity.latest_generation(snapshot.table("ranks"))["state"])
    if states and states <= set(ENDED_STATES):
        return "Ranks ended", "warn"
    return "● Live", "accent"


def _final_figures(snapshot: Snapshot) -> list[str]:
    if snapshot.live:
        return []
    sums, gaps = profiles.overall(snapshot, EVERYTHING)
    figures = [("at least " if gaps else "") + count_text(sums["calls"], "call")]
    if status := snapshot.info.get("exit_status"):
        figures.append(f"exit status {status}" if status > 0 else f"ended by signal {-status}")
    return figures


def _advice(snapshot: Snapshot) -> Markup:
    if snapshot.info.get(TEMPORARY_KEY):
        return join(["The demo keeps its recording only with ", tag("code", "-o DIR"), "."])
    # A path that is not UTF-8 cannot be sent to a browser as it is.
    path = str(snapshot.path)
    command = tag("code", f"mpiscope view {printable(shlex.quote(path))}")
    call = tag("code", f"mpiscope.open({path!r})")
    return join(["To see the recording, run ", command, ", or in a notebook ", call, "."])


def _no_contact_alert(snapshot: Snapshot) -> Markup:
    if (silent := incomplete.unreachable(snapshot)).height:
        silent = silent.filter(generation=newest_generation(snapshot))
    if silent.is_empty():
        return Markup()
    hosts = silent["host"].fill_null("a node").unique().sort().to_list()
    nodes = listing(hosts) if len(hosts) <= _MOST_HOSTS else count_text(len(hosts), "node")
    return alert(
        "No contact",
        f"Nothing has come from {nodes} since {units.timestamp(max(silent['seen_ns']))}, so what "
        f"is shown of {ranks_text(silent['rank'])} ends there.",
    )


def _loss_badge(lost: losses.Count, static: bool) -> Markup:
    if lost.calls:
        text = f"▲ {count_text(lost.calls, 'call')} dropped"
        text += f", {lost.others:,} other" if lost.others else ""
    elif lost.others:
        text = f"▲ {count_text(lost.others, 'record')} dropped"
    else:
        text = "✓ Nothing dropped"
    classes = "chip badge " + ("bad" if lost.calls or lost.others else "good")
    if static:
        return tag("span", text, cls=classes)
    why = "Open the Dropped view"
    return tag("button", text, cls=classes, title=why, data_action="open", data_view="dropped")
