"""How far a line's sampled time is from the program's own clock."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import HERE, compile_library, print_heading, print_row

import mpiscope

SECONDS, TARGET = 8, 10


def main():
    print_heading(f"% error of a line that takes 30% of a loop, over {SECONDS} s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = compile_library("spinning.c", folder, "-g")
        run = [sys.executable, "-m", "mpiscope", "run", "-n", "1", "--no-dashboard"]
        rank = [sys.executable, HERE / "sample_error_rank.py", library, str(SECONDS)]
        printed = subprocess.check_output([*run, "-o", folder / "run", "--", *rank], text=True)
        recording = mpiscope.open(folder / "run")
        for case, (function, true_ns) in json.loads(printed).items():
            rows = recording.hotspots(region=case).filter("main", function=function)
            error = 100 * (rows["time_ns"].sum() / true_ns - 1)
            samples = f"{rows['samples'].sum()} samples"
            print_row(case, f"{error:+.1f}", samples, str(TARGET), abs(error) <= TARGET)
