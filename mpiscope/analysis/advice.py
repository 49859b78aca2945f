"""Advice, each piece only on evidence from the run."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from mpiscope.analysis import matching, totals
from mpiscope.analysis.finding import Finding, Site
from mpiscope.analysis.hangs.evidence import newest_generation, site_of
from mpiscope.analysis.hangs.telling import call_text
from mpiscope.analysis.names import IS_INIT, with_function, with_names
from mpiscope.analysis.nonlocal_calls import nonlocal_calls
from mpiscope.analysis.operations import flagged, is_op
from mpiscope.analysis.selection import RANK
from mpiscope.analysis.wording import (
    bytes_text,
    count_text,
    duration_text,
    place_text,
    ranks_text,
    sentence,
)
from mpiscope.recording.reader import Snapshot
from mpiscope.recording.schema import Flag, Op

# In C, pickled calls look like any others: only the line's own text tells.
_LOWERCASE = (
    r"\.(i?[bs]?send|i?recv|sendrecv|bcast|gather|scatter|allgather|alltoall|reduce|allreduce"
    r"|(?:ex)?scan|neighbor_all(?:gather|toall))\s*\("
)
_HOT_CALLS = 2_000
_HOT_NS = 100_000_000
# Bytes a second of a line's time, below which it was waiting rather than moving objects.
_HOT_RATE = 20e6
_IRECV_BYTES = 32_768
_TRUNCATE = {"mpich": 14, "openmpi": 15}
_UNEVEN_NS = 500_000_000
_UNEVEN_SHARE = 0.2
_BUSY_NS = 500_000_000
_MOST_OF_A_KIND = 5
_START_UP_NS = 60_000_000_000
_MOST_SAMPLES = 100_000
_MOST_RECORDS = 1_000_000


def advise(snapshot: Snapshot) -> list[Finding]:
    profile = totals.profile(snapshot).table
    return [
        *_truncated_receives(snapshot),
        *_leaked_requests(snapshot),
        *nonlocal_calls(snapshot),
        *oversubscription(snapshot),
        *_imbalance(snapshot, profile),
        *_pickled_hot_paths(snapshot, profile),
    ]


def _advice(
    kind: str,
    ranks: list[int],
    sites: list[Site | None],
    time_ns: int,
    message: str,
    culprits: list[int] | None = None,
) -> Finding:
    affected = tuple(sorted(set(ranks)))
    causes = affected if culprits is None else tuple(sorted(culprits))
    known = tuple(dict.fromkeys(site for site in sites if site))
    return Finding(kind, False, affected, causes, known, time_ns, message)


def _pickled_hot_paths(snapshot: Snapshot, profile: pl.DataFrame) -> Iterator[Finding]:
    method = pl.col("code").str.extract(_LOWERCASE)
    lines = (
        profile.filter(method.is_not_null(), pl.col("total_ns").is_not_null())
        .group_by(*RANK, "file", "line", method=method)
        # One method is often two C calls, such as Mprobe and Mrecv.
        .agg(
            pl.sum("calls", "total_ns"),
            bytes=(pl.col("sent_bytes") + pl.col("received_bytes")).sum(),
            most=pl.max("calls"),
        )
        .filter(
            (pl.col("most") >= _HOT_CALLS)
            | (
                (pl.col("total_ns") >= _HOT_NS)
                & (pl.col("bytes") * 1e9 / pl.col("total_ns") >= _HOT_RATE)
            )
        )
        .group_by("file", "line", "method")
        .agg("rank", pl.sum("calls", "total_ns", "bytes"))
        .sort("total_ns", descending=True)
    )
    for row in lines.head(_MOST_OF_A_KIND).to_dicts():
        name = row["method"]
        message = (
            f"{place_text(row['file'], row['line'])} pickles its data with {name}(): "
            f"{count_text(row['calls'], 'MPI call')}, {bytes_text(row['bytes'])} and "
            f"{duration_text(row['total_ns'])} in MPI on {ranks_text(row['rank'])}, the pickling "
            f"itself aside. {sentence(name)}() on a NumPy array does no pickling."
        )
        rows = with_names(
            snapshot, snapshot.summary("totals").group_by("function", "site").agg(pl.min("last_ns"))
        )
        first_ns = rows.filter(file=row["file"], line=row["line"]).select(pl.min("last_ns")).item()
        yield _advice("pickled_hot_path", row["rank"], [site_of(row)], first_ns or 0, message)


def _leaked_requests(snapshot: Snapshot) -> Iterator[Finding]:
    threads = with_names(snapshot, snapshot.table("threads"))
    finalizing = threads.filter(pl.col("start_ns").is_not_null(), function="MPI_Finalize")
    finished = snapshot.table("ranks").filter(state="finished")
    progress = threads.group_by(RANK).agg(pl.sum("progress"))
    ended = (
        pl.concat([finalizing.select(RANK), finished.select(RANK)])
        .join(progress, on=RANK)
        .join(snapshot.table("stills"), on=[*RANK, "progress"], how="semi")
    )
    leaks = (
        with_names(snapshot, snapshot.table("pending").join(ended, on=RANK, how="semi"))
        .filter(pl.col("waiter").is_null() | pl.col("polled_ns").is_not_null())
        .group_by("function", "file", "line")
        .agg("rank", pl.min("posted_ns"))
        .sort("posted_ns")
    )
    for row in leaks.head(_MOST_OF_A_KIND).to_dicts():
        message = (
            f"{sentence(ranks_text(row['rank']))} reached MPI_Finalize with "
            f"{count_text(len(row['rank']), 'request')} from "
            f"{call_text(row['function'], site_of(row))} never completed. Wait for each request, "
            "and keep its buffer until then: an unfinished one may send or receive nothing."
        )
        yield _advice("leaked_request", row["rank"], [site_of(row)], row["posted_ns"], message)


def _truncated_receives(snapshot: Snapshot) -> Iterator[Finding]:
    failed = snapshot.failed_records(_MOST_RECORDS).filter(
        is_op(Op.RECEIVE), flagged(Flag.COMPLETES)
    )
    failed = (
        failed.sort("start_ns")
        .unique(["site", "capacity_bytes"], keep="first", maintain_order=True)
        .head(_MOST_OF_A_KIND)
    )
    if failed.is_empty():
        return
    # Their posts and sends came before. One that came long before goes unnamed.
    channels = failed.select("generation", "comm", "tag", rank="peer", peer="rank")
    ends = failed["end_ns"].to_list()
    spans = [(snapshot.reach_back(end, _MOST_RECORDS // len(ends)) or 0, end) for end in ends]
    rows = []
    for batch in snapshot.records_in(spans):
        batch = matching.point_to_point(batch)
        rows.append(batch.join(failed, on=[*RANK, "request"], how="semi"))
        sending = batch.filter(is_op(Op.SEND), flagged(Flag.POSTS))
        rows.append(sending.join(channels, on=channels.columns, how="semi"))
    records = pl.concat(rows)
    sent = matching.sends(records).filter(pl.col("ordinal").is_not_null())
    sent = with_names(snapshot, sent).select(
        *matching.MESSAGE, pl.col("bytes", "function", "file", "line").name.prefix("send_")
    )
    received = matching.receives(records).with_columns(
        function=pl.coalesce("post_function", "function"), site=pl.coalesce("post_site", "site")
    )
    too_small = pl.col("send_bytes") > pl.col("capacity_bytes")
    truncated = (
        with_names(snapshot, received)
        .join(sent, on=matching.MESSAGE, how="left")
        .filter(too_small | (pl.col("error") == _TRUNCATE.get(snapshot.info.get("abi", ""), -1)))
        .sort("start_ns")
    )
    for row in truncated.head(_MOST_OF_A_KIND).to_dicts():
        origin = site_of({"file": row["send_file"], "line": row["send_line"]})
        size = "more" if row["send_bytes"] is None else f"{row['send_bytes']:,} bytes"
        sent_by = f" with {call_text(row['send_function'], origin)}" if origin else ""
        lowercase = ".irecv" in (row["code"] or "") and row["capacity_bytes"] == _IRECV_BYTES
        fix = (
            "Lowercase irecv holds only 32 KiB by default: pass it a larger buffer, or use recv."
            if lowercase
            else "Give the receive a larger buffer, or probe for the size first."
        )
        message = (
            f"Rank {row['dest']}'s {call_text(row['function'], site_of(row))} had room for "
            f"{row['capacity_bytes']:,} bytes, but rank {row['source']} sent {size}{sent_by}. {fix}"
        )
        sites = [site_of(row), origin]
        yield _advice("truncated_receive", [row["dest"]], sites, row["start_ns"], message)


def _compute_times(snapshot: Snapshot) -> pl.DataFrame:
    """Each rank's `compute_ns`: its time outside MPI and not idle, once it had started up."""
    timed = with_function(snapshot, snapshot.summary("totals").drop_nulls("total_ns"))
    # mpi4py makes more calls from the line that initializes, and mpiscope's agent starts there.
    starting = timed.join(timed.filter(IS_INIT), on=[*RANK, "site"], how="semi")
    ready = starting.group_by(RANK).agg(
        time_ns=(pl.col("last_ns") + pl.col("total_ns")).max(), mpi_ns=pl.sum("total_ns")
    )
    # That moment serves as a sample, since the first real one may come much later.
    samples = (
        snapshot.summary("activity", [(0, _START_UP_NS)], _MOST_SAMPLES)
        .join(ready.select(*RANK, ready_ns="time_ns"), on=RANK, how="left")
        .filter(pl.col("time_ns") >= pl.col("ready_ns").fill_null(0))
    )
    idle = pl.col("idle_ns").fill_null(0)
    outside = pl.col("time_ns") - pl.col("mpi_ns") - idle
    return (
        pl.concat([samples, ready], how="diagonal")
        # An engine has started up when it is first idle.
        .filter((idle > 0) | (idle.max().over(RANK) == 0))
        .group_by(RANK)
        .agg(began_ns=pl.min("time_ns"), compute_ns=outside.max() - outside.min())
    )


