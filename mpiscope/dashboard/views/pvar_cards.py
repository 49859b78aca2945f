"""A performance variable over time, drawn as its class should be read, and by peer."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from mpiscope.dashboard.views.pvar_watch import WatchControls, communicator_options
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


class Choice(NamedTuple):
    """The pvar that the user has asked for, and the one that was drawn last."""

    wanted: Pvar | None = None
    drawn: Pvar | None = None


@dataclass(frozen=True)
class PvarData:
    wanted: Pvar | None
    pvars: pl.DataFrame
    chosen: dict[str, Any] | None
    series: pl.DataFrame | None
    by_peer: pl.DataFrame | None
    comms: dict[str, str]
    span_ns: tuple[int, int]
    ranks: int
    remark: str
    live: bool
    gaps: tuple[str, ...]


def compute(snapshot: Snapshot, selection: Selection, choice: Choice) -> PvarData:
    pvars = readings.pvar_choices(snapshot)
    span_ns, ranks = activity.span(snapshot, selection), activity.rank_count(snapshot)
    if pvars.is_empty():
        why = why_no_mpit_data(snapshot)
        return PvarData(None, pvars, None, None, None, {}, span_ns, ranks, why, snapshot.live, ())
    rows = {tuple(row[name] for name in PVAR): row for row in pvars.to_dicts()}
    chosen = _choose(rows, choice, snapshot.live)
    samples = readings.pvar_series(snapshot, chosen, (span_ns[1] - span_ns[0]) // _STEPS)
    series, rest = _highest_lines(samples.table.filter(selection.has_rank()), chosen)
    by_peer = readings.pvar_by_peer(snapshot, chosen, span_ns[1])
    return PvarData(
        choice.wanted, pvars, rows[chosen], series, by_peer,
        communicator_options(snapshot, rows[chosen]), span_ns, ranks,
        f"{_remark(snapshot, pvars)} {rest}".strip(), snapshot.live, samples.gaps,
    )  # fmt: skip


def _choose(rows: dict[Pvar, dict[str, Any]], choice: Choice, live: bool) -> Pvar:
    """What the user asked for. Else what is drawn, unless its tool has gone, or the most active."""
    present = [key for key, row in rows.items() if not row["removed"]]
    wanted, drawn = choice
    # A bound pvar gets its object once it is watched.
    same_name = [key for key in rows if wanted and key[:2] == wanted[:2]]
    same_name.sort(key=lambda key: (key != wanted, key != drawn))
    kept = [key for key in present if key == drawn]
    current = [key for key in present if rows[key]["ranks"] or not live]
    active = [key for key in current if rows[key]["moved"] and rows[key]["provider"] != "recorder"]
    active.sort(key=lambda key: -rows[key]["moved"])
    default = (key for key in rows if key[0] == "mpiscope_mpi_time")
    return [*same_name, *kept, *active, *default, *present, *rows][0]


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
        self.choice = Choice()
        self._menu = inputs.Menu("Variable", {}, lambda: self._want(self._menu.value), width=320)
        self._watch = WatchControls(page, self._want)
        self._lines = figures.source("xs", "ys", "color", "rank", "last")
        plot = figures.time_plot("value")
        lines = plot.multi_line("xs", "ys", color="color", line_width=2, source=self._lines)
        figures.add_hover(plot, lines, {"rank": "@rank", "last value": "@last"})
        self._cells = Heatmap(page.pick, "rank", "peer", {"value": "value"})
        title, menus = "Performance variables", [self._menu.layout, self._watch.menu.layout]
        self._time = Card(title, plot, menus, 480, _HEIGHT, self._watch.on_action, grow=3)
        self._peers = Card("By peer", self._cells.figure, width_px=260, height=_HEIGHT)
        self.cards = [self._time, self._peers]

    def _want(self, pvar: Pvar | None) -> None:
        self.choice = self.choice._replace(wanted=pvar)
        self._page.refresh()

    def draw(self, result: PvarData, focus: Focus) -> None:
        self._menu.layout.visible = result.chosen is not None
        self._peers.layout.visible = result.by_peer is not None and not result.by_peer.is_empty()
        if result.chosen is None or result.series is None:
            self._time.show_empty(result.remark)
            return
        key = tuple(result.chosen[name] for name in PVAR)
        self.choice = self.choice._replace(drawn=key)
        # The user may have chosen another while this was computed.
        if result.wanted == self.choice.wanted:
            offered = result.pvars.select(*PVAR, "removed").rows()
            self._menu.show(
                {_label(each[:3]) + ", tool removed" * each[3]: each[:3] for each in offered}, key
            )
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
        pvar = result.chosen
        buttons = self._watch.draw(pvar, result.pvars, result.comms, result.live)
        texts = pvar["description"], pvar["note"], result.remark
        details = markup.join(
            [
                tag("code", _label(key)), " ", chip(pvar["provider"]), " ",
                _watch_state(pvar, result), *(muted(text, "div") for text in texts if text),
            ]
        )  # fmt: skip
        line = tag("div", tag("div", details), tag("span", buttons, cls="actions"), cls="banner")
        return line + self._watch.outcome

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
        assert result.chosen is not None
        stopped = set(ranks).difference(result.chosen["ranks"] or ()) if result.live else ()
        return {
            f"rank {rank}: {last}{' when it stopped' * (rank in stopped)}": color
            for rank, (last, color) in latest.items()
        }

    def _draw_peers(self, result: PvarData, by_peer: pl.DataFrame, focus: Focus) -> None:
        per_cell = math.ceil(result.ranks / _MOST_CELLS)
        side = math.ceil(result.ranks / per_cell)
        values = np.zeros((side, side))
        place = tuple(by_peer[name].to_numpy() // per_cell for name in ("rank", "peer"))
        np.add.at(values, place, by_peer["value"].to_numpy())
        cells = np.where(values, values, np.nan)
        legend = self._cells.draw(cells, result.ranks, focus.ranks, _number_text, value=values)
        assert result.chosen is not None
        read_ns = result.span_ns[1]
        if not result.chosen["ranks"]:
            read_ns = min(read_ns, result.chosen["last_ns"])
        self._peers.show(legend + muted(f"Last read by {units.timestamp(read_ns)}.", "div"))


def _watch_state(pvar: dict[str, Any], result: PvarData) -> Markup | None:
    if pvar["ranks"]:
        some = len(pvar["ranks"]) < result.ranks
        return chip(f"watched on {ranks_text(pvar['ranks'])}") if some else None
    sampled = pvar["last_ns"] is not None
    state = "tool removed" if pvar["removed"] else "stopped" if sampled else "not watched"
    last = f", last read at {units.timestamp(pvar['last_ns'])}" if sampled else ""
    return chip(state + last, "warn" if sampled and result.live else "")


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
