"""When each rank works: from the end of start-up until it begins to end, in an engine in cells."""

import polars as pl

from mpiscope._wording import capitalized, duration_text, ranks_text
from mpiscope.analysis.compute import intervals
from mpiscope.analysis.compute.intervals import END, INTERVAL, START, Intervals
from mpiscope.analysis.query import QueryResult, clipping, incomplete, joining, totals
from mpiscope.analysis.query.names import INITS, is_function
from mpiscope.analysis.query.selection import LATEST, RANK, BoundSelection
from mpiscope.analysis.query.span_edges import CALLS
from mpiscope.recording.grouping import Groups
from mpiscope.recording.snapshot import Snapshot, derived

# A rank's time is that of the first thread that called MPI.
MAIN_THREAD = pl.col("thread") == 0
IS_CELL = pl.col("name").str.contains(r"^cell \d")
# Less time in calls that are left out is not worth a warning.
_LEAST_NS = 1_000_000
# mpi4py calls these as Python shuts down, which does not mean that the program still works.
_CLEANING_UP = ("MPI_Comm_free", "MPI_Comm_delete_attr", "MPI_Comm_free_keyval")


class WorkingTime:
    """The time in which the selected ranks work, within the selected region."""

    def __init__(self, snapshot: Snapshot, selected: BoundSelection) -> None:
        self._snapshot, self.selected = snapshot, selected
        lives = _lives(snapshot).filter(selected.selection.has_rank())
        self.ranks = lives["rank"].n_unique()
        lives = lives.filter(START < END)
        self._only_cells = selected.runs is None and _has_engines(snapshot)
        runs = cell_runs(snapshot) if self._only_cells else selected.runs
        # The intervals of the whole run, and their parts within the selected span.
        self.whole = lives.select(INTERVAL)
        # Why intervals may be missing.
        self.losses: tuple[str, ...] = ()
        if runs is not None:
            self.whole = Intervals(self.whole).cut(intervals.merged(runs)).filter(START < END)
            self.losses = (
                *incomplete.dropped(snapshot, selected, ["notes"]),
                *incomplete.damaged(snapshot, "regions", "open_regions"),
            )
        self.spans = intervals.clipped(self.whole, selected.start_ns, selected.end_ns)
        self.length_ns = intervals.covered_ns(self.spans)
        self.gaps = (*self.losses, *self._left_out())

    def in_flight(self) -> pl.DataFrame:
        """The calls that have not returned, with their `function` and `site`, whatever the span."""
        calls = self._snapshot.table("threads").filter(MAIN_THREAD, START.is_not_null())
        calls = calls.select(*RANK, "function", "site", "start_ns", end_ns=pl.lit(LATEST))
        return Intervals(self.whole).cut(calls)

    def mpi_times(self) -> QueryResult:
        """Rows whose `total_ns` add up to each rank's time in each MPI `function`."""
        rows, gaps = clipping.call_totals(self._snapshot, self.selected)
        rows = self._after_start_up(rows.select(*CALLS.key, "total_ns"))
        rows = rows.filter(MAIN_THREAD, self._in_cells())
        calls = intervals.clipped(self.in_flight(), self.selected.start_ns, self.selected.end_ns)
        parts = rows, calls.with_columns(total_ns=END - START)
        return QueryResult(pl.concat(p.select(*RANK, "function", "total_ns") for p in parts), gaps)

    def _after_start_up(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Without the calls that start and end MPI."""
        rows = rows.filter(~is_function(self._snapshot, "MPI_Finalize"))
        # Few rows can be an initialization's, so only those are joined.
        is_init = rows.select(is_function(self._snapshot, *INITS).fill_null(False)).to_series()
        inits = joining.where(rows, is_init)
        later = inits.join(_first_inits(self._snapshot), on=CALLS.key, how="anti", nulls_equal=True)
        return pl.concat([joining.where(rows, ~is_init), later])

    def _in_cells(self) -> pl.Expr:
        if not self._only_cells:
            return pl.lit(True)
        cells = self._snapshot.table("contexts").filter(IS_CELL)["context"]
        # Past the limit on totals, a call's regions are not known.
        return pl.col("context").is_in([*cells, -1])

    def _left_out(self) -> list[str]:
        # Only a span of time or a region's runs need the rows' times.
        is_whole = self.selected.runs is None and not self.selected.selection.by_time
        rows = (self._snapshot.sums if is_whole else self._snapshot.summary)("totals")
        rows = rows.filter(~(MAIN_THREAD & self._in_cells()))
        rows = self._after_start_up(self.selected.in_region(rows)).filter(pl.col("total_ns") > 0)
        rows = self.selected.overlapping(rows.rename({"after_ns": "start_ns", "last_ns": "end_ns"}))
        reasons = {
            "on other threads than the first to call it": rows.filter(~MAIN_THREAD),
            "outside cells, as in applied functions": rows.filter(MAIN_THREAD),
        }
        gaps = [
            f"{capitalized(ranks_text(calls['rank']))} spent up to "
            f"{duration_text(int(calls['total_ns'].sum()))} in MPI {where}, which is left out."
            for where, calls in reasons.items()
            if calls["total_ns"].sum() >= _LEAST_NS
        ]
        if not self.length_ns:
            gaps.append(
                "The selection holds no time in which a rank worked. Start-up, up to the end of "
                "MPI's initialization, and an engine's time outside cells do not count."
            )
        return gaps


def start_up_ns(snapshot: Snapshot) -> int | None:
    """From the run's start until the first rank had initialized MPI. None if none has, or if that
    was before watching began."""
    lives = _lives(snapshot).filter(~pl.col("late").fill_null(False))
    ready_ns: int | None = lives.select(pl.min("ready_ns")).item()
    return ready_ns


def run_ns(snapshot: Snapshot, generation: int) -> int | None:
    """From when the last rank of a launch had started up until the last began to end. None unless
    all were seen to start up."""
    lives = _lives(snapshot).filter(generation=generation)
    if lives["start_ns"].count() < max(lives.height, snapshot.info.get("size") or 1):
        return None
    length_ns: int = lives.select(pl.max("end_ns") - pl.max("start_ns")).item()
    return length_ns


@derived("ranks", "threads", "totals", "functions", "activity")
def _lives(snapshot: Snapshot) -> pl.DataFrame:
    """Each rank from when it had started up, if it has, until it began to end or was last seen."""
    is_finalize = is_function(snapshot, "MPI_Finalize")
    last_ns = pl.col("last_ns")
    returned = last_ns + pl.col("total_ns")
    # A row of several calls does not say when the first was.
    inits = _first_inits(snapshot).select(*RANK, returned_ns=pl.when(calls=1).then(returned))
    in_flight = snapshot.table("threads").drop_nulls("start_ns")
    in_flight = in_flight.select(*RANK, "function", last_ns=START, until_ns=pl.lit(LATEST))
    is_timed = pl.col("total_ns").is_not_null()
    is_work = ~is_function(snapshot, "MPI_Finalize", *_CLEANING_UP)
    calls = (
        snapshot.sums("totals").lazy().filter(is_timed, is_work),
        in_flight.lazy().filter(is_work),
    )
    work = Groups(
        pl.concat(each.select(*RANK, "last_ns") for each in calls).collect(engine="in-memory"), RANK
    )
    finalized = totals.single_calls(snapshot, is_finalize & is_timed)
    ends = pl.concat(
        [
            finalized.select(*RANK, "function", "last_ns", until_ns=returned),
            in_flight.filter(is_finalize),
        ]
    )
    # A session can outlive MPI_Finalize, and a library can call MPI after the script has ended.
    finalize_ns, exit_ns = (
        pl.when(pl.col("latest_ns").fill_null(0) <= pl.col(until)).then(time)
        for time, until in (("last_ns", "until_ns"), ("exit_ns", "exit_ns"))
    )
    is_up = pl.col("thread_level").is_not_null() | pl.col("has_init") | _has_engines(snapshot)
    times = "first_seen_ns", "ready_ns", "exit_ns", "seen_ns"
    ranks = snapshot.table("ranks").select(*RANK, "late", "thread_level", *times)
    ranks = ranks.unique(RANK, keep="last")
    for known in inits.with_columns(has_init=True), work.table(latest_ns=work.max("last_ns")), ends:
        ranks = joining.join_first(ranks, known, RANK)
    return ranks.with_columns(ready_ns=pl.coalesce("ready_ns", "returned_ns")).select(
        *RANK,
        "late",
        "ready_ns",
        start_ns=pl.coalesce("ready_ns", pl.when(is_up).then("first_seen_ns")),
        end_ns=pl.min_horizontal(finalize_ns, exit_ns, "seen_ns"),
    )


@derived("totals", "functions", "ranks")
def _first_inits(snapshot: Snapshot) -> pl.DataFrame:
    """The row of totals with each rank's first initialization, unless it was watched too late."""
    inits = totals.single_calls(snapshot, is_function(snapshot, *INITS))
    late = snapshot.table("ranks").filter("late")
    return inits.join(late, on=RANK, how="anti").sort("last_ns").unique(RANK, keep="first")


def _has_engines(snapshot: Snapshot) -> bool:
    return bool((snapshot.summary("activity")["idle_ns"] > 0).any())


def cell_runs(snapshot: Snapshot) -> pl.DataFrame:
    """The runs of cells, without holding those of all other regions."""
    ended = snapshot.reduce_chunks("regions", _only_cells)
    listed = _only_cells(snapshot.table("open_regions"))
    unfinished = listed.join(ended, on=[*RANK, "name", "index"], how="anti")
    runs = ended, unfinished.with_columns(end_ns=pl.lit(LATEST))
    return pl.concat(each.select(INTERVAL) for each in runs)


def _only_cells(runs: pl.DataFrame) -> pl.DataFrame:
    return runs.filter(IS_CELL)
