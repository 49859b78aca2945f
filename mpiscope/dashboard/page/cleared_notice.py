"""The notice that takes a hang's banner's place for a while, once the hang is over."""

from markupsafe import Markup

from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.analysis.hangs.clearing import HeldRanks, held_ranks
from mpiscope.dashboard.widgets.markup import tag
from mpiscope.recording.snapshot import Snapshot

_SHOWN_NS = 20 * 10**9


class ClearedNotice:
    """One page's. It speaks only of a hang that was in an earlier snapshot that it was given."""

    def __init__(self) -> None:
        self._held: HeldRanks | None = None
        self._text = ""
        self._until_ns = 0

    def update(self, snapshot: Snapshot) -> Markup:
        if hangs := find_hangs(snapshot):
            self._held, self._text = held_ranks(snapshot, hangs), ""
        elif snapshot.info.get("restarting"):
            return Markup()
        elif self._held is not None and (text := _how_it_ended(snapshot, self._held)):
            self._held, self._text, self._until_ns = None, text, snapshot.now_ns + _SHOWN_NS
        if not self._text or snapshot.now_ns > self._until_ns:
            return Markup()
        heading = tag("b", "The hang has cleared. ")
        return tag("div", heading, self._text, cls="notice good", role="status")


def _how_it_ended(snapshot: Snapshot, held: HeldRanks) -> str:
    if held.were_restarted(snapshot):
        return "The engines were restarted."
    return held.went_on_text if held.went_on(snapshot) else ""
