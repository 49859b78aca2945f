"""The timeline's plot: a lane for each rank, as rectangles or as one image."""

from typing import Any

import numpy as np
import polars as pl
from bokeh.models import ColumnDataSource, LinearColorMapper
from bokeh.models.annotations.arrows import Arrow, VeeHead
from bokeh.models.tools import PanTool, WheelZoomTool

from mpiscope.analysis.timeline import Window
from mpiscope.analysis.wording import bytes_text, place_text
from mpiscope.dashboard import palette, plots, raster, units
from mpiscope.recording.schema import FAMILIES

_BOX = {"left": "left", "right": "right", "top": "top", "bottom": "bottom"}
_DETAILS = ["function", "where", "code", "began", "lasted", "what"]


class Lanes:
    def __init__(self) -> None:
        # Those in the last image.
        self.families: set[str] = set()
        self._image = plots.source("image", "x", "y", "dw", "dh")
        self._calls = plots.source(*_BOX, *_DETAILS, "color", "alpha")
        self._in_flight = plots.source(*_BOX, *_DETAILS, "color", "alpha")
        self._holes = plots.source(*_BOX, "count")
        self._arrows = plots.source("x_start", "y_start", "x_end", "y_end")
        self._ranks = 0

        self.figure = plot = plots.time_plot("rank")
        plots.count_ranks(plot.yaxis)
        plot.ygrid.visible = False
        plot.x_range.min_interval = 1e-7
        pan = PanTool(dimensions="width")
        wheel = WheelZoomTool(dimensions="width", maintain_focus=False, speed=1 / 300)
        plot.add_tools(pan, wheel)
        plot.toolbar.active_drag, plot.toolbar.active_scroll = pan, wheel

        self._tracks = plots.source("y0", "y1")
        plot.hstrip(y0="y0", y1="y1", source=self._tracks, color="#8888881a", line_color=None)
        mapper = LinearColorMapper(palette=raster.COLORS, low=-0.5, high=len(raster.COLORS) - 0.5)
        plot.image("image", "x", "y", "dw", "dh", source=self._image, color_mapper=mapper)
        # The outline keeps a call that is shorter than a pixel in sight.
        calls = plot.quad(**_BOX, source=self._calls, color="color", fill_alpha="alpha")
        in_flight = plot.quad(
            **_BOX, source=self._in_flight, color="color", fill_alpha=0.45,
            hatch_pattern="\\", hatch_color="color", hatch_weight=3,
        )  # fmt: skip
        holes = plot.quad(
            **_BOX, source=self._holes, fill_color=palette.LOSS, fill_alpha=0.14, line_alpha=0.5,
            line_color=palette.LOSS, hatch_pattern="/", hatch_color=palette.LOSS, hatch_alpha=0.7,
        )  # fmt: skip
        ends = {name: name for name in self._arrows.column_names}
        self._arrow: Any = Arrow(end=VeeHead(size=8), source=self._arrows, **ends)
        plot.add_layout(self._arrow)
        details = {"call": "@function @what", "at": "@where", "code": "@code", "began": "@began"}
        plots.add_hover(plot, calls, {**details, "lasted": "@lasted"}, limit=3)
        plots.add_hover(plot, in_flight, {**details, "so far": "@lasted"})
        plots.add_hover(plot, holes, {"calls dropped": "@count{0,0}"})

    def draw(self, window: Window) -> None:
        if len(window.ranks) != self._ranks:
            self._make_room(window)
        self._draw_image(window)
        no_calls = window.in_flight.clear()
        _fill(self._calls, _boxes(no_calls if window.calls is None else window.calls, window))
        _fill(self._in_flight, _boxes(window.in_flight, window))
        rank = pl.col("rank")
        holes = window.holes.select(
            *_edges(window), "count",
            top=(rank - 0.5).fill_null(-0.5), bottom=(rank + 0.5).fill_null(self._ranks - 0.5),
        )  # fmt: skip
        _fill(self._holes, plots.columns(holes))
        arrows: dict[str, Any] = {name: [] for name in self._arrows.column_names}
        if window.messages is not None:
            ends = window.messages.select(
                x_start=pl.col("sent_ns") / 1e9, y_start="source",
                x_end=pl.col("received_ns") / 1e9, y_end="dest",
            )  # fmt: skip
            arrows = plots.columns(ends)
        _fill(self._arrows, arrows)

    def ink(self, color: str) -> None:
        self._arrow.line_color = color
        self._arrow.end.update(fill_color=color, line_color=color)

    def _make_room(self, window: Window) -> None:
        self._ranks = len(window.ranks)
        plots.set_range(self.figure.y_range, len(window.ranks) - 0.5, -0.5)
        middles = np.arange(
            len(window.ranks) if len(window.ranks) <= raster.MOST_BARRED_LANES else 0, dtype=float
        )
        self._tracks.data = {"y0": middles - raster.FILL / 2, "y1": middles + raster.FILL / 2}

    def _draw_image(self, window: Window) -> None:
        self.families = set()
        if window.by_family is not None:
            pixels = raster.paint(window.by_family)
            self.families = {FAMILIES[i] for i in np.flatnonzero(window.by_family.any(axis=(1, 2)))}
        elif window.in_mpi is not None:
            pixels = raster.paint(window.in_mpi[None], raster.ANY_CALL)
        else:
            _fill(self._image, {name: [] for name in self._image.column_names})
            return
        lanes = -(-len(window.ranks) // window.ranks_per_lane)
        self._image.data = {
            "image": [pixels],
            "x": [window.start_ns / 1e9],
            "dw": [(window.end_ns - window.start_ns) / 1e9],
            "y": [-0.5],
            "dh": [lanes * window.ranks_per_lane],
        }


def _fill(source: ColumnDataSource, data: dict[str, Any]) -> None:
    """Replace a source's data, but send nothing where it stays empty."""
    if any(len(values) for values in (*data.values(), *source.data.values())):
        source.data = data


def _edges(window: Window) -> list[pl.Expr]:
    """Cut to the neighbourhood of the span, as a canvas cannot draw a shape of any size."""
    length_ns = window.end_ns - window.start_ns
    near = (window.start_ns - 10 * length_ns, window.end_ns + 10 * length_ns)
    return [
        (pl.col(time).clip(*near) / 1e9).alias(side)
        for time, side in (("start_ns", "left"), ("end_ns", "right"))
    ]


def _boxes(calls: pl.DataFrame, window: Window) -> dict[str, Any]:
    height = raster.FILL / pl.col("slots")
    top = pl.col("rank") - raster.FILL / 2 + pl.col("slot") * height
    other = palette.FAMILY_COLORS["other"]
    boxes = calls.select(
        *_edges(window),
        pl.col("function", "code").fill_null(""),
        top=top,
        bottom=top + height,
        color=pl.col("family").replace_strict(palette.FAMILY_COLORS, default=other),
    )
    rows = calls.to_dicts()
    return plots.columns(boxes) | {
        "alpha": np.array([0.4 if call.get("repeats", 1) > 1 else 0.85 for call in rows]),
        "where": [place_text(call["file"], call["line"]) for call in rows],
        "began": [f"{call['start_ns'] / 1e9:.6f} s" for call in rows],
        "lasted": [units.duration(call["end_ns"] - call["start_ns"]) for call in rows],
        "what": [_arguments(call) for call in rows],
    }


def _arguments(call: dict[str, Any]) -> str:
    parts = []
    if call.get("repeats", 1) > 1:
        parts.append(f"{call['repeats']:,} polls")
    if call["peer"] is not None:
        parts.append(f"{'root' if call['family'] == 'collective' else 'peer'} {call['peer']}")
    if call["tag"] is not None:
        parts.append(f"tag {call['tag']}")
    for verb in ("sent", "received"):
        if size := call.get(f"{verb}_bytes"):
            parts.append(f"{verb} {bytes_text(size)}")
    return f"({', '.join(parts)})" if parts else ""
