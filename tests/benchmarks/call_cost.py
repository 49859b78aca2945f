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
ROUNDS, BATCHES, BATCH_SIZE = 7, 7, 10_000

# What is measured, against what, for how many layers, and the target in nanoseconds.
ROWS = [
    ("Send to PROC_NULL", "watched send", "unwatched send", 1, 60),
    ("The same, with no pause", "flat out", "unwatched send", 1, None),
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


def main():
    with tempfile.TemporaryDirectory() as folder:
        samples, recording = measure(Path(folder))
        sends = recording.profile().filter(function="MPI_Send")
        library = recording.info()["mpi"].split(",")[0]
    # A figure counts only if the calls were really recorded, and on their line.
    assert set(sends["code"]) == {"comm.Send(data, MPI.PROC_NULL)"}
    assert sends["calls"].sum() == 7 * ROUNDS * BATCHES * BATCH_SIZE

    print(f"Nanoseconds added to a call on {library}: median and range of {ROUNDS} rounds")
    for title, case, base, layers, target in ROWS:
        added = [(a - b) / layers for a, b in zip(samples[case], samples[base], strict=True)]
        ratio = statistics.median(samples[case]) / statistics.median(samples[base])
        print(
            f"  {title:36} {statistics.median(added):7.1f}  ({min(added):.1f} to {max(added):.1f})"
            f"  {ratio:.2f} times {statistics.median(samples[base]):.0f} ns"
            + ("" if target is None else f"  target: {target}")
        )


if __name__ == "__main__":
    main()
