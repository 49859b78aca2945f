"""A performance variable over time, drawn as its class should be read, and by peer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from bokeh.palettes import Viridis256
from markupsafe import Markup

from mpiscope._wording import ranks_text
from mpiscope.analysis.mpit import readings
from mpiscope.analysis.mpit.readings import PVAR, SUMS, Pvar
from mpiscope.analysis.query import activity, tables
from mpiscope.analysis.query.selection import RANK, Selection
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.plots.heatmap import Heatmap
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.views.run_info import library_name, why_no_mpit_data
from mpiscope.dashboard.widgets import inputs, markup, units
from mpiscope.dashboard.widgets.card import Card, screen_height
from mpiscope.dashboard.widgets.focus import Focus
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.mpit import _vendors
from mpiscope.recording.snapshot import Snapshot

_HEIGHT = screen_height(220, 340, 600)
_MOST_LINES = 12
_MOST_CELLS = 128
_STEPS = 400
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
# MPI_T gives a pvar a class but no unit; its description may.
_AXES = {
    "counter": "count per second",
    "aggregate": "amount per second",
    "timer": "time per second",
    "percentage": "fraction of 1",
    "state": "state (number)",
}


@dataclass(frozen=True)
class PvarData:
    pvars: pl.DataFrame
    chosen: dict[str, Any] | None
    series: pl.DataFrame | None
    by_peer: pl.DataFrame | None
    span_ns: tuple[int, int]
    ranks: int
    remark: str
    live: bool
    gaps: tuple[str, ...]


def compute(snapshot: Snapshot, selection: Selection, chosen: Pvar | None) -> PvarData:
    pvars = readings.pvar_choices(snapshot)
    span_ns, ranks = activity.span(snapshot, selection), activity.rank_count(snapshot)
    if pvars.is_empty():
        why = why_no_mpit_data(snapshot)
        return PvarData(pvars, None, None, None, span_ns, ranks, why, snapshot.live, ())
    rows = {tuple(row[name] for name in PVAR): row for row in pvars.to_dicts()}
    if chosen not in rows:
        # A bound pvar gets its object once it is watched. With none chosen, take the most active.
        same_name = [key for key in rows if chosen and key[:2] == chosen[:2]]
        active = [
            key for key, row in rows.items() if row["moved"] and row["provider"] != "recorder"
        ]
        active.sort(key=lambda key: -rows[key]["moved"])
        default = (key for key in rows if key[0] == "mpiscope_mpi_time")
        chosen = [*same_name, *active, *default, *rows][0]
    samples = readings.pvar_series(snapshot, chosen, (span_ns[1] - span_ns[0]) // _STEPS)
    series, rest = _highest_lines(samples.table.filter(selection.has_rank()), chosen)
    by_peer = readings.pvar_by_peer(snapshot, chosen, span_ns[1])
    return PvarData(
        pvars, rows[chosen], series, by_peer, span_ns, ranks,
        f"{_remark(snapshot, pvars)} {rest}".strip(), snapshot.live, samples.gaps,
    )  # fmt: skip


def _highest_lines(series: pl.DataFrame, pvar: Pvar) -> tuple[pl.DataFrame, str]:
    """Keeps the ranks with the highest peaks. Also returns a note on those left out."""
    peaks = series.group_by("rank").agg(peak=pl.max("rate" if pvar[1] in SUMS else "value"))
    highest = peaks.sort(-pl.col("peak"), "rank", nulls_last=True).head(_MOST_LINES)
    rest = markup.left_out(peaks.height, _MOST_LINES, "ranks, those with the highest peaks")
    return series.join(highest, on="rank", how="semi"), rest


def _remark(snapshot: Snapshot, pvars: pl.DataFrame) -> str:
    if set(pvars["provider"]).isdisjoint(_vendors.VENDORS):
        hint = " (MPICH needs --enable-mpit-pvars)" * library_name(snapshot).startswith("MPICH")
        name = library_name(snapshot) or "MPI"
        return f"This build of {name} has no pvars{hint}. These are mpiscope's and its tools'."
    levels = activity.latest_generation(tables.ranks(snapshot).table)["thread_level"].drop_nulls()
    if (levels != "multiple").any():
        return "Below THREAD_MULTIPLE the library's pvars are read only between a rank's calls."
    return ""


class PvarCards:
    def __init__(self, page: PageActions) -> None:
        self._page = page
        self._menu = inputs.Menu("Variable", {}, self._choose, width=320)
        self._outcome = Markup()
        self._lines = figures.source("xs", "ys", "color", "rank", "last")
        plot = figures.time_plot("value")
        lines = plot.multi_line("xs", "ys", color="color", line_width=2, source=self._lines)
        figures.add_hover(plot, lines, {"rank": "@rank", "last value": "@last"})
        self._cells = Heatmap(page.pick, "rank", "peer", {"value": "value"})
        title, menu = "Performance variables", self._menu.layout
        self._time = Card(title, plot, [menu], 480, _HEIGHT, on_action=self._on_action, grow=3)
        self._peers = Card("By peer", self._cells.figure, width_px=260, height=_HEIGHT)
        self.cards = [self._time, self._peers]

    @property
    def chosen(self) -> Pvar | None:
        chosen: Pvar | None = self._menu.value
        return chosen

    def _choose(self) -> None:
        self._outcome = Markup()
        self._page.refresh()

    def draw(self, result: PvarData, focus: Focus) -> None:
        self._menu.layout.visible = result.chosen is not None
        self._peers.layout.visible = result.by_peer is not None and not result.by_peer.is_empty()
        if result.chosen is None or result.series is None:
            self._time.show_empty(result.remark)
            return
        key = tuple(result.chosen[name] for name in PVAR)
        offered = result.pvars[PVAR].rows()
        unchosen = self.chosen not in offered
        self._menu.set_options({_label(each): each for each in offered})
        if unchosen:
            self._menu.choose(key)
        description = self._description(result, key)
        if result.series.is_empty():
            where = f" on {focus.ranks_text}" if focus.ranks else ""
            self._time.show_empty(
                f"It has no samples{where}, so there is nothing to plot.", above=description
            )
            return
        self._time.show(description + markup.legend(self._draw_lines(result, result.series, key)))
        if self._peers.layout.visible and result.by_peer is not None:
            self._draw_peers(result, result.by_peer, focus)

    def _description(self, result: PvarData, key: Pvar) -> Markup:
        assert result.chosen is not None
        pvar, button = result.chosen, None
        if self._page.change and result.live and pvar["ranks"]:
            button = tag("button", "Stop watching", data_action="unwatch")
        elif self._page.change and result.live:
            provider = pvar["provider"]
            safe = provider not in _vendors.VENDORS or _vendors.is_safe(
                provider, pvar["name"], pvar["binding"]
            )
            label = "Watch" if safe else "Try it, though it may crash the ranks"
            button = tag("button", label, data_action="watch" if safe else "force")
        some = pvar["ranks"] and len(pvar["ranks"]) < result.ranks
        texts = pvar["description"], pvar["note"], result.remark
        details = markup.join(
            [
                tag("code", _label(key)), " ", chip(pvar["provider"]), " ",
                chip(f"watched on {ranks_text(pvar['ranks'])}") if some else None,
                *(muted(text, "div") for text in texts if text),
            ]
        )  # fmt: skip
        line = tag("div", tag("div", details), tag("span", button, cls="actions"), cls="banner")
        return line + self._outcome

    def _on_action(self, data: dict[str, str]) -> None:
        if self._page.change is None or self.chosen is None:
            return
        name, var_class, bound = str(self.chosen[0]), *self.chosen[1:]
        if data["action"] == "unwatch":
            self._page.change(lambda job: job.unwatch(name, var_class, bound), self._set_outcome)
        else:
            force = data["action"] == "force"
            self._page.change(
                lambda job: job.watch(name, var_class, bound, force), self._set_outcome
            )

    def _set_outcome(self, outcome: Markup) -> None:
        self._outcome = outcome

    def _draw_lines(self, result: PvarData, series: pl.DataFrame, key: Pvar) -> dict[str, str]:
        """Plots a line for each rank. Returns the legend's labels and colours."""
        is_sum = key[1] in SUMS
        lines = series.sort(*RANK, "time_ns").partition_by(*RANK, "watch")
        ranks = [line["rank"][0] for line in lines]
        # A rank of a small run keeps its colour when others are left out.
        order = range(result.ranks) if result.ranks <= _MOST_LINES else sorted(set(ranks))
        colors = [_color(order.index(rank), len(order)) for rank in ranks]
        times = [np.repeat(line["time_ns"].to_numpy() / 1e9, 2) for line in lines]
        # A rate belongs to the time before its sample, and a level holds after it.
        if is_sum:
            xs = [time[1:-1] for time in times]
            ys = [np.repeat(line["rate"].to_numpy()[1:], 2) for line in lines]
        else:
            xs = [time[1:] for time in times]
            ys = [np.repeat(line["value"].to_numpy(), 2)[:-1] for line in lines]
        lasts = [f"{_number_text(line['value'][-1])}{' in all' * is_sum}" for line in lines]
        figures.fill(
            self._lines, {"xs": xs, "ys": ys, "color": colors, "rank": ranks, "last": lasts}
        )
        plot, shown = self._time.figure, np.concatenate([*ys, [0.0]])
        shown = shown[np.isfinite(shown)]
        low, high = float(shown.min()), float(shown.max()) or 1.0
        figures.set_range(plot.x_range, result.span_ns[0] / 1e9, result.span_ns[1] / 1e9)
        figures.set_range(plot.y_range, low - 0.04 * (high - low), high + 0.08 * (high - low))
        plot.yaxis.axis_label = _axis_label(key)
        latest = {
            rank: (last, color) for rank, last, color in zip(ranks, lasts, colors, strict=True)
        }
        return {f"rank {rank}: {last}": color for rank, (last, color) in latest.items()}

    def _draw_peers(self, result: PvarData, by_peer: pl.DataFrame, focus: Focus) -> None:
        per_cell = math.ceil(result.ranks / _MOST_CELLS)
        side = math.ceil(result.ranks / per_cell)
        values = np.zeros((side, side))
        place = tuple(by_peer[name].to_numpy() // per_cell for name in ("rank", "peer"))
        np.add.at(values, place, by_peer["value"].to_numpy())
        cells = np.where(values, values, np.nan)
        legend = self._cells.draw(cells, result.ranks, focus.ranks, _number_text, value=values)
        self._peers.show(
            legend + muted(f"Last read by {units.timestamp(result.span_ns[1])}.", "div")
        )


def _color(place: int, lines: int) -> str:
    return _COLORS[place] if lines <= len(_COLORS) else Viridis256[50 + 180 * place // lines]


def _number_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _axis_label(pvar: Pvar) -> str:
    name, var_class = str(pvar[0]), str(pvar[1])
    if name == "mpiscope_mpi_time":
        return "seconds per second"
    if name.endswith("_bytes"):
        return "bytes per second" if var_class in SUMS else "bytes"
    if name.endswith("q_length"):
        return "messages, all peers"
    return _AXES.get("percentage" if "ring_fill" in name else var_class, "value (own unit)")


def _label(pvar: Pvar) -> str:
    name, var_class, bound = pvar
    return f"{name} ({var_class}{f', {bound}' if bound else ''})"
