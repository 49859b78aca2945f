"""Call paths: their frames, and the line of the user's own code that each counts under."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from mpiscope._wording import place_text
from mpiscope.recording.snapshot import Snapshot, derived

_MAIN = ["main", "main program"]
_SYSTEM = [
    *("libc", "libm", "libmvec", "libpthread", "ld-linux-x86", "ld-linux-aarch64", "vdso"),
    *("libstdc++", "libc++", "libgcc_s", "libgfortran", "libgomp", "libomp", "libiomp5"),
    *("libimf", "libsvml", "python", "mpiscope"),
]
_COMPREHENSION = "<(genexpr|listcomp|setcomp|dictcomp)>"


class Frame(NamedTuple):
    """`library` is None in the user's own code."""

    function: str | None
    file: str | None
    line: int | None
    code: str | None
    library: str | None
    native: bool | None


def merged_frame(frame: Frame) -> Frame:
    """Where paths are merged, the user's code is told apart by line, and a library by function."""
    if frame.library is None:
        return frame._replace(native=None)
    function = "import" if frame.library == "importlib" else frame.function
    return Frame(function, None, None, None, frame.library, None)


def frame_text(frame: Frame) -> str:
    """Name a frame as in: solve (app.py, line 4); app.py, line 9; KSPSolve (libpetsc)."""
    place = frame.library or place_text(frame.file, frame.line)
    return place if frame.function in (None, "<module>") else f"{frame.function} ({place})"


def frames_of(snapshot: Snapshot, path: int | None) -> list[Frame]:
    """Outermost first. A path that is not known has none."""
    table, parents = _paths(snapshot)
    rows: list[int] = []
    row = _rows(table["path"], pl.Series([path], dtype=pl.Int64))[0]
    while row:
        rows.insert(0, row)
        row = parents[row]
    positions = pl.Series(np.array(rows, np.uint32))
    return list(map(Frame, *(table[name][positions].to_list() for name in Frame._fields)))


def with_frames(snapshot: Snapshot, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the `frames` of each `path`: a list of `function`, `file` and `line`, outermost first."""
    lists = (
        _steps(snapshot, rows["path"], "function", "file", "line")
        .group_by("path")
        .agg(frames=pl.struct("function", "file", "line").filter(pl.col("row") > 0))
    )
    return rows.join(lists, on="path", how="left", nulls_equal=True, maintain_order="left")


def own_lines_along(snapshot: Snapshot, paths: pl.Series) -> pl.DataFrame:
    """Each `file`, `line` and `code` of the user's own that is on each `path`, once."""
    steps = _steps(snapshot, paths, "file", "line", "code", "library")
    own = steps.filter(pl.col("library").is_null()).drop_nulls("line")
    return own.select("path", "file", "line", "code").unique(["path", "file", "line"])


def with_ancestors(snapshot: Snapshot, paths: pl.Series) -> Iterator[tuple[int, int, Frame]]:
    """These paths and all that they begin with, each after its parent: path, parent and frame."""
    table, parents = _paths(snapshot)
    needed = np.zeros(table.height, bool)
    rows = _rows(table["path"], paths.unique())
    while len(rows := np.unique(rows[~needed[rows]])):
        needed[rows] = True
        rows = parents[rows]
    needed[0] = False
    for path, parent, *frame in (
        table.filter(needed).select("path", "parent", *Frame._fields).rows()
    ):
        yield path, parent, Frame(*frame)


def _steps(snapshot: Snapshot, paths: pl.Series, *columns: str) -> pl.DataFrame:
    """A row for each frame of each path, outermost first, after one of nulls whose `row` is 0."""
    table, parents = _paths(snapshot)
    paths = paths.unique()
    levels = [pl.DataFrame({"path": paths, "row": _rows(table["path"], paths)})]
    while (deeper := levels[-1].filter(pl.col("row") > 0)).height:
        levels.append(deeper.with_columns(row=pl.Series(parents[deeper["row"].to_numpy()])))
    steps = pl.concat(levels[::-1])
    return steps.hstack(table.select(columns)[steps["row"]])


@derived("paths")
def own_lines(snapshot: Snapshot) -> pl.DataFrame:
    """For each `path`: the function, file, line and code of its innermost frame of the user's own
    code, and the library or native function that ran `inside` that.

    A path with no such frame counts under its innermost frame of Python, or else its innermost
    function that is not one of the system's, such as `pow`.
    """
    table, parents = _paths(snapshot)
    function, library = pl.col("function"), pl.col("library")
    native = pl.col("native").fill_null(False)

    def innermost(wanted: pl.Expr) -> np.ndarray:
        is_wanted = table.select(wanted.fill_null(False)).to_series().to_numpy()
        found = np.where(is_wanted, np.arange(table.height), parents)
        while not np.array_equal(further := found[found], found):
            found = further
        return found

    # Without lines, `main` would stand for the whole program.
    is_own = library.is_null() & (pl.col("line").is_not_null() | ~function.is_in(_MAIN))
    is_applied = ~library.is_in(_SYSTEM).fill_null(False)
    own = np.arange(table.height)
    for preferred in (is_applied, is_applied & function.is_not_null(), ~native, is_own):
        found = innermost(preferred)
        own = np.where(found > 0, found, own)
    below = innermost(~native | library.ne_missing("python"))
    name = pl.coalesce(pl.when(native & library.ne_missing("mpiscope")).then(function), library)
    inside = table[below].select(inside=pl.when(pl.Series(below > own)).then(name))
    # A comprehension is part of its line's function.
    enclosing = function.str.replace(rf"(\.<locals>)?(\.{_COMPREHENSION})+$", "")
    enclosing = enclosing.str.replace(rf"^{_COMPREHENSION}$", "<module>")
    lines = table[own].select(enclosing, "file", "line", "code")
    return pl.DataFrame([table["path"], *inside, *lines])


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
