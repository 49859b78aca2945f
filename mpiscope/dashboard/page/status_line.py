"""The line at the top of every view: the state of the run, and the loss badge."""

from dataclasses import dataclass

from markupsafe import Markup

from mpiscope._wording import count_text, listing, ranks_text
from mpiscope.analysis.query import activity, incomplete, losses
from mpiscope.analysis.query.regions import region_names
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.dashboard.views.facts import library
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.markup import alert, chip, muted, tag
from mpiscope.recording.snapshot import Snapshot

_MOST_REGIONS = 100
_MOST_HOSTS = 4


@dataclass(frozen=True)
class Status:
    live: bool
    now_ns: int
    ranks: int
    regions: tuple[str, ...]
    facts: str
    lost: losses.Count
    # Says which nodes are out of contact, if any.
    silence: Markup

    def line(self, chosen: Markup, still: bool = False) -> Markup:
        return tag(
            "div",
            tag("span", "mpi", tag("b", "scope"), cls="brand"),
            chip("● Live", "accent") if self.live and not still else chip("Recording"),
            muted(self.facts),
            tag("span", chosen, cls="choices"),
            _badge(self.lost, still),
            cls="status",
        )


def status(snapshot: Snapshot) -> Status:
    ranks = activity.rank_count(snapshot)
    facts = [count_text(ranks, "rank"), units.duration(snapshot.now_ns), library(snapshot)]
    return Status(
        snapshot.live,
        snapshot.now_ns,
        ranks,
        tuple(region_names(snapshot)[-_MOST_REGIONS:]),
        "  ·  ".join(filter(None, facts)),
        losses.count(snapshot),
        _silence(snapshot),
    )


def _silence(snapshot: Snapshot) -> Markup:
    if (silent := incomplete.unreachable(snapshot)).height:
        silent = silent.filter(generation=newest_generation(snapshot))
    if silent.is_empty():
        return Markup()
    hosts = silent["host"].fill_null("a node").unique().sort().to_list()
    nodes = listing(hosts) if len(hosts) <= _MOST_HOSTS else count_text(len(hosts), "node")
    return alert(
        "No contact",
        f"Nothing has come from {nodes} since {units.instant(max(silent['seen_ns']))}, so what "
        f"is shown of {ranks_text(silent['rank'])} ends there.",
    )


def _badge(lost: losses.Count, still: bool) -> Markup:
    if lost.calls:
        text = f"▲ {count_text(lost.calls, 'call')} dropped"
        text += f", {lost.others:,} other" if lost.others else ""
    elif lost.others:
        text = f"▲ {count_text(lost.others, 'record')} dropped"
    else:
        text = "✓ Nothing dropped"
    look = "chip badge " + ("bad" if lost.calls or lost.others else "good")
    if still:
        return tag("span", text, cls=look)
    why = "Open the Dropped view"
    return tag("button", text, cls=look, title=why, data_action="open", data_view="dropped")