def _imbalance(snapshot: Snapshot, profile: pl.DataFrame) -> Iterator[Finding]:
    generation = newest_generation(snapshot)
    # Starting and ending take uneven time on any busy machine.
    calls = profile.filter(~IS_INIT, pl.col("function") != "MPI_Finalize", generation=generation)
    ranks = (
        _compute_times(snapshot)
        .filter(generation=generation)
        .join(calls.group_by("rank").agg(pl.sum("total_ns")), on="rank")
    )
    if ranks.height < 2:
        return
    most_ns, usual_ns = ranks.select(
        most=pl.max("compute_ns"), usual=pl.col("compute_ns").quantile(0.5, "lower")
    ).row(0)
    excess_ns = most_ns - usual_ns
    heavy = pl.col("compute_ns") > usual_ns + excess_ns / 2
    slow, others = ranks.filter(heavy), ranks.filter(~heavy)
    # Uneven work costs nothing unless the others spend the difference in MPI.
    waited_ns = others.select(pl.median("total_ns")).item()
    if excess_ns < max(_UNEVEN_NS, most_ns * _UNEVEN_SHARE) or waited_ns < excess_ns / 2:
        return
    top = (
        calls.join(others, on="rank", how="semi")
        .group_by("function", "file", "line")
        .agg(pl.sum("total_ns"))
        .sort("total_ns")
        .row(-1, named=True)
    )
    message = (
        f"{sentence(ranks_text(slow['rank']))} computed for {'up to ' * (slow.height > 1)}"
        f"{duration_text(most_ns)}, against a median of {duration_text(usual_ns)}. Meanwhile the "
        f"others typically spent {duration_text(waited_ns)} in MPI, most of all in "
        f"{call_text(top['function'], site_of(top))}. Share the work out more evenly."
    )
    began_ns = ranks.select(pl.min("began_ns")).item()
    culprits = slow["rank"].to_list()
    yield _advice(
        "imbalance", others["rank"].to_list(), [site_of(top)], began_ns, message, culprits
    )


