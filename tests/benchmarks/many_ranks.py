"""Simulated jobs of many ranks, sent by relays' own code to a real hub.

The ranks are 64 to a node, and in the end hang in a ring of receives. A real dashboard follows the
recording. `python many_ranks.py PART [NODES]` runs one part, at another size if that is given.
"""

import asyncio
import contextlib
import functools
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import simulated
from measuring import cpu_s, print_heading, print_row
from simulated_relays import HANG_AFTER_S, replay
from viewer import Viewer, peak_mib, timed_ms

import mpiscope
from mpiscope.analysis.hangs.causes import find_hangs
from mpiscope.analysis.query.selection import EVERYTHING
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.recording import directory
from mpiscope.recording.reader import Reader
from mpiscope.recording.writer import Writer

REFRESHES = 3
RATE_ROUNDS = 16


def job_of(nodes, steps_a_round=10, round_s=1):
    return simulated.Job(nodes * simulated.RANKS_A_NODE, steps_a_round, round_s * 10**9)


def check_counts(path, job, rounds):
    """Totals are exact, and each call is in the stream or counted as lost."""
    with mpiscope.open(path) as run, warnings.catch_warnings():
        warnings.simplefilter("ignore", mpiscope.IncompleteWarning)
        kept = sum(batch["repeats"].sum() for batch in run._snapshot().record_batches())
        made = rounds * job.calls_a_round
        assert run.profile()["calls"].sum() == kept + run.drops()["count"].sum() == made
        assert run.ranks()["kept"].sum() == kept
    return kept / made


def limit_row(name, figure, limit, spread="", digits=0):
    print_row(name, f"{figure:,.{digits}f}", spread, f"{limit:,}", figure <= limit)


def hub_share(path, job, shares_disk):
    """The hub's CPU time for a second of the job, in percent, once the routes have settled."""
    with replay(path, job, shares_disk) as running:
        while running.wait_for("rounds") < 4:
            pass
        first, before_s = running.last["rounds"], cpu_s(running.hub_pid)
        while (last := running.wait_for("rounds")) < first + RATE_ROUNDS:
            pass
        share = 100 * (cpu_s(running.hub_pid) - before_s) / (last - first)
        streamed = running.last["streamed"]
    check_counts(path, job, running.last["rounds"])
    return share, streamed


def rate(folder, nodes=4):
    """The hub's CPU at ten times the rate of calls."""
    print_heading(
        f"{nodes * simulated.RANKS_A_NODE:,} simulated ranks at 500 and 5,000 calls a second"
    )
    for shares_disk, route in ((True, "own chunks"), (False, "through the hub")):
        (slow, _), (fast, streamed) = (
            hub_share(folder / f"{route} {steps}", job_of(nodes, steps), shares_disk)
            for steps in (84, 840)
        )
        print_row(
            f"% of a core, the hub, {route}", f"{slow:.1f}, {fast:.1f}", f"{streamed} streamed"
        )
        if shares_disk:
            limit_row("times as much", fast / slow, 1.5, digits=2)


async def browse(url, running, figures):
    first, before_s = running.wait_for("rounds"), cpu_s(running.hub_pid)
    start = time.monotonic()
    for view in VIEWS:
        opening = asyncio.ensure_future(Viewer.open(url, view))
        figures["first"].append(await timed_ms(opening))
        for _ in range(REFRESHES):
            # By then there is news, so the server does not hold the request.
            await asyncio.sleep(1.8)
            figures[view].append(await timed_ms(opening.result().refresh()))
        opening.result().close()
    viewer = await Viewer.open(url, "overview")
    seconds = running.wait_for("rounds") - first
    figures["share"].append(100 * (cpu_s(running.hub_pid) - before_s) / seconds)
    figures["round"].append((time.monotonic() - start) / seconds)
    figures["streamed"].append(running.last["streamed"])
    due = await asyncio.to_thread(running.tell, "hang") + HANG_AFTER_S
    while "Deadlock" not in await viewer.refresh():
        assert time.monotonic() < due + 60, "the hang was not found"
    figures["banner"].append(time.monotonic() - due)
    viewer.close()


