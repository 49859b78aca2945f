"""Ranks that have too few cores."""

from collections import defaultdict

import polars as pl

from mpiscope._wording import capitalized, count_text, ranks_text
from mpiscope.analysis.finding import Finding, advice
from mpiscope.analysis.query.selection import newest_generation
from mpiscope.recording.snapshot import Snapshot

_BUSY_NS = 500_000_000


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
        .with_columns(pl.col("threads").fill_null(1).clip(1), pl.col("node").fill_null(0))
        .select("host", "node", "cpus", "rank", "threads", "first_seen_ns")
    )
    # Two nodes may have one host name.
    hosts: dict[tuple[str, int], dict[frozenset[int], dict[int, int]]]
    hosts = defaultdict(lambda: defaultdict(dict))
    for host, node, cpus, rank, threads, _ in _on_busy_hosts(ranks).iter_rows():
        hosts[host, node][frozenset(cpus)][rank] = threads
    overloads = []
    for (host, _), bindings in sorted(hosts.items()):
        for cores in (frozenset[int]().union(*bindings), *bindings):
            # The busy threads of each rank that may run only on these cores.
            load = {r: n for cpus, on in bindings.items() if cpus <= cores for r, n in on.items()}
            if sum(load.values()) > len(cores):
                overloads.append((host, len(cores), load))
                break
    if not overloads:
        return []
    host, core_count, load = overloads[0]
    threads = sum(load.values())
    threaded = threads > len(load)
    several_hosts = ranks["host"].n_unique() > 1
    who = f"On {host}, {ranks_text(load)}" if several_hosts else capitalized(ranks_text(load))
    message = (
        f"{who} {'has' if len(load) == 1 else 'have'} "
        f"{count_text(core_count, 'core')} for {threads} "
        f"{'busy threads' if threaded else 'processes'}"
        + (
            f", and {count_text(len(overloads) - 1, 'other host')} also too few"
            if overloads[1:]
            else ""
        )
        + ". Waits then include time spent waiting for a core, and may blame the wrong rank. "
        + ("Set OMP_NUM_THREADS=1 to limit BLAS, or use" if threaded else "Use")
        + " fewer ranks or more cores."
    )
    affected = [rank for _, _, each in overloads for rank in each]
    began_ns = ranks.select(pl.min("first_seen_ns")).item() or 0
    return [advice("oversubscribed", affected, [], began_ns, message)]


def _on_busy_hosts(ranks: pl.DataFrame) -> pl.DataFrame:
    """Leave out each host on which every core has at most one thread's work, if each rank's
    threads are spread evenly over its cores. No set of its ranks can have too few."""
    busy = (
        ranks.lazy()
        .select("host", "cpus", load=pl.col("threads") / pl.col("cpus").list.len())
        .explode("cpus", empty_as_null=False)
        .group_by("host", "cpus")
        .agg(pl.sum("load"))
        .filter(pl.col("load") > 1 + 1e-9)
    )
    on_busy = ranks.lazy().join(busy, on="host", how="semi", nulls_equal=True)
    return on_busy.collect(engine="in-memory")
