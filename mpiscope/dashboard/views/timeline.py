"""Each rank's calls along time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl
from bokeh.events import PanStart, RangesUpdate, Tap

from mpiscope._wording import count_text, ranks_text
from mpiscope.analysis import timeline
from mpiscope.analysis.compute import between_calls
from mpiscope.analysis.finding import Site
from mpiscope.analysis.mpit.settings import writes
from mpiscope.analysis.query import activity, clocks
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.analysis.timeline import Window
from mpiscope.dashboard.plots import figures, raster
from mpiscope.dashboard.plots.between_calls import line_keys
from mpiscope.dashboard.plots.lanes import Lanes
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import inputs, markup, palette, units
from mpiscope.dashboard.widgets.card import Card, screen_height
from mpiscope.dashboard.widgets.focus import of_all_ranks
from mpiscope.dashboard.widgets.inputs import button_group, group_button
from mpiscope.recording.snapshot import Snapshot

# Columns of the image. No more than a notebook has pixels for, or some would not be drawn.
_BINS = 720
_ALL = 0
_LENGTHS_NS = {"100 ms": 10**8, "1 s": 10**9, "10 s": 10**10, "All": _ALL}
_LIVE_LENGTH_NS = _LENGTHS_NS["10 s"]
_SHORTEST_NS, _LONGEST_NS = 100, 10**17
_NEIGHBOURS = 2
_PATH = "Critical path"
_LABELS = {"completion": "wait, test", "one_sided": "one-sided", "io": "file"}
# By a button's label: its name, how far it shifts the span, and how it scales it.
_MOVES = {
    "\u2039": ("Earlier", -0.5, 1),
    "\u2212": ("Zoom out", 0, 4),
    "+": ("Zoom in", 0, 0.25),
    "\u203a": ("Later", 0.5, 1),
}

# A fixed span, the length to follow, or None until the user has chosen either.
Zoom = tuple[int, int] | int | None
# With the chosen lines, and whether to show the critical path, which is None until that is chosen.
Settings = tuple[Zoom, tuple[Site, ...], bool | None]


@dataclass(frozen=True)
class TimelineData:
    window: Window
    live: bool
    zoom: Zoom
    writes: pl.DataFrame
    uncertainty_ns: int
    # What ran between the calls, and the critical path. Each is None where it is not shown.
    lines: pl.DataFrame | None
    path: pl.DataFrame | None
    gaps: tuple[str, ...]


class TimelineView(View[TimelineData]):
    name = "timeline"
    title = "Timeline"
    help_text = (
        "Each lane is a rank, coloured while it is in MPI: "
        "scroll to zoom, drag to move, and click to choose a call's line or a lane."
    )
    static_help_text = (
        "Each lane is a rank, coloured while it is in MPI: "
        "hold Ctrl and scroll to magnify, drag to move, and point at a call or an arrow."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._zoom: Zoom = None
        self._wants_path: bool | None = True if page.static else None
        self._shows_path = False
        self._shown_ns = (0, 1)
        self._lanes = Lanes(page.static)
        plot = self._lanes.figure
        self._writes = figures.source("x", "write", "ranks")
        marks = plot.vspan(
            x="x", source=self._writes, line_color=palette.MPI, line_width=2, line_dash="dashed"
        )
        figures.add_hover(plot, marks, {"cvar written": "@write", "on": "@ranks"})
        if not page.static:
            plot.on_event(PanStart, lambda: self._pause_at(*self._shown_ns))
            plot.on_event(RangesUpdate, self._on_range_change)
            plot.on_event(Tap, self._on_tap)

        self._live = False
        self._followed_ns = _LIVE_LENGTH_NS
        self._toolbar = inputs.toolbar(self._on_button)
        self._card = Card("Calls", plot, [self._toolbar], height=screen_height(300, 900, 325))
        self.cards = [self._card]

    def settings(self) -> Settings:
        return self._zoom, self.focus.lines, self._wants_path

    def theme_changed(self, dark: bool) -> None:
        self._lanes.recolor(dark)

    def filter_changed(self) -> None:
        self._set_zoom(_ALL)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Settings) -> TimelineData:
        zoom, lines, wants_path = settings
        if zoom is None:
            whole_run = of_all_ranks(selection) == EVERYTHING
            zoom = _LIVE_LENGTH_NS if snapshot.live and whole_run else _ALL
        span = (
            zoom if isinstance(zoom, tuple) else timeline.latest(snapshot, selection, zoom or None)
        )
        lanes = _ranks_to_show(selection.ranks, activity.rank_count(snapshot))
        window = timeline.window(snapshot, replace(selection, ranks=lanes), *span, _BINS, lines)
        written = writes(snapshot).filter(pl.col("time_ns").is_between(*span), state="written")
        sampled, path, gaps = None, None, window.gaps
        if len(window.ranks) <= raster.MOST_LANES_WITH_BARS:
            sampled = between_calls.sampled_lines(snapshot, selection, window, _BINS)
        # Following the path would slow every refresh of a live run, so there it must be asked for.
        if not snapshot.live if wants_path is None else wants_path:
            path, path_gaps = between_calls.path_segments(snapshot, selection, window, _BINS)
            gaps += path_gaps if path.height else ()
        uncertainty_ns = clocks.worst_uncertainty_ns(snapshot)
        return TimelineData(
            window, snapshot.live, zoom, written, uncertainty_ns, sampled, path, gaps
        )

    def draw(self, result: TimelineData) -> None:
        self._live, window = result.live, result.window
        self._shows_path = result.path is not None
        self._set_zoom(result.zoom if self._zoom is None else self._zoom)
        rows = result.writes.to_dicts()
        marks = {
            "x": [row["time_ns"] / 1e9 for row in rows],
            "write": [f"{row['name']} = {row['value']}" for row in rows],
            "ranks": [ranks_text(row["ranks"]) for row in rows],
        }
        figures.fill(self._writes, marks)
        self._lanes.draw(window, self.focus)
        self._lanes.draw_compute(result.lines, result.path, self.focus)
        # Once the user has moved or paused the axis, refreshes leave it alone.
        if not isinstance(self._zoom, tuple):
            self._show_span(window.start_ns, window.end_ns)
        keys = {
            _LABELS.get(family, family): color
            for family, color in palette.FAMILY_COLORS.items()
            if family in self._lanes.families
        }
        if window.in_mpi is not None:
            keys["in MPI, any call"] = palette.MPI
        elif self.focus.lines:
            keys["other lines"] = palette.OTHER_LINES
        if result.path is not None and result.path.height:
            keys[_PATH.lower()] = palette.PATH
        if window.in_flight.height:
            keys["not yet returned"] = palette.hatched(palette.NEUTRAL, 45)
        if window.holes.height:
            keys["records dropped"] = palette.hatched(palette.LOSS, -45)
        if rows:
            keys["cvar written"] = palette.hatched(palette.MPI, 0)
        caption = _caption(window, "The dashboard can zoom in" if self.page.static else "Zoom in")
        if uncertainty_ns := result.uncertainty_ns:
            caption += f" Other nodes' times may be off by {units.duration(uncertainty_ns)}."
        sampled = {} if result.lines is None else line_keys(result.lines, self.focus)
        swatches = (markup.swatch(color, name) for name, color in sampled.items())
        heading = markup.muted("Sampled between calls:") if sampled else None
        between = markup.tag("div", heading, *swatches, cls="legend one-line")
        self._card.show(markup.muted(caption, "div") + markup.legend(keys) + between)

    def _show_span(self, start_ns: int, end_ns: int) -> None:
        self._shown_ns = (start_ns, end_ns)
        figures.set_range(self._lanes.figure.x_range, start_ns / 1e9, end_ns / 1e9)

    def _on_range_change(self, event: Any) -> None:
        self._pause_at(round(event.x0 * 1e9), round(event.x1 * 1e9))

    def _on_tap(self, event: Any) -> None:
        pick = self._lanes.pick_at(event.x * 1e9, round(event.y))
        if pick is not None and self.page.pick is not None:
            self.page.pick(pick)

    def _on_button(self, data: dict[str, str]) -> None:
        label = data.get("action")
        start_ns, end_ns = self._shown_ns
        if label in _LENGTHS_NS:
            self._follow(_LENGTHS_NS[label])
        elif label in _MOVES:
            _, shift, factor = _MOVES[label]
            middle = (start_ns + end_ns) / 2 + (end_ns - start_ns) * shift
            half = min((end_ns - start_ns) * factor, _LONGEST_NS) / 2
            self._pause_at(round(middle - half), round(middle + half))
            self._show_span(*self._shown_ns)
        elif label == "Follow":
            self._follow(self._followed_ns)
        elif label == _PATH:
            self._wants_path = not self._shows_path
            self.page.refresh()
        elif label == "Pause":
            self._pause_at(start_ns, end_ns)
        else:
            self.page.filter_span(start_ns, end_ns)

    def _pause_at(self, start_ns: int, end_ns: int) -> None:
        """Stops following the run, and stays on this span."""
        length_ns = max(end_ns - start_ns, _SHORTEST_NS)
        span = (max(start_ns, 0), max(start_ns, 0) + length_ns)
        if isinstance(self._zoom, tuple):
            self._shown_ns = span
        else:
            # A refresh that was already on its way may have moved the axis once more.
            self._show_span(*span)
        self._set_zoom(span)
        self.page.refresh()

    def _follow(self, length_ns: int) -> None:
        self._set_zoom(length_ns)
        self.page.refresh()

    def _set_zoom(self, zoom: Zoom) -> None:
        self._zoom = zoom
        if isinstance(zoom, int):
            self._followed_ns = zoom
        lengths = (group_button(label, ns == zoom) for label, ns in _LENGTHS_NS.items())
        moves = (
            group_button(sign, title=name, aria_label=name) for sign, (name, *_) in _MOVES.items()
        )
        pause = group_button("Follow" if isinstance(zoom, tuple) else "Pause", data_key="pause")
        groups = (
            button_group("Length", *lengths),
            button_group("Move", *moves, *([pause] if self._live else [])),
            button_group("Marks", group_button(_PATH, self._shows_path)),
            button_group("Filter", group_button("Filter to this")),
        )
        self._toolbar.put(markup.tag("div", *groups, cls="toolbar"))


def _ranks_to_show(chosen: Sequence[int] | None, ranks: int) -> tuple[int, ...] | None:
    """None for all ranks, if they are few. Else the chosen ones, and neighbours if they fit."""
    if not chosen or ranks <= raster.MOST_LANES_WITH_BARS:
        return None
    reach = _NEIGHBOURS if len(chosen) * (2 * _NEIGHBOURS + 1) <= raster.MOST_LANES_WITH_BARS else 0
    near = {other for rank in chosen for other in range(rank - reach, rank + reach + 1)}
    return tuple(sorted(rank for rank in near if 0 <= rank < ranks or rank in chosen))


def _caption(window: Window, zoom: str) -> str:
    """Says what the plot is drawn from. `zoom` begins the sentence on how to see more."""
    lanes = f" A lane holds {window.ranks_per_lane} ranks." if window.ranks_per_lane > 1 else ""
    mark = "height" if len(window.ranks) <= raster.MOST_LANES_WITH_BARS else "shade"
    if window.grain_ns is not None:
        return (
            f"From summaries, good to about {units.duration(window.grain_ns)}: a column's {mark} "
            f"is its share of time. {zoom} for any calls that were kept.{lanes}"
        )
    if window.count is None:
        return (
            f"Too many calls to read at once: a column's {mark} is the share of time in MPI, "
            f"from sampled totals. {zoom} for calls.{lanes}"
        )
    calls = count_text(window.count, "call")
    if window.calls is None:
        return f"{calls}: a column's {mark} is its share of time. {zoom} for each call.{lanes}"
    if not window.count and window.in_flight.height:
        return f"Only calls that have not returned are recorded in this span.{lanes}"
    if not window.count:
        why = "its records were dropped" if window.holes.height else "no call is recorded in it"
        return f"This span is empty: {why}."
    if window.messages is None:
        return f"{calls}. {zoom} for message arrows.{lanes}"
    arrows = " An arrow is a message between these lanes, sent and received in or near this span."
    return f"{calls}.{arrows if window.messages.height else ''}"
