"""The timeline's plot: a lane for each rank, as rectangles or as one image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from bokeh.models import LinearColorMapper
from bokeh.models.annotations.arrows import Arrow, VeeHead
from bokeh.models.tools import PanTool, WheelZoomTool

from mpiscope._wording import consecutive_ranges
from mpiscope.analysis.finding import Site
from mpiscope.analysis.timeline import Window, at_lines
from mpiscope.dashboard.plots import figures, raster
from mpiscope.dashboard.plots.boxes import CallBoxes, LossBoxes
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks
from mpiscope.recording.schema import FAMILIES

# By how much of the plot's width a click may miss a call.
_CLICK_TOLERANCE = 1 / 400
# More would hide the calls.
_MOST_BOLD_ARROWS = 100


class Lanes:
    """Draws a `Window` in `figure`, and tells what a click in it chooses."""

    def __init__(self) -> None:
        # The families of the calls that are drawn, for the legend.
        self.families: set[str] = set()
        self._window: Window | None = None
        self._image = figures.source("image", "x", "y", "dw", "dh")
        self._arrows = figures.source("x_start", "y_start", "x_end", "y_end")
        # A track lies behind each lane, and an overlay dims the lanes that are not chosen.
        self._tracks, self._dimmed = figures.source("y0", "y1"), figures.source("y0", "y1")

        self.figure = plot = figures.time_plot("rank")
        plot.ygrid.visible = False
        plot.x_range.min_interval = 1e-7
        pan = PanTool(dimensions="width")
        wheel = WheelZoomTool(dimensions="width", maintain_focus=False, speed=1 / 300)
        plot.add_tools(pan, wheel)
        plot.toolbar.active_drag, plot.toolbar.active_scroll = pan, wheel
        figures.use_integer_ticks(plot.yaxis)

        plot.hstrip("y0", "y1", source=self._tracks, color=palette.TRACK, line_color=None)
        mapper = LinearColorMapper(palette=raster.COLORS, low=-0.5, high=len(raster.COLORS) - 0.5)
        plot.image("image", "x", "y", "dw", "dh", source=self._image, color_mapper=mapper)
        self._calls = CallBoxes(plot, mapper, returned=True)
        self._in_flight = CallBoxes(plot, mapper, returned=False)
        self._loss_boxes = LossBoxes(plot)
        overlay = plot.hstrip("y0", "y1", source=self._dimmed, fill_alpha=0.72, line_color=None)
        self._overlay = overlay.glyph
        ends = {name: name for name in self._arrows.column_names}
        self._arrow: Any = Arrow(end=VeeHead(size=8), source=self._arrows, **ends)
        plot.add_layout(self._arrow)
        self.recolor(dark=False)

    def draw(self, window: Window, focus: Focus) -> None:
        if self._window is None or window.ranks != self._window.ranks:
            self._set_ranks(window.ranks)
        self._window = window
        self._draw_image(window)
        span_ns, per_lane = (window.start_ns, window.end_ns), window.ranks_per_lane
        rows = _rows(window.ranks)
        calls = window.in_flight.clear() if window.calls is None else window.calls
        self._calls.draw(calls.join(rows, on="rank", maintain_order="left"), span_ns, focus)
        in_flight = window.in_flight.join(rows, on="rank")
        self._in_flight.draw(_by_lane(in_flight, per_lane), span_ns, focus)
        for boxes in (calls, in_flight):
            coloured = boxes.filter(at_lines(focus.lines)) if focus.lines else boxes
            self.families.update(coloured["family"].unique())
        lost = window.holes.join(rows, on="rank", how="left").with_columns(rank="row")
        self._loss_boxes.draw(lost.with_columns(name=pl.lit("calls")), span_ns, rows.height)
        self._draw_arrows(window, rows, focus)
        dimmed = consecutive_ranges(
            rows.filter(~pl.col("rank").is_in(focus.ranks), bool(focus.ranks))["row"]
        )
        edges = {"y0": [low - 0.5 for low, _ in dimmed], "y1": [high + 0.5 for _, high in dimmed]}
        figures.fill(self._dimmed, edges)

    def recolor(self, dark: bool) -> None:
        self._arrow.line_color = color = palette.TEXT_COLORS[dark]
        self._arrow.end.update(fill_color=color, line_color=color)
        self._overlay.fill_color = palette.PAPER_COLORS[dark]

    def pick_at(self, time_ns: float, row: int) -> Pick | None:
        """What a click chooses: the line of the call that it hits, or else its lane's ranks."""
        window = self._window
        if window is None or not 0 <= row < len(window.ranks):
            return None
        near_ns = (window.end_ns - window.start_ns) * _CLICK_TOLERANCE
        away_ns = pl.max_horizontal(pl.col("start_ns") - time_ns, time_ns - pl.col("end_ns"), 0)
        for calls in (window.calls, window.in_flight):
            if calls is not None and window.ranks_per_lane == 1:
                hit = calls.filter(away_ns <= near_ns, rank=window.ranks[row]).drop_nulls("file")
                if hit.height:
                    return Pick(lines=(Site(*hit.sort(away_ns)["file", "line"].row(0)),))
        first = row - row % window.ranks_per_lane
        return Pick(format_ranks(window.ranks[first : first + window.ranks_per_lane]))

    def _set_ranks(self, ranks: Sequence[int]) -> None:
        figures.set_rank_rows(self.figure, ranks)
        middles = np.arange(len(ranks) * (len(ranks) <= raster.MOST_LANES_WITH_BARS), dtype=float)
        self._tracks.data = {"y0": middles - raster.FILL / 2, "y1": middles + raster.FILL / 2}

    def _draw_arrows(self, window: Window, rows: pl.DataFrame, focus: Focus) -> None:
        if window.messages is None:
            figures.clear(self._arrows)
            return
        chosen = pl.any_horizontal(pl.col("source", "dest").is_in(focus.ranks), not focus.ranks)
        ends = (
            window.messages.filter(chosen)
            .join(rows.select(source="rank", y_start="row"), on="source")
            .join(rows.select(dest="rank", y_end="row"), on="dest")
            .select(
                "y_start",
                "y_end",
                x_start=pl.col("sent_ns") / 1e9,
                x_end=pl.col("received_ns") / 1e9,
            )
        )
        figures.fill(self._arrows, figures.columns(ends))
        alpha = 0.3 if focus.lines or ends.height > _MOST_BOLD_ARROWS else 0.85
        self._arrow.line_alpha = self._arrow.end.fill_alpha = self._arrow.end.line_alpha = alpha

    def _draw_image(self, window: Window) -> None:
        self.families = set()
        if window.by_family is not None:
            pixels = raster.paint(window.by_family)
            present = window.by_family[: len(FAMILIES)].any(axis=(1, 2))
            self.families = {FAMILIES[index] for index in np.flatnonzero(present)}
        elif window.in_mpi is not None:
            pixels = raster.paint(window.in_mpi[None], raster.ANY_CALL)
        else:
            figures.clear(self._image)
            return
        lanes = -(-len(window.ranks) // window.ranks_per_lane)
        image = {
            "image": [pixels],
            "x": [window.start_ns / 1e9],
            "dw": [(window.end_ns - window.start_ns) / 1e9],
            "y": [-0.5],
            "dh": [lanes * window.ranks_per_lane],
        }
        figures.fill(self._image, image)


def _rows(ranks: Sequence[int]) -> pl.DataFrame:
    return pl.select(rank=pl.Series(ranks, dtype=pl.Int32), row=pl.int_range(len(ranks)))


def _by_lane(in_flight: pl.DataFrame, per_lane: int) -> pl.DataFrame:
    """Where ranks share a lane, their oldest call stands for the others and fills it."""
    if per_lane == 1:
        return in_flight
    return (
        in_flight.with_columns(pl.col("row") // per_lane * per_lane + (per_lane - 1) / 2)
        .sort("start_ns")
        .unique("row", keep="first", maintain_order=True)
        .with_columns(slot=0, slots=1, height=per_lane)
    )
