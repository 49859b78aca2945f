"""Ranks whose memory grows steadily, as it does when they leak."""

import polars as pl

from mpiscope._wording import bytes_text, capitalized, duration_text, ranks_text
from mpiscope.analysis.finding import Finding, advice
from mpiscope.analysis.query.memory import bounded_rows
from mpiscope.analysis.query.presence import ENDED_STATES
from mpiscope.analysis.query.selection import EARLIEST, LATEST, newest_generation
from mpiscope.recording.snapshot import Snapshot

_LEAST_BYTES, _LEAST_SHARE = 32 << 20, 0.05
# Growth is looked for in these last parts of a rank's working time, each with its least length. A
# short part may be no more than the set-up of a new phase.
_WINDOWS = ((3 / 4, 5e9), (3 / 8, 30e9), (3 / 16, 30e9), (3 / 32, 30e9))
# Imports and set-up also grow steadily, but make no calls of MPI meanwhile.
_LEAST_WITHOUT_CALLS_NS = 20e9
_BINS = 9
# A process frees its memory while it exits.
_EXIT_NS = 2e9

_SIZE, _WORKED = pl.col("anonymous_bytes"), pl.col("worked_ns")


def memory_growth(snapshot: Snapshot) -> list[Finding]:
    samples = _samples(snapshot)
    if samples.is_empty():
        return []
    windows = [_growing(samples, share, least_ns) for share, least_ns in _WINDOWS]
    growing = pl.concat(windows).unique("rank", keep="first").sort("rank")
    if growing.is_empty():
        return []
    growing = growing.join(samples.unique("rank", keep="last"), on="rank", maintain_order="left")
    most = growing.sort("rate").row(-1, named=True)
    several, runs = growing.height > 1, snapshot.live and not growing["ended"].all()
    message = (
        f"The memory of {ranks_text(growing['rank'])} {'has grown' if runs else 'grew'} steadily, "
        f"by {'up to ' if several else ''}{_rate_text(most['rate'])}{' each' if several else ''}. "
        f"Rank {most['rank']} gained {bytes_text(most['gain'])} in {_time_text(most['over_ns'])} "
        f"and reached {bytes_text(most['rss_bytes'])}. {_forecast(growing, runs)}"
        "Look for a list or a cache that grows with every step, and for arrays, requests or "
        "communicators that are never freed."
    )
    since_ns = growing.select(pl.min("since_ns")).item()
    return [advice("memory_growth", growing["rank"], [], since_ns, message, severity="warning")]


def _samples(snapshot: Snapshot) -> pl.DataFrame:
    """In order, for ranks whose size has changed enough. `worked_ns` leaves out idle time."""
    rows = snapshot.summary("memory", [(EARLIEST, LATEST)], bounded_rows(snapshot))
    # Each refresh asks, and mostly about a job that is too young or of one size.
    sizes = rows["anonymous_bytes"].drop_nulls().to_numpy()
    if not len(sizes) or sizes.max() - sizes.min() < _LEAST_BYTES:
        return rows.clear()
    newest = pl.col("generation") == newest_generation(snapshot)
    ranks = snapshot.table("ranks").filter(newest).unique("rank")
    ended = pl.col("state").is_in(ENDED_STATES) | (not snapshot.live)
    ranks = ranks.select("rank", "host", "node", "ready_ns", ended=ended)
    worked = pl.col("end_ns") - pl.col("idle_ns")
    top_ns = _WORKED.get(_SIZE.arg_max()).over("rank")
    is_exit = (
        pl.col("ended") & (top_ns < _WORKED) & (_WORKED.max().over("rank") - top_ns < _EXIT_NS)
    )
    return (
        rows.filter(newest, _SIZE.is_not_null())
        .join(ranks, on="rank")
        .filter(pl.col("end_ns") >= pl.col("ready_ns").fill_null(0))
        .filter((_SIZE.max() - _SIZE.min()).over("rank") >= _LEAST_BYTES)
        .sort("end_ns")
        .with_columns(worked_ns=(worked - worked.min().over("rank")).cast(pl.Float64))
        .filter(~is_exit)
    )


