"""What watching a typical program costs: its own time and memory, disk space, and our CPU."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import HERE, Worker, cpu_shares, print_heading, print_row, quick
from playwright.sync_api import sync_playwright
from solver_rank import CALLS_A_CHECK

import mpiscope
from mpiscope.collect.collector import Collector
from mpiscope.launch.job import Job
from mpiscope.launch.launcher import find_launcher

ROUNDS, CHECKS, RANKS, SECONDS = 24, 100, 4, 20
MIB = 2**20


def slowdown(folder):
    """One rank, its own neighbour: with more, each would spin while we hold up another's core."""
    (folder / "timed").mkdir()
    rounds = []
    with (
        contextlib.closing(Collector(folder / "timed", {}, 1, 2**31)) as collector,
        contextlib.closing(Worker("solver_timing_rank.py", [], folder / "worker")) as worker,
    ):
        collector.wait_until_ready()
        worker.ask("calibrate")
        for number in range(ROUNDS):
            unwatched = worker.ask("measure", CHECKS)
            worker.ask("attach", collector.attach_settings() | {"MPISCOPE_GENERATION": number})
            # The agent reads the library's catalog once, which is no cost of running.
            worker.ask("measure", 2 * CHECKS)
            rounds.append((unwatched, worker.ask("measure", CHECKS)))
            worker.ask("detach")
    steps = mpiscope.open(folder / "timed").profile().filter(function="MPI_Allreduce")
    assert steps["calls"].sum() == 3 * ROUNDS * CHECKS

    def percent(some):
        before, after = ([time for each in some for time in each[side][0]] for side in (0, 1))
        others = sum(watched[1] - unwatched[1] for unwatched, watched in some) / sum(after)
        return 100 * (quick(after) / quick(before) - 1 + others)

    parts = [
        percent(rounds[first : first + ROUNDS // 4]) for first in range(0, ROUNDS, ROUNDS // 4)
    ]
    rate = CALLS_A_CHECK / quick([time for unwatched, _ in rounds for time in unwatched[0]])
    figure, spread = percent(rounds), f"{min(parts):.2f} to {max(parts):.2f}"
    print_row(f"% slower, at {rate:,.0f} calls a second", f"{figure:.2f}", spread, "1", figure < 1)


def solver(seconds):
    return [sys.executable, str(HERE / "solver_rank.py"), str(seconds)]


def resident_bytes(launcher):
    """The most that one of the solver's ranks has."""
    ranks = psutil.Process(launcher.pid).children(recursive=True)
    return max(each.memory_info().rss for each in ranks if each.cmdline()[1:2] == solver(0)[1:2])


def unwatched_bytes():
    launcher = find_launcher(RANKS)
    command = launcher.command_for(solver(4))
    with subprocess.Popen(command, env=os.environ | launcher.environment) as process:
        time.sleep(3.5)
        return resident_bytes(process)


def print_shares(measure, shares, limit):
    parts = [sum(each) for each in zip(*shares.values(), strict=True)]
    figure, spread = statistics.mean(parts), f"{min(parts):.1f} to {max(parts):.1f}"
    print_row(measure, f"{figure:.1f}", spread, str(limit), figure <= limit)
    for name, own in shares.items():
        print_row(f"  the {name}", f"{statistics.mean(own):.1f}")


def busy(folder):
    alone = unwatched_bytes()
    with (
        sync_playwright() as playwright,
        contextlib.closing(
            playwright.chromium.launch(executable_path=shutil.which("chromium"))
        ) as browser,
        Job(solver(2 * SECONDS), RANKS, output=folder / "busy") as job,
    ):
        process = job.launch()
        job.collector.wait_until_ready()
        run = mpiscope.open(job.path)
        page = browser.new_page()
        updates = []
        page.on("websocket", lambda socket: socket.on("framereceived", updates.append))
        page.goto(run.url)
        page.wait_for_timeout(700 * SECONDS)
        early, before = resident_bytes(process), len(updates)
        shares = cpu_shares(SECONDS, lambda seconds: page.wait_for_timeout(1000 * seconds))
        late = resident_bytes(process)
        assert len(updates) > before + SECONDS, "the viewer got no updates"
        page.close()
        assert process.wait() == 0
    calls = run.ranks()["kept"].sum()
    assert run.drops().is_empty()
    print_shares("% of a core, 4 ranks and a viewer", shares, 15)
    size = sum(path.stat().st_size for path in job.path.rglob("*") if path.is_file()) / calls
    print_row(f"Bytes a call on disk, over {calls:,} calls", f"{size:.1f}", "", "8", size <= 8)
    added, grown = (late - alone) / MIB, (late - early) / MIB
    print_row("MiB added to a rank", f"{added:.1f}", "", "40", added <= 40)
    print_row(f"  of which in the last {SECONDS} s", f"{grown:.1f}", "", "flat", grown < 1)


def idle(folder):
    with mpiscope.start(RANKS, output=folder / "idle") as scope:
        assert scope.url
        time.sleep(5)
        print_shares("% of a core, idle engines and no viewer", cpu_shares(SECONDS), 1)


def main():
    print_heading("A halo-exchange solver that makes 10,000 calls a second a rank")
    with tempfile.TemporaryDirectory() as folder:
        for part in (slowdown, idle, busy):
            part(Path(folder))
