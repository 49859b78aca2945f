"""A tuning's result, and its plot for a cell, a page and a terminal."""

import statistics
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import count_text, duration_text, printable
from mpiscope.analysis import display
from mpiscope.protocol.tuning import Trial, TuningState

_COLUMNS = pl.Schema(
    {
        "stage": pl.String,
        "cvar": pl.String,
        "settings": pl.String,
        "relaunched": pl.Boolean,
        "time_ns": pl.Int64,
        "failure": pl.String,
    }
)
_PLOT_COLUMNS = 40
_GRID = Markup(
    '<div style="display:grid;gap:2px 12px;align-items:center;margin:6px 0;max-width:60em;'
    'overflow-wrap:anywhere;grid-template-columns:fit-content(40%) minmax(80px,1fr) auto">{}</div>'
)
_HEADING = Markup('<b style="grid-column:1/-1;margin-top:6px">{}</b>')
_ROW = Markup(
    '<span>{}</span><span style="position:relative;height:16px;background:#8888881a">{}</span>'
    "<span>{}</span>"
)
_FAILED_ROW = Markup('<span>{}</span><span style="grid-column:2/-1;color:{}">Failed. {}</span>')
_DOT = Markup(
    '<i title="{}" style="position:absolute;top:3px;left:calc({:.1%} - 10px);width:10px;'
    'height:10px;border-radius:5px;opacity:0.7;background:{}"></i>'
)
_AXIS = Markup(
    '<span></span><small style="display:flex;justify-content:space-between;opacity:0.7">'
    "<span>0</span><span>{}</span></small><span></span>"
)
_PROGRESS = Markup('<progress value="{:.3f}" aria-label="Share of the time used"></progress> {}')


@dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """What `Scope.tune` found. A notebook shows it with a plot of the trials.

    `cvars` has the settings that beat the starting ones, with the switches that they depend on,
    and `speedup` says by what factor. Where no gain was shown, `cvars` is empty and `speedup` is 1.
    `interval` bounds the winner's speedup with 95% confidence, and is None if there was no winner
    to measure afresh. `trials` has a row for each trial. Printed or shown, it also gives the lines
    for a job script.
    """

    cvars: dict[str, Any]
    speedup: float
    interval: tuple[float, float] | None
    trials: pl.DataFrame
    _state: TuningState

    def __repr__(self) -> str:
        return as_text(self._state)

    def _repr_html_(self) -> str:
        return display.output(as_html(self._state))


def trials_table(state: TuningState) -> pl.DataFrame:
    rows = [
        (
            each.stage,
            each.cvar,
            " ".join(each.settings),
            each.relaunched,
            each.time_ns,
            each.failure,
        )
        for each in state.trials
    ]
    return pl.DataFrame(rows, _COLUMNS, orient="row")


@dataclass
class _Row:
    """The trials of one setting, within one comparison."""

    is_reference: bool
    times_ns: list[int] = field(default_factory=list)
    failure: str | None = None

    @property
    def summary(self) -> str:
        median = duration_text(statistics.median(self.times_ns))
        return f"{median}, median of {len(self.times_ns)}" if self.times_ns[1:] else median


def _label(trial: Trial) -> str | None:
    """None for the settings against which the others are compared."""
    if trial.cvar is None:
        return "winner" if trial.settings else None
    name, _, value = trial.settings[-1].partition("=") if trial.settings else ("", "", "")
    return value or '""' if name == trial.cvar else None


def _comparisons(state: TuningState) -> dict[str, dict[str, _Row]]:
    """By heading and by label, with the fastest first."""
    found: dict[str, dict[str, _Row]] = {}
    for trial in state.trials:
        if trial.stage != "profile":
            label, rows = _label(trial), found.setdefault(trial.cvar or "Measured afresh", {})
            row = rows.setdefault(label or "as it was", _Row(label is None))
            row.times_ns += [trial.time_ns] if trial.time_ns else []
            row.failure = row.failure or trial.failure

    def order(item: tuple[str, _Row]) -> tuple[bool, float]:
        return item[1].failure is not None, statistics.median(item[1].times_ns or [0])

    return {heading: dict(sorted(rows.items(), key=order)) for heading, rows in found.items()}


def _longest_ns(rows: dict[str, _Row]) -> int:
    return max((ns for row in rows.values() for ns in row.times_ns), default=1)


def _effort(state: TuningState) -> str:
    trials = count_text(len(state.trials), "trial")
    return (
        f"{trials} of {state.subject} in {state.elapsed_s:,.0f} s, of {state.budget_s:,g} allowed."
    )


def trial_text(state: TuningState) -> str:
    """The latest trial, as a line of progress."""
    trial = state.trials[-1]
    outcome = duration_text(trial.time_ns) if trial.time_ns else f"failed. {trial.failure}"
    return printable(
        f"Trial {len(state.trials)} at {state.elapsed_s:,.0f} of {state.budget_s:,g} s "
        f"({trial.stage}), {' '.join(trial.settings) or 'starting settings'}: {outcome}"
    )


def as_text(state: TuningState) -> str:
    lines = []
    for heading, rows in _comparisons(state).items():
        longest_ns, width = _longest_ns(rows), max(map(len, rows))
        lines.append(f"{heading}, from 0 to {duration_text(longest_ns)}")
        for label, row in rows.items():
            marks = {round(ns / longest_ns * _PLOT_COLUMNS) for ns in row.times_ns}
            plot = "".join("o" if at in marks else "." for at in range(_PLOT_COLUMNS + 1))
            shown = f"{plot}  {row.summary}" if marks and not row.failure else None
            lines.append(f"  {label:{width}}  {shown or f'Failed. {row.failure}'}")
        lines.append("")
    lines += filter(None, [state.verdict, _effort(state), *state.notes])
    if state.exports:
        lines += ["", "For a job script:", state.exports.rstrip("\n")]
    return printable("\n".join(lines))


def as_html(state: TuningState, is_running: bool = False) -> Markup:
    """It needs no script and no style sheet."""
    if is_running:
        share = state.elapsed_s / state.budget_s
        head = display.line(_PROGRESS.format(share, f"Tuning: {_effort(state)}"))
    else:
        verdict = Markup("<b>{}</b>").format(state.verdict or "The tuning was cut short.")
        head = display.box(display.BLUE if state.cvars else display.GREY, verdict, _effort(state))
    cells = []
    for heading, rows in _comparisons(state).items():
        longest_ns = _longest_ns(rows)
        cells.append(_HEADING.format(heading))
        cells += [_plot_row(label, row, longest_ns) for label, row in rows.items()]
        cells.append(_AXIS.format(duration_text(longest_ns)))
    parts = [head, _GRID.format(Markup().join(cells)), *map(display.line, state.notes)]
    if state.exports:
        parts += [display.line("For a job script:"), Markup("<pre>{}</pre>").format(state.exports)]
    return Markup().join(parts)


def _plot_row(label: str, row: _Row, longest_ns: int) -> Markup:
    if row.failure or not row.times_ns:
        return _FAILED_ROW.format(label, display.RED, row.failure)
    color = display.ORANGE if row.is_reference else display.BLUE
    dots = (_DOT.format(duration_text(ns), ns / longest_ns, color) for ns in row.times_ns)
    return _ROW.format(label, Markup().join(dots), row.summary)
