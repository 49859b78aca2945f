"""Calls and losses as rectangles in ranks' lanes, with what they say when pointed at."""

from typing import Any

import polars as pl
from bokeh.core.property.vectorization import Field
from bokeh.models import CustomJSHover

from mpiscope._wording import bytes_text, place_text
from mpiscope.analysis.query import losses
from mpiscope.analysis.timeline import MOST_LANES, at_lines
from mpiscope.dashboard.plots import figures, raster
from mpiscope.dashboard.widgets import palette
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.recording.schema import FAMILIES

_BOX = {"left": "left", "right": "right", "top": "top", "bottom": "bottom"}
_TOLD = [
    "function", "family", "file", "line", "code", "repeats", "peer", "tag", "sent_bytes",
    "received_bytes",
]  # fmt: skip
# Losses that lie closer than this part of the span are drawn as one.
_APART = 1 / 200
_LOOK_UP = "return stories.data[format][value]"
_DURATION = """
const units = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]]
const [unit, scale] = units.find(([, ns]) => value >= ns) ?? ["ns", 1]
return `${(value / scale).toLocaleString("en", {maximumSignificantDigits: 3})} ${unit}`
"""


class Boxes:
    """Only numbers are sent for each call. Its words are a `story` that equal calls share."""

    def __init__(self, plot: Any, colors: Any, returned: bool) -> None:
        self._returned = returned
        self._boxes = figures.source(*_BOX, "fill", "edge", "story", "rank", "began", "lasted_ns")
        self._stories = figures.source("call", "where", "code")
        edge = Field("edge", transform=colors)
        hatch = {} if returned else {"hatch_pattern": "\\", "hatch_color": edge, "hatch_weight": 3}
        # The outline keeps a call that is shorter than a pixel in sight.
        quads = plot.quad(
            **_BOX, source=self._boxes, fill_color=Field("fill", transform=colors),
            line_color=edge, **hatch,
        )  # fmt: skip
        tips = {
            "call": "@story{call}", "rank": "@rank", "at": "@story{where}", "code": "@story{code}",
            "began": "@began{0.000000} s", "lasted" if returned else "so far": "@lasted_ns{ns}",
        }  # fmt: skip
        formatters = {
            "@story": CustomJSHover(args={"stories": self._stories}, code=_LOOK_UP),
            "@lasted_ns": CustomJSHover(code=_DURATION),
        }
        figures.add_hover(plot, quads, tips, formatters=formatters, limit=2)

    def draw(self, calls: pl.DataFrame, span_ns: tuple[int, int], focus: Focus) -> None:
        """Each call has the `row` of its rank, and may have a `height` in rows."""
        if calls.is_empty():
            figures.clear(self._boxes)
            return
        told = [name for name in _TOLD if name in calls.columns]
        stories = calls.select(told).unique().sort(told).with_row_index("story")
        calls = calls.join(stories, on=told, nulls_equal=True, maintain_order="left")
        lane = pl.col("height") if "height" in calls.columns else pl.lit(raster.FILL)
        top = pl.col("row") - lane / 2 + pl.col("slot") * lane / pl.col("slots")
        kind = pl.col("family").replace_strict(
            FAMILIES, range(len(FAMILIES)), default=FAMILIES.index("other")
        )
        if focus.lines:
            kind = pl.when(at_lines(focus.lines)).then(kind).otherwise(raster.ELSEWHERE)
        pale = pl.col("repeats") > 1 if self._returned else pl.lit(True)
        boxes = calls.select(
            *_edges(span_ns), "story", "rank",
            top=top, bottom=top + lane / pl.col("slots"),
            fill=raster.shade(kind, pl.when(pale).then(0.4).otherwise(0.85)),
            edge=raster.shade(kind, pl.lit(1.0)),
            began=pl.col("start_ns") / 1e9, lasted_ns=pl.col("end_ns") - pl.col("start_ns"),
        )  # fmt: skip
        rows = stories.to_dicts()
        words = {
            "call": [_call_text(call) for call in rows],
            "where": [place_text(call["file"], call["line"]) for call in rows],
            "code": [call["code"] or "" for call in rows],
        }
        figures.fill(self._stories, words)
        figures.fill(self._boxes, figures.columns(boxes))


class Holes:
    """Where records are missing. A loss with no rank covers all lanes."""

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
        per_lane = -(-ranks // MOST_LANES)
        first = pl.col("rank")
        by_lane = drops.with_columns(first // per_lane * per_lane)
        # Thin lanes need less detail along time, too.
        apart_ns = (span_ns[1] - span_ns[0]) * _APART * (1 if ranks <= MOST_LANES // 4 else 4)
        boxes = losses.merge_nearby(by_lane, apart_ns).select(
            *_edges(span_ns), "name", "count",
            top=(first - 0.45).fill_null(-0.5),
            bottom=(first + per_lane - 0.55).fill_null(ranks - 0.5),
        )  # fmt: skip
        figures.fill(self._boxes, figures.columns(boxes))


def _edges(span_ns: tuple[int, int]) -> list[pl.Expr]:
    """Cut to the neighbourhood of the span, as a canvas cannot draw a shape of any size."""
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
    if call["peer"] is not None:
        parts.append(f"{'root' if call['family'] == 'collective' else 'peer'} {call['peer']}")
    if call["tag"] is not None:
        parts.append(f"tag {call['tag']}")
    for verb in ("sent", "received"):
        if size := call.get(f"{verb}_bytes"):
            parts.append(f"{verb} {bytes_text(size)}")
    name = call["function"] or "unknown"
    return f"{name} ({', '.join(parts)})" if parts else name
