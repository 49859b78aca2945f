"""Each rank's calls along time."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from bokeh.events import PanStart, RangesUpdate

from mpiscope.analysis import timeline
from mpiscope.analysis.selection import EVERYTHING, Selection
from mpiscope.analysis.settings import writes
from mpiscope.analysis.timeline import Window
from mpiscope.analysis.wording import count_text, ranks_text
from mpiscope.dashboard import controls, markup, palette, plots, raster
from mpiscope.dashboard.lanes import Lanes
from mpiscope.dashboard.view import Card, Host, View, screen_height
from mpiscope.recording.reader import Snapshot

# No more than a notebook has pixels for, or some would not be drawn.
_BINS = 720
_ALL = 0
_LENGTHS_NS = {"100 ms": 10**8, "1 s": 10**9, "10 s": 10**10, "All": _ALL}
_LIVE_LENGTH_NS = _LENGTHS_NS["10 s"]
_SHORTEST_NS = 100

# A fixed span, the length to follow, or None until the reader has chosen either.
Zoom = tuple[int, int] | int | None


@dataclass(frozen=True)
class Scene:
    window: Window
    live: bool
    zoom: Zoom
    writes: pl.DataFrame
    gaps: tuple[str, ...]


class Timeline(View[Scene]):
    name = "timeline"
    title = "Timeline"
    reading = (
        "Each lane is a rank, coloured while it is in MPI and blank while it is not: "
        "scroll to zoom, drag to move, and point at a call for its line."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._zoom: Zoom = None
        self._shown_ns = (0, 1)
        self._lanes = Lanes()
        plot = self._lanes.figure
        self._writes = plots.source("x", "write", "ranks")
        marks = plot.vspan(
            x="x", source=self._writes, line_color=palette.MPI, line_width=2, line_dash="dashed"
        )
        plots.add_hover(plot, marks, {"cvar written": "@write", "on": "@ranks"})
        if host.served:
            plot.on_event(PanStart, lambda: self._hold(*self._shown_ns))
            plot.on_event(RangesUpdate, self._moved)

        self._lengths = {
            label: controls.button(label, on_click=lambda _, ns=ns: self._follow(ns))
            for label, ns in _LENGTHS_NS.items()
        }
        self._pause = controls.button("Pause", "pause", on_click=lambda _: self._toggle(), width=96)
        self._followed_ns = _LIVE_LENGTH_NS
        buttons = [
            *self._lengths.values(),
            self._pause,
            controls.button("In", "zoom_in", on_click=lambda _: self._scale(1 / 4)),
            controls.button("Out", "zoom_out", on_click=lambda _: self._scale(4)),
            controls.button(
                "Filter to this", "filter_alt", on_click=lambda _: host.filter_span(*self._shown_ns)
            ),
        ]
        self._card = Card("Calls", plot, buttons, height=screen_height(300, 900, 290))
        self.cards = [self._card]

    def settings(self) -> Zoom:
        return self._zoom

    def theme_changed(self, dark: bool) -> None:
        self._lanes.ink(palette.TEXT_COLORS[dark])

    def filter_changed(self) -> None:
        self._set_zoom(_ALL)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: Zoom) -> Scene:
        if settings is None:
            settings = _LIVE_LENGTH_NS if snapshot.live and selection == EVERYTHING else _ALL
        if isinstance(settings, tuple):
            span = settings
        else:
            span = timeline.latest(snapshot, selection, settings or None)
        window = timeline.window(snapshot, selection, *span, _BINS)
        written = writes(snapshot).filter(pl.col("time_ns").is_between(*span), state="written")
        return Scene(window, snapshot.live, settings, written, window.gaps)

    def draw(self, result: Scene) -> None:
        if self._zoom is None:
            self._set_zoom(result.zoom)
        self._pause.visible = result.live
        rows = result.writes.to_dicts()
        self._writes.data = {
            "x": [row["time_ns"] / 1e9 for row in rows],
            "write": [f"{row['name']} = {row['value']}" for row in rows],
            "ranks": [ranks_text(row["ranks"]) for row in rows],
        }
        self._draw_window(result.window)

    def _draw_window(self, result: Window) -> None:
        self._lanes.draw(result)
        # Once the reader has taken hold of the axis, only they move it.
        if not isinstance(self._zoom, tuple):
            self._show_span(result.start_ns, result.end_ns)
        if result.calls is not None:
            families = {*result.calls["family"], *result.in_flight["family"]}
        else:
            families = self._lanes.families | set(result.in_flight["family"])
        keys = {
            palette.FAMILY_LABELS[family]: color
            for family, color in palette.FAMILY_COLORS.items()
            if family in families
        }
        if result.in_mpi is not None:
            keys["in MPI, any call"] = palette.MPI
        if result.in_flight.height:
            keys["not yet returned"] = palette.hatched(palette.INK, 45)
        if result.holes.height:
            keys["records dropped"] = palette.hatched(palette.LOSS, -45)
        if self._writes.data["x"]:
            keys["cvar written"] = palette.hatched(palette.MPI, 0)
        zoom = "Zoom in" if self.host.served else "Give start_ns and end_ns"
        self._card.show(markup.muted(_caption(result, zoom), "div") + markup.legend(keys))

    def _show_span(self, start_ns: int, end_ns: int) -> None:
        self._shown_ns = (start_ns, end_ns)
        plots.set_range(self._lanes.figure.x_range, start_ns / 1e9, end_ns / 1e9)

    def _moved(self, event: Any) -> None:
        self._hold(round(event.x0 * 1e9), round(event.x1 * 1e9))

    def _scale(self, factor: float) -> None:
        start_ns, end_ns = self._shown_ns
        middle, half = (start_ns + end_ns) // 2, round((end_ns - start_ns) * factor / 2)
        self._hold(middle - half, middle + half)
        self._show_span(*self._shown_ns)

    def _toggle(self) -> None:
        if isinstance(self._zoom, tuple):
            self._follow(self._followed_ns)
        else:
            self._hold(*self._shown_ns)

    def _hold(self, start_ns: int, end_ns: int) -> None:
        span = (start_ns, max(end_ns, start_ns + _SHORTEST_NS))
        if isinstance(self._zoom, tuple):
            self._shown_ns = span
        else:
            # A refresh that was already on its way may have moved the axis once more.
            self._show_span(*span)
        self._set_zoom(span)
        self.host.refresh()

    def _follow(self, length_ns: int) -> None:
        self._set_zoom(length_ns)
        self.host.refresh()

    def _set_zoom(self, zoom: Zoom) -> None:
        self._zoom = zoom
        if isinstance(zoom, int):
            self._followed_ns = zoom
        held = isinstance(zoom, tuple)
        self._pause.param.update(
            label="Follow" if held else "Pause", icon="play_arrow" if held else "pause"
        )
        for label, button in self._lengths.items():
            button.variant = "contained" if _LENGTHS_NS[label] == zoom else "outlined"


def _caption(window: Window, zoom: str) -> str:
    lanes = f" A lane holds {window.ranks_per_lane} ranks." if window.ranks_per_lane > 1 else ""
    mark = "height" if len(window.ranks) <= raster.MOST_BARRED_LANES else "shade"
    if window.count is None:
        return (
            f"Too many calls to read at once: a column's {mark} is the share of time in MPI, "
            f"from sampled totals. {zoom} for calls.{lanes}"
        )
    calls = count_text(window.count, "call")
    if window.calls is None:
        return f"{calls}: a column's {mark} is its share of time. {zoom} for each call.{lanes}"
    if not window.count and window.in_flight.is_empty():
        why = "its records were dropped" if window.holes.height else "no call is recorded in it"
        return f"This span is empty: {why}."
    if window.messages is None:
        return f"{calls}. {zoom} for message arrows."
    arrows = " An arrow is a message sent and received in or near this span."
    return f"{calls}.{arrows if window.messages.height else ''}"
