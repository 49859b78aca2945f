"""Limiting a question to some ranks, a span of time or a region."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from mpiscope._errors import Error
from mpiscope._wording import listing, ranks_text
from mpiscope.recording.snapshot import Snapshot, Span, derived

RANK = ["generation", "rank"]
THREAD = [*RANK, "thread"]
# Bounds that no time reaches, and that still subtract without overflow.
EARLIEST, LATEST = -(2**61), 2**61


@dataclass(frozen=True)
class Selection:
    """A call belongs to a span if it began in [start_ns, end_ns).

    `region` is a name, for all its runs, or a name and an index, for one.
    """

    ranks: Sequence[int] | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    region: str | tuple[str, int] | None = None

    @property
    def region_name(self) -> str | None:
        return self.region[0] if isinstance(self.region, tuple) else self.region

    @property
    def by_time(self) -> bool:
        """Whether calls are told apart by when they began, which totals alone cannot do."""
        spanned = self.start_ns is not None or self.end_ns is not None
        return spanned or isinstance(self.region, tuple)

    def has_rank(self, column: str = "rank") -> pl.Expr:
        return pl.lit(True) if self.ranks is None else pl.col(column).is_in(list(self.ranks))


EVERYTHING = Selection()


class BoundSelection:
    """A selection, checked against a recording and ready to apply to its tables."""

    def __init__(self, snapshot: Snapshot, selection: Selection) -> None:
        self.selection = selection
        self.start_ns = _clamp(selection.start_ns, EARLIEST)
        self.end_ns = _clamp(selection.end_ns, LATEST)
        if self.end_ns < self.start_ns:
            raise Error(f"end_ns ({self.end_ns}) is before start_ns ({self.start_ns}). Swap them.")
        _check_ranks(snapshot, selection)
        self._contexts: list[int] | None = None
        # The chosen runs of the region on each rank, and that region's other runs.
        self.runs: pl.DataFrame | None = None
        self.other_runs: pl.DataFrame | None = None
        if (name := selection.region_name) is not None:
            self._contexts = snapshot.table("contexts").filter(name=name)["context"].to_list()
            self._choose_runs(snapshot, name)

    def _choose_runs(self, snapshot: Snapshot, name: str) -> None:
        every = region_runs(snapshot)
        runs = every.filter(name=name).with_columns(pl.col("end_ns").fill_null(LATEST))
        if runs.is_empty() and not self._contexts:
            raise Error(_no_such_region(name, every["name"].unique().sort().to_list()))
        if isinstance(self.selection.region, tuple):
            index = self.selection.region[1]
            self.other_runs = runs.filter(pl.col("index") != index)
            if index not in runs["index"]:
                known = f"{runs['index'].min()!s} to {runs['index'].max()!s}"
                raise Error(f"The region {name!r} has no run {index}. Its runs are {known}.")
            runs = runs.filter(index=index).unique(RANK, keep="first")
        self.runs = runs.filter(self.selection.has_rank())

    @property
    def bounds(self) -> tuple[int, int]:
        """A span in which every selected call began."""
        if self.runs is None or not isinstance(self.selection.region, tuple):
            return self.start_ns, self.end_ns
        start_ns, end_ns = self.runs.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
        if start_ns is None:
            return 0, 0
        return max(start_ns, self.start_ns), min(end_ns, self.end_ns)

    @property
    def edges(self) -> list[Span]:
        """Spans that hold every time at which the selection begins or ends, on any rank."""
        if self.runs is None or not isinstance(self.selection.region, tuple) or not len(self.runs):
            return [(self.start_ns, self.start_ns), (self.end_ns, self.end_ns)]
        windows = self._clipped(self.runs)
        return [
            windows.select(least=pl.min(edge), most=pl.max(edge)).row(0)
            for edge in ("from_ns", "to_ns")
        ]

    def in_region(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The rows whose `context` has the region open, in any of its runs."""
        if self._contexts is None:
            return frame
        return frame.filter(pl.col("context").is_in(self._contexts))

    def candidates(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Rows of the chosen ranks and region, each with its rank's span: `from_ns`, `to_ns`."""
        if self.selection.ranks is not None:
            frame = frame.filter(self.selection.has_rank())
        frame = self.in_region(frame)
        if self.runs is None or not isinstance(self.selection.region, tuple):
            span = {"from_ns": self.start_ns, "to_ns": self.end_ns}
            columns = (pl.Series(name, [time_ns], pl.Int64) for name, time_ns in span.items())
            return frame.hstack([column.new_from_index(0, frame.height) for column in columns])
        return frame.join(self._clipped(self.runs), on=RANK, maintain_order="left")

    def calls(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The selected rows of a table of calls, which has `rank` and `context`."""
        if self.selection == EVERYTHING:
            return frame
        inside = pl.col("start_ns").is_between("from_ns", "to_ns", closed="left")
        return self.candidates(frame).filter(inside).drop("from_ns", "to_ns")

    def overlapping(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The rows, with `rank`, `start_ns` and `end_ns`, that may touch the selection."""
        if frame.is_empty() or self.selection == EVERYTHING:
            return frame
        start = pl.col("start_ns").fill_null(EARLIEST)
        end = pl.col("end_ns").fill_null(LATEST)
        frame = frame.filter(
            self.selection.has_rank() | pl.col("rank").is_null(),
            start < self.end_ns,
            end >= self.start_ns,
        )
        if self.runs is None or self.runs.is_empty():
            return frame
        # Of the runs that begin before a row ends, the one that reaches furthest decides.
        reach = self._clipped(self.runs).sort("from_ns")
        reach = reach.with_columns(pl.col("to_ns").cum_max().over(RANK))
        found = (
            frame.with_row_index("row")
            .with_columns(until_ns=end)
            .sort("until_ns")
            .join_asof(
                reach, left_on="until_ns", right_on="from_ns", by=RANK, check_sortedness=False
            )
        )
        touched = (pl.col("to_ns") > start) | pl.col("rank").is_null()
        return found.filter(touched).sort("row").select(frame.columns)

    def _clipped(self, runs: pl.DataFrame) -> pl.DataFrame:
        return runs.select(
            *RANK,
            from_ns=pl.col("start_ns").clip(lower_bound=self.start_ns),
            to_ns=pl.col("end_ns").clip(upper_bound=self.end_ns),
        )


def newest_generation(snapshot: Snapshot) -> int:
    """The generation of the ranks that were started last. Each restart begins a new one."""
    return int(snapshot.table("ranks")["generation"].to_numpy().max(initial=0))


@derived("regions", "open_regions")
def region_runs(snapshot: Snapshot) -> pl.DataFrame:
    """Every run of every region. One that is still open has nulls for its end and its sums."""
    ended = snapshot.table("regions")
    unfinished = snapshot.table("open_regions").join(ended, on=[*RANK, "name", "index"], how="anti")
    return pl.concat([ended, unfinished], how="diagonal")


def _clamp(time_ns: int | None, default: int) -> int:
    return default if time_ns is None else min(max(int(time_ns), EARLIEST), LATEST)


def _check_ranks(snapshot: Snapshot, selection: Selection) -> None:
    if selection.ranks is None:
        return
    known = {*snapshot.table("ranks")["rank"].to_list(), *range(snapshot.info.get("size") or 0)}
    if unknown := set(selection.ranks) - known:
        has = f"It has {ranks_text(known)}." if known else "No rank has reported yet."
        raise Error(f"The recording has no {ranks_text(unknown, 'or')}. {has}")


def _no_such_region(name: str, known: list[str]) -> str:
    if not known:
        hint = "It has none yet: run a %%px cell, or mark one with mpiscope.region()."
    elif near := difflib.get_close_matches(name, known):
        hint = f"Did you mean {listing([repr(word) for word in near], 'or')}?"
    else:
        hint = f"regions() lists them, such as {listing([repr(word) for word in known[:5]])}."
    return f"The recording has no region {name!r}. {hint}"