def live(folder, nodes=512):
    """A large job at 60 calls a second a rank, followed by a viewer."""
    path, job, figures = folder / "live", job_of(nodes), defaultdict(list)
    with replay(path, job) as running, contextlib.closing(DashboardProcess(path)) as dashboard:
        url, hub = dashboard.url, running.hub_pid
        while running.wait_for("rounds") < 5:
            pass
        asyncio.run(browse(url, running, figures))
        memory = peak_mib(hub)
        dashboard_memory = peak_mib(dashboard._process.pid)
    print_heading(
        f"{job.size:,} simulated ranks, live, of which {figures['streamed'][0]:,} are streamed"
    )
    for view in VIEWS:
        least, median, most = (each(figures[view]) for each in (min, statistics.median, max))
        limit_row(f"ms to refresh {view}", median, 500, f"{least:,.0f} to {most:,.0f}")
    print_row("ms to a page's first view, at most", f"{max(figures['first']):,.0f}")
    limit_row("s from a hang's threshold to its banner", figures["banner"][0], 5, digits=1)
    limit_row("% of a core, the hub", figures["share"][0], 100)
    limit_row("MiB of the hub, at its peak", memory, 2048)
    print_row("MiB of the dashboard, at its peak", f"{dashboard_memory:,.0f}")
    print_row("s that a round of a second took", f"{figures['round'][0]:.2f}")
    check_counts(path, job, running.last["rounds"])


def record(path, job, rounds=4):
    with replay(path, job) as running:
        while running.wait_for("rounds") < rounds:
            pass
        running.tell("hang")
        for _ in range(4):
            running.wait_for("rounds")
    return check_counts(path, job, running.last["rounds"])


async def first_view_s(url):
    opening = asyncio.ensure_future(Viewer.open(url, "overview"))
    seconds = await timed_ms(opening) / 1000
    opening.result().close()
    return seconds


def recorded(folder, nodes=2048):
    """A very large job's recording. Its rounds are long, so that one machine can play them."""
    path, job = folder / "recorded", job_of(nodes, round_s=max(nodes // 512, 1))
    kept = record(path, job)
    print_heading(f"A recording of {job.size:,} simulated ranks, with {kept:.0%} of their calls")
    with contextlib.closing(DashboardProcess(path)) as dashboard:
        limit_row("s to the first view", asyncio.run(first_view_s(dashboard.url)), 10, digits=1)
    start = time.monotonic()
    with mpiscope.open(path) as run, warnings.catch_warnings():
        warnings.simplefilter("ignore", mpiscope.IncompleteWarning)
        hang = run.diagnose()[0]
    limit_row("s for diagnose() of the hang", time.monotonic() - start, 10, digits=1)
    assert (hang.kind, hang.certain, len(hang.ranks)) == ("deadlock", True, job.size)
    print_row("MiB on disk", f"{sum(file.stat().st_size for file in path.iterdir()) / 2**20:,.0f}")


def cpu_ms(work):
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def analysis(folder, nodes=512):
    """The CPU time of each view after a commit, and of explaining the hang. One process writes and
    reads in turn, so nothing waits for a core."""
    job = job_of(nodes)
    writer = Writer(directory.create(folder / "analysis"), job.info, 2**31)
    ranks = simulated.Ranks(job, range(job.size))

    def commit(hung=False):
        simulated.give(writer, ranks.hang() if hung else ranks.work(slice(job.size // 8)))
        writer.commit(ranks.now_ns)

    def refresh(view):
        view.draw(view.compute(reader.snapshot(), EVERYTHING, view.settings()))

    simulated.give(writer, job.definitions())
    commit()
    reader = Reader(folder / "analysis")
    print_heading(f"{job.size:,} simulated ranks, of which {job.size // 8:,} are streamed")
    for name in ("call_sites", "overview", "diagnosis", "source", "flame"):
        refresh_view, times = functools.partial(refresh, VIEWS[name](PageActions())), []
        refresh_view()
        for _ in range(REFRESHES):
            commit()
            times.append(cpu_ms(refresh_view))
        spread = f"{min(times):,.0f} to {max(times):,.0f}"
        limit_row(f"ms of CPU to refresh {name}", statistics.median(times), 500, spread)
    for _ in range(5):
        commit(hung=True)
    limit_row("ms of CPU to explain the hang", cpu_ms(lambda: find_hangs(reader.snapshot())), 5000)
    [hang] = find_hangs(reader.snapshot())
    assert (hang.finding.certain, len(hang.finding.ranks)) == (True, job.size)
    writer.close(ranks.now_ns)


PARTS = {"rate": rate, "live": live, "analysis": analysis, "recorded": recorded}


def main(part=None, *nodes):
    for name in [part] if part else PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder), *map(int, nodes))


if __name__ == "__main__":
    main(*sys.argv[1:])
