"""What viewers of a live run cost the dashboard, and how soon a call reaches a real browser."""

import asyncio
import contextlib
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import HERE, cpu_s, print_heading, print_row
from playwright.sync_api import sync_playwright
from viewer import Viewer, peak_mib

import mpiscope
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.launch.job.job import Job

RANKS, SECONDS = 2, 10
VIEWERS = (1, 3, 30)
# The count of calls in the Overview, and the time, at each frame in which it has changed.
_WATCH_COUNT = """count => {
  const root = count.getRootNode()
  window.counts = []
  new MutationObserver(() => requestAnimationFrame(() => {
    const text = root.querySelector("[data-tile='MPI calls']").textContent
    window.counts.push([Number(text.replaceAll(",", "")), Date.now() / 1000])
  })).observe(root, {subtree: true, childList: true, characterData: true})
}"""


async def watch(dashboard, recording, count):
    """Percent of a core, refreshes a second for each viewer, and the longest pause in commits."""
    viewers = [await Viewer.open(dashboard.url, "overview") for _ in range(count)]
    refreshes, commits_ns = [], set()

    async def follow(viewer):
        while True:
            if "MPI calls" in await viewer.refresh():
                refreshes.append(time.monotonic())

    tasks = [asyncio.create_task(follow(viewer)) for viewer in viewers]
    await asyncio.sleep(2)
    start, before_s = time.monotonic(), cpu_s(dashboard._process.pid)
    while (elapsed_s := time.monotonic() - start) < SECONDS:
        commits_ns.add(json.loads((recording / "manifest.json").read_bytes())["now_ns"])
        await asyncio.sleep(0.05)
    share = 100 * (cpu_s(dashboard._process.pid) - before_s) / elapsed_s
    for task, viewer in zip(tasks, viewers, strict=True):
        if not task.cancel():
            task.result()
        viewer.close()
    assert refreshes, "no viewer saw the count of calls change"
    rate = sum(moment >= start for moment in refreshes) / count / elapsed_s
    return share, rate, np.diff(sorted(commits_ns)).max() / 1e6, peak_mib(dashboard._process.pid)


def counts_in_browser(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.goto(url)
        count = page.locator("[data-tile='MPI calls']")
        count.wait_for()
        page.wait_for_timeout(3000)
        count.evaluate(_WATCH_COUNT)
        page.wait_for_timeout(2000 * SECONDS)
        counts = page.evaluate("window.counts")
        browser.close()
    return np.array(counts).T


def print_delays(counts, shown_s, calls, returned_s):
    """The ranks keep in step, so each check of the solver stands for an equal share of calls."""
    made = np.arange(1, len(returned_s) + 1) * calls / len(returned_s)
    watched = (made > counts[0]) & (made <= counts[-1])
    delays_ms = 1000 * (shown_s[np.searchsorted(counts, made[watched])] - returned_s[watched])
    medians = [statistics.median(part) for part in np.array_split(delays_ms, 4)]
    median, worst = np.percentile(delays_ms, [50, 99])
    spread = f"{min(medians):.0f} to {max(medians):.0f}"
    print_row("ms to Chromium's frame, the median", f"{median:.0f}", spread, "200", median <= 200)
    print_row("  the 99th percentile", f"{worst:.0f}", "", "1,000", worst <= 1000)


def print_viewers(figures):
    one_share, one_rate, *_ = figures[0]
    for count, (share, rate, pause_ms, mib) in zip(VIEWERS, figures, strict=True):
        met = share <= 3 * one_share or rate < 0.9 * one_rate
        verdict = ("", "x3, or slower", met) if count == VIEWERS[-1] else ()
        print_row(f"% of a core for {count} (x{share / one_share:.1f})", f"{share:.1f}", *verdict)
        print_row("  refreshes a second, for each", f"{rate:.1f}")
        print_row("  ms between the hub's commits, the most", f"{pause_ms:.0f}")
        print_row("  MiB of the dashboard, at its peak", f"{mib:.0f}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        stop = Path(folder, "stop")
        command = [sys.executable, str(HERE / "audience_rank.py"), str(stop)]
        with Job(command, RANKS, output=Path(folder, "run")) as job:
            process = job.launch()
            job.collector.wait_until_ready()
            with contextlib.closing(DashboardProcess(job.path)) as dashboard:
                counts, shown_s = counts_in_browser(dashboard.url)
                figures = [asyncio.run(watch(dashboard, job.path, count)) for count in VIEWERS]
            stop.touch()
            assert process.wait() == 0
        run = mpiscope.open(job.path)
        print_heading(f"Viewers of the solver, on {RANKS} ranks")
        print_delays(counts, shown_s, run.profile()["calls"].sum(), np.loadtxt(stop))
        print_viewers(figures)
        lost = run.drops()["count"].sum()
        print_row("Calls dropped meanwhile", f"{lost:,}", "", "0", lost == 0)


if __name__ == "__main__":
    main()
