"""Messages as arrows, with tooltips, in a plot that has a row for each rank."""

from typing import Any

import polars as pl
from bokeh.models import CustomJSHover
from bokeh.models.annotations.arrows import Arrow, VeeHead

from mpiscope._wording import bytes_text
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.widgets.focus import Focus

# More would hide the calls.
_MOST_BOLD = 100
_ENDS = ("x_start", "y_start", "x_end", "y_end")
_POINTER_WIDTH_PX = 8


class Arrows:
    def __init__(self, plot: Any) -> None:
        self._arrows = figures.source(*_ENDS, "source", "dest", "tag", "size", "took_ns")
        ends: Any = {name: name for name in _ENDS}
        self.model: Any = Arrow(end=VeeHead(size=8), source=self._arrows, **ends)
        plot.add_layout(self.model)
        # Bokeh's arrows cannot be pointed at, so an invisible line lies along each.
        lines = plot.segment(
            *_ENDS, source=self._arrows, line_alpha=0, line_width=_POINTER_WIDTH_PX
        )
        tips = {
            "message": "rank @source to rank @dest (tag @tag{0}, @size)",
            "sent": "@x_start{0.000000} s",
            "received": "@took_ns{ns} later",
        }
        formatters = {"@took_ns": CustomJSHover(code=figures.DURATION_JS)}
        # The tooltip of a call that the arrow crosses lies above the pointer.
        figures.add_hover(
            plot, lines, tips, formatters=formatters, limit=2, attachment="below",
            point_policy="follow_mouse",
        )  # fmt: skip

    def draw(self, messages: pl.DataFrame | None, rows: pl.DataFrame, focus: Focus) -> None:
        """`rows` has the `row` of each `rank`."""
        if messages is None:
            figures.clear(self._arrows)
            return
        chosen = pl.any_horizontal(pl.col("source", "dest").is_in(focus.ranks), not focus.ranks)
        shown = (
            messages.filter(chosen)
            .join(rows.select(source="rank", y_start="row"), on="source")
            .join(rows.select(dest="rank", y_end="row"), on="dest")
        )
        sent, received = pl.col("sent_ns"), pl.col("received_ns")
        numbers = shown.select(
            "y_start", "y_end", "source", "dest", "tag",
            x_start=sent / 1e9, x_end=received / 1e9, took_ns=received - sent,
        )  # fmt: skip
        sizes = ["size unknown" if size is None else bytes_text(size) for size in shown["bytes"]]
        figures.fill(self._arrows, figures.columns(numbers) | {"size": sizes})
        alpha = 0.3 if focus.lines or shown.height > _MOST_BOLD else 0.85
        self.model.line_alpha = self.model.end.fill_alpha = self.model.end.line_alpha = alpha
