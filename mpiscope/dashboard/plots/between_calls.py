"""The Timeline's marks for what the ranks computed, and for the critical path."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from mpiscope.dashboard.plots import figures, raster
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording import Row

# How many characters of a label fit across the narrowest plot.
_CHARACTERS = 100
# Of the lines with the most time, and of all others.
_OPACITIES, _FAINTEST = (0.85, 0.55, 0.32), 0.16


class SampledLines:
    """Pale boxes behind the calls. Neighbours differ in shade, and a wide one has its name."""

    def __init__(self, plot: Any) -> None:
        names = ("left", "right", "top", "bottom", "alpha", "label", "where", "code")
        self._boxes = figures.source(*names)
        quads = plot.quad(
            "left", "right", "top", "bottom", source=self._boxes, fill_color=palette.COMPUTE,
            fill_alpha="alpha", line_color=None,
        )  # fmt: skip
        self.labels = plot.text(
            "left", "top", "label", source=self._boxes, x_offset=4, y_offset=3,
            text_font_size="0.85em", text_baseline="top",
        ).glyph  # fmt: skip
        tips = {"sampled in": "@where", "code": "@code"}
        figures.add_hover(
            plot, quads, tips, limit=1, attachment="below", point_policy="follow_mouse"
        )

    def draw(self, lines: pl.DataFrame | None, length_ns: int, focus: Focus) -> None:
        """Each line has the `row` of its rank."""
        if lines is None or lines.is_empty():
            figures.clear(self._boxes)
            return
        start, end, row = pl.col("start_ns"), pl.col("end_ns"), pl.col("row")
        alpha = pl.col("order").replace_strict(dict(enumerate(_OPACITIES)), default=_FAINTEST)
        boxes = lines.select(
            left=start / 1e9, right=end / 1e9, top=row - raster.FILL / 2,
            bottom=row + raster.FILL / 2, alpha=alpha,
        )  # fmt: skip
        texts: dict[str, list[str]] = {"label": [], "where": [], "code": []}
        for line in lines.to_dicts():
            short, where = _names(line, focus)
            room = (line["end_ns"] - line["start_ns"]) / length_ns * _CHARACTERS
            fitting = (text for text in (where, short) if len(text) + 1 < room)
            texts["label"].append(next(fitting, ""))
            texts["where"].append(where)
            texts["code"].append(line["code"] or "")
        figures.fill(self._boxes, figures.columns(boxes) | texts)


def line_keys(lines: pl.DataFrame, focus: Focus) -> dict[str, str]:
    """The legend's colours for the lines with the most time."""
    chief = lines.filter(pl.col("order") < len(_OPACITIES)).unique("order").sort("order")
    return {
        _names(line, focus)[1]: f"{palette.COMPUTE}{round(_OPACITIES[line['order']] * 255):02x}"
        for line in chief.to_dicts()
    }


def _names(line: Row, focus: Focus) -> tuple[str, str]:
    """A short name for a line, and a full one."""
    place = focus.place_text(line["file"], line["line"])
    function = None if line["function"] == "<module>" else line["function"]
    return function or place, f"{function} ({place})" if function else place


class PathLine:
    """A line along the lower edge of the lanes on which the critical path lies."""

    def __init__(self, plot: Any) -> None:
        self._runs, self._hops = (figures.source("x0", "y0", "x1", "y1") for _ in range(2))
        for source, width, alpha in ((self._runs, 4, 1.0), (self._hops, 1, 0.45)):
            plot.segment(
                "x0",
                "y0",
                "x1",
                "y1",
                source=source,
                color=palette.PATH,
                line_width=width,
                alpha=alpha,
            )

    def draw(self, path: pl.DataFrame | None, ranks: Sequence[int]) -> None:
        if path is None:
            figures.clear(self._runs)
            figures.clear(self._hops)
            return
        rows = np.searchsorted(ranks, path["rank"].to_numpy()) + raster.FILL / 2 + 0.04
        y = pl.when(pl.col("rank").is_in(ranks)).then(pl.Series(rows))
        runs = path.select(x0=pl.col("start_ns") / 1e9, y0=y, x1=pl.col("end_ns") / 1e9, y1=y)
        following = pl.col("x0", "y0").shift(-1).name.map(lambda name: name.replace("0", "1"))
        hops = runs.select(following, x0="x1", y0="y1").filter(pl.col("x0") == pl.col("x1"))
        figures.fill(self._runs, figures.columns(runs.drop_nulls()))
        figures.fill(self._hops, figures.columns(hops.drop_nulls()))
