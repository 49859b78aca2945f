"""What would save most time, what every rank is doing now, and how the run has spent its time."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import bytes_text
from mpiscope.analysis.query import activity, profiles
from mpiscope.analysis.query.regions import region_durations
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.run_summary import RunSummary
from mpiscope.dashboard.plots import figures
from mpiscope.dashboard.views.base import PageActions, View
from mpiscope.dashboard.views.run_info import is_compiled
from mpiscope.dashboard.views.summary_cards import SummaryCards, recent_summary
from mpiscope.dashboard.widgets import markup, palette, rank_table, units
from mpiscope.dashboard.widgets.card import Card, screen_height
from mpiscope.dashboard.widgets.markup import chip, muted, tag
from mpiscope.recording.snapshot import Snapshot

_HEIGHT = screen_height(190, 360, 720)
_MOST_REGIONS = 50
_NO_REGION_IF_COMPILED = "Regions are marked from Python, and these ranks run none."
_NO_REGION = (
    "No region here. Each run of a %%px cell is one, "
    'and so is a block under "with mpiscope.region(name)".'
)


@dataclass(frozen=True)
class OverviewData:
    live: bool
    compiled: bool
    span_ns: tuple[int, int]
    ranks: pl.DataFrame
    sums: dict[str, int]
    steps: pl.DataFrame
    regions: pl.DataFrame
    summary: RunSummary
    gaps: tuple[str, ...]


class OverviewView(View[OverviewData]):
    name = "overview"
    title = "Overview"
    help_text = (
        "Begin with what would save most time: "
        "a rank is either computing or in MPI, where it usually waits for another."
    )

    def __init__(self, page: PageActions) -> None:
        super().__init__(page)
        self._steps = figures.source(
            "start", "end", "mpi", "busy", "compute", "idle", "calls_per_s"
        )
        self._tiles = Card()
        self._ranks = Card("Ranks now")
        self._regions = Card("Regions")
        self._shares = Card("Where the time goes", self._share_plot(), width_px=340, height=_HEIGHT)
        self._rate = Card("Call rate", self._rate_plot(), width_px=340, height=_HEIGHT)
        self._summary = summary = SummaryCards(_HEIGHT)
        self.cards = [
            *(summary.savings, summary.efficiency, summary.memory, self._ranks, self._tiles),
            *(self._shares, self._rate, summary.memory_plot, self._regions),
        ]

    def _share_plot(self) -> Any:
        plot = figures.time_plot("share of time (%)")
        figures.set_range(plot.y_range, 0, 100)
        bands = ((0, "mpi", palette.MPI), ("mpi", "busy", palette.COMPUTE))
        for bottom, top, color in (*bands, ("busy", 100, palette.IDLE)):
            band = plot.quad(
                left="start", right="end", bottom=bottom, top=top, source=self._steps,
                fill_color=color, line_color=None if top == 100 else color,
            )  # fmt: skip
            shares = {"in MPI": "@mpi{0.0}%", "compute": "@compute{0.0}%", "idle": "@idle{0.0}%"}
            figures.add_hover(plot, band, {"from": "@start{0.00} s", **shares})
        return plot

    def _rate_plot(self) -> Any:
        plot = figures.time_plot("calls per second")
        bars = plot.quad(
            left="start", right="end", bottom=0, top="calls_per_s", source=self._steps,
            fill_color=palette.MPI, fill_alpha=0.3, line_color=None,
        )  # fmt: skip
        plot.segment(
            "start", "calls_per_s", "end", "calls_per_s", source=self._steps, color=palette.MPI,
            line_width=2,
        )  # fmt: skip
        figures.add_hover(plot, bars, {"from": "@start{0.00} s", "calls/s": "@calls_per_s{0,0}"})
        return plot

    def settings(self) -> bool:
        return self.page.static

    @staticmethod
    def compute(snapshot: Snapshot, selection: Selection, settings: bool) -> OverviewData:
        summary = recent_summary(snapshot, selection, fresh=settings)
        sums, gaps = profiles.overall(snapshot, selection)
        steps = activity.over_time(snapshot, selection)
        regions = region_durations(snapshot, selection)
        return OverviewData(
            snapshot.live,
            is_compiled(snapshot),
            activity.span(snapshot, selection),
            activity.rank_overview(snapshot),
            sums,
            steps.table,
            regions.table,
            summary,
            (*gaps, *steps.gaps, *regions.gaps, *summary.gaps),
        )

    def draw(self, result: OverviewData) -> None:
        self._summary.draw(result.summary, result.span_ns, self.focus, result.live)
        tiles = {
            "MPI calls": f"{result.sums['calls']:,}",
            "in MPI": units.duration(result.sums["total_ns"]),
            "sent": bytes_text(result.sums["sent_bytes"]),
            "received": bytes_text(result.sums["received_bytes"]),
        }
        if result.live or result.sums["in_flight_ns"]:
            tiles["not yet returned"] = units.duration(result.sums["in_flight_ns"])
        note = f"Calls that have returned, summed over {self.focus.ranks_text}"
        self._tiles.show(markup.tiles(tiles, note))
        self._ranks.set_title("Ranks now" if result.live else "Ranks at the end")
        if result.ranks.is_empty():
            why = "No rank has reported yet." if result.live else "No rank reported."
            self._ranks.show_empty(why)
        else:
            self._ranks.show(rank_table.draw(result.ranks, self.focus, result.live))
        why = _NO_REGION_IF_COMPILED if result.compiled else _NO_REGION
        self._regions.show(_region_table(result.regions), if_empty=why)
        self._shares.set_title(f"Where the time goes, on {self.focus.ranks_text}")
        self._rate.set_title(f"Call rate of {self.focus.ranks_text}")
        self._draw_steps(result)

    def _draw_steps(self, result: OverviewData) -> None:
        if result.steps.is_empty():
            for card in (self._shares, self._rate):
                card.show_empty("No rank was sampled twice in this span.")
            return
        steps = figures.columns(result.steps)
        data = {name: 100 * steps[name] for name in ("mpi", "compute", "idle")}
        data |= {name: steps[f"{name}_ns"] / 1e9 for name in ("start", "end")}
        data |= {"busy": 100 - data["idle"], "calls_per_s": steps["calls_per_s"]}
        figures.fill(self._steps, data)
        start_ns, end_ns = result.span_ns
        for card in (self._shares, self._rate):
            figures.set_range(card.figure.x_range, start_ns / 1e9, end_ns / 1e9)
        figures.set_range(self._rate.figure.y_range, 0, float(steps["calls_per_s"].max()) * 1.08)
        keys = {"in MPI": palette.MPI, "compute": palette.COMPUTE, "idle": palette.IDLE}
        self._shares.show(markup.legend(keys))
        step_ns = (steps["end_ns"] - steps["start_ns"]).max()
        note = f"In steps of {units.duration(step_ns)}, without trivial queries"
        self._rate.show(tag("div", muted(note), cls="legend"))


def _region_table(regions: pl.DataFrame) -> Markup:
    def cells(region: dict[str, Any]) -> list[markup.Content]:
        share, name = region["mpi_share"], [region["name"]]
        if region["open_ns"] is not None:
            name += [" ", chip(f"running for {units.duration(region['open_ns'])}", "accent")]
        if region["unfinished_ns"] is not None:
            name += [" ", chip(f"unfinished after {units.duration(region['unfinished_ns'])}")]
        return [
            markup.join(name),
            f"{region['runs']:,}",
            units.duration(region["mean_ns"]),
            units.duration(region["longest_ns"]),
            None if share is None else markup.bar(share, palette.MPI, units.percent(share)),
        ]

    columns = {
        "Region": "rest", "Runs a rank": "number", "Mean": "number", "Longest": "number",
        "In MPI": "meter",
    }  # fmt: skip
    return markup.head_table(columns, regions, cells, _MOST_REGIONS, "regions")
