"""The solver's slowdown by the wall clock, beside that under other profilers, and LAMMPS's."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import Worker, print_heading, print_row

import mpiscope
from mpiscope.collect.client.collector import DEFAULT_SAMPLE_RATE, Collector
from mpiscope.launch.job.job import Job
from mpiscope.launch.mpi.launcher import find_launcher

TURNS, CHECKS_A_TURN = 120, 4
# By the steps of a run, the pairs of runs.
LAMMPS_PAIRS = {2000: 8, 50_000: 3}
# A small liquid, so that its steps are short and its calls are many.
LAMMPS_INPUT = """
units lj
lattice fcc 0.8442
region cube block 0 6 0 6 0 6
create_box 1 cube
create_atoms 1 box
mass 1 1
velocity all create 1.5 7
pair_style lj/cut 2.5
pair_coeff 1 1 1 1
fix move all nve
"""


def print_slowdown(label, ratios):
    low, middle, high = (100 * (each - 1) for each in statistics.quantiles(ratios))
    print_row(label, f"{middle:.1f}", f"{low:.1f} to {high:.1f}")


def start_workers(folder, stack):
    def start(name, runner=()):
        worker = Worker("solver_timing_rank.py", [], folder / name, runner=runner)
        stack.callback(worker.close)
        return worker

    (folder / "recording").mkdir()
    collector = Collector(folder / "recording", {}, 1, 2**31)
    stack.callback(collector.close)
    workers = {name: start(name) for name in ("nothing", "mpiscope")}
    collector.wait_until_ready()
    workers["mpiscope"].ask("attach", collector.attach_settings())
    if py_spy := shutil.which("py-spy", path=Path(sys.executable).parent):
        workers["py-spy"] = start("py-spy")
        line = [py_spy, "record", "--format", "raw", "-o", folder / "py-spy" / "profile"]
        line += ["--rate", DEFAULT_SAMPLE_RATE, "--pid", workers["py-spy"].pid]
        spy = stack.enter_context(subprocess.Popen([*map(str, line)], stdout=subprocess.DEVNULL))
        stack.callback(spy.send_signal, signal.SIGINT)
    if importlib.util.find_spec("scalene"):
        for name, options in (("Scalene --cpu-only", ["--cpu-only"]), ("Scalene", [])):
            workers[name] = start(name, ["-m", "scalene", "run", "-o", "profile.json", *options])
    return start("bare"), workers


def solver(folder):
    """Each process takes turns of 20 ms with an unwatched one."""
    with contextlib.ExitStack() as stack:
        bare, workers = start_workers(folder, stack)
        rows = bare.ask("calibrate")
        ratios = {name: [] for name in workers}
        for worker in workers.values():
            worker.ask("resize", rows)
        for _ in range(TURNS):
            for name, worker in workers.items():
                times = [each.ask("wall", CHECKS_A_TURN) for each in (worker, bare)]
                ratios[name].append(times[0] / times[1])
    assert "Slab.relax" in mpiscope.open(folder / "recording").hotspots()["function"]
    print_heading("% slower by the wall clock, with quartiles: the solver, watched by")
    for name, own in ratios.items():
        if name not in ("nothing", "mpiscope"):
            (profile,) = (folder / name).glob("profile*")
            assert "relax" in profile.read_text(), f"{name} saw nothing of the solver"
        print_slowdown(name, own)


def lammps(folder, steps, pairs):
    """Whole runs on two ranks take turns, timed by the program itself."""
    program = shutil.which("lmp")
    (folder / "input").write_text(f"{LAMMPS_INPUT}run {steps}\n")
    command = [
        program,
        "-in",
        str(folder / "input"),
        "-screen",
        "none",
        "-log",
        str(folder / "log"),
    ]
    launcher, ratios = find_launcher(2, program=program), []

    def seconds():
        return float(re.search(r"Loop time of (\S+)", (folder / "log").read_text())[1])

    for number in range(pairs):
        line, environment = launcher.command_for(command), os.environ | launcher.environment
        subprocess.run(line, env=environment, check=True)
        alone = seconds()
        with Job(command, 2, output=folder / f"lammps {steps} {number}") as job:
            job.collector.wait_until_ready()
            assert job.launch().wait() == 0
        ratios.append(seconds() / alone)
    rate = mpiscope.open(job.path).ranks()["kept"].mean() / seconds()
    print_slowdown(f"for {alone:.0f} s, at {rate:,.0f} calls a second a rank", ratios)


def main():
    with tempfile.TemporaryDirectory() as folder:
        solver(Path(folder))
        if shutil.which("lmp") is None:
            print("LAMMPS is left out. On Debian: apt-get install lammps")
            return
        print_heading("% slower, with quartiles: LAMMPS on two ranks, watched")
        for steps, pairs in LAMMPS_PAIRS.items():
            lammps(Path(folder), steps, pairs)
