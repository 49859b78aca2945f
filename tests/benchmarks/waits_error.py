"""How far `waits()` is from delays that were injected, for each kind of wait."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mpiscope

PROGRAM = Path(__file__).parents[1] / "programs" / "diagnosis" / "delays.py"
DELAY_S = 0.2
RUNS = 3
TARGET = 0.05


def errors_of_one_run(folder):
    """For each case, the difference from the delay that the program measured, as its share."""
    run = [sys.executable, "-m", "mpiscope", "run", "-n", "2", "--no-dashboard", "-o", folder]
    command = [*run, "--", sys.executable, PROGRAM, str(DELAY_S)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    recording, errors = mpiscope.open(folder), {}
    for case, result in json.loads(done.stdout).items():
        if not case.startswith("nothing"):
            found, delay_ns = recording.waits(region=case), result["delay_ns"]
            found = found.filter(rank=0, kind=case.split()[0], caused_by=1)
            errors[case] = abs(found["wait_ns"].sum() - delay_ns) / delay_ns
    return errors


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = [errors_of_one_run(Path(folder, str(number))) for number in range(RUNS)]
    print(f"Error of waits() on delays of {DELAY_S} s, over {RUNS} runs (target: {TARGET:.0%})")
    for case in runs[0]:
        errors = [run[case] for run in runs]
        print(f"  {case:28} median {statistics.median(errors):6.2%}   most {max(errors):6.2%}")


if __name__ == "__main__":
    main()
