"""Who sends how much to whom, and in what sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from bokeh.models import CustomJSTickFormatter

from mpiscope._wording import bytes_text, count_text
from mpiscope.analysis.query import profiles
from mpiscope.analysis.query.profiles import Matrix
from mpiscope.analysis.query.selection import EVERYTHING, Selection
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.plots.heatmap import Heatmap
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.widgets import inputs, markup, palette
from mpiscope.dashboard.widgets.card import Card, screen_height
from mpiscope.dashboard.widgets.focus import of_all_ranks
from mpiscope.dashboard.widgets.markup import tag
from mpiscope.recording.snapshot import Snapshot

_HEIGHT = screen_height(360, 760, 270)
# The axis counts size classes: class n begins at 2 ** (n - 1) bytes.
_SIZE_TICKS = """
if (tick < 1) return "0 B"
const unit = Math.floor((tick - 1) / 10)
return `${2 ** (tick - 1 - 10 * unit)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit]}`
"""


@dataclass(frozen=True)
class MessagesData:
    matrix: Matrix
    measure: str
    whole_run: bool
    gaps: tuple[str, ...]


class MessagesView(View[MessagesData]):
    name = "messages"
    title = "Messages"
    help_text = (
        "Each cell is what the rank of its row sent to the rank of its column, point to point."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        measures = {"Bytes": "bytes", "Messages": "messages"}
        self._measure = inputs.RadioButtons("Measure", measures, page.refresh)
        self._cells = Heatmap(
            page.pick, "sender", "receiver", {"messages": "messages", "bytes": "bytes"}
        )
        self._bars = figures.source("left", "right", "messages", "sizes", "bytes")
        self._matrix = Card(
            "Rank to rank", self._cells.figure, [self._measure.layout], width_px=400, height=_HEIGHT
        )
        self._sizes = Card("Message sizes", self._size_plot(), width_px=380, height=_HEIGHT)
        self.cards = [self._matrix, self._sizes]

    def _size_plot(self) -> Any:
        plot = figures.plot("size of a message", "messages")
        figures.use_integer_ticks(plot.xaxis)
        plot.xaxis.ticker.desired_num_ticks = 5
        plot.xaxis.formatter = CustomJSTickFormatter(code=_SIZE_TICKS)
        plot.yaxis.ticker.min_interval = 1
        plot.min_border_right = 28
        bars = plot.quad(
            left="left", right="right", bottom=0, top="messages", source=self._bars,
            color=palette.FAMILY_COLORS["send"],
        )  # fmt: skip
        tips = {"size": "@sizes", "messages": "@messages{0,0}", "in all": "@bytes"}
        figures.add_hover(plot, bars, tips, mode="vline")
        return plot

    def settings(self) -> str:
        return str(self._measure.value)

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: str) -> MessagesData:
        matrix = profiles.matrix(snapshot, selection)
        whole_run = of_all_ranks(selection) == EVERYTHING
        return MessagesData(matrix, settings, whole_run, matrix.gaps)

    def draw(self, result: MessagesData) -> None:
        where = "has been recorded" if result.whole_run else "was sent within the filter"
        if result.matrix.messages.any():
            self._draw_matrix(result.matrix, result.measure)
        else:
            self._matrix.show_empty(
                f"No point-to-point message {where}. Collectives are in Call sites."
            )
        self._sizes.set_title(f"Sizes sent by {self.focus.ranks_text}")
        if result.matrix.sizes.is_empty():
            self._sizes.show_empty("There are no messages to measure.")
        else:
            self._draw_sizes(result.matrix.sizes)

    def _draw_matrix(self, matrix: Matrix, measure: str) -> None:
        values = matrix.bytes if measure == "bytes" else matrix.messages
        legend = self._cells.draw(
            np.where(matrix.messages > 0, values, np.nan),
            matrix.ranks,
            self.focus.ranks,
            bytes_text if measure == "bytes" else "{:,.0f}".format,
            messages=matrix.messages,
            bytes=matrix.bytes,
        )
        self._matrix.show(legend)

    def _draw_sizes(self, sizes: pl.DataFrame) -> None:
        rows = sizes.to_dicts()
        edge = pl.col("size_class").cast(pl.Float64)
        bars = figures.columns(sizes.select("messages", left=edge + 0.06, right=edge + 0.94)) | {
            "sizes": [f"{row['min_bytes']:,} to {row['max_bytes']:,} B" for row in rows],
            "bytes": [bytes_text(row["bytes"]) for row in rows],
        }
        figures.fill(self._bars, bars)
        plot = self._sizes.figure
        figures.set_range(
            plot.x_range, max(rows[0]["size_class"] - 3, 0), rows[-1]["size_class"] + 4
        )
        figures.set_range(plot.y_range, 0, 1.08 * max(row["messages"] for row in rows))
        count, size = sizes.select(pl.sum("messages", "bytes")).row(0)
        summary = f"{count_text(count, 'message')}, {bytes_text(size)} in all"
        self._sizes.show(tag("div", markup.muted(summary), cls="legend"))
