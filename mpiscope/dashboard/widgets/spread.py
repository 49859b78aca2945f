"""How a time differs from rank to rank."""

from markupsafe import Markup

from mpiscope._wording import count_text
from mpiscope.dashboard.widgets import units
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import muted, tag
from mpiscope.recording import Row


def spread(times: Row, color: str, focus: Focus) -> Markup:
    """The range from `least_ns` to `most_ns`, on a track from zero to the most."""
    least, most = times["least_ns"], times["most_ns"]
    slowest_rank = focus.mention(times["most_rank"])
    if times["ranks"] == 1:
        # Another rank may have spent too little time there to be sampled.
        return muted(("seen on " if times.get("samples") else "") + slowest_rank + " only")
    left = least / most if most else 0
    line = tag("i", style=f"right:0;width:{1 - left:.1%};background:{color}")
    words = f"{units.duration(least)} to {units.duration(most)} (" + slowest_rank + ")"
    mean = f"on {count_text(times['ranks'], 'rank')}, mean {units.duration(times['mean_ns'])}"
    return tag("div", tag("div", line, cls="track"), muted(words), title=mean)
