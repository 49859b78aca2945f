"""The public methods that read a recording: its tables, and its dashboard."""

import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import polars as pl

from mpiscope._errors import Error, IncompleteWarning
from mpiscope.analysis import comparison, diagnosis
from mpiscope.analysis.compute import call_paths, critical_path, efficiency, hotspots
from mpiscope.analysis.compute import scaling as scaling_study
from mpiscope.analysis.finding import Finding, Findings
from mpiscope.analysis.matching import messages
from mpiscope.analysis.mpit import settings
from mpiscope.analysis.query import QueryResult, clocks, losses, memory, stream, tables, totals
from mpiscope.analysis.query.activity import rank_count
from mpiscope.analysis.query.limits import Limits, read_limits
from mpiscope.analysis.query.selection import Selection
from mpiscope.analysis.waits import wait_times
from mpiscope.recording.reader import Reader
from mpiscope.recording.snapshot import Snapshot

if TYPE_CHECKING:
    from mpiscope.dashboard.page.live_view import LiveView
    from mpiscope.dashboard.page.static_view import StaticView
    from mpiscope.dashboard.server.process import DashboardProcess


class Recording:
    """A run's recording, finished or still growing.

    Tables are Polars DataFrames, with times in nanoseconds since the run's start. One that is
    incomplete comes with an `IncompleteWarning`. As the last value of a notebook's cell, a
    recording shows its dashboard. As a context manager, it closes itself.

    Methods with `**limits` take `ranks` (one or a list), `start_ns` and `end_ns` (calls that began
    in that span), and `region` (a name, or a name and the index of one run of it).
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._dashboard: DashboardProcess | None = None
        # What is no recording is refused now, and not at the first question.
        self._reader.snapshot()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._path}>"

    def _repr_html_(self) -> str:
        return self._serve().html()

    @property
    def path(self) -> Path:
        """The recording's directory."""
        return self._path

    @property
    def url(self) -> str:
        """The dashboard's address, with its token. Starts the dashboard if need be."""
        return self._serve().url

    def info(self) -> dict[str, Any]:
        """The MPI, command and settings of the run, and how well its nodes' clocks agreed."""
        snapshot = self._snapshot()
        uncertainty_ns = clocks.worst_uncertainty_ns(snapshot)
        return copy.deepcopy(snapshot.info) | {"clock_uncertainty_ns": uncertainty_ns}

    def ranks(self) -> pl.DataFrame:
        """Where each rank runs and what it is doing."""
        return self._table(tables.ranks)

    def calls(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Every call that has returned, except trivial queries such as `MPI_Comm_rank`."""
        return self._limited(stream.calls, limits)

    def scan_calls(self, **limits: Unpack[Limits]) -> pl.LazyFrame:
        """The rows of `calls` so far, unsorted, as a query that reads one chunk at a time.

        With Polars' streaming engine, it answers questions about more calls than fit in memory.
        """
        snapshot = self._snapshot()
        selection = read_limits(limits, rank_count(snapshot))
        query, gaps = stream.scan_calls(snapshot, selection, lambda late: warn_of(late, 1))
        warn_of(gaps, stacklevel=2)
        return query

    def messages(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Point-to-point messages, from the send's start to the receive's return."""
        return self._limited(messages.messages, limits)

    def profile(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Calls, time and bytes by rank, function and line. Exact even if records were lost."""
        return self._limited(totals.profile, limits)

    def comm_matrix(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Point-to-point traffic by sender and receiver. Exact even if records were lost."""
        return self._limited(totals.comm_matrix, limits)

    def waits(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Time lost in MPI or polling because another rank was late, by line, kind and cause."""
        return self._limited(wait_times.waits, limits)

    def hotspots(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Time outside MPI by rank and line of the user's own code, as samples divide it."""
        return self._limited(hotspots.hotspots, limits)

    def call_paths(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Calls, time and waits by rank and call path: exact in MPI, and sampled outside it."""
        return self._limited(call_paths.call_paths, limits)

    def critical_path(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """The ranks and lines on which the run's length depends. The rows add up to that length."""
        return self._limited(critical_path.critical_path, limits)

    def efficiency(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """The POP metrics, from 0 to 1, in one row. Start-up and idle time are left out."""
        return self._limited(efficiency.efficiency, limits)

    def diagnose(self) -> list[Finding]:
        """The findings: why the run hangs, then what is wrong with it, and then advice."""
        found = diagnosis.diagnose(self._snapshot())
        warn_of(found.gaps, stacklevel=2)
        return Findings(found.findings, found.gaps)

    def memory(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Samples of each rank's resident size, up to three a second."""
        return self._limited(memory.memory, limits)

    def regions(self) -> pl.DataFrame:
        """Each run of a `%%px` cell or a `mpiscope.region` block, on each rank."""
        return self._table(tables.regions)

    def communicators(self) -> pl.DataFrame:
        """Each communicator's origin and members."""
        return self._table(tables.communicators)

    def catalog(self) -> pl.DataFrame:
        """The control variables, performance variables and events of the MPI and the tools."""
        return self._table(tables.catalog, fresh=True)

    def cvars(self) -> pl.DataFrame:
        """The present value of each control variable on each rank."""
        return self._table(tables.cvars, fresh=True)

    def cvar_exports(self) -> str:
        """The cvars that were set at launch or written since, as lines for a job script."""
        return settings.export_lines(self._snapshot())

    def pvars(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """Samples of the watched performance variables. Limits select by when each was taken."""
        return self._limited(tables.pvars, limits, fresh=True)

    def events(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """The subscribed events that were raised. Limits select by when each was raised."""
        return self._limited(tables.events, limits, fresh=True)

    def sessions(self) -> pl.DataFrame:
        """The MPI sessions of each rank."""
        return self._table(tables.sessions)

    def psets(self) -> pl.DataFrame:
        """The process sets that each rank's sessions list."""
        return self._table(tables.psets, fresh=True)

    def stacks(self) -> pl.DataFrame:
        """The tools between the program and the MPI library, in their order on each rank."""
        return self._table(tables.stacks)

    def drops(self, **limits: Unpack[Limits]) -> pl.DataFrame:
        """The records and events that were lost: how many, at which stage and when.

        Limits select each loss that may touch them, with its whole count.
        """
        return self._limited(losses.drops, limits, fresh=True)

    def view(
        self, name: str, *, live: bool = False, **limits: Unpack[Limits]
    ) -> "StaticView | LiveView":
        """One view for a notebook's cell. By default it is static, and stays in a saved notebook.

        Args:
            name: A tab of the dashboard, such as "timeline".
            live: True gives a view that follows the run and has its controls, for as long as the
                dashboard runs. It takes a region's name or a span of time, but not both.
        """
        from mpiscope.dashboard.page.live_view import LiveView
        from mpiscope.dashboard.page.static_view import StaticView

        if not live and name in ("variables", "sessions", "dropped"):
            warn_of(self._refresh(), stacklevel=2)
        snapshot = self._snapshot()
        selection = read_limits(limits, rank_count(snapshot))
        if live:
            return LiveView(snapshot, name, selection, lambda *page: self._serve().html(*page))
        return StaticView(snapshot, name, selection)

    def close(self) -> None:
        """Stop the dashboard, and free the memory of what was read. The tables stay readable."""
        dashboard, self._dashboard = self._dashboard, None
        vars(self).pop("_reader", None)
        if dashboard is not None:
            dashboard.close()

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self._path)

    def _snapshot(self) -> Snapshot:
        return self._reader.snapshot()

    def _refresh(self) -> tuple[str, ...]:
        """Has the agents of running ranks report now. Returns a warning if any did not."""
        return ()

    def _serve(self) -> "DashboardProcess":
        if self._dashboard is None:
            from mpiscope.dashboard.server.process import DashboardProcess

            self._dashboard = DashboardProcess(self._path)
        return self._dashboard

    def _table(self, query: Callable[[Snapshot], QueryResult], fresh: bool = False) -> pl.DataFrame:
        """`fresh` is for the tables that the ranks' agents report."""
        unanswered = self._refresh() if fresh else ()
        table, gaps = query(self._snapshot())
        warn_of((*unanswered, *gaps), stacklevel=3)
        return table

    def _limited(
        self,
        query: Callable[[Snapshot, Selection], QueryResult],
        limits: Limits,
        fresh: bool = False,
    ) -> pl.DataFrame:
        unanswered = self._refresh() if fresh else ()
        snapshot = self._snapshot()
        table, gaps = query(snapshot, read_limits(limits, rank_count(snapshot)))
        warn_of((*unanswered, *gaps), stacklevel=3)
        return table


def open(path: str | os.PathLike[str]) -> Recording:
    """Open the recording in a directory, finished or still growing."""
    return Recording(path)


def compare(
    before: Recording | str | os.PathLike[str], after: Recording | str | os.PathLike[str]
) -> comparison.Comparison:
    """A `Comparison` of two recordings, or their directories: the change in time at each line.

    Lines are paired by their code, so that they are still found after an edit has moved them.
    """
    old, new = (run if isinstance(run, Recording) else open(run) for run in (before, after))
    compared, gaps = comparison.compare(old._snapshot(), new._snapshot())
    warn_of(gaps, stacklevel=2)
    return compared


def scaling(
    recordings: Iterable[Recording | str | os.PathLike[str]], *, weak: bool = False
) -> pl.DataFrame:
    """A scaling study: each run's efficiency and speedup, from the fewest ranks to the most.

    A notebook shows this table with its figures, and with the lines that stop scaling.

    Args:
        recordings: Two or more recordings of one program, or their directories. The one with the
            fewest ranks is the base.
        weak: Whether the work grows with the number of ranks. By default it is the same in all.
    """
    is_many = isinstance(recordings, Iterable) and not isinstance(recordings, str)
    given = list(recordings) if is_many else []
    if not is_many or not all(isinstance(run, Recording | str | os.PathLike) for run in given):
        raise Error(
            f"scaling takes a list of recordings or of their directories, not {recordings!r:.80}."
        )
    snapshots = [(run if isinstance(run, Recording) else open(run))._snapshot() for run in given]
    table, gaps = scaling_study.scaling(snapshots, weak)
    warn_of(gaps, stacklevel=2)
    _display_as_study(table, snapshots, weak)
    return table


def _display_as_study(table: pl.DataFrame, snapshots: list[Snapshot], weak: bool) -> None:
    """Gives this one table its display. Polars would hand a subclass on to those made from it."""
    study = table.clone()

    def html(**options: Any) -> str:
        from mpiscope.dashboard.page.scaling_report import scaling_display

        plain = pl.DataFrame._repr_html_(table, **options)
        # A table can be changed in place, and is then no longer the study.
        if not table.equals(study):
            return plain
        return scaling_display(scaling_study.build_report(snapshots, weak), plain)

    vars(table)["_repr_html_"] = html


def warn_of(gaps: tuple[str, ...], stacklevel: int) -> None:
    if gaps:
        message = "This answer is incomplete. " + " ".join(dict.fromkeys(gaps))
        warnings.warn(message, IncompleteWarning, stacklevel=stacklevel + 1)
