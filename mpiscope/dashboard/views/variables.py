"""The library's MPI_T variables: pvars over time, and cvars to search."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from bokeh.palettes import Viridis256
from markupsafe import Markup

from mpiscope.analysis import activity, readings
from mpiscope.analysis.selection import RANK, Selection
from mpiscope.analysis.wording import ranks_text
from mpiscope.dashboard import controls, markup, plots
from mpiscope.dashboard.markup import chip, muted, tag
from mpiscope.dashboard.status import library, why_no_readings
from mpiscope.dashboard.view import Card, Host, View, screen_height
from mpiscope.recording.reader import Snapshot

_MOST_CVARS = 60
_MOST_KEYS = 16
_STEPS = 400

# Name, class and bound object.
Pvar = tuple[str | None, ...]


@dataclass(frozen=True)
class Readings:
    search: str
    cvars: pl.DataFrame
    pvars: pl.DataFrame
    chosen: Pvar | None
    series: pl.DataFrame | None
    span_ns: tuple[int, int]
    ranks: int
    why_no_cvars: str
    why_no_pvars: str
    gaps: tuple[str, ...]


class Variables(View[Readings]):
    name = "variables"
    title = "Variables"
    reading = (
        "Performance variables (pvars) are the library's own gauges, "
        "and control variables (cvars) are its settings."
    )

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._pvar = controls.select("Variable", {}, width=440)
        self._search = controls.search("Search names and descriptions")
        self.refresh_on(self._pvar)
        self.refresh_on(self._search, "value_input")
        self._lines = plots.source("xs", "ys", "color", "rank", "last")
        plot = plots.time_plot("value")
        lines = plot.multi_line("xs", "ys", color="color", line_width=2, source=self._lines)
        plots.add_hover(plot, lines, {"rank": "@rank", "last value": "@last"})
        self._pvars = Card(
            "Performance variables", plot, [self._pvar], height=screen_height(200, 340, 640)
        )
        self._cvars = Card("Control variables", controls=[self._search])
        self.cards = [self._pvars, self._cvars]

    def settings(self) -> tuple[str, Pvar | None]:
        return self._search.value_input or "", self._pvar.value

    @staticmethod
    def compute(
        snapshot: Snapshot, selection: Selection, settings: tuple[str, Pvar | None]
    ) -> Readings:
        search, chosen = settings
        cvars = readings.cvar_values(snapshot, search)
        pvars = readings.pvar_choices(snapshot)
        span_ns = activity.span(snapshot, selection)
        series, gaps = None, cvars.gaps
        if pvars.height:
            liveliest = pvars.sort("moved", descending=True, maintain_order=True)
            chosen = chosen or liveliest[readings.PVAR].row(0)
            answer = readings.pvar_series(snapshot, chosen, (span_ns[1] - span_ns[0]) // _STEPS)
            series, gaps = answer.table, (*gaps, *answer.gaps)
        return Readings(
            search, cvars.table, pvars, chosen, series, span_ns, activity.rank_count(snapshot),
            why_no_readings(snapshot), _why_no_pvars(snapshot), gaps,
        )  # fmt: skip

    def draw(self, result: Readings) -> None:
        self._draw_pvar(result)
        if result.cvars.height:
            columns = {"Name": "prose third", "Value": "prose fifth", "Description": "prose muted"}
            rows = map(_cvar, result.cvars.head(_MOST_CVARS).iter_rows(named=True))
            rest = markup.left_out(result.cvars.height, _MOST_CVARS, "cvars; search for others")
            self._cvars.show(markup.table(columns, rows, rest))
        elif result.search:
            self._cvars.say(f"No cvar's name or description has “{result.search}”.")
        else:
            self._cvars.say(result.why_no_cvars)

    def _draw_pvar(self, result: Readings) -> None:
        self._pvar.visible = result.series is not None
        if result.series is None or result.chosen is None:
            self._pvars.say(result.why_no_pvars)
            return
        keys = result.pvars[readings.PVAR].rows()
        unchosen = self._pvar.value is None
        controls.offer(self._pvar, {_label(key): key for key in keys})
        if unchosen:
            self._pvar.value = result.chosen
        ranks = result.series.sort(*RANK, "time_ns").partition_by(RANK)
        numbers = [samples["rank"][0] for samples in ranks]
        colors = [Viridis256[50 + 180 * rank // max(result.ranks - 1, 1)] for rank in numbers]
        # A value holds until the next sample.
        self._lines.data = {
            "xs": [np.repeat(samples["time_ns"].to_numpy() / 1e9, 2)[1:] for samples in ranks],
            "ys": [np.repeat(samples["value"].to_numpy(), 2)[:-1] for samples in ranks],
            "color": colors,
            "rank": numbers,
            "last": [f"{samples['value'][-1]:,.10g}" for samples in ranks],
        }
        plot = self._pvars.figure
        low, high = result.series.select(low=pl.min("value"), high=pl.max("value")).row(0)
        low, high = min(low or 0, 0), high or 1
        plots.set_range(plot.x_range, result.span_ns[0] / 1e9, result.span_ns[1] / 1e9)
        plots.set_range(plot.y_range, low - 0.04 * (high - low), high + 0.08 * (high - low))
        plot.yaxis.axis_label = _UNITS.get((result.chosen[1] or "").lower(), "value (own unit)")
        lasts = zip(numbers, self._lines.data["last"], colors, strict=True)
        legend = {f"rank {rank}: {last}": color for rank, last, color in lasts}
        description = result.pvars["description"][keys.index(result.chosen)]
        about = tag("div", tag("code", _label(result.chosen)), " ", muted(description))
        self._pvars.show(about + markup.legend(legend if len(legend) <= _MOST_KEYS else {}))


# MPI_T gives a pvar a class but no unit; its description may.
_UNITS = {"counter": "count", "percentage": "fraction of 1", "state": "state (number)"}


def _label(pvar: Pvar) -> str:
    name, var_class, bound = pvar
    return f"{name} ({var_class}{f', {bound}' if bound else ''})"


def _why_no_pvars(snapshot: Snapshot) -> str:
    kinds = snapshot.table("catalog")["kind"]
    if kinds.is_empty():
        return why_no_readings(snapshot)
    if "pvar" in kinds:
        return "None of this library's pvars has been sampled; catalog() lists them."
    return f"This build of {library(snapshot) or 'MPI'} offers no performance variables."


def _cvar(cvar: dict[str, Any]) -> list[markup.Content]:
    values = cvar["values"] or []
    if len(values) > 1:
        each = (
            tag("div", tag("code", one["value"]), " ", muted(ranks_text(one["ranks"])))
            for one in values[:8]
        )
        value: Markup = markup.join([chip(f"{len(values)} values", "warn"), *each])
    elif values:
        value = tag("code", values[0]["value"]) if values[0]["value"] else muted("empty")
    else:
        value = muted("not read")
    return [tag("code", cvar["name"]), value, tag("div", cvar["description"], cls="clamp")]
