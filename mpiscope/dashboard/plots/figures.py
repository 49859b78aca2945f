"""Figures with the dashboard's look, and axes that carry their units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from bokeh.models import AdaptiveTicker, ColumnDataSource, CustomJSTickFormatter, HoverTool, Range1d
from bokeh.plotting import figure

from mpiscope.dashboard.widgets import palette

_FEWEST_ROWS = 3
_ON_WHITE = palette.TEXT_COLORS[False]

# As many decimals as tell the ticks apart, however far the axis is zoomed.
_SECONDS_TICKS_JS = """
const step = ticks.length > 1 ? ticks[1] - ticks[0] : 1
return tick.toFixed(Math.min(9, Math.max(0, Math.ceil(-Math.log10(step) - 1e-3))))
"""
_COMPACT_TICKS_JS = """
return tick.toLocaleString("en", {notation: "compact", maximumSignificantDigits: 6})
    .replace("K", "k").replace("B", "G")
"""
_RANK_TICKS_JS = 'return ranks[tick] ?? ""'
# For a `CustomJSHover`.
DURATION_JS = """
const units = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]]
const [unit, scale] = units.find(([, ns]) => value >= ns) ?? ["ns", 1]
return `${(value / scale).toLocaleString("en", {maximumSignificantDigits: 3})} ${unit}`
"""


def plot(x_label: str, y_label: str) -> Any:
    """A figure whose ranges move only through `set_range` and the tools that are added to it."""
    made: Any = figure(
        sizing_mode="stretch_both",
        tools="",
        toolbar_location=None,
        x_range=Range1d(start=0, end=1),
        y_range=Range1d(start=0, end=1),
        x_axis_label=x_label,
        y_axis_label=y_label,
        background_fill_alpha=0,
        border_fill_alpha=0,
        outline_line_color=None,
        # The size grows with the page's text on a wide screen. The colour is for Bokeh's hints.
        styles={"font-size": "0.85rem", "color": _ON_WHITE},
        # Fixed, so that the plot does not jump when a tick's label grows.
        min_border_left=80,
        min_border_right=24,
        min_border_top=10,
    )
    made.axis.axis_label_text_font_style = "normal"
    made.axis.axis_label_text_font_size = made.axis.major_label_text_font_size = "1em"
    made.axis.minor_tick_line_color = None
    made.xgrid.visible = False
    made.yaxis.ticker.desired_num_ticks = 4
    made.yaxis.formatter = CustomJSTickFormatter(code=_COMPACT_TICKS_JS)
    return made


def time_plot(y_label: str) -> Any:
    made = plot("time since the start (s)", y_label)
    made.xaxis.formatter = CustomJSTickFormatter(code=_SECONDS_TICKS_JS)
    return made


def use_integer_ticks(axis: Any) -> None:
    """Puts an axis's ticks on whole numbers, written in full."""
    axis.ticker = AdaptiveTicker(min_interval=1, num_minor_ticks=0, desired_num_ticks=8)
    axis.formatter = CustomJSTickFormatter(code="return tick.toFixed(0)")


def set_rank_rows(target: Any, ranks: Sequence[int]) -> None:
    """Gives each of `ranks` a row, from the top. One or two rows do not grow to fill the plot."""
    spare = max(_FEWEST_ROWS - len(ranks), 0) / 2
    set_range(target.y_range, len(ranks) - 0.5 + spare, -0.5 - spare)
    # Not `major_label_overrides`: the browser goes on drawing one that has been removed.
    target.yaxis.formatter.update(code=_RANK_TICKS_JS, args={"ranks": list(ranks)})
    target.yaxis.ticker.desired_num_ticks = 20 if len(ranks) <= 16 else 8


def set_range(axis_range: Any, start: float, end: float) -> None:
    axis_range.update(start=start, end=end if end != start else start + 1)


def add_hover(target: Any, renderer: Any, tooltips: dict[str, str], **options: Any) -> None:
    """`tooltips` maps labels to fields, such as "@code". Bokeh shows a field's value as text."""
    # A tooltip is white in both themes, so it cannot take the theme's colours.
    rows = "".join(
        f'<span style="color:#5c6370">{label}</span><span>{fields}</span>'
        for label, fields in tooltips.items()
    )
    grid = (
        "display:grid;grid-template-columns:max-content auto;gap:0 10px;max-width:480px;"
        f"font-size:13px;overflow-wrap:anywhere;color:{_ON_WHITE}"
    )
    template = f'<div style="{grid}">{rows}</div>'
    tool = HoverTool(renderers=[renderer], tooltips=template, **options)
    tool.visible = False
    target.add_tools(tool)


def source(*names: str) -> Any:
    return ColumnDataSource({name: [] for name in names})


def fill(target: ColumnDataSource, data: dict[str, Any]) -> None:
    """Replaces a source's data, but sends the browser nothing if it is the same."""
    if not all(_same(target.data[name], values) for name, values in data.items()):
        target.data = data


def _same(old: Any, new: Any) -> bool:
    if isinstance(new, np.ndarray):
        return np.array_equal(old, new, equal_nan=True)
    if isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    return bool(old == new)


def clear(target: ColumnDataSource) -> None:
    fill(target, {name: [] for name in target.column_names})


def columns(frame: pl.DataFrame) -> dict[str, Any]:
    """Data for a source. Numbers go as floats, since Bokeh sends large integers as JSON."""
    return {
        column.name: column.to_numpy().astype(np.float64)
        if column.dtype.is_numeric()
        else column.to_list()
        for column in frame
    }
