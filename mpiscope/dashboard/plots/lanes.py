"""The timeline's plot: a lane for each rank, as rectangles or as one image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from bokeh.core.property.vectorization import Field
from bokeh.models import CustomJSTransform, LinearColorMapper
from bokeh.models.tools import PanTool, ResetTool, WheelZoomTool, ZoomInTool, ZoomOutTool

from mpiscope._wording import consecutive_ranges
from mpiscope.analysis.finding import Site
from mpiscope.analysis.timeline import Window, at_lines
from mpiscope.dashboard.plots import figures, raster
from mpiscope.dashboard.plots.arrows import Arrows
from mpiscope.dashboard.plots.between_calls import PathLine, SampledLines
from mpiscope.dashboard.plots.boxes import CallBoxes, LossBoxes
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks
from mpiscope.recording.schema import FAMILIES

# By how much of the plot's width a click may miss a call.
_CLICK_TOLERANCE = 1 / 400
_STATIC_COLOR_JS = """
return Array(xs.length).fill(document.documentElement.dataset.theme === "dark" ? dark : light)
"""


class Lanes:
    """Draws a `Window` in `figure`, and tells what a click in it chooses.

    A `static` one has no server behind it, and lies in a page that the wheel must scroll.
    """

    def __init__(self, static: bool) -> None:
        self._static = static
        # The families of the calls that are drawn, for the legend.
        self.families: set[str] = set()
        self._window: Window | None = None
        self._image = figures.source("image", "x", "y", "dw", "dh")
        # A track lies behind each lane, and an overlay dims the lanes that are not chosen.
        self._tracks, self._dimmed = figures.source("y0", "y1"), figures.source("y0", "y1")

        self.figure = plot = figures.time_plot("rank")
        plot.ygrid.visible = False
        plot.x_range.update(min_interval=1e-7, bounds=(0, None))
        pan = PanTool(dimensions="width")
        wheel = WheelZoomTool(dimensions="width", maintain_focus=False, speed=1 / 300)
        plot.add_tools(pan, wheel)
        plot.toolbar.active_drag, plot.toolbar.active_scroll = pan, wheel
        figures.use_integer_ticks(plot.yaxis)

        plot.hstrip("y0", "y1", source=self._tracks, color=palette.TRACK, line_color=None)
        self._sampled = SampledLines(plot)
        mapper = LinearColorMapper(palette=raster.COLORS, low=-0.5, high=len(raster.COLORS) - 0.5)
        plot.image("image", "x", "y", "dw", "dh", source=self._image, color_mapper=mapper)
        self._calls = CallBoxes(plot, mapper, returned=True)
        self._in_flight = CallBoxes(plot, mapper, returned=False)
        self._loss_boxes = LossBoxes(plot)
        overlay = plot.hstrip("y0", "y1", source=self._dimmed, fill_alpha=0.72, line_color=None)
        self._overlay = overlay.glyph
        self._arrows = Arrows(plot)
        self._path = PathLine(plot)
        self.recolor(dark=False)
        if static:
            wheel.modifiers = "ctrl"
            pan.visible = wheel.visible = False
            self._add_toolbar()

    def _add_toolbar(self) -> None:
        plot = self.figure
        zooms = (tool(dimensions="width", factor=0.5) for tool in (ZoomOutTool, ZoomInTool))
        plot.add_tools(*zooms, ResetTool())
        plot.toolbar_location, plot.toolbar.logo = "above", None
        plot.select_one(ZoomOutTool).maintain_focus = False

    def draw(self, window: Window, focus: Focus) -> None:
        if self._window is None or window.ranks != self._window.ranks:
            self._set_ranks(window.ranks)
        self._window = window
        if self._static:
            # Nothing outside the window is drawn, which would look as if nothing happened there.
            self.figure.x_range.bounds = (window.start_ns / 1e9, window.end_ns / 1e9)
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
        self._arrows.draw(window.messages, rows, focus)
        dimmed = consecutive_ranges(
            rows.filter(~pl.col("rank").is_in(focus.ranks), bool(focus.ranks))["row"]
        )
        edges = {"y0": [low - 0.5 for low, _ in dimmed], "y1": [high + 0.5 for _, high in dimmed]}
        figures.fill(self._dimmed, edges)

    def draw_compute(
        self, lines: pl.DataFrame | None, path: pl.DataFrame | None, focus: Focus
    ) -> None:
        """Adds the sampled lines and the critical path to the window that was drawn last."""
        window = self._window
        assert window is not None
        lines = None if lines is None else lines.join(_rows(window.ranks), on="rank")
        self._sampled.draw(lines, window.end_ns - window.start_ns, focus)
        self._path.draw(path, window.ranks)

    def recolor(self, dark: bool) -> None:
        self._sampled.labels.text_color = self._color(palette.TEXT_COLORS, dark, "left")
        arrow = self._arrows.model
        arrow.line_color = color = self._color(palette.TEXT_COLORS, dark, "x_start")
        arrow.end.update(fill_color=color, line_color=color)
        self._overlay.fill_color = self._color(palette.PAPER_COLORS, dark, "y0")

    def _color(self, colors: dict[bool, str], dark: bool, column: str) -> Any:
        """A static page's theme is known only in the browser, which colours `column`'s rows."""
        if not self._static:
            return colors[dark]
        args: Any = {"light": colors[False], "dark": colors[True]}
        return Field(column, transform=CustomJSTransform(args=args, v_func=_STATIC_COLOR_JS))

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
