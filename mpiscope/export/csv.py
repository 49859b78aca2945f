"""The public tables as a directory of CSV files, in which no text can become a formula."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.compute import call_paths, critical_path, efficiency, hotspots
from mpiscope.analysis.matching import messages
from mpiscope.analysis.query import QueryResult, memory, stream, tables, totals
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.analysis.waits import wait_times
from mpiscope.export.new_file import new_directory
from mpiscope.export.trace import Trace
from mpiscope.recording.snapshot import Snapshot

HOW_TO_OPEN = "The files are UTF-8, with commas between the values."

# By the name of the method of `Recording` that gives each.
_QUERIES: dict[str, Callable[[Snapshot], QueryResult]] = {
    "ranks": tables.ranks,
    "calls": stream.calls,
    "messages": messages.messages,
    "profile": totals.profile,
    "comm_matrix": totals.comm_matrix,
    "waits": wait_times.waits,
    "hotspots": hotspots.hotspots,
    "call_paths": call_paths.call_paths,
    "critical_path": critical_path.critical_path,
    "efficiency": efficiency.efficiency,
    "regions": tables.regions,
    "memory": functools.partial(memory.memory, selection=EVERYTHING),
    "communicators": tables.communicators,
    "catalog": tables.catalog,
    "cvars": tables.cvars,
    "pvars": tables.pvars,
    "events": tables.events,
    "sessions": tables.sessions,
    "psets": tables.psets,
    "stacks": tables.stacks,
    "drops": tables.drops,
}

# What begins a formula, also in its full-width form, and the apostrophe that marks text.
_SIGNS = r"=+\-@\uff1d\uff0b\uff0d\uff20'"
# A spreadsheet that splits at semicolons ignores our quotes, and so also begins a cell after a
# semicolon or a line end within a text.
_FORMULA = rf"""(^|[;\r\n])((?:[^\S\r\n]|")*[{_SIGNS}])"""
_NUMBER = r"^[+-]?[0-9]+(\.[0-9]+)?$"


def write(trace: Trace, path: Path) -> str:
    with new_directory(path):
        for name, query in _QUERIES.items():
            table = trace.table(query, name)
            cells = table.select(_as_cells(column) for column in table)
            cells.write_csv(path / f"{name}.csv")
        if gaps := trace.gaps():
            (path / "INCOMPLETE.txt").write_text("\n".join(gaps) + "\n", encoding="utf-8")
    return count_text(len(_QUERIES), "table")


def _as_cells(column: pl.Series) -> pl.Series:
    """Lists become JSON, and an apostrophe goes before any text that could be a formula."""
    if column.dtype.is_nested():
        values = column.to_list()
        texts = [None if each is None else json.dumps(each, ensure_ascii=False) for each in values]
        column = pl.Series(column.name, texts, pl.String)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    marked = text.str.replace_all(_FORMULA, "${1}'${2}").str.replace(r"^[\t\r\n]", "'${0}")
    return text.zip_with(text.str.contains(_NUMBER), marked)
