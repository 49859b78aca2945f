"""The card that starts a tuning, and shows the latest one."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl
from markupsafe import Markup

from mpiscope._wording import duration_text
from mpiscope.analysis.cell_code import is_cell
from mpiscope.analysis.query import activity
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.analysis.tuning import as_html
from mpiscope.control.tuning.tuner import DEFAULT_SECONDS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.dashboard.views.run_info import has_engines
from mpiscope.dashboard.widgets import inputs
from mpiscope.dashboard.widgets.card import Card
from mpiscope.dashboard.widgets.markup import join, muted, notice, tag
from mpiscope.launch.mpi.launch_line import is_launcher
from mpiscope.protocol.tuning import TuningState
from mpiscope.recording.snapshot import Snapshot

_MOST_CELLS = 20


@dataclass(frozen=True)
class TuningData:
    state: TuningState | None
    live: bool
    # The cells that can be tuned, the latest first: each one's time in MPI, and its text.
    cells: Mapping[str, tuple[float, str]]
    # How to tune this run's program, where there is no button.
    advice: Markup

    @property
    def is_running(self) -> bool:
        return self.live and self.state is not None and self.state.verdict is None


def compute(snapshot: Snapshot) -> TuningData:
    command = [str(word) for word in snapshot.info.get("command") or ()]
    advice = muted("scope.tune(function) finds the settings that make a function fastest.", "p")
    if not has_engines(snapshot):
        is_line = bool(command) and is_launcher(command[0])
        count = [] if is_line else ["-n", str(activity.rank_count(snapshot))]
        line = shlex.join(["mpiscope", "tune", *count, "--", *(command or ["COMMAND"])])
        words = "This runs the program many times, to find the settings that make it fastest:"
        advice = muted(words, "p") + tag("pre", line)
    return TuningData(TuningState.from_info(snapshot.info), snapshot.live, _cells(snapshot), advice)


def _cells(snapshot: Snapshot) -> dict[str, tuple[float, str]]:
    """Those that called MPI, and that all of the present engines have run in one version."""
    texts = snapshot.table("sources").unique().unique("file", keep="none")
    texts = texts.filter(pl.col("file").is_in(list(filter(is_cell, texts["file"]))))
    if texts.is_empty() or not snapshot.live:
        return {}
    runs = (
        snapshot.table("regions")
        .filter(pl.col("name").str.contains(r"^cell \d+$"), generation=newest_generation(snapshot))
        .group_by("name")
        .agg(pl.mean("mpi_ns"), pl.max("start_ns"), ranks=pl.n_unique("rank"))
        .filter(pl.col("mpi_ns") > 0, ranks=activity.rank_count(snapshot))
        .join(texts, left_on="name", right_on="file")
        .sort("start_ns", descending=True)
        .head(_MOST_CELLS)
    )
    return {name: (ns, text) for name, ns, text in runs["name", "mpi_ns", "text"].rows()}


class TuningCard:
    """Tune only asks. Nothing runs until the user has read what will, and has pressed Start."""

    def __init__(self, page: PageActions) -> None:
        self._page = page
        self._data: TuningData | None = None
        # The cell about which the user is being asked.
        self._asked: str | None = None
        self._cell = inputs.Menu("Cell", {}, width=240)
        self._button = inputs.button("Tune…", on_click=lambda _: self._ask())
        self.card = Card(
            "Tuning", inputs=[self._cell.layout, self._button], on_action=self._on_action
        )

    def draw(self, data: TuningData) -> None:
        self._data, can_tune = data, self._page.tune is not None and data.live
        if data.is_running or self._asked not in data.cells:
            self._asked = None
        self._cell.set_options(
            {f"{name}: {duration_text(ns)} in MPI": name for name, (ns, _) in data.cells.items()}
        )
        offers = can_tune and bool(data.cells) and not data.is_running and self._asked is None
        self._cell.layout.visible = self._button.visible = offers
        self.card.layout.visible = data.state is not None or not self._page.static
        parts = [None if data.state is None else as_html(data.state, data.is_running)]
        if self._asked is not None:
            parts.insert(0, _question(self._asked, data.cells[self._asked][1]))
        elif data.is_running and can_tune:
            parts.insert(0, _buttons("Stop"))
        elif data.state is None and can_tune:
            words = "Finds the settings under which a %%px cell that calls MPI runs fastest."
            parts.append(muted(words if data.cells else f"{words} None has run yet.", "p"))
        elif data.state is None:
            parts.append(data.advice)
        self.card.show(join(parts))

    def _ask(self) -> None:
        self._asked = self._cell.value
        if self._data is not None:
            self.draw(self._data)

    def _on_action(self, action: dict[str, str]) -> None:
        asked, self._asked = self._asked, None
        if self._page.tune is None or self._data is None:
            return
        if action.get("action") == "start" and asked is not None:
            self._page.tune(asked)
        elif action.get("action") == "stop":
            self._page.tune(None)
        self.draw(self._data)


def _buttons(*labels: str) -> Markup:
    each = (tag("button", label, data_action=label.lower()) for label in labels)
    return tag("div", *each, cls="actions", style="display:flex;gap:6px;margin:6px 0")


def _question(cell: str, text: str) -> Markup:
    words = (
        f"for up to {DEFAULT_SECONDS} s, and other %%px cells will wait. What it changes in place "
        "or writes to files stays changed. The engines' cvars are put back afterwards, but a "
        "setting that crashes or hangs the engines loses their variables."
    )
    heading = tag("b", f"This will run {cell} many times on every rank, ")
    return notice(heading, words, tag("pre", text), _buttons("Start", "Cancel"))
