"""Time by call path: of the mean rank, and of one rank against the others."""

from dataclasses import dataclass, replace

from markupsafe import Markup

from mpiscope._wording import count_text
from mpiscope.analysis.compute.call_tree import Box, Branch, CallTree
from mpiscope.analysis.compute.hotspots import FEW_SAMPLES
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import markup, palette, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.markup import muted, tag
from mpiscope.recording.snapshot import Snapshot

_COLORS = {
    "own": palette.COMPUTE,
    "library": palette.OTHER_LINES,
    "mpi": palette.MPI,
    "wait": palette.WAITING,
}
_KEYS = dict(zip(("your code", "a library", "MPI", "waiting"), _COLORS.values(), strict=True))
_NAMES = {"all": "all", "wait": "waiting", "threads": "other threads", "unknown": "(no line)"}
# A narrower box has no room for a word.
_NARROWEST_LABEL = 0.02
_NOTHING = "No time is on record in this part of the run."


@dataclass(frozen=True)
class FlameData:
    mean: list[Box]
    zoom: Branch
    # The rank that is compared, if there is another to compare it with.
    rank: int | None
    difference: list[Box]
    gaps: tuple[str, ...]


class FlameView(View[FlameData]):
    name = "flame"
    title = "Flame graph"
    help_text = (
        "A box is as wide as its time, and what it calls lies below it: "
        "click one to zoom in, or one above it to zoom out."
    )
    static_help_text = "A box is as wide as its time, and what it calls lies below it."

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._zoom: Branch = ()
        self._branches: dict[str, Branch] = {}
        self._mean = Card("The mean rank", on_action=self._on_click, is_picture=True)
        self._difference = Card(
            "One rank against the others", on_action=self._on_click, is_picture=True
        )
        self.cards = [self._mean, self._difference]

    def _on_click(self, data: dict[str, str]) -> None:
        self._zoom = self._branches.get(data.get("key", ""), self._zoom)
        self.page.refresh()

    def settings(self) -> Branch:
        return self._zoom

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Branch) -> FlameData:
        tree = CallTree(snapshot, replace(selection, ranks=None))
        ranks = (
            sorted({*tree.ranks}.intersection(selection.ranks)) if selection.ranks else tree.ranks
        )
        mean = tree.mean(ranks, settings)
        rank = tree.busiest(ranks) if tree.ranks[1:] else None
        difference = [] if rank is None else tree.difference(rank, settings)
        return FlameData(mean, settings, rank, difference, tree.gaps)

    def draw(self, result: FlameData) -> None:
        focus, self._branches = self.focus, {}
        whose = focus.ranks_text if len(focus.ranks) == 1 else f"the mean of {focus.ranks_text}"
        self._mean.set_title(f"Time by call path, for {whose}")
        place = None
        if own := [node.frame for node in result.zoom if node.kind == "own" and node.frame.line]:
            link = focus.place(own[-1].file, own[-1].line, opens="source")
            place = tag(
                "div", muted("Zoomed in at"), " ", link, " ", tag("code", own[-1].code), cls="site"
            )
        graph = markup.join([markup.legend(_KEYS), place, self._graph(result.mean)])
        self._mean.show(graph if result.mean else "", if_empty=_NOTHING)

        self._difference.layout.visible = bool(result.difference)
        self._difference.set_title(f"Rank {result.rank} against the median of the others")
        keys = {"more time": palette.MORE, "less time": palette.LESS}
        note = "A box is as wide as the greater of the two."
        if len(focus.ranks) != 1:
            note = f"Of {focus.ranks_text}, this one computes longest. {note}"
        self._difference.show(markup.legend(keys) + muted(note) + self._graph(result.difference))

    def _graph(self, boxes: list[Box]) -> Markup:
        rows = max((len(box.branch) for box in boxes), default=0) + 1
        graph = tag("div", *map(self._box, boxes), cls="flame", style=f"--rows:{rows}")
        return tag("div", graph, cls="scroll", tabindex=0)

    def _box(self, box: Box) -> Markup:
        kind, frame = box.node
        place = frame.library or (frame.file and self.focus.place_text(frame.file, frame.line))
        function = frame.code if frame.function == "<module>" else frame.function
        name = _NAMES.get(kind) or (
            f"{function} ({place})" if function and place else function or place
        )
        time, color = units.duration(box.time_ns), _COLORS.get(kind, palette.TRACK)
        if box.samples < FEW_SAMPLES and box.sampled_ns * 2 > box.time_ns:
            time = f"\u2248 {time}"
        details = [time, f"{count_text(box.samples, 'sample')} outside MPI" if box.samples else ""]
        if box.usual_ns is not None:
            extra_ns = box.time_ns - box.usual_ns
            strength = abs(extra_ns) / max(box.time_ns, box.usual_ns, 1)
            hue = palette.MORE if extra_ns > 0 else palette.LESS
            color = f"color-mix(in srgb, {hue} {strength:.0%}, {palette.TRACK})"
            details.insert(1, f"against {units.duration(box.usual_ns)}")
            time = ("+" if extra_ns > 0 else "") + units.duration(extra_ns)
        key = f"{hash(box.branch):x}"
        self._branches[key] = box.branch
        chosen = kind == "own" and (frame.file, frame.line) in self.focus.lines
        title = "\n".join(
            filter(
                None,
                [
                    name,
                    None if frame.code == function else frame.code,
                    ", ".join(filter(None, details)),
                ],
            )
        )
        return tag(
            "span" if self.page.static else "button",
            *((name, " ", muted(f"\u00b7 {time}")) if box.width >= _NARROWEST_LABEL else ()),
            cls="frame on" if chosen else "frame",
            style=f"left:{box.left:.3%};width:{box.width:.3%};--row:{len(box.branch)};--fill:{color}",
            title=title,
            data_action=None if self.page.static else "zoom",
            data_key=None if self.page.static else key,
            tabindex=-1 if box.width < _NARROWEST_LABEL and not self.page.static else None,
        )
