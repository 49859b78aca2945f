"""Opening a recording of 100 million calls, and one of a tenth of that.

The calls are those of 4 simulated ranks at 10,000 a second, put through the hub's writer.
"""

import asyncio
import contextlib
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import simulated
from measuring import print_heading
from viewer import Viewer, peak_mib, print_growth, timed_ms

import mpiscope
from mpiscope.analysis.query.selection import Selection
from mpiscope.dashboard.server.process import DashboardProcess
from mpiscope.dashboard.views import VIEWS
from mpiscope.dashboard.views.base import PageActions
from mpiscope.recording.reader import Reader

JOB = simulated.Job(4, 1667, 10**9)
SECONDS, ZOOMS, FILTERS = 2500, 40, 5


def spans_s(seconds, count, shortest_s):
    """From all of the run down to `shortest_s`, each at a place of its own."""
    generator = random.Random(0)
    for number in range(count):
        length_s = seconds * (shortest_s / seconds) ** (number / (count - 1))
        start_s = generator.uniform(0, seconds - length_s)
        yield start_s, start_s + length_s


async def browse(path, seconds, figures):
    with contextlib.closing(DashboardProcess(path)) as dashboard:
        url = dashboard.url
        for view in VIEWS:
            opening = asyncio.ensure_future(Viewer.open(url, view))
            figures["first"].append(await timed_ms(opening))
            if view == "timeline":
                for span in spans_s(seconds * 0.99, ZOOMS, 1e-3):
                    figures["zoom"].append(await timed_ms(opening.result().zoom(*span)))
            opening.result().close()
        figures["memory"].append(peak_mib(dashboard._process.pid))


def filter_views(path, seconds, figures):
    reader = Reader(path)
    for name in ("overview", "messages", "call_sites", "waits"):
        view = VIEWS[name](PageActions())
        for start_s, end_s in spans_s(seconds * 0.9, FILTERS, 1):
            selection = Selection(None, int(start_s * 1e9) + len(name), int(end_s * 1e9))
            start = time.monotonic()
            view.draw(view.compute(reader.snapshot(), selection, view.settings()))
            figures[name].append(1000 * (time.monotonic() - start))


def measure(path, seconds):
    if not path.exists():
        simulated.record(path, JOB, seconds)
    figures = defaultdict(list)
    start = time.monotonic()
    calls = mpiscope.open(path).profile()["calls"].sum()
    figures["profile"].append(1000 * (time.monotonic() - start))
    assert calls == seconds * JOB.calls_a_round
    asyncio.run(browse(path, seconds, figures))
    filter_views(path, seconds, figures)
    return figures


def main(folder=None):
    """Recordings that `folder` already has are used again."""
    with tempfile.TemporaryDirectory() as scratch:
        tenth, full = (
            measure(Path(folder or scratch, str(n)), n) for n in (SECONDS // 10, SECONDS)
        )
    print_heading("A recording of 100 million simulated calls (x: against a tenth of that)")
    rows = [
        ("first", "ms to a page's first view, the worst", 2000),
        ("zoom", "ms to zoom the timeline, the worst", 300),
        *((n, f"ms to filter {n}, the worst", 300) for n in VIEWS if n in full),
        ("profile", "ms for open() and profile()", None),
        ("memory", "MiB of the dashboard, at its peak", 1024),
    ]
    for key, name, limit in rows:
        print_growth(name, tenth[key], full[key], limit, max)


if __name__ == "__main__":
    main(*sys.argv[1:])
