"""What a communicator that all ranks have freed leaves behind in our processes."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from measuring import print_heading, print_row, watchers

import mpiscope
from mpiscope.launch.job.job import Job

# The first turn fills what is bounded, such as the rows that wait to be merged.
RANKS, TURNS, COMMS = 2, 2, 150_000
# Each line of input starts a turn, unless it is empty. Rank 0 prints a line when that has ended.
_PROGRAM = f"""
import sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
while world.bcast(world.rank or sys.stdin.readline().strip()):
    for number in range({COMMS}):
        world.Dup().Free()
        if number % 10 == 0:
            time.sleep(0.001)
    if world.rank == 0:
        print(flush=True)
"""


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Job([sys.executable, "-c", _PROGRAM], RANKS, output=Path(folder, "run")) as job,
    ):
        process = job.launch(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        sizes = []
        for _ in range(TURNS):
            process.stdin.write(b"again\n")
            process.stdin.flush()
            process.stdout.readline()
            job.collector.sync(30)
            ours = {name: psutil.Process(pid) for pid, name in watchers().items()}
            sizes.append({name: each.memory_info().rss for name, each in ours.items()})
            sizes[-1]["checkpoints"] = checkpoint_bytes(ours["relay"].pid)
        process.communicate(b"\n")
        assert process.wait() == 0
        assert mpiscope.open(job.path).communicators()["freed"].sum() == TURNS * COMMS
    print_heading(f"Bytes for each freed communicator of {RANKS} ranks, over the last {COMMS:,}")
    for name, size in sizes[-1].items():
        print_row(f"the {name}", f"{(size - sizes[-2][name]) / COMMS:.0f}")


def checkpoint_bytes(relay_pid):
    files = Path(f"/proc/{relay_pid}/fd").iterdir()
    return sum(
        512 * each.stat().st_blocks for each in files if "checkpoint" in str(each.readlink())
    )


if __name__ == "__main__":
    main()
