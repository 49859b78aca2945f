"""Loops of unsuccessful polls. One that does nothing else waits as a blocking call would."""

import polars as pl

from mpiscope.analysis.query import ordering
from mpiscope.analysis.query.operations import IS_CALL, flagged, is_op
from mpiscope.analysis.query.selection import RANK, THREAD
from mpiscope.recording.schema import TABLES, Flag, Op
from mpiscope.recording.snapshot import Snapshot, derived

_TESTS = r"^MPI_(Test|Request_get_status)_?(any|all|some)?$"
_POLLS = rf"{_TESTS}|^MPI_(Im?probe|Parrived|Win_test)$"
_WAITS = r"^MPI_Wait"
# Between its polls a loop that does no work takes no longer than this on average, or than the polls
# themselves, or else it sleeps and so uses less of a core than this.
_SPINNING_NS = 10_000
_SLEEPING_SHARE = 0.25
# A wait that begins so soon after the last poll ends its loop.
_AT_ONCE_NS = 1_000_000
_MOST_SAMPLES = 400_000

_CALL = [*THREAD, "seq"]
_COLUMNS = [*_CALL, "repeats", "function", "context", "start_ns", "end_ns", "outside_ns"]
_START, _END = pl.col("start_ns"), pl.col("end_ns")


class PollingLoops:
    """Finds the loops in a stream, a batch at a time."""

    def __init__(self) -> None:
        # Each thread's loop that has not ended yet, as if it were one row of polls.
        self._open = TABLES["records"].columns.to_frame().select(_COLUMNS)

    def feed(self, snapshot: Snapshot, records: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The records, in which the call that ends a loop of nothing but polls begins with that
        loop; and the other loops, in which a rank may or may not have been waiting."""
        if self._open.is_empty() and not records.select(flagged(Flag.POLL).any()).item():
            return records, self._open
        loops = self._loops(snapshot, records)
        self._open = loops.filter("is_open").drop("seq").rename({"first_seq": "seq"})
        self._open = self._open.select(*_COLUMNS, "failed")

        function, length = pl.col("function"), _END - _START
        polls, waits = (function.is_in(_functions(snapshot)[each]) for each in (_POLLS, _WAITS))
        loops = loops.filter(~pl.col("is_open")).with_columns(
            succeeded=pl.col("is_ended") & (polls | (waits & (pl.col("pause_ns") < _AT_ONCE_NS)))
        )
        # One poll in the midst of other calls is no loop.
        loops = loops.filter(pl.col("succeeded") | (pl.col("failed") > 1))
        outside = pl.col("outside_ns")
        spins = (outside <= pl.col("repeats") * _SPINNING_NS) | (outside * 2 <= length)
        doubtful = _with_cpu_share(snapshot, loops.filter("succeeded", ~spins))
        sleeps = (pl.col("cpu_share") < _SLEEPING_SHARE) & (pl.col("failed") > 1)
        # A rank that shares its core spends part of the time between polls waiting for it.
        spins_when_run = outside * pl.col("cpu_share") <= pl.col("repeats") * _SPINNING_NS
        does_no_work = (sleeps | spins_when_run).fill_null(False)
        waiting = pl.concat(
            each.select(*_CALL, loop_ns="start_ns")
            for each in (loops.filter("succeeded", spins), doubtful.filter(does_no_work))
        )
        stretched = (
            records.join(waiting, on=_CALL, how="left", maintain_order="left")
            .with_columns(start_ns=pl.coalesce("loop_ns", "start_ns"))
            .drop("loop_ns")
        )
        return stretched, loops.join(waiting, on=_CALL, how="anti")

    def _loops(self, snapshot: Snapshot, records: pl.DataFrame) -> pl.DataFrame:
        """A row for each unbroken run of polls, with the `seq` and `function` of the call that
        follows it if it `is_ended`. Its times go up to the start of that call."""
        # A test of a request that has long been complete succeeds, and the loop goes on.
        has_more_rows = (pl.col("repeats").shift() == 0).fill_null(False)
        tests = pl.col("function").is_in(_functions(snapshot)[_TESTS])
        in_vain = flagged(Flag.POLL) | (tests & is_op(Op.NONE) & ~has_more_rows)
        new = records.select(
            *_COLUMNS, in_vain=in_vain, failed=flagged(Flag.POLL) * pl.col("repeats")
        )
        calls = pl.concat(
            [self._open.with_columns(in_vain=True), new.filter(IS_CALL)], how="diagonal"
        )
        calls = calls[ordering.order(calls, *_CALL)]
        in_vain = pl.col("in_vain")
        follows = (
            in_vain.shift()
            & (pl.col("seq") == (pl.col("seq") + pl.col("repeats")).shift())
            & pl.col("context").eq_missing(pl.col("context").shift())
            & ~ordering.firsts(calls, *THREAD)
        ).fill_null(False)
        inside = (_END - _START - pl.col("outside_ns").fill_null(0)).filter(in_vain)
        return (
            calls.lazy()
            .with_columns(
                loop=(~follows).cum_sum(),
                is_open=in_vain & ordering.lasts(calls, *THREAD),
                pause_ns=_START - _END.shift(),
            )
            .filter(in_vain | follows)
            .group_by("loop")
            .agg(
                pl.last(*_CALL, "function", "context", "is_open", "pause_ns"),
                pl.sum("repeats", "failed"),
                pl.first("start_ns"),
                end_ns=pl.when(in_vain).then(_END).otherwise(_START).last(),
                first_seq=pl.first("seq"),
                inside_ns=inside.sum(),
                is_ended=~in_vain.last(),
            )
            .filter(pl.col("failed") > 0)
            .with_columns(outside_ns=_END - _START - pl.col("inside_ns"))
            .collect(engine="in-memory")
        )


def is_poll(snapshot: Snapshot) -> pl.Expr:
    """Whether a row's `function` is one that a loop of polls may call."""
    return pl.col("function").is_in(_functions(snapshot)[_POLLS])


@derived("functions")
def _functions(snapshot: Snapshot) -> dict[str, list[int]]:
    functions = snapshot.table("functions")
    return {
        pattern: functions.filter(pl.col("name").str.contains(pattern))["function"].to_list()
        for pattern in (_TESTS, _POLLS, _WAITS)
    }


def _with_cpu_share(snapshot: Snapshot, loops: pl.DataFrame) -> pl.DataFrame:
    """Add how much of a core the rank used: between the samples within each loop or, where there
    are not two, between those around it."""
    if loops.is_empty():
        return loops.with_columns(cpu_share=pl.lit(None, pl.Float64))
    first_ns, last_ns = loops.select(_START.min(), _END.max()).row(0)
    samples = (
        snapshot.summary_within("activity", (first_ns - 10**9, last_ns + 10**9), _MOST_SAMPLES)
        .filter(pl.col("cpu_ns") > 0)
        .sort("time_ns")
    )
    found = loops.lazy()
    for edge in ("start", "end"):
        for side, strategy in (("before", "backward"), ("after", "forward")):
            name = f"{side}_{edge}"
            found = found.sort(f"{edge}_ns").join_asof(
                samples.lazy().select(*RANK, **{name: "time_ns", f"cpu_{name}": "cpu_ns"}),
                left_on=f"{edge}_ns",
                right_on=name,
                by=RANK,
                strategy=strategy,  # type: ignore[arg-type]
                check_sortedness=False,
            )

    def share(first: str, last: str) -> pl.Expr:
        used, took = pl.col(f"cpu_{last}") - pl.col(f"cpu_{first}"), pl.col(last) - pl.col(first)
        return pl.when(took > 0).then(used / took)

    within, around = share("after_start", "before_end"), share("before_start", "after_end")
    return found.select(*loops.columns, cpu_share=pl.coalesce(within, around)).collect()