def oversubscription(snapshot: Snapshot) -> list[Finding]:
    """Sets of ranks that have more busy threads than the cores that they may run on."""
    generation = newest_generation(snapshot)
    cpu = pl.col("cpu_ns")
    busy = (
        snapshot.table("samples")
        .filter(pl.col("kind") != "service", generation=generation)
        .group_by("rank")
        .agg(threads=((cpu >= _BUSY_NS) & (cpu * 5 >= cpu.max())).sum())
    )
    ranks = (
        snapshot.table("ranks")
        .filter(pl.col("cpus").list.len() > 0, generation=generation)
        .join(busy, on="rank", how="left")
        .select("host", "cpus", "rank", pl.col("threads").fill_null(1).clip(1), "first_seen_ns")
    )
    hosts: dict[str, dict[frozenset[int], dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    for host, cpus, rank, threads, _ in ranks.iter_rows():
        hosts[host][frozenset(cpus)][rank] = threads
    crowds = []
    for host, bindings in sorted(hosts.items()):
        for cores in (frozenset[int]().union(*bindings), *bindings):
            crowd = {r: n for cpus, on in bindings.items() if cpus <= cores for r, n in on.items()}
            if sum(crowd.values()) > len(cores):
                crowds.append((host, len(cores), crowd))
                break
    if not crowds:
        return []
    host, core_count, crowd = crowds[0]
    threads = sum(crowd.values())
    threaded = threads > len(crowd)
    who = f"On {host}, {ranks_text(crowd)}" if len(hosts) > 1 else sentence(ranks_text(crowd))
    message = (
        f"{who} {'has' if len(crowd) == 1 else 'have'} "
        f"{count_text(core_count, 'core')} for {threads} "
        f"{'busy threads' if threaded else 'processes'}"
        + (f", and {count_text(len(crowds) - 1, 'other host')} also too few" if crowds[1:] else "")
        + ". Waits then include time spent waiting for a core, and may blame the wrong rank. "
        + ("Set OMP_NUM_THREADS=1 to limit BLAS, or use" if threaded else "Use")
        + " fewer ranks or more cores."
    )
    crowded = [rank for _, _, each in crowds for rank in each]
    began_ns = ranks.select(pl.min("first_seen_ns")).item() or 0
    return [_advice("oversubscribed", crowded, [], began_ns, message)]
