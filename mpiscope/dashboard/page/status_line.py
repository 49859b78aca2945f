"""The line at the top of every view: the state of the run, and how much was dropped."""

from dataclasses import dataclass

from markupsafe import Markup

from mpiscope._wording import count_text, listing, ranks_text
from mpiscope.analysis.query import activity, incomplete, losses
from mpiscope.analysis.query.regions import region_names
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.dashboard.views.run_info import library_name
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.markup import alert, chip, muted, tag
from mpiscope.recording.snapshot import Snapshot

_MOST_REGIONS = 100
_MOST_HOSTS = 4


@dataclass(frozen=True)
class StatusLine:
    live: bool
    now_ns: int
    ranks: int
    regions: tuple[str, ...]
    # The number of ranks, the time so far and the library.
    summary: str
    lost: losses.Count
    # The alert that says which nodes are out of contact, if any.
    no_contact: Markup

    def draw(self, chosen: Markup, static: bool = False) -> Markup:
        """`chosen` has the chips of the focus. A static line has no button, and is never live."""
        return tag(
            "div",
            tag("span", "mpi", tag("b", "scope"), cls="brand"),
            chip("● Live", "accent") if self.live and not static else chip("Recording"),
            muted(self.summary),
            tag("span", chosen, cls="choices"),
            _loss_badge(self.lost, static),
            cls="status",
        )


def read_status_line(snapshot: Snapshot) -> StatusLine:
    ranks = activity.rank_count(snapshot)
    summary = [count_text(ranks, "rank"), units.duration(snapshot.now_ns), library_name(snapshot)]
    return StatusLine(
        snapshot.live,
        snapshot.now_ns,
        ranks,
        tuple(region_names(snapshot)[-_MOST_REGIONS:]),
        "  ·  ".join(filter(None, summary)),
        losses.count(snapshot),
        _no_contact_alert(snapshot),
    )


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
