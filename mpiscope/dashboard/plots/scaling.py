"""The two figures of a scaling study. They are drawn as SVG, and read as well in grey."""

import math
from collections.abc import Sequence
from typing import Any

from bokeh.models import FixedTicker, NoOverlap, NumeralTickFormatter, Range1d
from bokeh.models.annotations.legends import Legend
from bokeh.plotting import figure

from mpiscope.recording import Row

# Label, colour, dashes and marker. The colours are Okabe and Ito's.
_EFFICIENCIES = {
    "global": ("Global", "#000000", "solid", "circle"),
    "parallel": ("Parallel", "#0072b2", "8 3", "square"),
    "load_balance": ("Load balance", "#d55e00", "2 2", "triangle"),
    "communication": ("Communication", "#009e73", "8 3 2 3", "inverted_triangle"),
    "computation": ("Computation", "#cc79a7", "4 4", "diamond"),
}
# The room at each end of a logarithmic axis, as a factor.
_MARGIN = 1.12


def speedup_figure(runs: Sequence[Row], weak: bool) -> figure:
    ranks, speedups = ([run[name] for run in runs] for name in ("ranks", "speedup"))
    ideal = [count / ranks[0] for count in ranks]
    least, most = min(*speedups, *ideal) / _MARGIN, max(*speedups, *ideal) * _MARGIN
    base = f" over {ranks[0]:,} ranks" if ranks[0] > 1 else ""
    label = f"{'Scaled speedup' if weak else 'Speedup'}{base}"
    plot = _figure(ranks, label, y_axis_type="log", y_range=(least, most))
    powers = range(math.floor(math.log2(least)), math.ceil(math.log2(most)) + 1)
    steps = (1, 1.25, 1.5, 1.75) if most < 3 * least else (1,)
    plot.yaxis.ticker = FixedTicker(ticks=[step * 2.0**power for power in powers for step in steps])
    reference = plot.line(ranks, ideal, color="#666666", line_dash="6 4", line_width=1.5)
    measured = _series(plot, ranks, speedups, "#000000", "solid", "circle")
    _add_legend(plot, [("Measured", measured), ("Ideal", [reference])], "top_left")
    return plot


def efficiency_figure(runs: Sequence[Row]) -> figure:
    ranks = [run["ranks"] for run in runs]
    # Computation can take less time in all on more ranks, as when the data come to fit a cache.
    most = max(1, *(run[name] or 0 for run in runs for name in _EFFICIENCIES))
    plot = _figure(ranks, "Efficiency", y_range=(0, most * 1.05))
    items = []
    for name, (label, *look) in _EFFICIENCIES.items():
        values = [math.nan if run[name] is None else run[name] for run in runs]
        items.append((label, _series(plot, ranks, values, *look)))
    _add_legend(plot, items, "bottom_left")
    return plot


def _figure(ranks: list[int], label: str, **y_axis: Any) -> figure:
    plot = figure(
        frame_width=400,
        frame_height=290,
        x_axis_type="log",
        x_range=Range1d(start=ranks[0] / _MARGIN, end=ranks[-1] * _MARGIN),
        x_axis_label="MPI ranks",
        y_axis_label=label,
        output_backend="svg",
        tools="",
        toolbar_location=None,
        outline_line_color="#000000",
        min_border=14,
        **y_axis,
    )
    plot.xaxis.ticker = FixedTicker(ticks=sorted(set(ranks)))
    plot.axis.formatter = NumeralTickFormatter(format="0,0.[000]")
    plot.axis.major_label_policy = NoOverlap()
    plot.axis.minor_tick_line_color = None
    plot.axis.axis_label_text_font_style = "normal"
    plot.axis.axis_label_text_font_size, plot.axis.major_label_text_font_size = "16px", "14px"
    plot.axis.axis_label_text_color = plot.axis.major_label_text_color = "#000000"
    return plot


def _series(
    plot: figure, x: list[int], y: list[float], color: str, dashes: str, marker: str
) -> list[Any]:
    line = plot.line(x, y, color=color, line_dash=dashes, line_width=1.5)
    # Open markers show each other where two series agree.
    size, fill = (6, color) if dashes == "solid" else (11, None)
    return [line, plot.scatter(x, y, marker=marker, size=size, line_color=color, fill_color=fill)]


def _add_legend(plot: figure, items: list[tuple[str, list[Any]]], corner: Any) -> None:
    legend = Legend(
        items=items,
        location=corner,
        glyph_width=32,
        spacing=0,
        margin=2,
        background_fill_alpha=0.7,
        border_line_color=None,
        label_text_color="#000000",
        label_text_font_size="14px",
    )
    plot.add_layout(legend)
