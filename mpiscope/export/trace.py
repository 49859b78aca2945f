"""A recording as the parts of a trace: spans on threads, arrows between them, stacks and series."""

import functools
from collections.abc import Callable, Iterator
from datetime import datetime

import polars as pl
from rich.progress import Progress

from mpiscope._wording import count_text, listing
from mpiscope.analysis.matching import pairing
from mpiscope.analysis.query import QueryResult, incomplete, memory, tables
from mpiscope.analysis.query.names import latest_communicators, with_names
from mpiscope.analysis.query.operations import IS_CALL
from mpiscope.analysis.query.selection import EVERYTHING, RANK, THREAD, BoundSelection
from mpiscope.analysis.query.stream import describe_calls
from mpiscope.export import operations, stacks
from mpiscope.recording import Row
from mpiscope.recording.snapshot import Snapshot


class Trace:
    """All that a format's writer reads. It shows progress, and keeps the gaps of what was read."""

    def __init__(self, snapshot: Snapshot, progress: Progress) -> None:
        self._snapshot, self._progress = snapshot, progress
        self._task = progress.add_task("Reading the recording", total=None)
        # Each with the names of the tables that it concerns, if they have names.
        self._gaps: dict[str, list[str]] = {}
        self.name, self.end_ns = snapshot.path.name, snapshot.now_ns
        # How many calls that have returned it has given so far.
        self.call_count = 0

    def gaps(self) -> tuple[str, ...]:
        """Why the parts that have been read are incomplete. Ask last, as reading finds damage."""
        live = ["The run was still going when this was written."] if self._snapshot.live else []
        found = (
            f"{gap} This concerns {listing(names)}." if names else gap
            for gap, names in self._gaps.items()
        )
        return (*found, *live)

    def add_gaps(self, *gaps: str, table: str = "") -> None:
        for gap in dict.fromkeys(gaps):
            self._gaps.setdefault(gap, []).extend([table] if table else [])

    def table(self, query: Callable[[Snapshot], QueryResult], name: str = "") -> pl.DataFrame:
        """The answer to any query. Its gaps mention the `name`, if it has one."""
        self._begin(name or "reading", None)
        table, gaps = query(self._snapshot)
        self.add_gaps(*gaps, table=name)
        return table

    def rows(self, table: pl.DataFrame, name: str) -> Iterator[Row]:
        """A table's rows, with the progress through them."""
        self._begin(name, table.height)
        for part in table.iter_slices():
            yield from part.iter_rows(named=True)
            self._progress.advance(self._task, part.height)

    def started(self) -> datetime | None:
        """The date at which the recording's times begin."""
        try:
            return datetime.fromisoformat(str(self._snapshot.info.get("started")))
        except ValueError:
            return None

    def calls(self) -> Iterator[pl.DataFrame]:
        """The rows of `calls()`, a chunk at a time, and then calls in flight, with no `end_ns`."""
        snapshot = self._snapshot
        self._begin("calls", snapshot.count_records())
        for batch in snapshot.record_batches():
            calls = describe_calls(snapshot, batch.filter(IS_CALL).sort(*THREAD, "seq"))
            self.call_count += int(calls["repeats"].sum())
            yield calls
            self._progress.advance(self._task, batch.height)
        threads = with_names(
            snapshot, snapshot.table("threads").drop_nulls(["function", "start_ns"])
        )
        yield threads.select(*THREAD, "function", "family", "start_ns", "file", "line", "code")
        self.add_gaps(*_call_gaps(snapshot))

    @functools.cached_property
    def arrows(self) -> pl.DataFrame:
        """The messages of which both ends are known."""
        return self.table(_arrows)

    def operations(self) -> pl.DataFrame:
        """What each call did in messages and collectives: see `operations.steps`."""
        return self.table(operations.steps)

    def ranks(self) -> pl.DataFrame:
        """The `host` of each rank, and when it was last seen."""
        ranks = self._snapshot.table("ranks").unique(RANK, keep="last")
        return ranks.select(*RANK, "host", "seen_ns")

    def communicators(self) -> pl.DataFrame:
        return latest_communicators(self._snapshot).sort("comm")

    def regions(self) -> pl.DataFrame:
        return self.table(tables.regions)

    def losses(self) -> pl.DataFrame:
        """The rows of `drops()`, each with a start and an end, and named like "lost calls"."""
        lost = tables.drops(self._snapshot).table.filter(pl.col("count") > 0)
        return lost.with_columns(
            pl.col("start_ns").fill_null(0),
            pl.col("end_ns").fill_null(self.end_ns),
            name=pl.format("lost {}", "name"),
        )

    def samples(self) -> Iterator[tuple[Row, stacks.Stack]]:
        """The rows of `stacks.sampled`, each with its stack."""
        return self._with_stacks(self.table(stacks.sampled), "samples")

    def call_paths(self) -> Iterator[tuple[Row, stacks.Stack]]:
        """The rows of `stacks.timed`, each with its stack."""
        return self._with_stacks(self.table(stacks.timed), "call paths")

    def memory(self) -> pl.DataFrame:
        """The rows of `memory()`. A recording from before memory was sampled lacks nothing."""
        has_samples = "memory" in self._snapshot.manifest.tables
        query = functools.partial(memory.memory, selection=EVERYTHING)
        return self.table(query) if has_samples else query(self._snapshot).table

    def pvars(self) -> pl.DataFrame:
        """The rows of `pvars()` that have a value. The `element` of a single value is null."""
        is_array = pl.max("element").over(*RANK, "name", "var_class", "object") > 0
        rows = self.table(tables.pvars).drop_nulls("value")
        return rows.with_columns(pl.when(is_array).then("element"))

    def _with_stacks(self, table: pl.DataFrame, name: str) -> Iterator[tuple[Row, stacks.Stack]]:
        stack_of = stacks.StackReader(self._snapshot, table["path"]).stack_of
        return ((row, stack_of(row)) for row in self.rows(table, name))

    def _begin(self, part: str, total: int | None) -> None:
        self._progress.remove_task(self._task)
        self._task = self._progress.add_task(f"Writing the trace: {part}", total=total)


def rank_name(generation: int | None, rank: int) -> str:
    return f"rank {rank}, generation {generation}" if generation else f"rank {rank}"


def _arrows(snapshot: Snapshot) -> QueryResult:
    records = pl.concat(pairing.point_to_point(batch) for batch in snapshot.record_batches())
    paired, gaps = operations.paired_sends(snapshot, records)
    table = paired.rename({"thread": "source_thread", "start_ns": "sent_ns"}).select(
        *pairing.CHANNEL, "bytes", "source_thread", "dest_thread", "sent_ns", "received_ns"
    )
    return QueryResult(table.sort("sent_ns"), gaps)


def _call_gaps(snapshot: Snapshot) -> list[str]:
    everything = BoundSelection(snapshot, EVERYTHING)
    found = [
        *incomplete.stream_gaps(snapshot, everything, "sites", "channels", "requests"),
        *incomplete.damaged(snapshot, "ranks", "threads", "communicators"),
    ]
    # Trivial queries count as filtered too, but they take no time and so have no place here.
    untimed = snapshot.summary("totals").filter(pl.col("total_ns").is_null())["calls"].sum()
    if (filtered := int(snapshot.table("ranks")["filtered"].sum()) - int(untimed)) > 0:
        found.append(
            f"The recorder's settings kept {count_text(filtered, 'call')} out of the trace."
        )
    return found
