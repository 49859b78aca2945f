"""What the ranks are doing: a row for each or, where they are many, for each call and line."""

from typing import Any

import polars as pl
from markupsafe import Markup

from mpiscope._wording import count_text, ranks_text
from mpiscope.analysis import cell_code
from mpiscope.analysis.query import methods
from mpiscope.dashboard.widgets import markup, palette, python_stack, units
from mpiscope.dashboard.widgets.focus import Focus, Pick, format_ranks
from mpiscope.dashboard.widgets.markup import chip, muted, tag

_MOST_ROWS = 16
_MOST_CELLS = 128
_MOST_ERRORS = 3
# Label, tone of chip, and colour among many ranks. The most urgent state comes first.
_STATES = {
    "dead": ("dead", "bad", palette.LOSS),
    "failed": ("failed", "bad", palette.LOSS),
    "unreachable": ("no contact", "warn", "#e69f00"),
    "computing": ("computing", "", palette.COMPUTE),
    "in_mpi": ("in MPI", "accent", palette.MPI),
    "starting": ("starting", "", palette.IDLE),
    "idle": ("idle", "", palette.IDLE),
    "finished": ("finished", "", palette.IDLE),
}
_URGENCY = pl.col("state").replace_strict(list(_STATES), range(len(_STATES)), default=len(_STATES))
_GROUP_BY = ["state", "call", "family", "file", "line", "code", "in_flight"]
_COLUMNS = {
    "Rank": "index", "State": "word", "For": "number", "Call": "call", "Line": "rest",
    "In MPI, of all busy time": "meter",
}  # fmt: skip
_GROUP_COLUMNS = {
    "Ranks": "ranges", "State": "word", "For up to": "number", "Call": "call", "Line": "rest",
    "In MPI, mean": "meter",
}  # fmt: skip


def draw(ranks: pl.DataFrame, focus: Focus, live: bool) -> Markup:
    ranks = ranks.with_columns(methods.CALL, methods.FAMILY)
    failed = ranks.drop_nulls("error")
    errors = [_error(rank, focus) for rank in failed.head(_MOST_ERRORS).to_dicts()]
    if rest := markup.left_out(failed.height, _MOST_ERRORS, "exceptions; ranks() has them all"):
        errors.append(muted(rest, "p"))
    if ranks.height <= _MOST_ROWS:
        rows = ([focus.rank(row["rank"]), *_cells(row, focus)] for row in ranks.to_dicts())
        return markup.join([markup.table(_COLUMNS, rows), *errors])
    groups = tag("div", _groups(ranks, focus), cls="fixed-height" if live else None)
    return markup.join([_strip(ranks, focus), groups, *errors])


def _groups(ranks: pl.DataFrame, focus: Focus) -> Markup:
    """Ranks that do the same share a row, and the chosen ones come first."""
    groups = (
        ranks.with_columns(pl.col("in_flight") > 0)
        .group_by(*_GROUP_BY, chosen=pl.col("rank").is_in(focus.ranks))
        .agg(pl.max("for_ns"), pl.mean("mpi_share"), ranks="rank")
        .sort(~pl.col("chosen"), _URGENCY, "file", "line", "call", "in_flight")
    )

    def cells(group: dict[str, Any]) -> list[markup.Content]:
        label = tag("span", units.few_ranks(group["ranks"]), title=ranks_text(group["ranks"]))
        return [focus.group(group["ranks"], label), *_cells(group, focus)]

    what = "groups; ranks() has every rank"
    return markup.head_table(_GROUP_COLUMNS, groups, cells, _MOST_ROWS, what)


def _cells(rank: dict[str, Any], focus: Focus) -> list[markup.Content]:
    label, tone, _ = _STATES.get(rank["state"], (rank["state"], "", ""))
    call = line = None
    if rank["call"] is not None:
        line = focus.site(rank["file"], rank["line"], rank["code"]) if rank["file"] else None
        call = markup.function(rank["call"], rank["family"])
        if not rank["in_flight"]:
            call = muted(f"after {rank['call']}")
    share = rank["mpi_share"]
    return [
        chip(label, tone),
        None if rank["state"] in ("finished", "dead") else units.duration(rank["for_ns"]),
        call,
        line,
        None if share is None else markup.bar(share, palette.MPI, units.percent(share)),
    ]


def _strip(ranks: pl.DataFrame, focus: Focus) -> Markup:
    """A bar chart of the ranks' time in MPI, in which a rank that others wait for is a dip.

    Where ranks share a bar, it shows the least of them, so that the dip stays.
    """
    counts = dict(ranks["state"].value_counts().iter_rows())
    keys = {
        f"{count_text(counts[state], 'rank')} {label}": color
        for state, (label, _, color) in _STATES.items()
        if state in counts
    }
    per_cell = -(-ranks.height // _MOST_CELLS)
    cells = (
        ranks.group_by(cell=pl.int_range(pl.len()) // per_cell)
        .agg(
            pl.col("state").sort_by(_URGENCY).first(),
            share=pl.min("mpi_share").fill_null(0),
            low=pl.min("rank"),
            high=pl.max("rank"),
            chosen=pl.col("rank").is_in(focus.ranks).any(),
        )
        .sort("cell")
    )

    def cell(state: str, share: float, low: int, high: int, chosen: bool) -> Markup:
        color = _STATES[state][2] if state in _STATES else palette.IDLE
        own = format_ranks(range(low, high + 1))
        return tag(
            "span", tag("i", style=f"height:{share:.0%}"), cls="cell on" if chosen else "cell",
            style=f"border-color:{color}", title=f"{own}: {units.percent(share)} in MPI",
            **focus.on_click(Pick(own)),
        )  # fmt: skip

    strip = tag("div", *(cell(*row) for row in cells.drop("cell").rows()), cls="strip")
    note = "State, and below it the share of busy time in MPI."
    if per_cell > 1:
        note = (
            f"Of each {per_cell} ranks: the most urgent state, and the least share of time in MPI."
        )
    ends = map(muted, (f"rank {ranks['rank'][0]}", note, f"rank {ranks['rank'][-1]}"))
    return markup.legend(keys) + strip + tag("div", *ends, cls="ends")


def _error(rank: dict[str, Any], focus: Focus) -> Markup:
    file, line = rank["error_file"], rank["error_line"]
    code = (
        cell_code.code_in_frames(rank["traceback"], file, line) if cell_code.is_cell(file) else None
    )
    where = cell_code.quoting(focus.place_text(file, line), code, in_parentheses=True)
    summary = f"Rank {rank['rank']} raised {rank['error']} ({where})"
    frames = python_stack.draw(rank["traceback"] or "")
    return markup.notice(markup.folded(summary, frames), tone="bad")
