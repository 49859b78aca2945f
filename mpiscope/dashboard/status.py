"""The line at the top of every view: the state of the run, and the loss badge."""

from dataclasses import dataclass

from markupsafe import Markup

from mpiscope.analysis import activity, losses
from mpiscope.analysis.wording import count_text
from mpiscope.dashboard import units
from mpiscope.dashboard.markup import chip, muted, tag
from mpiscope.recording.reader import Snapshot

_MOST_REGIONS = 100


@dataclass(frozen=True)
class Status:
    live: bool
    now_ns: int
    regions: tuple[str, ...]
    markup: Markup


def status(snapshot: Snapshot, still: bool = False) -> Status:
    ranks = activity.rank_count(snapshot)
    facts = [count_text(ranks, "rank"), units.duration(snapshot.now_ns), library(snapshot)]
    line = tag(
        "div",
        tag("span", "mpi", tag("b", "scope"), cls="brand"),
        chip("● Live", "accent") if snapshot.live and not still else chip("Recording"),
        muted("  ·  ".join(fact for fact in facts if fact)),
        _badge(losses.count(snapshot)),
        cls="status",
    )
    regions = activity.region_names(snapshot)[-_MOST_REGIONS:]
    return Status(snapshot.live, snapshot.now_ns, tuple(regions), line)


def library(snapshot: Snapshot) -> str:
    """The MPI's name and version, from the start of its own long text."""
    first = str(snapshot.info.get("mpi") or "").partition("\n")[0].partition(",")[0]
    return " ".join(first.replace("Version:", "").split())


def why_no_readings(snapshot: Snapshot) -> str:
    """Why the agents have reported nothing of the library."""
    ranks = snapshot.table("ranks")
    if ranks.is_empty():
        return "No rank has reported yet." if snapshot.live else "No rank reported."
    if not ranks["agent"].any():
        return "This is read by mpiscope's agent, which runs only in ranks that use Python."
    if snapshot.live:
        return "This is read once the program has initialized MPI, and none has been read yet."
    return "The run ended before this could be read from the library."


def _badge(lost: losses.Count) -> Markup:
    if lost.calls:
        text = f"▲ {count_text(lost.calls, 'call')} dropped"
        text += f", {lost.others:,} other" if lost.others else ""
    elif lost.others:
        text = f"▲ {count_text(lost.others, 'record')} dropped"
    else:
        text = "✓ Nothing dropped"
    return tag(
        "button",
        text,
        cls="chip badge " + ("bad" if lost.calls or lost.others else "good"),
        title="Open the Dropped view",
        data_action="open",
        data_view="dropped",
    )
