"""Calls, regions and losses in one table, for a format that needs them in order and with ends."""

import polars as pl

from mpiscope._wording import count_text
from mpiscope.analysis.query.selection import RANK
from mpiscope.export.trace import Trace

TRACK = [*RANK, "track"]
MAIN_TRACK = "thread 0"

_START, _END = pl.col("start_ns"), pl.col("end_ns")
_CALL_COLUMNS = [
    *("thread", "seq", "function", "family", "start_ns", "end_ns"),
    *("file", "line", "repeats", "error"),
]


def spans(trace: Trace) -> pl.DataFrame:
    """By `TRACK` and start, the outer first. `kind` is "region", "lost" or the call's family.

    A region is on the main thread's track, around its calls, unless it begins or ends inside one.
    What has not ended says so in its `name`, and ends where its rank was last seen.
    """
    parts = (
        part.select(pl.selectors.by_name(*RANK, *_CALL_COLUMNS, require_all=False))
        for part in trace.calls()
    )
    calls = pl.concat(parts, how="diagonal").rename({"function": "name", "family": "kind"})
    calls = calls.with_columns(
        pl.col("name").fill_null("unknown"), track=pl.format("thread {}", "thread")
    )
    regions = trace.regions().select(*RANK, "name", "index", _START, _END, kind=pl.lit("region"))
    lost = trace.losses().drop_nulls(RANK).select(*RANK, "name", "count", _START, _END)
    lost = lost.with_columns(kind=pl.lit("lost"), track=pl.lit("lost"))
    table = _with_ends(trace, pl.concat([regions, calls, lost], how="diagonal"))

    main = table.filter(track=MAIN_TRACK)
    regions = table.filter(pl.col("track").is_null())
    cuts_a_call = _is_inside(regions, "start_ns", main) | _is_inside(regions, "end_ns", main)
    track = pl.when(cuts_a_call).then(pl.lit("regions")).otherwise(pl.lit(MAIN_TRACK))
    table = pl.concat([regions.with_columns(track=track), table.drop_nulls("track")])
    return table.sort(*TRACK, _START, -_END, maintain_order=True)


def _with_ends(trace: Trace, table: pl.DataFrame) -> pl.DataFrame:
    """Also has no time before zero."""
    if count := table["end_ns"].null_count():
        trace.add_gaps(
            f"No end is known for {count_text(count, 'span')} of a call or a region. Such a span "
            'is named "not yet ended", and stops where its rank was last seen.'
        )
    seen_ns = pl.max_horizontal(
        pl.col("seen_ns").fill_null(trace.end_ns),
        pl.max_horizontal(_START, _END).filter(pl.col("kind").ne_missing("lost")).max().over(RANK),
    )
    name = pl.col("name")
    return (
        table.join(trace.ranks().drop("host"), on=RANK, how="left", maintain_order="left")
        .with_columns(
            _START.clip(0),
            name=pl.when(_END.is_null()).then(name + ", not yet ended").otherwise(name),
            end_ns=pl.max_horizontal(_END.fill_null(seen_ns), _START, 0),
        )
        .drop("seen_ns")
    )


def _is_inside(rows: pl.DataFrame, time: str, calls: pl.DataFrame) -> pl.Series:
    """Whether each row's time lies strictly inside one of its rank's calls."""
    reach = calls.sort(_START).select(*RANK, _START.alias(time), reach_ns=_END.cum_max().over(RANK))
    found = (
        rows.select(*RANK, time)
        .with_row_index()
        .sort(time)
        .join_asof(reach, on=time, by=RANK, allow_exact_matches=False, check_sortedness=False)
        .sort("index")
    )
    return (found["reach_ns"] > found[time]).fill_null(False)
