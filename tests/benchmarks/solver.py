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

import numpy as np
import polars as pl
import psutil
from measuring import HERE, Worker, cpu_shares, print_heading, print_row, quick
from playwright.sync_api import sync_playwright
from solver_rank import CALLS_A_CHECK

import mpiscope
from mpiscope.collect.client.collector import Collector
from mpiscope.launch.job.job import Job
from mpiscope.launch.mpi.launcher import find_launcher

ROUNDS, CHECKS, RANKS, SECONDS = 16, 150, 4, 20
MIB = 2**20


def slowdown(folder):
    """Two processes take turns of 5 ms, and swap our probe each round. Each is one rank, and its
    own neighbour: with more, each would spin while we hold up another's core."""
    (folder / "timed").mkdir()
    ratios, shares, times = [], [], []
    with contextlib.ExitStack() as stack:
        collector = Collector(folder / "timed", {}, 1, 2**31)
        stack.callback(collector.close)
        pair = [Worker("solver_timing_rank.py", [], folder / name) for name in ("one", "other")]
        for worker in pair:
            stack.callback(worker.close)
        collector.wait_until_ready()
        pair[1].ask("resize", pair[0].ask("calibrate"))
        for number in range(ROUNDS):
            watched, unwatched = pair[number % 2], pair[1 - number % 2]
            watched.ask("attach", collector.attach_settings() | {"MPISCOPE_GENERATION": number})
            # The relay reads the library's catalog once, which is no cost of running.
            time.sleep(0.8)
            start, others_s = time.monotonic(), watched.ask("others")
            turns = [(watched.ask("measure"), unwatched.ask("measure")) for _ in range(CHECKS)]
            shares.append((watched.ask("others") - others_s) / (time.monotonic() - start))
            watched.ask("detach")
            ratios.append(statistics.median(ours / theirs for ours, theirs in turns))
            times += [theirs for _, theirs in turns]
    run = mpiscope.open(folder / "timed")
    assert run.profile().filter(function="MPI_Allreduce")["calls"].sum() == ROUNDS * CHECKS
    below_lines = run.hotspots().filter(function="Slab.relax").drop_nulls("inside")
    assert below_lines["generation"].n_unique() == ROUNDS, "native frames were not sampled"
    agent = statistics.mean(shares)
    parts = 100 * (np.sqrt(np.multiply(ratios[::2], ratios[1::2])) - 1 + agent)
    figure, spread = np.median(parts), f"{parts.min():.2f} to {parts.max():.2f}"
    rate = CALLS_A_CHECK / quick(times)
    print_row(f"% slower, at {rate:,.0f} calls a second", f"{figure:.2f}", spread, "1", figure < 1)
    print_row("  of which our threads in the rank", f"{100 * agent:.2f}")


def with_and_without(folder, variable, values, rows=None):
    """As `slowdown`, but both processes are watched, and they swap a setting's two values. Gives
    the ratio for each two rounds, and the recording with the first value."""
    ratios = []
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(dir=folder))
        pair = [Worker("solver_timing_rank.py", [], folder / name) for name in ("a", "b")]
        settings = []
        for worker, value in zip(pair, values, strict=True):
            (folder / str(value)).mkdir()
            collector = Collector(folder / str(value), {}, 1, 2**31)
            stack.callback(collector.close)
            stack.callback(worker.close)
            collector.wait_until_ready()
            settings.append(collector.attach_settings() | {variable: value})
        rows = rows or pair[0].ask("calibrate")
        for worker in pair:
            worker.ask("resize", rows)
        for number in range(ROUNDS):
            both = pair[number % 2], pair[1 - number % 2]
            for worker, own in zip(both, settings, strict=True):
                worker.ask("attach", own | {"MPISCOPE_GENERATION": number})
            time.sleep(0.8)
            turns = [[worker.ask("measure") for worker in both] for _ in range(CHECKS)]
            for worker in both:
                worker.ask("detach")
            ratios.append(statistics.median(ours / theirs for ours, theirs in turns))
    return np.sqrt(np.multiply(ratios[::2], ratios[1::2])), mpiscope.open(folder / str(values[0]))


def sampling_slowdown(folder):
    ratios, run = with_and_without(folder, "MPISCOPE_SAMPLE_RATE", (100, 0))
    assert run.hotspots()["samples"].sum() > ROUNDS * CHECKS
    parts = 100 * (ratios - 1)
    figure, spread = np.median(parts), f"{parts.min():.2f} to {parts.max():.2f}"
    print_row("% slower with sampling than without", f"{figure:.2f}", spread, "1", figure < 1)


def checking_slowdown(folder):
    for label, rows in (("", None), (", on slabs of only 8 rows", 8)):
        ratios, run = with_and_without(folder, "MPISCOPE_CHECK", (1, 0), rows)
        assert run._snapshot().table("faults").is_empty()
        assert run._snapshot().table("signatures").height
        figure, spread = np.median(ratios), f"{ratios.min():.2f} to {ratios.max():.2f}"
        print_row(
            f"Times as long with --check{label}", f"{figure:.2f}", spread, "1.5", figure <= 1.5
        )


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
    rate = run.hotspots().filter("main").select(pl.sum("samples") / pl.sum("time_ns")).item() * 1e9
    print_row("Samples a second outside MPI", f"{rate:.0f}", "", "100")
    print_shares("% of a core, 4 ranks and a viewer", shares, 10)
    size = sum(path.stat().st_size for path in job.path.rglob("*") if path.is_file()) / calls
    print_row(f"Bytes a call on disk, over {calls:,} calls", f"{size:.1f}", "", "8", size <= 8)
    added, grown = (late - alone) / MIB, (late - early) / MIB
    print_row("MiB added to a rank", f"{added:.1f}", "", "40", added <= 40)
    print_row(f"  of which in the last {SECONDS} s", f"{grown:.1f}", "", "flat", grown < 1)


def unviewed(folder):
    with Job(solver(2 * SECONDS), RANKS, output=folder / "unviewed") as job:
        process = job.launch()
        time.sleep(0.7 * SECONDS)
        print_shares("% of a core, 4 ranks and no viewer", cpu_shares(SECONDS), 10)
        assert process.wait() == 0
    assert mpiscope.open(job.path).drops().is_empty()


def idle(folder):
    with mpiscope.start(RANKS, output=folder / "idle") as scope:
        assert scope.url
        time.sleep(5)
        print_shares("% of a core, idle engines and no viewer", cpu_shares(SECONDS), 1)


def main():
    print_heading("A halo-exchange solver that makes 10,000 calls a second a rank")
    with tempfile.TemporaryDirectory() as folder:
        for part in (slowdown, sampling_slowdown, checking_slowdown, idle, unviewed, busy):
            part(Path(folder))
