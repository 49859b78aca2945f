"""A value for each pair of ranks, as one image."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from bokeh.events import Tap
from bokeh.models import LinearColorMapper
from bokeh.palettes import Viridis256
from markupsafe import Markup

from mpiscope._wording import consecutive_ranges
from mpiscope.analysis.query.activity import Floats
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.focus import Pick, format_ranks
from mpiscope.dashboard.widgets.markup import muted, tag

_SCALE = Viridis256[30:231]
_DARK, _LIGHT = "#111", "#fff"
_MOST_LABELLED = 6
_OUTLINE = {"line_color": palette.CHOSEN, "line_width": 3, "fill_color": None}


class Heatmap:
    """`rows` and `columns` label the axes, and `tips` maps a tooltip's labels to `draw`'s fields.

    A click calls `on_pick` with the ranks of its row.
    """

    def __init__(
        self, on_pick: Callable[[Pick], None] | None, rows: str, columns: str, tips: dict[str, str]
    ) -> None:
        self._on_pick = on_pick
        self._ranks = self._per_cell = 1
        self._cells = figures.source("image", "side", *tips.values())
        # With a column of colours, BokehJS throws if the labels become fewer while it updates them.
        self._labels = {color: figures.source("x", "y", "text") for color in (_DARK, _LIGHT)}
        self._chosen = figures.source("low", "high")
        self._mapper = LinearColorMapper(palette=_SCALE, low=0, high=1, nan_color=palette.TRACK)
        self.figure = plot = figures.plot(columns, rows)
        plot.ygrid.visible = False
        for axis in (plot.xaxis, plot.yaxis):
            figures.use_integer_ticks(axis)
        cells = plot.image(
            "image", -0.5, -0.5, "side", "side", source=self._cells, color_mapper=self._mapper
        )
        for color, labels in self._labels.items():
            plot.text(
                "x", "y", "text", source=labels, text_color=color,
                text_font_size="1em", text_align="center", text_baseline="middle",
            )  # fmt: skip
        for strip in (plot.hstrip, plot.vstrip):
            strip("low", "high", source=self._chosen, **_OUTLINE)
        fields = {label: f"@{field}{{0,0}}" for label, field in tips.items()}
        figures.add_hover(plot, cells, {rows: "$y{0}", columns: "$x{0}", **fields})
        if on_pick is not None:
            plot.on_event(Tap, self._on_tap)

    def draw(
        self,
        values: Floats,
        ranks: int,
        chosen: Sequence[int],
        format_value: Callable[[float], str],
        **fields: Floats,
    ) -> Markup:
        """`values` is NaN where a cell is unused. Returns the legend."""
        self._ranks, self._per_cell = ranks, -(-ranks // len(values))
        used = ~np.isnan(values)
        self._mapper.high = most = float(values[used].max(initial=1))
        images = {"image": values.astype(np.float32), **fields}
        side = len(values) * self._per_cell
        figures.fill(
            self._cells, {name: [grid] for name, grid in images.items()} | {"side": [side]}
        )
        labelled, is_bright = used & (ranks <= _MOST_LABELLED), values > 0.55 * most
        for color, suits in ((_DARK, is_bright), (_LIGHT, ~is_bright)):
            rows, columns = np.nonzero(labelled & suits)
            texts = [format_value(value) for value in values[rows, columns]]
            labels = {"x": columns.tolist(), "y": rows.tolist(), "text": texts}
            figures.fill(self._labels[color], labels)
        bands = np.array(
            consecutive_ranges(rank // self._per_cell for rank in chosen), float
        ).reshape(-1, 2)
        edges = (bands + np.array([0, 1])) * self._per_cell - 0.5
        figures.fill(self._chosen, {"low": edges[:, 0].tolist(), "high": edges[:, 1].tolist()})
        figures.set_range(self.figure.x_range, -0.5, ranks - 0.5)
        figures.set_range(self.figure.y_range, ranks - 0.5, -0.5)
        stops = ",".join(_SCALE[::25])
        ramp = tag("i", cls="ramp", style=f"background:linear-gradient(90deg,{stops})")
        note = muted(f"A cell holds {self._per_cell} ranks a side.") if self._per_cell > 1 else None
        return tag("div", tag("span", "0", ramp, format_value(most)), note, cls="legend")

    def _on_tap(self, event: Any) -> None:
        if self._on_pick and 0 <= (rank := round(event.y)) < self._ranks:
            first = rank - rank % self._per_cell
            self._on_pick(Pick(format_ranks(range(self._ranks)[first : first + self._per_cell])))
