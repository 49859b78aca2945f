"""Calls and lost records as rectangles, with tooltips, in a plot that has a row for each rank."""

from typing import Any

import polars as pl
from bokeh.core.property.vectorization import Field
from bokeh.models import CustomJSHover

from mpiscope._wording import bytes_text
from mpiscope.analysis.query import losses, peers
from mpiscope.analysis.timeline import MOST_LANES, at_lines
from mpiscope.dashboard.plots import figures, raster
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording.schema import FAMILIES

_BOX = {"left": "left", "right": "right", "top": "top", "bottom": "bottom"}
_TOOLTIP_COLUMNS = [
    "function", "family", "file", "line", "code", "repeats", "sent_bytes", "received_bytes",
    "method", "parts", *peers.COLUMNS,
]  # fmt: skip
# Losses that lie closer than this part of the span are drawn as one.
_MERGE_GAP = 1 / 200
_TOOLTIP_JS = "return tooltips.data[format][value]"


class CallBoxes:
    """Calls that have `returned`, or else hatched ones in flight.

    To keep updates small, a box has only numbers. `tooltip` is a row in a table of texts, which
    equal calls share.
    """

    def __init__(self, plot: Any, colors: Any, returned: bool) -> None:
        self._returned = returned
        self._boxes = figures.source(*_BOX, "fill", "edge", "tooltip", "rank", "began", "lasted_ns")
        self._tooltips = figures.source("call", "where", "code")
        edge = Field("edge", transform=colors)
        hatch = {} if returned else {"hatch_pattern": "\\", "hatch_color": edge, "hatch_weight": 3}
        # The outline keeps a call that is shorter than a pixel in sight.
        quads = plot.quad(
            **_BOX, source=self._boxes, fill_color=Field("fill", transform=colors),
            line_color=edge, **hatch,
        )  # fmt: skip
        tips = {
            "call": "@tooltip{call}", "rank": "@rank", "at": "@tooltip{where}",
            "code": "@tooltip{code}", "began": "@began{0.000000} s",
            "lasted" if returned else "so far": "@lasted_ns{ns}",
        }  # fmt: skip
        formatters = {
            "@tooltip": CustomJSHover(args={"tooltips": self._tooltips}, code=_TOOLTIP_JS),
            "@lasted_ns": CustomJSHover(code=figures.DURATION_JS),
        }
        # The middle of a long call may lie outside the plot.
        figures.add_hover(
            plot, quads, tips, formatters=formatters, limit=2, attachment="above",
            point_policy="follow_mouse",
        )  # fmt: skip

    def draw(self, calls: pl.DataFrame, span_ns: tuple[int, int], focus: Focus) -> None:
        """Each call has the `row` of its rank, and may have a `height` in rows."""
        if calls.is_empty():
            figures.clear(self._boxes)
            return
        columns = [name for name in _TOOLTIP_COLUMNS if name in calls.columns]
        tooltips = calls.select(columns).unique().sort(columns).with_row_index("tooltip")
        calls = calls.join(tooltips, on=columns, nulls_equal=True, maintain_order="left")
        height = pl.col("height") if "height" in calls.columns else pl.lit(raster.FILL)
        top = pl.col("row") - height / 2 + pl.col("slot") * height / pl.col("slots")
        kind = pl.col("family").replace_strict(
            FAMILIES, range(len(FAMILIES)), default=FAMILIES.index("other")
        )
        if focus.lines:
            kind = pl.when(at_lines(focus.lines)).then(kind).otherwise(raster.OTHER_LINES)
        pale = pl.col("repeats") > 1 if self._returned else pl.lit(True)
        boxes = calls.select(
            *_edges(span_ns), "tooltip", "rank",
            top=top, bottom=top + height / pl.col("slots"),
            fill=raster.shade(kind, pl.when(pale).then(0.4).otherwise(0.85)),
            edge=raster.shade(kind, pl.lit(1.0)),
            began=pl.col("start_ns") / 1e9, lasted_ns=pl.col("end_ns") - pl.col("start_ns"),
        )  # fmt: skip
        rows = tooltips.to_dicts()
        texts = {
            "call": [_call_text(call) for call in rows],
            "where": [focus.place_text(call["file"], call["line"]) for call in rows],
            "code": [call["code"] or "" for call in rows],
        }
        figures.fill(self._tooltips, texts)
        figures.fill(self._boxes, figures.columns(boxes))


class LossBoxes:
    """Hatches the spans in which records were lost. A loss with no rank covers all rows."""

    def __init__(self, plot: Any) -> None:
        self._boxes = figures.source(*_BOX, "name", "count")
        quads = plot.quad(
            **_BOX, source=self._boxes, fill_color=palette.LOSS, fill_alpha=0.16, line_alpha=0.6,
            line_color=palette.LOSS, hatch_pattern="/", hatch_color=palette.LOSS, hatch_alpha=0.7,
        )  # fmt: skip
        figures.add_hover(plot, quads, {"dropped": "@count{0,0} @name"}, limit=2)

    def draw(self, drops: pl.DataFrame, span_ns: tuple[int, int], ranks: int) -> None:
        if drops.is_empty():
            figures.clear(self._boxes)
            return
        per_row = -(-ranks // MOST_LANES)
        first = pl.col("rank")
        by_row = drops.with_columns(first // per_row * per_row)
        # Thin rows need less detail along time, too.
        gap_ns = (span_ns[1] - span_ns[0]) * _MERGE_GAP * (1 if ranks <= MOST_LANES // 4 else 4)
        boxes = losses.merge_nearby(by_row, gap_ns).select(
            *_edges(span_ns), "name", "count",
            top=(first - 0.45).fill_null(-0.5),
            bottom=(first + per_row - 0.55).fill_null(ranks - 0.5),
        )  # fmt: skip
        figures.fill(self._boxes, figures.columns(boxes))


def _edges(span_ns: tuple[int, int]) -> list[pl.Expr]:
    """A box's left and right, clipped near the span, since a canvas cannot draw a huge shape."""
    length_ns = span_ns[1] - span_ns[0]
    near = (span_ns[0] - 10 * length_ns, span_ns[1] + 10 * length_ns)
    return [
        (pl.col(time).clip(*near) / 1e9).alias(side)
        for time, side in (("start_ns", "left"), ("end_ns", "right"))
    ]


def _call_text(call: dict[str, Any]) -> str:
    parts = []
    if call.get("repeats", 1) > 1:
        parts.append(f"{call['repeats']:,} polls")
    if call.get("parts", 1) > 1:
        parts.append(f"{call['parts']:,} MPI calls")
    parts += peers.phrases(call)
    for verb in ("sent", "received"):
        if size := call.get(f"{verb}_bytes"):
            parts.append(f"{verb} {bytes_text(size)}")
    name = call["method"] or call["function"] or "unknown"
    return f"{name} ({'; '.join(parts)})" if parts else name
