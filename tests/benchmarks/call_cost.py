"""What the recorder and each kind of tool add to a call, with the relay and the hub running."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mpiscope
from mpiscope.collect.collector import Collector
from mpiscope.launch.launcher import find_launcher
from mpiscope.launch.mpi import find_mpiexec

HERE = Path(__file__).parent
ROUNDS, BATCHES, BATCH_SIZE = 20, 40, 2000

# What is measured, against what, for how many layers, and the target in nanoseconds.
ROWS = [
    ("Send to PROC_NULL", "watched send", "unwatched send", 1, 60),
    ("Isend and Wait, the pair", "watched isend_and_wait", "unwatched isend_and_wait", 1, None),
    ("Allreduce, with its queries", "watched allreduce", "unwatched allreduce", 1, None),
    ("A tool that wraps another function", "other function", "no layer", 1, 0),
    ("A C layer, the only one", "one C layer", "no layer", 1, 10),
    ("A C layer, one of eight", "eight C layers", "no layer", 8, 10),
    ("A Python layer", "Python layer", "no layer", 1, 2000),
]


def measure(folder):
    launcher = find_launcher(1)
    mpiexec = find_mpiexec(launcher.mpi)
    library, recording = folder / "passing.so", folder / "recording"
    flags = ["-O2", "-shared", "-fPIC", f"-I{mpiscope.get_include()}"]
    mpicc = mpiexec.with_name(mpiexec.name.replace("mpiexec", "mpicc"))
    subprocess.run([mpicc, *flags, HERE / "passing.c", "-o", library], check=True)
    recording.mkdir()
    collector = Collector(recording, {}, 1, 2**31)
    try:
        collector.wait_until_ready()
        plan = [collector.attach_settings(), str(library), ROUNDS, BATCHES, BATCH_SIZE]
        rank = [sys.executable, str(HERE / "call_cost_rank.py"), json.dumps(plan)]
        output = subprocess.check_output(
            launcher.command_for(rank), env=os.environ | launcher.environment
        )
    finally:
        collector.close()
    return json.loads(output), mpiscope.open(recording)


def quick(times):
    """The 5th percentile. Anything that shares a core's hardware, such as the relay or another
    virtual machine, can halve its speed for a while, and only ever adds time."""
    return statistics.quantiles(times, n=20)[0]


def main():
    with tempfile.TemporaryDirectory() as folder:
        samples, recording = measure(Path(folder))
        sends = recording.profile().filter(function="MPI_Send")
        library = recording.info()["mpi"].split(",")[0]
    # A figure counts only if the calls were really recorded, and on their line.
    assert set(sends["code"]) == {"comm.Send(data, MPI.PROC_NULL)"}
    assert sends["calls"].sum() == 6 * ROUNDS * BATCHES * BATCH_SIZE

    print(f"Nanoseconds added to a call on {library}, over {ROUNDS * BATCHES} bursts of each")
    print(f"  {'':36} {'quick':>7} {'median':>7} {'base':>5} {'ratio':>6} {'target':>7}")
    for title, case, base, layers, target in ROWS:
        added = (quick(samples[case]) - quick(samples[base])) / layers
        typical = (statistics.median(samples[case]) - statistics.median(samples[base])) / layers
        ratio = quick(samples[case]) / quick(samples[base])
        figures = f"{added:7.1f} {typical:7.1f} {quick(samples[base]):5.0f} {ratio:6.2f}"
        print(f"  {title:36} {figures} {'' if target is None else target:>7}")


if __name__ == "__main__":
    main()