def _growing(samples: pl.DataFrame, share: float, least_ns: float) -> pl.DataFrame:
    """The ranks that grew all through the last `share` of their time, at `rate` bytes a second.

    The window is cut into bins. The median size must rise from each bin to the next, with one
    exception, and the rank must get well past every earlier peak, which a sawtooth does not.
    """
    whole_ns = _WORKED.max().over("rank")
    place = (_WORKED / whole_ns - (1 - share)) / share
    bins = (
        samples.lazy()
        .with_columns(window_ns=whole_ns * share)
        .filter(pl.col("window_ns") >= least_ns)
        .group_by("rank", bin=(place * _BINS).floor().clip(-1, _BINS - 1))
        .agg(
            pl.median("anonymous_bytes", "worked_ns", "calls", "window_ns"),
            pl.max("peak_bytes"),
            pl.min("end_ns"),
        )
        .sort("rank", "bin")
        .with_columns(earlier_peak=pl.first("peak_bytes").over("rank"))
        .filter(pl.col("bin") >= 0)
    )
    slopes = _SIZE.diff() / _WORKED.diff() * 1e9
    rate, gain, over_ns = pl.col("rate"), pl.col("gain"), pl.col("over_ns")
    return (
        bins.group_by("rank")
        .agg(
            bins=pl.len(),
            usual_rate=slopes.median(),
            pauses=(slopes <= slopes.median() / 3).sum(),
            calling=(pl.col("calls").diff() > 0).mean(),
            first_size=_SIZE.first(),
            gain=_SIZE.last() - _SIZE.first(),
            over_ns=_WORKED.last() - _WORKED.first(),
            past_peak=pl.max("peak_bytes") - pl.first("earlier_peak"),
            window_ns=pl.first("window_ns"),
            since_ns=pl.first("end_ns"),
        )
        .with_columns(rate=gain / over_ns * 1e9)
        .filter(
            pl.col("bins") >= _BINS - 2,
            pl.col("pauses") <= 1,
            (rate / pl.col("usual_rate")).is_between(0.5, 2),
            gain >= pl.max_horizontal(_LEAST_BYTES, _LEAST_SHARE * pl.col("first_size")),
            pl.col("past_peak") >= gain / 2,
            (pl.col("calling") > 0.5) | (pl.col("window_ns") >= _LEAST_WITHOUT_CALLS_NS),
        )
        .select("rank", "rate", "gain", "over_ns", "since_ns")
        .collect()
    )


def _forecast(growing: pl.DataFrame, runs: bool) -> str:
    """A sentence on the limit that will be reached first. The ranks under a limit share it."""
    room = (pl.col("limit_bytes") - pl.col("used_bytes")).min().clip(0)
    limits = (
        growing.drop_nulls(["limit_bytes", "used_bytes"])
        .group_by("host", "node", "cgroup")
        .agg(pl.min("limit_bytes"), left_ns=room / pl.sum("rate") * 1e9)
    )
    if limits.is_empty():
        return ""
    first = limits.sort("left_ns", "host").row(0, named=True)
    size, left = bytes_text(first["limit_bytes"]), _time_text(first["left_ns"])
    host = first["host"] or "the node"
    what = f"the cgroup's limit of {size} on {host}" if first["cgroup"] else f"all {size} of {host}"
    when = f"will be used up in about {left}" if runs else f"would have lasted about {left} more"
    return capitalized(f"at this rate, {what} {when}. ")


def _rate_text(bytes_a_second: float) -> str:
    units = (("a second", 1), ("a minute", 60), ("an hour", 3600))
    unit, seconds = next((each for each in units if bytes_a_second * each[1] >= 2**20), units[-1])
    return f"{bytes_text(bytes_a_second * seconds)} {unit}"


def _time_text(ns: float) -> str:
    for unit, unit_ns in (("days", 86400e9), ("hours", 3600e9), ("minutes", 60e9)):
        if ns >= 2 * unit_ns:
            return f"{ns / unit_ns:,.0f} {unit}"
    return duration_text(ns)
