"""Who sends how much to whom, and in what sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from bokeh.models import CustomJSTickFormatter, LinearColorMapper
from bokeh.palettes import Viridis256

from mpiscope.analysis import hotspots, tables
from mpiscope.analysis.hotspots import Matrix
from mpiscope.analysis.selection import EVERYTHING, Selection
from mpiscope.analysis.wording import bytes_text, count_text
from mpiscope.dashboard import controls, markup, palette, plots
from mpiscope.dashboard.markup import muted, tag
from mpiscope.dashboard.view import Card, Host, View, screen_height
from mpiscope.recording.reader import Snapshot

_HEIGHT = screen_height(360, 760, 290)
_MOST_LABELLED = 6
_SCALE = Viridis256[30:231]
# The axis counts size classes: class n begins at 2 ** (n - 1) bytes.
_SIZE_TICKS = """
if (tick < 1) return "0 B"
const unit = Math.floor((tick - 1) / 10)
return `${2 ** (tick - 1 - 10 * unit)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit]}`
"""


@dataclass(frozen=True)
class Traffic:
    matrix: Matrix
    sizes: pl.DataFrame
    measure: str
    whole_run: bool
    gaps: tuple[str, ...]


class Messages(View[Traffic]):
    name = "messages"
    title = "Messages"
    reading = (
        "Each cell is what the rank of its row sent to the rank of its column, "
        "counting point-to-point messages only."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._measure = controls.choice({"Bytes": "bytes", "Messages": "messages"}, "bytes")
        self.refresh_on(self._measure)
        self._cells = plots.source("image", "messages", "bytes", "side")
        self._labels = plots.source("x", "y", "text", "color")
        self._bars = plots.source("left", "right", "messages", "sizes", "bytes")
        self._mapper = LinearColorMapper(palette=_SCALE, low=0, high=1, nan_color="#8888881a")
        self._matrix = Card(
            "Rank to rank", self._matrix_plot(), [self._measure], width_px=400, height=_HEIGHT
        )
        self._sizes = Card("Message sizes", self._size_plot(), width_px=380, height=_HEIGHT)
        self.cards = [self._matrix, self._sizes]

    def _matrix_plot(self) -> Any:
        plot = plots.plot("receiver (rank)", "sender (rank)")
        plots.count_ranks(plot.xaxis)
        plots.count_ranks(plot.yaxis)
        plot.ygrid.visible = False
        cells = plot.image(
            "image",
            -0.5,
            -0.5,
            "side",
            "side",
            source=self._cells,
            color_mapper=self._mapper,
        )
        plot.text(
            "x", "y", "text", source=self._labels, text_color="color", text_font_size="13px",
            text_align="center", text_baseline="middle",
        )  # fmt: skip
        pair = {"sender": "$y{0}", "receiver": "$x{0}"}
        plots.add_hover(plot, cells, {**pair, "messages": "@messages{0,0}", "bytes": "@bytes{0,0}"})
        return plot

    def _size_plot(self) -> Any:
        plot = plots.plot("size of a message", "messages")
        plots.count_ranks(plot.xaxis)
        plot.xaxis.ticker.desired_num_ticks = 5
        plot.xaxis.formatter = CustomJSTickFormatter(code=_SIZE_TICKS)
        plot.yaxis.ticker.min_interval = 1
        plot.min_border_right = 28
        bars = plot.quad(
            left="left", right="right", bottom=0, top="messages", source=self._bars,
            color=palette.FAMILY_COLORS["send"],
        )  # fmt: skip
        tips = {"size": "@sizes", "messages": "@messages{0,0}", "in all": "@bytes"}
        plots.add_hover(plot, bars, tips, mode="vline")
        return plot

    def settings(self) -> str:
        return str(self._measure.value)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: str) -> Traffic:
        matrix = hotspots.matrix(snapshot, selection)
        sizes = tables.message_sizes(snapshot, selection)
        whole_run = selection == EVERYTHING
        return Traffic(matrix, sizes.table, settings, whole_run, (*matrix.gaps, *sizes.gaps))

    def draw(self, result: Traffic) -> None:
        if result.sizes.is_empty():
            where = "has been recorded" if result.whole_run else "was sent within the filter"
            self._matrix.say(f"No point-to-point message {where}. Collectives are in Call sites.")
            self._sizes.say("There are no messages to measure.")
            return
        self._draw_matrix(result.matrix, result.measure)
        self._draw_sizes(result.sizes)

    def _draw_matrix(self, matrix: Matrix, measure: str) -> None:
        values = matrix.bytes if measure == "bytes" else matrix.messages
        spell = bytes_text if measure == "bytes" else "{:,.0f}".format
        used = matrix.messages > 0
        self._mapper.high = most = max(float(values.max()), 1)
        self._cells.data = {
            "image": [np.where(used, values, np.nan).astype(np.float32)],
            "messages": [matrix.messages],
            "bytes": [matrix.bytes],
            "side": [len(values) * matrix.ranks_per_cell],
        }
        senders, receivers = np.nonzero(used & (matrix.ranks <= _MOST_LABELLED))
        shown = values[senders, receivers]
        self._labels.data = {
            "x": receivers.tolist(),
            "y": senders.tolist(),
            "text": [spell(value) for value in shown],
            "color": ["#111" if value > 0.55 * most else "#fff" for value in shown],
        }
        plots.set_range(self._matrix.figure.x_range, -0.5, matrix.ranks - 0.5)
        plots.set_range(self._matrix.figure.y_range, matrix.ranks - 0.5, -0.5)
        ramp = tag("i", cls="ramp", style=f"background:linear-gradient(90deg,{_stops()})")
        limit = bytes_text(most) if measure == "bytes" else count_text(int(most), "message")
        per_cell = matrix.ranks_per_cell
        note = muted(f"A cell holds {per_cell} ranks a side.") if per_cell > 1 else None
        self._matrix.show(tag("div", tag("span", "0", ramp, limit), note, cls="legend"))

    def _draw_sizes(self, sizes: pl.DataFrame) -> None:
        rows = sizes.to_dicts()
        edge = pl.col("size_class").cast(pl.Float64)
        self._bars.data = plots.columns(
            sizes.select("messages", left=edge + 0.06, right=edge + 0.94)
        ) | {
            "sizes": [f"{row['min_bytes']:,} to {row['max_bytes']:,} B" for row in rows],
            "bytes": [bytes_text(row["bytes"]) for row in rows],
        }
        plot = self._sizes.figure
        plots.set_range(plot.x_range, max(rows[0]["size_class"] - 3, 0), rows[-1]["size_class"] + 4)
        plots.set_range(plot.y_range, 0, 1.08 * max(row["messages"] for row in rows))
        count, size = sizes.select(pl.sum("messages", "bytes")).row(0)
        summary = f"{count_text(count, 'message')}, {bytes_text(size)} in all"
        self._sizes.show(tag("div", markup.muted(summary), cls="legend"))


def _stops() -> str:
    return ",".join(_SCALE[::25])
