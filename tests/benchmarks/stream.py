"""Whether one rank's calls reach the disk at 2 million a second, with none dropped."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import HERE, cpu_shares, print_heading, print_row

import mpiscope
from mpiscope.launch.job.job import Job

SECONDS, RATE = 30, 2_000_000


def main():
    command = [sys.executable, str(HERE / "stream_rank.py"), str(SECONDS), str(RATE)]
    with tempfile.TemporaryDirectory() as folder:
        with Job(command, 1, output=Path(folder) / "run") as job:
            process = job.launch(stdout=subprocess.PIPE)
            time.sleep(4)
            rank = psutil.Process(mpiscope.open(job.path).ranks()["pid"].item())
            early_bytes = rank.memory_info().rss
            shares = cpu_shares(SECONDS - 4)
            grown_bytes = rank.memory_info().rss - early_bytes
            elapsed_s = float(process.communicate()[0])
        run = mpiscope.open(job.path)
        counts = run.ranks().row(0, named=True)
        lost = run.drops()["count"].sum()
    assert counts["kept"] + lost >= SECONDS * RATE
    rate = SECONDS * RATE / elapsed_s
    print_heading(f"One rank's stream to disk, for {SECONDS} s")
    print_row("Million calls a second", f"{rate / 1e6:.2f}", "", "2", rate > 0.995 * RATE)
    print_row("Calls dropped", f"{lost:,}", "", "0", lost == 0)
    for name, parts in shares.items():
        print_row(f"CPU of the {name}, % of a core", f"{sum(parts) / len(parts):.0f}")
    print_row(
        "MiB that the rank grew meanwhile",
        f"{grown_bytes / 2**20:.1f}",
        "",
        "flat",
        grown_bytes < 2**20,
    )
