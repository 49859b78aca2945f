"""The cards that Overview opens with: what would save most time, efficiency and memory."""

import time
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import bytes_text
from mpiscope.analysis import run_summary
from mpiscope.analysis.query.memory import MemoryUse
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.run_summary import RunSummary
from mpiscope.analysis.savings import Saving
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.widgets import markup, palette, units
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import muted, tag
from mpiscope.recording.snapshot import Snapshot

# A live page works its summary out again after this many times what that took.
_REUSE_FACTOR, _LONGEST_REUSE_NS = 40, 10_000_000_000
_MOST_CACHED = 16
_MOST_PLOTTED = 16
_COLORS = {
    "line": palette.COMPUTE,
    "imbalance": palette.WAITING,
    "wait": palette.WAITING,
    "call": palette.MPI,
}


class _Cache(dict[Selection, tuple[RunSummary, int]]):
    """A reader's last summaries, each with the time of the run until which it serves."""


def recent_summary(snapshot: Snapshot, selection: Selection, fresh: bool) -> RunSummary:
    """It costs more than the rest of a refresh, so that of a live page may be seconds old."""
    cache = snapshot.reader_state(_Cache)
    summary, until_ns = cache.get(selection, (None, 0))
    if summary is None or fresh or not snapshot.live or snapshot.now_ns >= until_ns:
        began_ns = time.process_time_ns()
        summary = run_summary.summarize(snapshot, selection, for_view=True)
        reuse_ns = min((time.process_time_ns() - began_ns) * _REUSE_FACTOR, _LONGEST_REUSE_NS)
        if len(cache) >= _MOST_CACHED:
            cache.clear()
        cache[selection] = summary, snapshot.now_ns + reuse_ns
    return summary


class SummaryCards:
    def __init__(self, plot_height: str) -> None:
        self._drawn: tuple[RunSummary, Focus] | None = None
        self._sizes = figures.source("time", "size", "rank")
        self.savings = Card("What would save most time")
        self.efficiency = Card("Efficiency", width_px=440, grow=2)
        self.memory = Card("Memory", width_px=260)
        self.memory_plot = Card("Resident size", self._plot(), width_px=340, height=plot_height)

    def _plot(self) -> Any:
        plot = figures.time_plot("MiB")
        lines = plot.multi_line("time", "size", source=self._sizes, color=palette.MPI, line_width=2)
        figures.add_hover(
            plot, lines, {"rank": "@rank", "size": "$y{0,0} MiB"}, line_policy="interp"
        )
        return plot

    def draw(self, summary: RunSummary, span_ns: tuple[int, int], focus: Focus, live: bool) -> None:
        if self._drawn is not None and summary is self._drawn[0] and focus == self._drawn[1]:
            return
        self._drawn = summary, focus
        figures.set_range(self.memory_plot.figure.x_range, span_ns[0] / 1e9, span_ns[1] / 1e9)
        until = f", until {summary.now_ns / 1e9:,.0f} s" if live else ""
        self.savings.set_title(f"What would save most time on {focus.ranks_text}{until}")
        rows = markup.join(_saving(each, focus) for each in summary.savings)
        rows = rows or muted(run_summary.NO_SAVING, "p")
        self.savings.show(tag("div", rows, cls="savings live" if live else "savings"))

        found = summary.efficiency
        known = {label: getattr(found, name) for name, label in run_summary.FACTORS.items()}
        factors = markup.tiles({label: _ratio(value) for label, value in known.items()})
        self.efficiency.show(factors + _note(run_summary.efficiency_text(found)))

        used = summary.memory
        peak: Any = used.ranks["peak_bytes"].max()
        fullest = run_summary.fullest_limit(used)
        sizes = {
            "largest rank": "\u2013" if peak is None else bytes_text(peak),
            "of the limit": "\u2013" if fullest is None else units.percent(fullest[0] / fullest[1]),
        }
        self.memory.show(markup.tiles(sizes) + _note(run_summary.memory_text(used)))
        self._draw_sizes(used)

    def _draw_sizes(self, used: MemoryUse) -> None:
        if used.series.is_empty():
            self.memory_plot.show_empty(run_summary.memory_text(used))
            return
        largest = used.ranks.top_k(_MOST_PLOTTED, by="peak_bytes").select("generation", "rank")
        lines = (
            used.series.join(largest, on=["generation", "rank"], maintain_order="left")
            .group_by("generation", "rank", maintain_order=True)
            .agg(time=pl.col("time_ns") / 1e9, size=pl.col("rss_bytes") / 2**20)
        )
        figures.fill(
            self._sizes, {name: lines[name].to_list() for name in ("time", "size", "rank")}
        )
        plot = self.memory_plot.figure
        figures.set_range(plot.y_range, 0, lines["size"].list.max().to_numpy().max() * 1.08)
        note = "A line for each rank"
        if used.ranks.height > largest.height:
            note = f"The {largest.height} largest ranks"
        if (fullest := run_summary.fullest_limit(used)) is not None:
            note += f", under {fullest[2]} {bytes_text(fullest[1])}"
        self.memory_plot.show(tag("div", muted(note), cls="legend"))


def _note(text: str) -> Markup:
    return tag("p", text, cls="muted note")


def _ratio(value: float | None) -> Markup:
    low = value is not None and value < run_summary.GOOD_EFFICIENCY
    return tag("span", "\u2013" if value is None else f"{value:.0%}", cls="low" if low else None)


def _saving(saving: Saving, focus: Focus) -> Markup:
    place = None
    if saving.site is not None:
        link = focus.place(*saving.site, opens="source")
        place = tag("div", link, " ", tag("code", saving.code, title=saving.code), cls="site")
    return tag(
        "div",
        markup.bar(saving.share, _COLORS[saving.kind], tag("b", units.percent(saving.share))),
        tag("div", tag("p", saving.message, title=saving.message), place),
        cls="saving",
    )
