"""Call paths: their frames, and the line of the user's own code that each counts under."""

from typing import NamedTuple

import numpy as np
import polars as pl

from mpiscope.recording.snapshot import Snapshot, derived


class Frame(NamedTuple):
    """`library` is None in the user's own code."""

    function: str | None
    file: str | None
    line: int | None
    code: str | None
    library: str | None
    native: bool | None


def frames_of(snapshot: Snapshot, path: int | None) -> list[Frame]:
    """Outermost first. A path that is not known has none."""
    table, parents = _paths(snapshot)
    frames = []
    row = _rows(table["path"], pl.Series([path], dtype=pl.Int64))[0]
    while row:
        frames.append(Frame(*(table[name][int(row)] for name in Frame._fields)))
        row = parents[row]
    return frames[::-1]


@derived("paths")
def own_lines(snapshot: Snapshot) -> pl.DataFrame:
    """For each `path`: the function, file, line and code of its innermost frame of the user's own
    code, else of its innermost frame, and the library or native function that ran `inside` that."""
    table, parents = _paths(snapshot)
    rows = np.arange(table.height)
    own = np.where(table["library"].is_null().to_numpy(), rows, parents)
    while not np.array_equal(further := own[own], own):
        own = further
    own = np.where(own == 0, rows, own)
    inside = pl.coalesce(pl.when("native").then("function"), "library")
    below = table.select("path", inside=pl.when(pl.Series(own != rows)).then(inside))
    return below.hstack(table[own].select("function", "file", "line", "code"))


@derived("paths")
def _paths(snapshot: Snapshot) -> tuple[pl.DataFrame, np.ndarray]:
    """The paths in order, from the empty path 0 on, and the row of each one's parent."""
    stored = snapshot.table("paths").filter(pl.col("parent") < pl.col("path"), pl.col("path") > 0)
    empty = stored.clear(1).with_columns(pl.col("path", "parent").fill_null(0))
    table = pl.concat([empty, stored.unique("path", keep="last").sort("path")], rechunk=True)
    return table, _rows(table["path"], table["parent"])


def _rows(paths: pl.Series, wanted: pl.Series) -> np.ndarray:
    """Where each wanted path is among the sorted `paths`, or 0."""
    known, numbers = paths.to_numpy(), wanted.fill_null(0).to_numpy()
    rows = np.searchsorted(known, numbers).clip(max=len(known) - 1)
    return np.where(known[rows] == numbers, rows, 0)
